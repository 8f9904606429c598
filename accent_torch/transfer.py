"""Uploads that the host does not wait for."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, cuda


def has_streams(device: torch.device) -> bool:
    return device.type == "cuda" and cuda.is_available()


def upload(values: Any, device: torch.device | str, dtype: torch.dtype | None = None) -> Tensor:
    """Numbers, an array or a tensor on the device. A copy from pageable memory would wait for all work before it."""
    tensor = (
        values.to(dtype=dtype) if isinstance(values, Tensor) else torch.as_tensor(values, dtype=dtype, device="cpu")
    )
    if tensor.is_cpu and has_streams(torch.device(device)):
        tensor = tensor.contiguous().pin_memory()
    return tensor.to(device, non_blocking=tensor.is_cpu)


def empty_for_upload(shape: Sequence[int], dtype: np.dtype, device: torch.device) -> Tensor:
    """On the host, and in pinned memory if it is bound for a GPU."""
    kind = torch.from_numpy(np.empty(0, dtype)).dtype
    with cuda.device(device) if has_streams(device) else nullcontext():  # a new thread would start up GPU 0
        return torch.empty(shape, dtype=kind, device="cpu", pin_memory=has_streams(device))


def join_for_upload(arrays: Sequence[np.ndarray], device: torch.device) -> Tensor:
    """The arrays end to end, written straight into such memory."""
    joined = empty_for_upload((sum(map(len, arrays)), *arrays[0].shape[1:]), arrays[0].dtype, device)
    np.concatenate(arrays, out=joined.numpy())
    return joined


@cache
def _upload_stream(device: torch.device) -> cuda.Stream:
    return cuda.Stream(device)


class Transfer:
    """Starts to upload tensors on a stream of their own, so that they travel while the device computes."""

    def __init__(self, tensors: Mapping[str, Tensor], device: torch.device) -> None:
        self.device, stream = device, _upload_stream(device) if has_streams(device) else None
        with cuda.stream(stream) if stream else nullcontext():
            self._tensors = {name: upload(tensor, device) for name, tensor in tensors.items()}
        self._arrived = stream.record_event() if stream else None

    def result(self) -> dict[str, Tensor]:
        """The tensors, for the current stream. It waits for them, and the host does not."""
        if self._arrived:
            (stream := cuda.current_stream(self.device)).wait_event(self._arrived)
            for tensor in self._tensors.values():
                tensor.record_stream(stream)
        return self._tensors
