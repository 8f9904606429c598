"""`accent-torch explain`."""

from pathlib import Path

from jsonargparse import ArgumentParser, Namespace

from accent_torch.cli.job import Job
from accent_torch.errors import InputError
from accent_torch.reporting.explanation import explain, pages_for

_MAX_PAGES = 200


def add_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("media", nargs="*", help="Files and folders. A TextGrid or landmark file of the same name is used.")
    add("--ckpt_path", type=str, required=True, help="A model.ckpt written by `fit`.")
    add("--out", type=str, required=True, help="The folder for NAME.explanation.html and NAME.explanation.TextGrid.")
    add("--transcript", default="", help="What is said, for one recording with no alignment.")
    add("--id", action="append", help="Only the manifest's row with this id. It can be repeated.")


def run(given: Namespace, job: Job) -> None:
    rows, wanted = job.corpus.read(given.media), set(given.id or ())
    if unknown := wanted - {row.id for row in rows}:
        raise InputError(f'No row has the id "{min(unknown)}". The first row\'s is "{rows[0].id}".')
    rows = [
        row._replace(id=row.id if row.manifest else Path(row.path).stem, transcript=given.transcript or row.transcript)
        for row in rows
        if row.id in wanted or not wanted
    ]
    if len(rows) > (1 if given.transcript else _MAX_PAGES):
        most = "one with --transcript" if given.transcript else f"up to {_MAX_PAGES}"
        raise InputError(f"That is {len(rows)} recordings, and `explain` takes {most}. Name fewer, or use --id.")
    if job.rootless.ranks > 1:
        raise InputError("`explain` runs on one device. Leave out --trainer.devices.")
    model, folder = job.restore(given.ckpt_path), job.folder(given.out)
    pages = pages_for(rows, folder)
    with job.workspace(folder) as workspace:
        predictions = explain(model, workspace, rows, pages)
    for prediction, page in zip(predictions, pages, strict=True):
        print(f"{prediction.predicted or 'failed'}: {page}")
    job.close("Explained", [(prediction.row, prediction.failure) for prediction in predictions], [], None)
