"""A job from a Python call's keywords. Unlike a command's, it leaves the process as it found it."""

import argparse
import inspect
import os
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml
from jsonargparse import ArgumentParser, Namespace

from accent_torch.cli.job import Job
from accent_torch.cli.recipes import recipe_path
from accent_torch.errors import InputError
from accent_torch.estimators.configurable import Configurable, settings_of
from accent_torch.extraction.progress import progress
from accent_torch.extraction.resources import Corpus
from accent_torch.formats.files import read_text
from accent_torch.model.calls import DATA_KEYWORDS, named_device, plain, refuse_unknown, warn
from accent_torch.model.python_workspace import PythonWorkspace
from accent_torch.model.recipe import OPTIMIZATION, Recipe, cause_of
from accent_torch.ops.memory import limited_to
from accent_torch.ops.precision import named_dtype

_MODEL = [field.name for field in fields(Recipe)]
_PARTS = ["frontend", "head", "aligner", "lips_frontend", "lips_head"]
_TRAINER = ["precision", "max_epochs"]
_COMMAND_ONLY = ["devices", "num_nodes", "callbacks", "logger", "plugins", "profiler", "max_time"]
_GENERAL = ["seed", "device", "sample_rate", "verbose"]


@dataclass
class PythonJob(Job):
    verbose: bool = False

    def say(self, text: Any) -> None:
        if self.verbose:
            super().say(text)

    def warn(self, text: str) -> None:
        warn(text)


@contextmanager
def python_job(
    recipe: str | Path | None, inputs: Any, settings: Mapping[str, Any], typed: Sequence[str] = ()
) -> Iterator[Job]:
    """`typed` are the command's own options that the caller gave."""
    settings = {name: value for name, value in settings.items() if value is not None}
    config = {} if recipe is None else _read(recipe)
    seed, trainer = plain(settings.get("seed", config.get("seed_everything", 0))), config.get("trainer") or {}
    trainer |= {name: plain(settings[name]) for name in _TRAINER if name in settings}
    for name, value in (("seed", seed), ("max_epochs", epochs := trainer.get("max_epochs") or 0)):
        if not (isinstance(value, int) and 0 <= value < 1 << 32):
            raise InputError(f"`{name}` is a whole number from 0, and not {value!r}.")
    if unused := [name for name in _COMMAND_ONLY if trainer.get(name) not in (None, False, [], -1, 1, "1", "auto")]:
        warn(f"{recipe}: only the command line uses the trainer's {' and '.join(unused)}.")
    device = named_device(settings.get("device", "cpu" if trainer.get("accelerator") == "cpu" else None))
    with ExitStack() as stack:
        stack.enter_context(_seeded(seed, device))
        parts, corpus = _instantiated(config, settings)
        if isinstance(inputs, str | os.PathLike) and "sample_rate" not in settings:
            corpus.manifest, inputs = os.fspath(inputs), None
        workspace = PythonWorkspace(Path(), corpus, precision=named_dtype(trainer.get("precision")))
        if verbose := bool(settings.get("verbose")):
            workspace.progress = progress
        job = PythonJob(corpus, device, workspace, parts, seed, None, _saved(seed, trainer, parts, corpus))
        job.optimization = {name: config[name] for name in OPTIMIZATION if config.get(name)}
        job.config += yaml.safe_dump(job.optimization) if job.optimization else ""
        job.inputs, job.sample_rate, job.verbose = inputs, settings.get("sample_rate"), verbose
        names = [
            *filter(settings.__contains__, _MODEL),
            *(f"{name}.{own}" for name in ("augmentation", "encoder_training") for own in settings.get(name, ())),
        ]
        job.typed = [*typed, *(f"--model.{name}" for name in names)]
        if epochs:
            from accent_torch.training.command_line import quiet_trainer

            job.trainer = stack.enter_context(quiet_trainer(device, trainer, workspace))
        job.refuse_idle_tuning()
        with limited_to(corpus.batch_mb):
            yield job


def own_options(add_options: Callable[[ArgumentParser], None], out: str | Path | None, **keywords: Any) -> Namespace:
    """A command's own options, checked and with their defaults. In Python, `out` may be left out."""
    add_options(parser := ArgumentParser(exit_on_error=False))
    try:
        given = {name: plain(value) for name, value in keywords.items() if value is not None}
        return parser.parse_object(given | {"out": plain(out) or ""})
    except argparse.ArgumentError as error:
        raise InputError(cause_of(error)) from None


