"""Modules that a checkpoint can describe by a name and plain settings."""

import inspect
import re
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
        return {"name": type(self).__name__} | settings_of(self)

    @classmethod
    def from_description(cls, description: Mapping[str, Any]) -> Self:
        """Only classes that are already imported are considered, so a description cannot bring in code."""
        settings = dict(description)
        if not (known := _named(cls, name := settings.pop("name"))):
            raise InputError(
                f"The model uses a {cls.__name__} called {name!r}, which is not part of accent-torch. If it is your "
                "own class, give the command --import with the module or the .py file that defines it. In Python, "
                "import it first, and then load the model."
            )
        return known(**settings)

    def refuse_unless_describable(self) -> None:
        """Say before the work if a checkpoint could not name a user's class and its settings."""
        name = (kind := type(self)).__name__
        if _is_ours(kind):
            return
        if _is_ours(_named(Configurable, name) or kind):
            raise InputError(
                f"accent-torch has a class called {name} too, and a checkpoint would mean that. Rename it."
            )
        for argument in _arguments(kind):
            if argument == "name":
                raise InputError(f'A checkpoint keeps {name}\'s own name as "name". Rename that argument.')
            if argument not in vars(self):
                raise InputError(f'{name} must keep its argument "{argument}" as self.{argument}, for the checkpoint.')
            if not _is_plain(value := getattr(self, argument)):
                raise InputError(
                    f'{name}\'s "{argument}" is a {type(value).__name__}, which a checkpoint cannot hold. '
                    "Use numbers, text, None, and lists and dicts of those."
                )

    def refuse_unless_restorable(self) -> None:
        """Say so if a user's class has learnt something that a checkpoint would not bring back."""
        if _is_ours(kind := type(self)):
            return
        self.refuse_unless_describable()
        with torch.random.fork_rng([]):
            blank = kind(**settings_of(self))
        try:
            lost = blank.load_state_dict(self.state_dict(), strict=False).unexpected_keys
        except RuntimeError as error:
            lost = re.findall(r"size mismatch for (\S+):", str(error)) or [str(error)]
        if hasattr(self, "fit"):
            own = [name for name in vars(self) if not (name[0] == "_" or name == "training" or hasattr(kind, name))]
            lost += [name for name in own if not _alike(vars(self)[name], vars(blank).get(name))]
        if lost:
            raise InputError(
                f'A checkpoint would lose {kind.__name__}\'s "{lost[0]}". Keep what `fit` learns in tensors that the '
                'constructor names, as in super().__init__("weight", "bias"), or in layers that it makes. Start the '
                "name of anything that need not be kept with an underscore."
            )


def settings_of(part: Configurable) -> dict[str, Any]:
    return {name: getattr(part, name) for name in _arguments(type(part))}


def _arguments(kind: type) -> list[str]:
    parameters = inspect.signature(kind).parameters.values()
    return [own.name for own in parameters if own.kind not in (own.VAR_POSITIONAL, own.VAR_KEYWORD)]


def _is_ours(kind: type) -> bool:
    return kind.__module__.startswith("accent_torch.")


def _named[Kind](base: type[Kind], name: str) -> type[Kind] | None:
    """Ours if there is one, and else the latest, since a notebook's cell defines its classes anew on each run."""
    classes = [base]
    for known in classes:
        classes += known.__subclasses__()
    found = [known for known in classes if known.__name__ == name]
    return next(filter(_is_ours, found), found[-1] if found else None)


def _is_plain(value: object) -> bool:
    if type(value) is dict:
        return _is_plain(list(value.items()))
    if type(value) is list or type(value) is tuple:
        return all(map(_is_plain, value))
    return type(value) in (bool, int, float, str, type(None))


def _alike(value: object, blank: object) -> bool:
    if isinstance(value, Tensor):
        return isinstance(blank, Tensor) and value.cpu().equal(blank.cpu())
    return type(value) is type(blank) and (not _is_plain(blank) or (_is_plain(value) and value == blank))
