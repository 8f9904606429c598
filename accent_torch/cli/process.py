"""Settings of the whole process, which only the command line may change."""

import atexit
import ctypes
import gc
import io
import os
import platform
import signal
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

from accent_torch.errors import Stopped

_MALLOC = {-1: 128 << 20, -3: 32 << 20, -8: 1}  # M_TRIM_THRESHOLD, M_MMAP_THRESHOLD and M_ARENA_MAX


def _skip_last_collection() -> None:
    if "triton" not in sys.modules:  # which would list its objects as leaked
        gc.freeze()


def prepare() -> None:
    # Idle OpenMP threads spin for milliseconds by default, which starves the decoders and any other job on the cores.
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")
    if platform.libc_ver()[0] == "glibc":
        # It would give the memory of each large tensor back to the system, and the next one would fault it in again.
        for setting in _MALLOC.items():
            ctypes.CDLL(None).mallopt(*setting)
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch then asks for huge pages
    # The collector would walk torch's million objects many times during the imports, and again on the way out.
    gc.set_threshold(50_000)
    atexit.register(_skip_last_collection)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A label that the terminal cannot show must not end the job, and a log gets each line as it is printed.
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)


@contextmanager
def thread_for_each_core() -> Iterator[None]:
    """Lend the ops threads in which torch uses one core each."""
    import torch

    from accent_torch.ops.chunks import core_threads
    from accent_torch.ops.memory import set_to

    everyone = threading.Barrier(count := torch.get_num_threads())

    def confine(_: int) -> None:
        torch.get_num_threads()  # a thread's first call takes over the process's setting, and would undo the next line
        torch.set_num_threads(1)
        everyone.wait()

    with ThreadPoolExecutor(count, "accent-torch") as threads, set_to(core_threads, threads if count > 1 else None):
        list(threads.map(confine, range(count)))
        torch.set_num_threads(count)  # for threads that start later
        yield


@contextmanager
def stoppable() -> Iterator[None]:
    """Turn SIGTERM and SIGHUP into `Stopped`, once."""

    def stop(number: int, frame: object) -> None:
        signal.signal(number, signal.SIG_IGN)
        raise Stopped(number)

    with ExitStack() as stack:
        for number in (getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)):
            if threading.current_thread() is threading.main_thread() and signal.getsignal(number) == signal.SIG_DFL:
                stack.callback(signal.signal, number, signal.signal(number, stop))
        yield
