"""The base of every module whose buffers get their shape from data."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn


class Fitted(nn.Module):
    """Registers the named buffers empty, and resizes them to match a state dict on load.

    A buffer of bytes holds a file, and stays on the host when the module moves.
    """

    def __init__(self, *buffers: str) -> None:
        super().__init__()
        self._fitted = buffers
        for name in buffers:
            self.register_buffer(name, torch.empty(0))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        return super()._apply(lambda tensor: tensor if tensor.dtype == torch.uint8 else fn(tensor), recurse)

    def compact(self) -> Self:
        """Give each buffer plain memory of its own. `torch.export.save` fails on some views."""
        return self._apply(lambda tensor: tensor.detach().clone(memory_format=torch.contiguous_format))

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any, **kwargs: Any) -> None:
        for name in self._fitted:
            if prefix + name in state_dict:
                given = state_dict[prefix + name]
                device, is_file = getattr(self, name).device, given.dtype == torch.uint8
                setattr(self, name, given.cpu() if is_file else torch.empty_like(given, device=device))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