def _read(recipe: str | Path) -> dict[str, Any]:
    if not isinstance(recipe, str | Path):
        raise InputError('The first argument is the recipe: a name such as "phonetic", or a YAML file.')
    try:
        config = dict(yaml.safe_load(read_text(path := recipe_path(str(recipe)))))
    except (yaml.YAMLError, TypeError, ValueError):
        raise InputError(f"{recipe}: not a recipe's YAML file. The recipe comes first, and then the corpus.") from None
    refuse_unknown(config, ["model", "data", "trainer", "seed_everything", *OPTIMIZATION], str(path))
    return config


def _instantiated(config: Mapping[str, Any], settings: Mapping[str, Any]) -> tuple[Recipe, Corpus]:
    """Through the command line's parser, which checks the types. The caller's own objects are copied."""
    parser = ArgumentParser(exit_on_error=False)
    parser.add_class_arguments(Recipe, "model", instantiate=False)
    parser.add_class_arguments(Corpus, "data")
    own = {name: deepcopy(part) for name in _PARTS if isinstance(part := settings.get(name), Configurable)}
    model = {name: value for name, value in (config.get("model") or {}).items() if name not in own}
    data = (config.get("data") or {}) | {name: plain(settings[name]) for name in DATA_KEYWORDS if name in settings}
    try:
        given = parser.parse_object({"model": model, "data": data | {"manifest": None}})
        _refuse_misplaced(settings, given.model)
        for name in (name for name in _MODEL if name in settings and name not in own):
            given = parser.parse_object({"model": {name: _changed(name, settings[name], given.model)}}, given)
        made = parser.instantiate(given)
    except (argparse.ArgumentError, ValueError) as error:
        raise InputError(cause_of(error)) from None
    return Recipe(**vars(made.model) | own), made.data


def _names_in(part: Any) -> list[str]:
    return list(part.as_dict().get("init_args") or ())


def _refuse_misplaced(settings: Mapping[str, Any], model: Any) -> None:
    known = [*_GENERAL, *_TRAINER, *_MODEL, *DATA_KEYWORDS]
    for name in settings.keys() - known:
        for part in (part for part in _PARTS if model[part] and name in _names_in(model[part])):
            raise InputError(f'"{name}" is a setting of the {part}. Give --model.{part}.{name}.')
    refuse_unknown(settings, known, "This call")


def _changed(name: str, value: Any, model: Any) -> Any:
    if name not in _PARTS:
        return plain(value)
    if not isinstance(value, Mapping):
        hint = f", such as {value.__name__}()" if inspect.isclass(value) else ""
        raise InputError(f"--model.{name} is a dict of settings, or an object of your own{hint}.")
    if model[name]:
        refuse_unknown(value, _names_in(model[name]), f"The recipe's {name}")
    elif name != "aligner":
        raise InputError(f"The recipe has no {name}, so --model.{name} cannot change its settings. Give an object.")
    return {"init_args": plain(value)}


def _saved(seed: int, trainer: Mapping[str, Any], recipe: Recipe, corpus: Corpus) -> str:
    """Every setting, as a file for --config."""
    without_parts: dict[str, Any] = dict.fromkeys(_PARTS)
    model = {
        name: {"class_path": f"{type(part).__module__}.{type(part).__name__}", "init_args": settings_of(part)}
        for name in _PARTS
        if isinstance(part := getattr(recipe, name), Configurable)
    } | asdict(replace(recipe, **without_parts), dict_factory=_filled)
    config = {"seed_everything": seed, "trainer": trainer, "model": model, "data": asdict(corpus)}
    return yaml.safe_dump(plain(config), sort_keys=False, allow_unicode=True)


def _filled(items: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    return {name: value for name, value in items if value is not None}


@contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    """The generators as a command sets them, for a user's own code, and afterwards as they were."""
    generators = [torch.default_generator]
    if device.type == "cuda":
        index = torch.empty(0, device=device).device.index  # the first tensor there makes the GPUs' generators
        generators += getattr(torch.cuda, "default_generators", ())[index : index + 1]
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        random.seed(seed)
        np.random.seed(seed)
        for generator in generators:
            stack.callback(generator.set_state, generator.get_state())
            generator.manual_seed(seed)
        yield
