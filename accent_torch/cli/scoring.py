"""What the commands that write a report have in common."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jsonargparse import ArgumentParser, Namespace
from rich.console import Console

from accent_torch.cli.job import Job
from accent_torch.data import splits
from accent_torch.data.manifest import Row
from accent_torch.errors import InputError
from accent_torch.evaluation.folds import Scored
from accent_torch.evaluation.metrics import HEADLINE
from accent_torch.evaluation.shortcuts import Check, check_shortcuts, why_none
from accent_torch.evaluation.study import Excerpt, Study
from accent_torch.listening.answers import Answer, read_answers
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


def report_folder(job: Job, out: str, *names: str) -> Path:
    among_the_tables = f"{files_folder(PAGE)}/{Path(job.corpus.manifest or '').name}"
    return job.folder(out, "predictions.csv", among_the_tables, *names)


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


def heard_excerpts(answers: Sequence[Answer]) -> list[Excerpt]:
    return [Excerpt(s.id, s.recording, s.start, s.end) for s in sorted({answer.segment for answer in answers})]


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
    check, manifest = Check([], "It was turned off."), Path(job.corpus.manifest or "")
    if study.cues and job.writes:
        found = check_shortcuts(study.cues, cue_folds[0], scored.predictions)
        check = Check(found, cue_folds[1] if found or not cue_folds[0] else why_none(study.cues))
    settings = {"seed": job.seed, "manifest": manifest, "device": job.device.type}
    if manifest.is_file():
        settings["manifest's SHA-256 begins"] = Digests().of(manifest)
    results = scored.predictions, scored.choices, study.findings(scored.observations)
    return Report(study.model, rows, *results, check, answers, method, notes, settings, job.config)


def publish(job: Job, stage: str, report: Report, unknown: Sequence[str], folder: Path | None) -> None:
    if job.writes:
        if folder is not None:
            report.write(folder)
        if (metrics := report.metrics)["scored"]:
            Console().print(score_table(metrics))
            for logger in job.trainer.loggers if job.trainer else ():
                logger.log_metrics({f"{stage}/{name}": metrics[name] for name in HEADLINE}, step=0)
                logger.finalize("success")
        for warning in metrics["warnings"]:
            print(warning)
    job.close("Scored", [(p.row, p.failure) for p in report.predictions], unknown, folder)
