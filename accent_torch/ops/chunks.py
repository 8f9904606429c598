"""Work on a large batch in chunks: ones that fill a GPU's budget, or that stay in a core's cache."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from contextvars import ContextVar

import torch
from torch import Tensor

from accent_torch.ops.memory import budget

# A thread for each core, if the program has lent some. Each takes whole chunks, where torch would split every small
# operation and have the cores wait for each other, for a whole time slice whenever a decoder holds one of them.
core_threads: ContextVar[Executor | None] = ContextVar("core_threads", default=None)


def in_chunks[Result](
    work: Callable[..., Result], *tensors: Tensor, size: int, row_bytes: int, device: torch.device | None = None
) -> list[Result]:
    """`work` on successive rows of the tensors, each of which takes `row_bytes` on the `device` (by default, theirs).

    A chunk takes at most half of the budget, the batch having the other half. A core takes at most `size` rows.
    """
    rows, device = len(tensors[0]), device or tensors[0].device
    size, threads = (size, core_threads.get()) if device.type == "cpu" else (rows, None)
    cores = torch.get_num_threads() if device.type == "cpu" else 1
    together = cores if threads else 1
    size = max(1, min(size * cores, budget(device) // 2 // row_bytes) // together)
    count = 1 if rows <= max(1, size // 2) else min(math.ceil(rows / size / together) * together, rows)
    chunks = list(zip(*(tensor.tensor_split(count) for tensor in tensors), strict=True))
    return on_cores(lambda chunk: work(*chunk), chunks, device)


def core_count(device: torch.device) -> int:
    """How many items `on_cores` works on at once."""
    return torch.get_num_threads() if device.type == "cpu" and core_threads.get() else 1


def on_cores[Item, Result](work: Callable[[Item], Result], items: Sequence[Item], device: torch.device) -> list[Result]:
    """`work` on each item: on a CPU, in the threads that were lent."""
    if len(items) < 2 or device.type != "cpu" or not (threads := core_threads.get()):
        return list(map(work, items))
    gradients, inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()

    def as_the_caller(item: Item) -> Result:
        with torch.inference_mode(inference), torch.set_grad_enabled(gradients):
            return work(item)

    return list(threads.map(as_the_caller, items))


def joined(
    work: Callable[..., Tensor], *tensors: Tensor, size: int, row_bytes: int, device: torch.device | None = None
) -> Tensor:
    """The results of `in_chunks`, end to end."""
    parts = in_chunks(work, *tensors, size=size, row_bytes=row_bytes, device=device)
    return parts[0] if len(parts) == 1 else torch.cat(parts)
