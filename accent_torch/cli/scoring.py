"""What the commands that write a report have in common."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jsonargparse import ArgumentParser, Namespace

from accent_torch.cli.job import Job, any_succeeded, remarks
from accent_torch.cli.recipes import recipe_name
from accent_torch.data import splits
from accent_torch.data.manifest import Row
from accent_torch.errors import InputError
from accent_torch.evaluation.folds import Scored
from accent_torch.evaluation.metrics import HEADLINE
from accent_torch.evaluation.shortcuts import Check, check_shortcuts, why_none
from accent_torch.evaluation.study import Excerpt, Study
from accent_torch.extraction.workspace import Extracted
from accent_torch.formats.files import write_file
from accent_torch.formats.outputs import Outputs
from accent_torch.listening.answers import Answer, read_answers, read_key
from accent_torch.reporting.page import files_folder
from accent_torch.reporting.report import PAGE, Report, score_table
from accent_torch.store.digests import Digests


def add_report_options(parser: ArgumentParser, out_required: bool, listeners: bool = True) -> None:
    add = parser.add_argument
    add(
        "--out",
        type=str if out_required else str | None,
        required=out_required,
        help="The folder for metrics.json, predictions.csv and report.html.",
    )
    add("--shortcuts", type=bool, default=True, help="Check what duration, the pauses and the format score alone.")
    if listeners:
        add("--listening_key", type=str | None, help="The key that `listen` wrote.")
        add("--answers", type=str | None, help="A file that a listener saved, or a folder of them.")


def report_outputs(out: str, *names: str) -> Outputs:
    return Outputs(out, "predictions.csv", "metrics.json", PAGE, f"{files_folder(PAGE)}/", *names)


def refuse_other_labels(rows: Sequence[Row], classes: Sequence[str]) -> None:
    splits.refuse(
        f'{row.place}: the label "{row.label}" is not among those of the training data ({", ".join(classes)}).'
        for row in rows
        if row.label not in classes
    )


def listeners_answers(given: Namespace, rows: Sequence[Row]) -> list[Answer]:
    key, files = given.get("listening_key"), given.get("answers")
    if bool(key) != bool(files):
        raise InputError("Give both --listening_key, the file that `listen` wrote, and the listeners' --answers.")
    answers, labels = read_answers(Path(files), Path(key)) if key else [], {row.id: row.label for row in rows}
    splits.refuse(
        f'{rows[0].manifest}: no row has the id "{s.recording}" and the label "{s.label}", as the listening '
        "test's key says. Give the manifest that the test was built from."
        for s in sorted({answer.segment for answer in answers})
        if labels.get(s.recording) != s.label
    )
    return answers


def heard_excerpts(given: Namespace) -> list[Excerpt]:
    key = read_key(Path(given.listening_key)) if given.get("listening_key") else {}
    return [Excerpt(s.id, s.recording, s.start, s.end) for s in sorted(key.values())]


def make_report(
    job: Job,
    study: Study,
    rows: Sequence[Row],
    scored: Scored,
    cue_folds: tuple[Sequence[splits.Fold], str],
    answers: Sequence[Answer],
    method: str,
    notes: dict[str, Any],
) -> Report:
    """While the store exists. `cue_folds` says how the shortcuts are fitted."""
    check, manifest = (
        Check([], "It was turned off."),
        Path(job.corpus.manifest or rows[0].manifest or "a corpus in memory"),
    )
    if study.cues and job.writes:
        with job.rootless.progress("Checking for shortcuts", 1) as advance:
            found = check_shortcuts(study.cues, cue_folds[0], scored.predictions)
            advance()
        check = Check(found, cue_folds[1] if found or not cue_folds[0] else why_none(study.cues))
    settings = {"recipe": recipe_name(study.model), "seed": job.seed, "manifest": manifest, "device": job.device.type}
    if manifest.is_file():
        settings["manifest's SHA-256 begins"] = Digests().of(manifest)
    results = scored.predictions, scored.choices, study.findings(scored.observations)
    return Report(study.model, rows, *results, check, answers, method, notes, settings, job.config)


def publish(
    job: Job, stage: str, report: Report, extracted: Extracted, outputs: Outputs | None, config: str = ""
) -> None:
    outcomes = [(prediction.row, prediction.failure) for prediction in report.predictions]
    if job.writes:
        if outputs:
            with outputs:
                outputs.succeeded = any_succeeded(outcomes)
                report.write(outputs.staging)
                if config:
                    write_file(outputs.staging / "config.yaml", config)
        if (metrics := report.metrics)["scored"]:
            job.say(score_table(metrics))
            for logger in job.trainer.loggers if job.trainer else ():
                logger.log_metrics(
                    {f"{stage}/{name}": metrics[name] for name in HEADLINE if metrics[name] is not None}, step=0
                )
                logger.finalize("success")
        for warning in metrics["warnings"]:
            job.warn(warning)
        if report.unscored:
            job.sum_up("Fitted and tuned on", [(p.row, p.failure) for p in report.unscored])
    notes = [(p.row, p.note) for p in (*report.predictions, *report.unscored)]
    job.close(
        "Scored",
        outcomes,
        remarks(extracted, report.model.streams[0].aligner, notes),
        outputs.folder if outputs else None,
    )
