"""CUDA graphs for loops whose steps are so small that launching their kernels takes longer than running them."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, cuda

from accent_torch.transfer import has_streams

Steps = Callable[..., tuple[Tensor, ...]]
_FEWEST_ITEMS = 128  # fewer leave most of a GPU idle, and so save no time
_recorders = threading.local()


def steady_count(count: int, most: int, device: torch.device) -> int:
    """The items to take when `count` are left of a batch. A GPU takes some finished ones, to keep to a few shapes."""
    return count if device.type == "cpu" else min(most, max(_FEWEST_ITEMS, 1 << (count - 1).bit_length()))


def replayed(steps: Steps) -> Steps:
    """As `steps`. On a GPU, the second call in a row with the same shapes is recorded, and later ones replay it.

    `steps` must not wait for the device, and other tensors that it uses must stay in place. It may spoil its arguments.
    """
    shapes: list[torch.Size] = []
    recording: _Recording | None = None

    def run(*tensors: Tensor) -> tuple[Tensor, ...]:
        nonlocal shapes, recording
        if (given := [tensor.shape for tensor in tensors]) != shapes or not has_streams(tensors[0].device):
            shapes, recording = given, None
            return steps(*tensors)
        recording = recording or _Recording(steps, tensors)
        return recording(tensors)

    return run


class _Recording:
    def __init__(self, steps: Steps, tensors: tuple[Tensor, ...]) -> None:
        self.inputs, self.graph = [torch.empty_like(tensor) for tensor in tensors], cuda.CUDAGraph()
        # A thread's recordings share one pool of memory, which lasts as long as the latest of them.
        latest: dict[Any, Any] = vars(_recorders)
        stream, before = latest.get(device := tensors[0].device) or (cuda.Stream(device), None)
        with cuda.stream(stream):  # `cuda.graph` would wait for the device, and empty its caches
            self.graph.capture_begin(before.pool() if before else None, "thread_local")
            try:
                self.outputs = steps(*self.inputs)
            finally:
                self.graph.capture_end()
        latest[device] = stream, self.graph

    def __call__(self, tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        for own, given in zip(self.inputs, tensors, strict=True):
            own.copy_(given)
        self.graph.replay()
        return tuple(output.clone() for output in self.outputs)
