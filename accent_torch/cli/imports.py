"""--import: the user's own heads and front ends. Only the user names a module, and never a checkpoint."""

import argparse
import re
import sys
from collections.abc import Iterable, Sequence
from importlib import import_module, invalidate_caches
from pathlib import Path
from typing import Any

from accent_torch.errors import InputError


def with_hint(message: str) -> str:
    """In place of the parser's account of a class that it could not find."""
    if found := re.search(r"class_path '(.+)':\s+No module named|Expected a dot import path string: (.+)", message):
        return f'No class "{found[1] or found[2]}" was found. If it is your own, name its module or file with --import.'
    return message


def add_option(parser: Any) -> None:
    parser.add_argument(
        "--import",
        action="append",
        metavar="MODULE",
        help="A module or a .py file that defines your own head or front end. It can be repeated.",
    )


def import_named(options: Sequence[str]) -> None:
    """Before the other options are parsed, since they may name its classes."""
    add_option(parser := argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False))
    import_modules(vars(parser.parse_known_args(options)[0])["import"] or ())


def import_modules(names: Iterable[str]) -> None:
    for name in names:
        file, top = Path(name).expanduser().absolute(), name.partition(".")[0]
        if is_file := name.endswith(".py"):
            if not file.is_file():
                raise InputError(f"--import {name}: no such file.")
            module, folder = file.stem, file.parent
        else:
            module, folder = name, Path.cwd()
        # The decoder processes take this path too. The folder comes last, so nothing in it hides an installed module.
        if (is_file or Path(f"{top}.py").is_file() or Path(top).is_dir()) and str(folder) not in sys.path:
            sys.path.append(str(folder))
            invalidate_caches()
        try:
            found = import_module(module) if top.isidentifier() or is_file else None
        except ModuleNotFoundError as error:
            if not f"{module}.".startswith(f"{error.name}."):
                raise  # the traceback shows the line of the user's module
            found = None
        if not found:
            raise InputError(f"--import {name}: no such module is installed or in this folder. Give its .py file.")
        if is_file and not file.samefile(getattr(found, "__file__", None) or folder):
            raise InputError(f'--import {name}: Python already has another module called "{module}". Rename the file.')
