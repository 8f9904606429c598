"""The base of every module whose buffers get their shape from data."""

from typing import Any

import torch
from torch import Tensor, nn


class Fitted(nn.Module):
    """Registers the named buffers empty, and resizes them to match a state dict on load."""

    def __init__(self, *buffers: str) -> None:
        super().__init__()
        self._fitted = buffers
        for name in buffers:
            self.register_buffer(name, torch.empty(0))

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any, **kwargs: Any) -> None:
        for name in self._fitted:
            if prefix + name in state_dict:
                setattr(self, name, torch.empty_like(state_dict[prefix + name], device=getattr(self, name).device))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
