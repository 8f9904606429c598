"""`accent-torch benchmark`."""

import argparse
import json
from pathlib import Path

from accent_torch import usage
from accent_torch.data.files import write_file
from accent_torch.errors import InputError


def run(parser: argparse.ArgumentParser, options: list[str]) -> int:
    parser.epilog = (
        "Without --stages or --config, it times every stage, and every recipe that needs no pretrained speech encoder."
    )
    add = parser.add_argument
    add("--data.manifest", dest="manifest", type=Path, help="up to 192 of its rows replace the generated recordings")
    add("--out", type=Path, help="the JSON file to write")
    add("--stages", nargs="+", metavar="STAGE", help='such as face-mesh, lbp or vocabulary, or "all"')
    add("--config", nargs="+", metavar="RECIPE", help=f"YAML files, or any of: {', '.join(usage.recipes())}")
    add("--sizes", nargs="+", choices=("small", "large"), default=["small", "large"], help="default: both")
    add("--repeats", type=int, default=5, help="timed runs after the first; fewer if they take 30 s (default: 5)")
    add("--trainer.accelerator", dest="accelerator", choices=("cpu", "gpu"), help="default: gpu, if there is one")
    given = parser.parse_args(options)
    if given.repeats < 1:
        raise InputError("--repeats must be at least 1.")
    if given.out:
        _make_room(given.out, given.manifest)

    import torch

    from accent_torch.benchmark.machine import describe_machine, summarise_machine
    from accent_torch.benchmark.recipes import has_encoder, load_recipe
    from accent_torch.benchmark.stages import STAGES
    from accent_torch.benchmark.suite import HEADER, run_suite, table_line
    from accent_torch.data.manifest import read_manifest

    if given.accelerator == "gpu" and not torch.cuda.is_available():
        raise InputError("There is no GPU that torch can use. Leave out --trainer.accelerator.")
    device = torch.device("cuda" if given.accelerator != "cpu" and torch.cuda.is_available() else "cpu")
    everything = not (given.stages or given.config)
    stages = list(STAGES) if everything or given.stages == ["all"] else given.stages or []
    if unknown := [name for name in stages if name not in STAGES]:
        raise InputError(f'"{unknown[0]}" is not a stage. The stages are: {", ".join(STAGES)}.')
    corpus = read_manifest(given.manifest) if given.manifest else None
    recipes = {name: load_recipe(name) for name in (usage.recipes() if everything else given.config or [])}
    recipes = {name: model for name, model in recipes.items() if not (everything and has_encoder(model))}

    machine, results = describe_machine(device), []
    record = {"machine": machine, "manifest": given.manifest and str(given.manifest)}
    print(summarise_machine(machine))
    for result in run_suite(stages, recipes, list(dict.fromkeys(given.sizes)), corpus, device, given.repeats):
        results.append(result)
        if len(results) == 1 or results[-2]["size"] != result["size"]:
            print(f"\n{result['size']}{HEADER[len(result['size']) :]}")
        print(table_line(result), flush=True)
        if given.out:  # after every line, so that an interrupted run keeps what it measured
            write_file(given.out, json.dumps(record | {"results": results}, indent=2) + "\n")
    if all("skipped" in result for result in results):
        raise InputError("Nothing could be timed.")
    if given.out:
        print(f"\nWrote {given.out}")
    return 0


def _make_room(out: Path, manifest: Path | None) -> None:
    if out.is_dir():
        raise InputError(f"{out} is a folder. Give --out a file name, such as {out / 'benchmark.json'}.")
    if manifest and out.resolve() == manifest.resolve():
        raise InputError(f"The results would replace the manifest {manifest}. Give --out another name.")
    out.parent.mkdir(parents=True, exist_ok=True)
