"""`accent-torch evaluate`."""

from collections.abc import Callable, Sequence
from typing import Any

from jsonargparse import ArgumentParser, Namespace

from accent_torch.cli.job import Job, beside
from accent_torch.cli.scoring import (
    add_report_options,
    heard_excerpts,
    listeners_answers,
    make_report,
    publish,
    refuse_other_labels,
    report_outputs,
)
from accent_torch.data import splits
from accent_torch.data.manifest import Row
from accent_torch.errors import Failure, InputError
from accent_torch.evaluation.folds import extract_for_folds, score_folds
from accent_torch.evaluation.papers import Variant
from accent_torch.evaluation.study import Study
from accent_torch.extraction.workspace import Extracted
from accent_torch.model.base import Model
from accent_torch.model.predictions import Prediction
from accent_torch.reporting.report import Report

_METHODS = {
    "holdout": "The model was fitted and tuned on other speakers than these test speakers.",
    "kfold": "The speakers were dealt into {} folds, and each fold was scored by a model fitted on the others.",
    "loso": "Each speaker was scored by a model fitted on all the others.",
}
Plan = tuple[splits.Protocol, list[Row], Sequence[splits.Fold], Sequence[Variant]]


def add_options(
    parser: ArgumentParser, usual: str = "holdout if the manifest has a split column, and else kfold"
) -> None:
    parser.add_argument("--protocol", type=splits.Protocol | None, help=f"By default {usual}.")
    parser.add_argument("--folds", type=int, default=5, help="The number of folds of kfold.")
    add_report_options(parser, out_required=True)


def _usual_plan(model: Model, rows: Sequence[Row], protocol: splits.Protocol | None, folds: int, seed: int) -> Plan:
    protocol = protocol or ("holdout" if rows[0].split else "kfold")
    return protocol, *splits.plan(rows, protocol, folds, seed), []


def run(given: Namespace, job: Job, plan: Callable[..., Plan] = _usual_plan) -> None:
    given.out = given.out or "."
    evaluate(given, job, plan)


def evaluate(given: Namespace, job: Job, plan: Callable[..., Plan] = _usual_plan) -> Report:
    """The body of both the command and the Python call."""
    splits.refuse(splits.training_problems(rows := job.read()))
    model, outputs = job.unfitted(), report_outputs(given.out, "config.yaml") if given.out else None
    protocol, rows, folds, variants = plan(model, rows, given.protocol, given.folds, job.seed)
    job.refuse("--folds", protocol == "kfold", f"the protocol is {protocol}, and not kfold")
    for training, _ in folds:
        refuse_other_labels(rows, sorted({rows[i].label for i in training or () if rows[i].split != "validation"}))
    if (trains_encoder := job.trains_encoder()) and (variants or given.listening_key):
        raise InputError("Encoder training goes with neither `paper` nor --listening_key. Use `fit`, and then `test`.")
    if job.epochs:
        from accent_torch.training.encoder import FoldEncoders
        from accent_torch.training.tuning import FineTuning, fold_trainer, refuse_if_untunable  # they import Lightning

        refuse_if_untunable(model)

    def fit(training: Extracted, unseen: Extracted) -> tuple[dict[str, Any], Extracted]:
        if trains_encoder and job.trainer:
            return encoders.fit(fold_trainer(job.trainer), training, unseen)
        chosen = model.fit(training, job.seed)
        if job.epochs and job.trainer:
            chosen |= FineTuning(model, training, job.seed, job.recipe.learning_rate).run(fold_trainer(job.trainer))
        return chosen, unseen

    answers = listeners_answers(given, rows)
    study = Study(model, rows if given.shortcuts else (), variants, heard_excerpts(given), job.seed)
    with job.workspace(beside(outputs)) as workspace:
        study.prepare(workspace, versions := extract_for_folds(model, workspace, rows, folds))
        if trains_encoder:
            encoders = FoldEncoders(model.streams[0], workspace, job.recipe, job.seed, job.optimization)
        scored = score_folds(model, workspace, versions, folds, fit, study.observe)
        notes = {"protocol": protocol, "folds": len(folds), "seed": job.seed}
        cue_folds = folds, "Each was fitted on the model's training speakers, and scored under the same splits."
        report = make_report(job, study, rows, scored, cue_folds, answers, _METHODS[protocol].format(len(folds)), notes)
        ids, notes_of = {prediction.id for prediction in scored.predictions}, versions[0].notes()
        report.unscored = [
            Prediction(row, {}, result if isinstance(result, Failure) else None, notes_of.get(index, ""))
            for index, (row, result) in enumerate(versions[0].outcomes())
            if row.id not in ids
        ]
    publish(job, "test", report, versions[0], outputs, job.config)
    return report
