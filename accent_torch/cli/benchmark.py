"""`accent-torch benchmark`."""

import argparse
from pathlib import Path

import yaml
from jsonargparse import ArgumentParser, Namespace

from accent_torch.benchmark.machine import describe_machine, summarise_machine
from accent_torch.benchmark.recipes import has_encoder
from accent_torch.benchmark.stages import STAGES
from accent_torch.benchmark.suite import HEADER, run_suite, table_line
from accent_torch.cli.process import thread_for_each_core
from accent_torch.cli.recipes import recipe_path, shipped_recipes
from accent_torch.data.manifest import read_manifest
from accent_torch.errors import InputError
from accent_torch.extraction.resources import choose_device
from accent_torch.formats.files import as_json, write_file
from accent_torch.formats.outputs import Outputs
from accent_torch.model.base import Model
from accent_torch.model.recipe import Recipe


def add_options(parser: ArgumentParser) -> None:
    parser.epilog = (
        "Without --stages or --config: every stage, and every recipe that needs no pretrained speech encoder."
    )
    add = parser.add_argument
    add("--data.manifest", help="Up to 192 of its rows replace the generated recordings.")
    add("--out", help="The JSON file to write.")
    add("--stages", nargs="+", metavar="STAGE", help=f'"all", or any of: {", ".join(STAGES)}.')
    add("--config", nargs="+", metavar="RECIPE", help=f"YAML files, or any of: {', '.join(shipped_recipes())}.")
    add("--sizes", nargs="+", choices=("small", "large"), default=["small", "large"])
    add("--repeats", type=int, default=5, help="Timed runs after the first; fewer if they take 30 s.")
    add("--trainer.accelerator", choices=("cpu", "gpu"), help="By default the GPU, if there is one.")


def load_recipe(name: str) -> Model:
    """The unfitted model of a shipped recipe or a YAML file."""
    path, parser = recipe_path(name), ArgumentParser(exit_on_error=False)
    parser.add_class_arguments(Recipe, "model")
    try:
        settings = parser.parse_object({"model": yaml.safe_load(path.read_bytes())["model"]})
        return parser.instantiate(settings).model.model()
    except (argparse.ArgumentError, yaml.YAMLError, InputError, KeyError, TypeError, ValueError):
        raise InputError(
            f"{path} does not describe a front end and a head. `accent-torch fit` says what is wrong."
        ) from None


@thread_for_each_core()
def run(given: Namespace) -> None:
    out, manifest = (Path(name) if name else None for name in (given.out, given.data.manifest))
    if given.repeats < 1:
        raise InputError("--repeats must be at least 1.")
    if out and out.is_dir():
        raise InputError(f"{out} is a folder. Give --out a file name, such as {out / 'benchmark.json'}.")
    if out:
        Outputs(out.parent, out.name)
    device = choose_device(given.trainer.accelerator)
    everything = not (given.stages or given.config)
    stages = list(STAGES) if everything or given.stages == ["all"] else given.stages or []
    if unknown := [name for name in stages if name not in STAGES]:
        raise InputError(f'"{unknown[0]}" is not a stage. The stages are: {", ".join(STAGES)}.')
    corpus = read_manifest(manifest) if manifest else None
    recipes = {name: load_recipe(name) for name in (shipped_recipes() if everything else given.config or [])}
    recipes = {name: model for name, model in recipes.items() if not (everything and has_encoder(model))}

    machine, results = describe_machine(device), []
    record = {"machine": machine, "manifest": given.data.manifest}
    print(summarise_machine(machine))
    for result in run_suite(stages, recipes, list(dict.fromkeys(given.sizes)), corpus, device, given.repeats):
        results.append(result)
        if len(results) == 1 or results[-2]["size"] != result["size"]:
            print(f"\n{result['size']}{HEADER[len(result['size']) :]}")
        print(table_line(result), flush=True)
        if out:  # after every line, so that an interrupted run keeps what it measured
            with Outputs(out.parent, out.name) as outputs:
                outputs.succeeded = not all("skipped" in result for result in results)
                write_file(outputs.staging / out.name, as_json(record | {"results": results}))
    if all("skipped" in result for result in results):
        raise InputError("Nothing could be timed.")
    if out:
        print(f"\nWrote {out}")
