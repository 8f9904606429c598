"""`predict` and `extract` in one process, without Lightning, whose import takes longer than a short job does.

Each returns False, having done nothing, if the options or the launcher call for a trainer.
"""

import argparse
import os
from contextlib import nullcontext
from pathlib import Path

from accent_torch.data.manifest import rows_to_process
from accent_torch.errors import InputError

_RESOURCES = {"num_workers": int, "batch_mb": int, "timeout": float, "recogniser": str}


def _launched() -> bool:
    return any(os.environ.get(name, "1") != "1" for name in ("WORLD_SIZE", "SLURM_NTASKS", "OMPI_COMM_WORLD_SIZE"))


def predict(options: list[str]) -> bool:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("media", nargs="*")
    parser.add_argument("--ckpt_path")
    parser.add_argument("--out")
    for name, kind in ({"manifest": str, "store": str, "tier": str} | _RESOURCES).items():
        parser.add_argument(f"--data.{name}", dest=name, type=kind)
    try:
        given, others = parser.parse_known_args(options)
    except argparse.ArgumentError:
        return False
    if others or _launched() or not (given.ckpt_path and given.out) or any(o.endswith("null") for o in options):
        return False

    from accent_torch import load
    from accent_torch.evaluation.aligned import unknown_words
    from accent_torch.evaluation.outputs import close, predictions_file, scratch_store
    from accent_torch.evaluation.results import write_predictions
    from accent_torch.extraction import Resources
    from accent_torch.progress import progress
    from accent_torch.workspace import Workspace

    resources = Resources(**{name: value for name in _RESOURCES if (value := getattr(given, name)) is not None})
    model, rows = load(given.ckpt_path), rows_to_process(given.manifest, given.media, given.tier or "")
    path = predictions_file(given.out, given.manifest)
    with nullcontext(given.store) if given.store else scratch_store(path.parent) as root:
        extracted = model.extract(Workspace(Path(root).absolute(), resources, progress=progress), rows)
        predictions = model.score(extracted)
    write_predictions(path, predictions, model.classes)
    unknown = unknown_words(extracted.rows, model.streams[0].aligner)
    close("Classified", [(prediction.row, prediction.failure) for prediction in predictions], unknown, path)
    return True


def extract(options: list[str]) -> bool:
    if _launched():
        return False

    import jsonargparse
    import torch

    from accent_torch.evaluation.aligned import unknown_words
    from accent_torch.evaluation.outputs import close, store_to_fill, write_failures
    from accent_torch.extraction import Resources
    from accent_torch.fusion import assemble
    from accent_torch.progress import progress
    from accent_torch.workspace import Workspace

    parser = jsonargparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False, print_config=None)
    parser.add_argument("-c", "--config", action="config")
    parser.add_function_arguments(assemble, "model")
    parser.add_class_arguments(Resources, "data", instantiate=False)
    for name in ("out", "data.store", "data.manifest"):
        parser.add_argument(f"--{name}", type=str | None)
    parser.add_argument("--data.tier", type=str, default="")
    parser.add_argument("--data.mouth_only", type=bool, default=False)
    try:
        given = parser.instantiate(parser.parse_args(options))
        model = assemble(**given.model)
    except (argparse.ArgumentError, InputError, ValueError):
        return False  # the trainer's parser knows more options, and explains mistakes
    data = given.data.as_dict()
    manifest, tier, mouth_only, store = map(data.pop, ("manifest", "tier", "mouth_only", "store"))
    resources, rows = Resources(**data), rows_to_process(manifest, (), tier, mouth_only)
    root = store_to_fill(given.out, store)
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    extracted = model.extract(Workspace(root.absolute(), resources, progress=progress), rows, range(len(rows)))
    outcomes, folder = extracted.outcomes(), root / extracted.store.folder.name
    write_failures(folder, outcomes)
    close("Extracted", outcomes, unknown_words(extracted.rows, model.streams[0].aligner), folder)
    return True
