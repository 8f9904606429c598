"""The shipped recipes, by name."""

from argparse import RawDescriptionHelpFormatter
from collections.abc import Sequence
from importlib import import_module
from importlib.resources import files
from itertools import pairwise
from pathlib import Path
from typing import Any

import yaml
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


def recipe_name(model: Any) -> str:
    """The shipped recipe that is most like the model, or else the model's classes."""
    streams = zip(("", "lips_"), model.streams, strict=False)
    parts = {
        prefix + part: getattr(stream, part).describe() for prefix, stream in streams for part in ("frontend", "head")
    }
    changes = {}
    for name, path in shipped_recipes().items():
        recipe = yaml.safe_load(path.read_bytes())["model"]
        if bool(recipe.pop("encoder_training", None)) != getattr(model.streams[0].frontend, "is_trained", False):
            continue
        if {part: own["class_path"].rpartition(".")[2] for part, own in recipe.items()} == {
            part: own["name"] for part, own in parts.items()
        }:
            usual = {part: _described(own) for part, own in recipe.items()}
            changes[name] = [
                f"{key} {value}"
                for part, own in parts.items()
                for key, value in own.items()
                if usual[part][key] != value
            ]
    if not changes:
        return " and ".join(own["name"] for own in parts.values())
    name = min(changes, key=lambda name: len(changes[name]))
    return name + f" (with {', '.join(changes[name])})" * bool(changes[name])


def _described(settings: dict[str, Any]) -> dict[str, Any]:
    package, _, name = settings["class_path"].rpartition(".")
    return getattr(import_module(package), name)(**settings.get("init_args", {})).describe()
