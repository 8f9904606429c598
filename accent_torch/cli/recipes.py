"""The shipped recipes, by name."""

from argparse import RawDescriptionHelpFormatter
from collections.abc import Sequence
from importlib.resources import files
from itertools import pairwise
from pathlib import Path

from jsonargparse import DefaultHelpFormatter

from accent_torch.errors import InputError


class HelpFormatter(DefaultHelpFormatter, RawDescriptionHelpFormatter):
    """It keeps the lines of a list."""


def shipped_recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(Path(str(files("accent_torch.configs"))).glob("*.yaml"))}


def recipe_list() -> str:
    lines = [
        f"  {name:16}{path.read_text().splitlines()[0].removeprefix('# ')}" for name, path in shipped_recipes().items()
    ]
    return "\n".join(["--config takes a YAML file, or one of these recipes:", *lines])


def recipe_path(name: str) -> Path:
    if not (path := (recipes := shipped_recipes()).get(name, Path(name))).is_file():
        raise InputError(f'"{name}" is neither a file nor a recipe. The recipes are: {", ".join(recipes)}.')
    return path


def with_recipe_paths(options: Sequence[str]) -> list[str]:
    options = [part for word in options for part in (word.split("=", 1) if word.startswith("--config=") else [word])]
    return [str(recipe_path(word)) if last in ("--config", "-c") else word for last, word in pairwise(["", *options])]
