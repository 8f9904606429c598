"""`accent-torch extract`."""

from pathlib import Path

from jsonargparse import ArgumentParser, Namespace

from accent_torch.cli.job import Job, remarks
from accent_torch.errors import Failure, InputError
from accent_torch.formats.files import write_csv


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--out", type=str | None, help="The store's folder.")


def run(given: Namespace, job: Job) -> None:
    model, rows, store = job.unfitted(), job.read(), job.corpus.store
    if given.out and store and Path(given.out).resolve() != Path(store).resolve():
        raise InputError("--out and --data.store name different stores. Give one of them.")
    if not (named := given.out or store):
        raise InputError("Give --out STORE.")
    job.corpus.store = named
    if (root := Path(named)).is_file():
        raise InputError(f"{root} is a file. Give --out a folder.")
    with job.workspace(None) as workspace:
        extracted = model.extract(workspace, rows, range(len(rows)))
    outcomes, folder = extracted.outcomes(), root / extracted.store.folder.name
    if job.writes:
        failed = ([row.id, row.path, r.reason, r.detail] for row, r in outcomes if isinstance(r, Failure))
        write_csv(folder / "failed.csv", ["id", "path", "reason", "detail"], failed)
    job.close("Extracted", outcomes, remarks(extracted, model.streams[0].aligner), folder)
