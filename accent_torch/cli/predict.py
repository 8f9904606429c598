"""`accent-torch predict`."""

from pathlib import Path
from typing import Literal

from jsonargparse import ArgumentParser, Namespace

from accent_torch.cli.job import Job, any_succeeded, remarks
from accent_torch.errors import InputError
from accent_torch.evaluation.folds import score_folds, without_training
from accent_torch.formats.outputs import Outputs
from accent_torch.model.predictions import write_predictions
from accent_torch.model.priors import class_priors, with_priors
from accent_torch.model.speakers import by_speaker


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("media", nargs="*", help="Files and folders, in place of a manifest.")
    parser.add_argument("--ckpt_path", type=str, required=True, help="A model.ckpt written by `fit`.")
    parser.add_argument("--out", type=str, required=True, help="The CSV file to write.")
    parser.add_argument(
        "--by",
        type=Literal["recording", "speaker"],
        default="recording",
        help="What each row is for. A speaker's row joins all of their recordings.",
    )
    parser.add_argument(
        "--priors",
        type=dict[str, float] | None,
        help='A share or a count for each class, as in "{a: 0.8, b: 0.2}". By default they are equal.',
    )


def run(given: Namespace, job: Job) -> None:
    model, rows, path = job.restore(given.ckpt_path), job.corpus.read(given.media), Path(given.out)
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give --out a file name, such as {path / 'predictions.csv'}.")
    outputs, priors = (
        Outputs(path.parent, path.name),
        given.priors is not None and class_priors(given.priors, model.classes),
    )
    if joined := given.by == "speaker":
        by_speaker(rows)  # which refuses a row without one, before any work
    with job.workspace(outputs.folder) as workspace:
        extracted = model.extract(workspace, rows)
        if joined:
            predictions = model.score_speakers(extracted)
        else:
            predictions = score_folds(model, workspace, [extracted], without_training(rows)).predictions
    predictions = with_priors(predictions, priors) if priors else predictions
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
        f"{given.by}s",
    )
