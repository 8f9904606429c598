"""Wall time and peak memory of a piece of work, with the first run kept apart."""

import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

_ENOUGH_SECONDS = 30.0  # once the timed runs have taken this long, no more are started


@dataclass(frozen=True)
class Timing:
    warm_up_seconds: float  # the first run, with whatever it loads, builds and compiles
    seconds: list[float]
    peak_memory_mb: float | None  # resident, with the decoder processes; known on Linux only
    peak_device_mb: float | None

    @property
    def quartiles(self) -> list[float]:
        return quartiles(self.seconds)


def quartiles(seconds: Sequence[float]) -> list[float]:
    return list(np.percentile(seconds, [25, 50, 75]).tolist())


def clock(device: torch.device) -> float:
    """The time once the device has finished what it was given."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def measure(work: Callable[[], object], device: torch.device, repeats: int) -> Timing:
    on_gpu = device.type == "cuda"
    if on_gpu:
        torch.cuda.reset_peak_memory_stats(device)
    seconds: list[float] = []
    with _resident_sizes() as sizes:
        while len(seconds) <= repeats and sum(seconds[1:]) < _ENOUGH_SECONDS:
            start = clock(device)
            work()
            seconds.append(clock(device) - start)
    on_device = torch.cuda.max_memory_allocated(device) / 1e6 if on_gpu else None
    return Timing(seconds[0], seconds[1:], max(sizes) / 1e6 or None, on_device)


@contextmanager
def _resident_sizes() -> Iterator[list[int]]:
    """Samples the bytes that this process and its children hold, ten times a second."""
    sizes, stop = [0], threading.Event()

    def watch() -> None:
        while not stop.wait(0.1):
            sizes.append(_resident_bytes())

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield sizes
    finally:
        stop.set()
        watcher.join()
        sizes.append(_resident_bytes())


def _resident_bytes() -> int:
    processes, total = ["self"], 0
    with suppress(OSError):  # threads and processes may end meanwhile
        for listing in Path("/proc/self/task").glob("*/children"):
            processes += listing.read_text().split()
    for process in processes:
        with suppress(OSError):
            total += int(Path(f"/proc/{process}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return total
