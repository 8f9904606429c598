"""`accent-torch predict`."""

from pathlib import Path

from jsonargparse import ArgumentParser, Namespace

from accent_torch.alignment.outputs import unknown_words
from accent_torch.cli.job import Job
from accent_torch.errors import InputError
from accent_torch.evaluation.folds import score_folds, without_training
from accent_torch.model.predictions import write_predictions


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("media", nargs="*", help="Files and folders, in place of a manifest.")
    parser.add_argument("--ckpt_path", type=str, required=True, help="A model.ckpt written by `fit`.")
    parser.add_argument("--out", type=str, required=True, help="The CSV file to write.")


def run(given: Namespace, job: Job) -> None:
    model, rows, path = job.restore(given.ckpt_path), job.corpus.read(given.media), Path(given.out)
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give --out a file name, such as {path / 'predictions.csv'}.")
    if path.is_file() and path.stat().st_size:
        with path.open("rb") as file:
            if not file.read(64).removeprefix(b"\xef\xbb\xbf").startswith(b"id,path,status,predicted"):
                raise InputError(f"{path} exists and does not hold predictions. Give --out another name.")
    with job.workspace(job.folder(path.parent, path.name)) as workspace:
        extracted = model.extract(workspace, rows)
        predictions = score_folds(model, workspace, [extracted], without_training(rows)).predictions
    if job.writes:
        write_predictions(path, predictions, model.classes)
    unknown = unknown_words(extracted.rows, model.streams[0].aligner)
    job.close("Classified", [(prediction.row, prediction.failure) for prediction in predictions], unknown, path)
