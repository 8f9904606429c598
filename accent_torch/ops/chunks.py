"""Work on a large batch in chunks: ones that fill a GPU, or that stay in a core's cache."""

import ctypes
import math
import os
import platform
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import cache
from typing import TypeVar

import torch
from torch import Tensor

Result = TypeVar("Result")
_GPU_FACTOR = 128


def in_chunks(work: Callable[..., Result], *tensors: Tensor, size: int) -> list[Result]:
    """`work` on successive rows of the tensors: up to `size` at a time on a core, and 128 times as many on a GPU.

    On a CPU each thread takes whole chunks. Splitting every small operation between the cores instead would have them
    wait for each other thousands of times a second, and for a whole time slice whenever a decoder holds one of them.
    """
    rows, threads = len(tensors[0]), 1 if torch.compiler.is_compiling() else torch.get_num_threads()
    if tensors[0].device.type != "cpu":
        size, threads = size * _GPU_FACTOR, 1
    count = 1 if rows <= max(1, size // 2) else min(math.ceil(rows / size / threads) * threads, rows)
    chunks = list(zip(*(tensor.tensor_split(count) for tensor in tensors), strict=True))
    if threads == 1:
        return [work(*chunk) for chunk in chunks]
    gradients, inference, default = (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.get_default_device(),
    )

    def as_the_caller(chunk: tuple[Tensor, ...]) -> Result:
        device = nullcontext() if default.type == "cpu" else default
        with torch.inference_mode(inference), torch.set_grad_enabled(gradients), device:
            return work(*chunk)

    return list(_workers(threads, os.getpid()).map(as_the_caller, chunks))


def joined(work: Callable[..., Tensor], *tensors: Tensor, size: int) -> Tensor:
    """The results of `in_chunks`, end to end."""
    parts = in_chunks(work, *tensors, size=size)
    return parts[0] if len(parts) == 1 else torch.cat(parts)


@cache
def _workers(count: int, process: int) -> ThreadPoolExecutor:
    """Threads in which torch uses one core each. A forked process inherits none, so it gets its own."""
    _keep_freed_memory()
    everyone = threading.Barrier(count)

    def confine(_: int) -> None:
        torch.get_num_threads()  # a thread's first call takes over the process's setting, and would undo the next line
        torch.set_num_threads(1)
        everyone.wait()

    workers = ThreadPoolExecutor(count, "accent-torch")
    list(workers.map(confine, range(count)))
    torch.set_num_threads(count)  # for threads that start later
    return workers


def _keep_freed_memory() -> None:
    """glibc returns freed blocks to the system at once, and each chunk would pay a page fault for every 4 kB again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, top_pad, mmap_threshold = -1, -2, -3
        for option, megabytes in ((trim_threshold, 128), (top_pad, 64), (mmap_threshold, 32)):
            ctypes.CDLL(None).mallopt(option, megabytes << 20)
