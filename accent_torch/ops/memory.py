"""The memory that a stage may take for a batch, and going on with less when the device has no room."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from functools import wraps

import torch

_MOST_HALVINGS = 8
_megabytes: ContextVar[int | None] = ContextVar("megabytes", default=None)
_halvings = ContextVar("halvings", default=0)


def budget(device: torch.device) -> int:
    """In bytes."""
    return (_megabytes.get() or (4096 if device.type == "cuda" else 256)) << 20 >> _halvings.get()


@contextmanager
def set_to[Result](variable: ContextVar[Result], value: Result) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def limited_to(megabytes: int | None) -> AbstractContextManager[None]:
    return set_to(_megabytes, megabytes or _megabytes.get())


def within_memory[**Arguments, Result](work: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Have `work` start again with half the budget whenever the GPU runs out of memory."""

    @wraps(work)
    def retrying(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        for halvings in range(_halvings.get(), _MOST_HALVINGS):
            with set_to(_halvings, halvings), suppress(torch.OutOfMemoryError):  # its traceback holds the tensors
                return work(*args, **kwargs)
        with set_to(_halvings, _MOST_HALVINGS):
            return work(*args, **kwargs)

    return retrying
