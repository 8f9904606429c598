"""A process that decodes, so that a file which hangs or crashes FFmpeg costs one row and not the job.

It is a plain subprocess: `multiprocessing` would import torch again in each one, and rerun the user's script. Media
that is already in memory is decoded in the calling thread, since a process takes longer to start than that does.
"""

import math
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from itertools import count
from typing import Any, NamedTuple, cast

from accent_torch.data.fingerprints import Fingerprint
from accent_torch.data.manifest import Row
from accent_torch.data.sources import Encoded
from accent_torch.errors import Failure, ItemError
from accent_torch.media.containers import collected_notes
from accent_torch.media.open_files import keeping_open

Reader = Callable[[Row], Iterator[Any]]  # it yields pieces, and may return their fingerprint


class Reading(NamedTuple):
    """What is known once a row has been read to its end."""

    fingerprint: Fingerprint | None = None
    note: str = ""


class _Watchdog(threading.Thread):
    """Kills a process once its `deadline` passes. A timer for each message would cost a thread for each."""

    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        super().__init__(daemon=True)
        self.process, self.deadline, self.fired, self.closed = process, math.inf, False, threading.Event()
        self.start()

    def run(self) -> None:
        while time.monotonic() < self.deadline:
            if self.closed.wait(0.2):
                return
        self.fired = True
        self.process.kill()


class Decoder:
    """Starts with the first row, and again after a row that ends it."""

    def __init__(self, reader: Reader, timeout_seconds: float) -> None:
        self.reader, self.timeout_seconds = reader, timeout_seconds
        self._watchdog: _Watchdog | None = None  # which holds the process
        self._interrupted = False

    def read(self, row: Row) -> Generator[Any, None, Reading]:
        """Yield the reader's pieces, or raise its ItemError. A crash may not be the file's fault, so it tries twice."""
        if source := row.source:  # a shard is read here, where the decoders share the work
            row = row._replace(source=Encoded(source.read(), str(source)))
            if source.in_memory:
                return (yield from self._read_here(row))
        sent = [0]
        try:
            return (yield from self._read(row, sent))
        except ItemError as error:
            if error.failure.reason != "decoder crashed" or self._interrupted:
                raise
        return (yield from self._read(row, sent))

    def _read_here(self, row: Row) -> Generator[Any, None, Reading]:
        for message in _messages(self.reader, row):
            if isinstance(message, Failure):
                raise ItemError(message.reason, message.detail)
            if not isinstance(message, Reading):
                yield message
        return message

    def _read(self, row: Row, sent: list[int]) -> Generator[Any, None, Reading]:
        watchdog = self._watchdog = self._watchdog or _Watchdog(_start())
        process = watchdog.process
        assert process.stdin and process.stdout
        with suppress(BrokenPipeError):
            process.stdin.write(pickle.dumps((self.reader, row)))
            process.stdin.flush()
        for number in count():
            watchdog.deadline = time.monotonic() + self.timeout_seconds
            try:
                message = pickle.load(process.stdout)
            except (EOFError, pickle.UnpicklingError):
                with suppress(subprocess.TimeoutExpired):
                    process.wait(0.05)  # for its own exit status
                self.close()
                if watchdog.fired:
                    raise ItemError("decoder hung", f"nothing came for {self.timeout_seconds:g} s") from None
                raise ItemError("decoder crashed", f"exit status {process.returncode}") from None
            finally:
                watchdog.deadline = math.inf
            if isinstance(message, Reading):
                break
            if isinstance(message, Failure):
                raise ItemError(message.reason, message.detail)
            if number == sent[0]:
                sent[0] += 1
                yield message
        return message

    def interrupt(self) -> None:
        """Make a `read` in another thread return."""
        self._interrupted = True
        if watchdog := self._watchdog:
            watchdog.process.kill()

    def close(self) -> None:
        if watchdog := self._watchdog:
            self._watchdog = None
            watchdog.closed.set()
            with suppress(BrokenPipeError), watchdog.process as process:
                process.kill()


def _start() -> subprocess.Popen[bytes]:
    # -P keeps the working folder, which may be someone's corpus, off the module path.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "OPENBLAS_NUM_THREADS": "1"}
    # Without these, glibc gives each piece's memory back to the system, and the next piece faults it in again.
    environment = {"MALLOC_TRIM_THRESHOLD_": str(64 << 20), "MALLOC_MMAP_THRESHOLD_": str(32 << 20)} | environment
    return subprocess.Popen(
        [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=environment,
    )


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a library prints must not mix with the replies
    if sys.platform == "linux":
        import fcntl

        os.nice(5)  # it works ahead, so it should fill the gaps in its consumer's work and not interrupt it
        with suppress(OSError):  # the user's allowance may be spent
            fcntl.fcntl(replies, fcntl.F_SETPIPE_SZ, 1 << 20)  # the usual 64 kB take seven turns for one small frame
    with suppress(EOFError, BrokenPipeError), keeping_open():
        while True:
            for message in _messages(*pickle.load(sys.stdin.buffer)):
                pickle.dump(message, replies, protocol=5)
                replies.flush()
    os._exit(0)


def _messages(reader: Reader, row: Row) -> Iterator[Any]:
    try:
        with collected_notes() as notes:
            fingerprint = yield from cast(Any, reader(row))
        yield Reading(fingerprint, "; ".join(dict.fromkeys(notes)))
    except ItemError as error:
        yield error.failure
    except MemoryError:
        yield Failure("out of memory", "the decoder had no room")
    except OSError as error:
        yield Failure("read error", str(error))
    except Exception as error:
        yield Failure("unreadable file", f"{type(error).__name__}: {error}")
