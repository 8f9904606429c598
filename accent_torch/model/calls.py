"""What the Python calls have in common: keywords in place of options, and warnings in place of a summary."""

import inspect
import os
import re
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import torch

from accent_torch.errors import InputError
from accent_torch.extraction.resources import Corpus, choose_device

DATA_KEYWORDS = [own.name for own in fields(Corpus) if own.name != "manifest"]
_PACKAGE = f"{Path(__file__).parents[1]}{os.sep}"
_KEYWORDS = {
    r"`accent-torch fit --out DIR` writes DIR/model\.ckpt": "`model.save(path)` writes a checkpoint",
    r"--config (phonetic)\. `accent-torch --help` lists them": r'"\1"',
    r"--data\.manifest( FILE)?": "a corpus",
    r"--data\.columns\.(\w+) null": r'`columns={"\1": None}`',
    r"--data\.columns\.(\w+)( NAME)?": r'`columns={"\1": NAME}`',
    r"--trainer\.accelerator": "`device`",
    r"--model\.(\w+)\.(\w+)": r'`\1={"\2": ...}`',
    r"--(?:model|data|trainer)\.(\w+) (true|false)\b": lambda found: f"`{found[1]}={found[2].title()}`",
    r"--(?:model|data|trainer)\.(\w+) (\d+)\b": r"`\1=\2`",
    r"--(?:model|data|trainer)\.(\w+)": r"`\1`",
    r"--(out|folds|protocol|priors|listening_key|answers)\b": r"`\1`",
}


def _with_keywords(message: str) -> str:
    for option, keyword in _KEYWORDS.items():
        message = re.sub(rf"(?<![^\s(]){option}", keyword, message)  # type: ignore[call-overload]
    return message


@contextmanager
def python_terms() -> Iterator[None]:
    """Messages name the command line's options. Here they name the keywords. Also a decorator."""
    try:
        yield
    except InputError as error:
        error.args = (_with_keywords(str(error)),)
        raise


def warn(message: str) -> None:
    """At the line of the user's program that made the call."""
    frame, level = inspect.currentframe(), 1
    while frame and (frame.f_code.co_filename.startswith(_PACKAGE) or frame.f_globals["__name__"] == "contextlib"):
        frame, level = frame.f_back, level + 1
    warnings.warn(_with_keywords(message), stacklevel=level)


def refuse_unknown(given: Collection[str], known: Collection[str], owner: str) -> None:
    for name in given:
        if name not in known:
            close = "".join(f' Did you mean "{own}"?' for own in get_close_matches(name, known, 1))
            raise InputError(f'{owner} has no setting "{name}".{close} It has: {", ".join(known) or "none"}.')


def plain(value: Any) -> Any:
    """As a YAML file would give it: with paths as text, and NumPy's numbers and tuples as Python's and lists."""
    if isinstance(value, Mapping):
        return {plain(key): plain(own) for key, own in value.items()}
    if isinstance(value, list | tuple | range):
        return list(map(plain, value))
    return os.fspath(value) if isinstance(value, os.PathLike) else getattr(value, "tolist", lambda: value)()


def named_device(device: str | torch.device | None) -> torch.device:
    """By default a GPU, if there is one."""
    try:
        chosen = choose_device() if device is None else torch.device(device)
    except (RuntimeError, TypeError):
        raise InputError(f'`device` is "cpu", "cuda", "cuda:1" and so on, and not {device!r}.') from None
    if chosen.type in ("cuda", "mps") and (chosen.index or 0) >= torch.cuda.device_count() * (chosen.type == "cuda"):
        raise InputError(f'"{chosen}" is not a CUDA GPU that torch can use. Leave out `device`.')
    return chosen
