"""`accent-torch test`."""

import re
from collections.abc import Sequence
from pathlib import Path

from jsonargparse import ArgumentParser, Namespace

from accent_torch.cli.job import Job
from accent_torch.cli.scoring import (
    add_report_options,
    heard_excerpts,
    listeners_answers,
    make_report,
    publish,
    report_outputs,
)
from accent_torch.data import splits
from accent_torch.data.manifest import Row
from accent_torch.errors import InputError
from accent_torch.evaluation.folds import score_folds, without_training
from accent_torch.evaluation.shortcuts import folds_for_a_fitted_model
from accent_torch.evaluation.study import Observation, Study
from accent_torch.extraction.workspace import Extracted
from accent_torch.store.digests import Digests


def add_options(parser: ArgumentParser, listeners: bool = True) -> None:
    parser.add_argument("--ckpt_path", type=str, required=True, help="A model.ckpt written by `fit`.")
    add_report_options(parser, out_required=False, listeners=listeners)


def _refuse_misspelt(rows: Sequence[Row], classes: Sequence[str]) -> None:
    """Any other label is taken for an accent that the model lacks."""

    def plain(label: str) -> str:
        return re.sub(r"[\s_-]", "", label).casefold()

    spellings = {plain(label): label for label in classes}
    splits.refuse(
        f'{row.place}: the model spells the label "{row.label}" as "{spellings[plain(row.label)]}". Spell them alike.'
        for row in rows
        if row.label not in classes and plain(row.label) in spellings
    )


def run(given: Namespace, job: Job, split: str = "test") -> None:
    model, everything = job.restore(given.ckpt_path), job.corpus.read()
    outputs, answers = report_outputs(given.out) if given.out else None, listeners_answers(given, everything)
    splits.refuse(splits.split_problems(everything))
    rows = [everything[index] for index in splits.in_splits(everything, split)]
    splits.refuse(splits.missing_cells(rows, "label"))
    _refuse_misspelt(rows, model.classes)
    known = [row for row in rows if row.label in model.classes]
    training = [row for row in everything if row.split == "train" and row.label in model.classes]
    study = Study(model, [*known, *training] if given.shortcuts and known else (), (), heard_excerpts(given), job.seed)
    with job.workspace(Path(given.out or ".")) as workspace:
        versions = [model.extract(workspace, rows)]
        if learnt := model.has_learnt(versions[0], or_tuned=split == "test"):
            raise InputError(
                f"{rows[learnt[0]].place}: the model was fitted or tuned on this recording, in whole or in part"
                + f", and on {len(learnt) - 1} more of these" * (len(learnt) > 1)
                + ", so the score would not be one on unseen speech. Remove those rows, or use `predict`."
            )
        study.prepare(workspace, versions)

        def observe(training: Extracted | None, part: Extracted) -> Observation:
            return study.observe(
                training, part.take(at for at, row in enumerate(part.rows) if row.label in model.classes)
            )

        scored = score_folds(model, workspace, versions, without_training(rows), observe=observe)
        cue_folds = folds_for_a_fitted_model(study.cues, len(known), job.seed) if study.cues else ((), "")
        report = make_report(job, study, everything, scored, cue_folds, answers, f"The model is {given.ckpt_path}.", {})
    report.settings |= {
        "checkpoint": given.ckpt_path,
        "checkpoint's SHA-256 begins": Digests().of(Path(given.ckpt_path)),
    }
    if heard := model.has_heard(row.speaker for row in rows):
        report.warnings.append(
            f'The model was fitted or tuned on {len(heard)} of these speakers (such as "{heard[0]}"), '
            "so this is not a score on unseen speakers."
        )
    publish(job, "test" if split == "test" else "val", report, versions[0], outputs)
