"""CUDA graphs for loops whose steps are so small that launching their kernels takes longer than running them."""

import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, cuda

from accent_torch.transfer import has_streams

Steps = Callable[..., tuple[Tensor, ...]]
_FEWEST_ITEMS = 128  # fewer leave most of a GPU idle, and so save no time
_recorders = threading.local()
_replays_right: dict[Steps, bool] = {}


def steady_count(count: int, most: int, device: torch.device) -> int:
    """The items to take when `count` are left of a batch. A GPU takes some finished ones, to keep to a few shapes."""
    return count if device.type == "cpu" else min(most, max(_FEWEST_ITEMS, 1 << (count - 1).bit_length()))


def replayed(steps: Steps) -> Steps:
    """As `steps`. On a GPU, the second call in a row with the same shapes is recorded, and later ones replay it.

    `steps` must not wait for the device, and other tensors that it uses must stay as and where they are. It may spoil
    its arguments. A function's first recording in a process is compared with a plain call, and if they differ, it is
    never replayed.
    """
    function, shapes = getattr(steps, "func", steps), list[torch.Size]()
    recording: Steps | None = None

    def run(*tensors: Tensor) -> tuple[Tensor, ...]:
        nonlocal shapes, recording
        given = [tensor.shape for tensor in tensors]
        if given != shapes or not has_streams(tensors[0].device) or not _replays_right.get(function, True):
            shapes, recording = given, None
            return steps(*tensors)
        if function not in _replays_right:
            expected, recording = _checked_recording(steps, tensors)
            _replays_right[function] = recording is not None
            return expected
        recording = recording or _Recording(steps, tensors)
        return recording(*tensors)

    return run


def _checked_recording(steps: Steps, tensors: tuple[Tensor, ...]) -> tuple[tuple[Tensor, ...], Steps | None]:
    """The results of a plain call, and a recording if it gives the same."""
    expected = steps(*(tensor.clone() for tensor in tensors))
    try:
        pairs = zip((recording := _Recording(steps, tensors))(*tensors), expected, strict=True)
        # A GPU adds in no fixed order.
        if torch.stack([own.isclose(plain, 1e-4, 1e-6, equal_nan=True).all() for own, plain in pairs]).all():
            return expected, recording
        cause = "it gives other results"
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
    warnings.warn(f"A loop runs without its CUDA graph, and so more slowly: {cause}", stacklevel=1)
    return expected, None


class _Recording:
    def __init__(self, steps: Steps, tensors: tuple[Tensor, ...]) -> None:
        self.inputs, self.graph = [tensor.clone() for tensor in tensors], cuda.CUDAGraph()
        # A thread's recordings share one pool of memory, which lasts as long as the latest of them.
        latest: dict[Any, Any] = vars(_recorders)
        stream, before = latest.get(device := tensors[0].device) or (cuda.Stream(device), None)
        with cuda.stream(stream):  # `cuda.graph` would wait for the device, and empty its caches
            self.graph.capture_begin(pool=before.pool() if before else None, capture_error_mode="thread_local")
            try:
                self.outputs = steps(*self.inputs)
            finally:
                self.graph.capture_end()
        latest[device] = stream, self.graph

    def __call__(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        for own, given in zip(self.inputs, tensors, strict=True):
            own.copy_(given)
        self.graph.replay()
        return tuple(output.clone() for output in self.outputs)
