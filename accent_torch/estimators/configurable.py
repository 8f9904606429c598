"""Modules that a checkpoint can describe by a name and plain settings."""

import inspect
from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor

from accent_torch.errors import InputError
from accent_torch.estimators.fitted import Fitted


class Configurable(Fitted):
    """Keeps each constructor argument in the attribute of the same name."""

    _here: Tensor

    def __init__(self, *buffers: str) -> None:
        super().__init__(*buffers)
        self.register_buffer("_here", torch.empty(0), persistent=False)

    @property
    def device(self) -> torch.device:
        return self._here.device

    def describe(self) -> dict[str, Any]:
        settings = {name: getattr(self, name) for name in inspect.signature(type(self)).parameters}
        return {"name": type(self).__name__} | settings

    @classmethod
    def from_description(cls, description: Mapping[str, Any]) -> Self:
        """Only classes that are already imported are considered, so a description cannot bring in code."""
        settings = dict(description)
        name, classes = settings.pop("name"), [cls]
        for known in classes:
            if known.__name__ == name:
                return known(**settings)
            classes += known.__subclasses__()
        raise InputError(f'"{name}" is not a known {cls.__name__}. If it is your own class, import it first.')
