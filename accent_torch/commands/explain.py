"""`accent-torch explain`."""

import argparse
import tempfile
from pathlib import Path

import accent_torch
from accent_torch.errors import InputError

_MAX_PAGES = 200


def run(parser: argparse.ArgumentParser, options: list[str]) -> int:
    add = parser.add_argument
    add("media", nargs="*", help="files and folders; a TextGrid or landmark file of the same name is used")
    add("--ckpt_path", type=Path, required=True, help="a model.ckpt written by `fit`")
    add("--out", type=Path, required=True, help="the folder for NAME.explanation.html and NAME.explanation.TextGrid")
    add("--transcript", default="", help="what is said, for one recording with no alignment")
    add("--data.manifest", dest="manifest", type=Path, help="in place of media files")
    add("--id", action="append", default=[], help="only the manifest's row with this id; it can be repeated")
    add("--data.store", dest="store", type=Path, help="use and add to this feature store")
    add("--data.tier", dest="tier", default="", help="the TextGrid tier that holds the phones")
    add("--data.mouth_only", dest="mouth_only", choices=("true", "false"), help="the videos show only the mouth")
    add("--data.recogniser", dest="recogniser", help="transcribes recordings with no alignment or transcript")
    add("--trainer.accelerator", dest="accelerator", choices=("cpu", "gpu"), help="default: gpu, if there is one")
    parsed = parser.parse_intermixed_args(options)

    from accent_torch.data.manifest import read_manifest, rows_from_paths
    from accent_torch.evaluation.results import summarise

    if bool(parsed.media) == bool(parsed.manifest):
        raise InputError("Give media files or --data.manifest FILE, but not both.")
    rows = read_manifest(parsed.manifest) if parsed.manifest else rows_from_paths(parsed.media)
    if unknown := set(parsed.id) - {row.id for row in rows}:
        raise InputError(f'No row has the id "{min(unknown)}". The first row\'s is "{rows[0].id}".')
    rows = [
        row._replace(
            id=row.id if parsed.manifest else Path(row.path).stem,
            transcript=parsed.transcript or row.transcript,
            tier=row.tier or parsed.tier,
            mouth_only=parsed.mouth_only == "true",
        )
        for row in rows
        if row.id in parsed.id or not parsed.id
    ]
    if len(rows) > (1 if parsed.transcript else _MAX_PAGES):
        most = "one with --transcript" if parsed.transcript else f"up to {_MAX_PAGES}"
        raise InputError(f"That is {len(rows)} recordings, and `explain` takes {most}. Name fewer, or use --id.")
    if parsed.out.is_file():
        raise InputError(f"{parsed.out} is a file. Give --out a folder.")

    import torch

    from accent_torch.extraction import Resources
    from accent_torch.reporting.explanation import explain, pages_for
    from accent_torch.workspace import Workspace

    if parsed.accelerator == "gpu" and not torch.cuda.is_available():
        raise InputError("There is no GPU. Leave out --trainer.accelerator.")
    pages = pages_for(rows, parsed.out)
    model = accent_torch.load(parsed.ckpt_path, "cpu" if parsed.accelerator == "cpu" else None)
    resources = Resources(recogniser=parsed.recogniser or Resources.recogniser)
    with tempfile.TemporaryDirectory() as scratch:
        predictions = explain(model, Workspace((parsed.store or Path(scratch)).absolute(), resources), rows, pages)
    for prediction, page in zip(predictions, pages, strict=True):
        print(f"{prediction.predicted or 'failed'}: {page}")
    print(summarise("Explained", [(prediction.row, prediction.failure) for prediction in predictions]))
    if all(prediction.failure for prediction in predictions):
        raise InputError("No recording succeeded.")
    return 0
