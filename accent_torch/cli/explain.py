"""`accent-torch explain`."""

from pathlib import Path

from jsonargparse import ArgumentParser, Namespace

from accent_torch.cli.job import Job, any_succeeded
from accent_torch.errors import InputError
from accent_torch.formats.outputs import Outputs
from accent_torch.model.predictions import summarise_notes
from accent_torch.reporting.explanation import claim_pages, explain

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
    model, outputs = job.restore(given.ckpt_path), Outputs(given.out)
    pages = claim_pages(rows, outputs)
    with job.workspace(outputs.folder) as workspace, outputs:
        predictions = explain(model, workspace, rows, [outputs.staging / page for page in pages])
        outputs.succeeded = any_succeeded(outcomes := [(p.row, p.failure) for p in predictions])
    for prediction, page in zip(predictions, pages, strict=True):
        print(f"{prediction.predicted or 'failed'}: {outputs.folder / page}")
    job.close("Explained", outcomes, summarise_notes((p.row, p.note) for p in predictions), None)
