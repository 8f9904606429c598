"""`predict` in one process, without Lightning, whose import takes longer than classifying a recording."""

import argparse
import os
from contextlib import nullcontext
from pathlib import Path

from accent_torch.data.manifest import rows_to_process

_RESOURCES = {"num_workers": int, "batch_mb": int, "timeout": float, "recogniser": str}


def predict_alone(options: list[str]) -> bool:
    """Returns False, having done nothing, if the options or the launcher call for a trainer."""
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
    launched = any(os.environ.get(name, "1") != "1" for name in ("WORLD_SIZE", "SLURM_NTASKS", "OMPI_COMM_WORLD_SIZE"))
    if others or launched or not (given.ckpt_path and given.out) or any(o.endswith("null") for o in options):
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
