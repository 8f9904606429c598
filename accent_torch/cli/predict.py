"""`accent-torch predict`."""

from pathlib import Path

from jsonargparse import ArgumentParser, Namespace

from accent_torch.cli.job import Job, any_succeeded, remarks
from accent_torch.errors import InputError
from accent_torch.evaluation.folds import score_folds, without_training
from accent_torch.formats.outputs import Outputs
from accent_torch.model.predictions import write_predictions


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("media", nargs="*", help="Files and folders, in place of a manifest.")
    parser.add_argument("--ckpt_path", type=str, required=True, help="A model.ckpt written by `fit`.")
    parser.add_argument("--out", type=str, required=True, help="The CSV file to write.")


def run(given: Namespace, job: Job) -> None:
    model, rows, path = job.restore(given.ckpt_path), job.corpus.read(given.media), Path(given.out)
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give --out a file name, such as {path / 'predictions.csv'}.")
    outputs = Outputs(path.parent, path.name)
    with job.workspace(outputs.folder) as workspace:
        extracted = model.extract(workspace, rows)
        predictions = score_folds(model, workspace, [extracted], without_training(rows)).predictions
    outcomes = [(prediction.row, prediction.failure) for prediction in predictions]
    if job.writes:
        with outputs:
            outputs.succeeded = any_succeeded(outcomes)
            write_predictions(outputs.staging / path.name, predictions, model.classes)
    job.close(
        "Classified",
        outcomes,
        remarks(extracted, model.streams[0].aligner, ((p.row, p.note) for p in predictions)),
        path,
    )
