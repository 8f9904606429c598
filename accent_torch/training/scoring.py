"""The commands that score a model and write its report."""

import random
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from rich.console import Console

from accent_torch.data.digests import Digests
from accent_torch.data.files import write_file
from accent_torch.data.manifest import Row
from accent_torch.errors import InputError
from accent_torch.evaluation import splits
from accent_torch.evaluation.metrics import HEADLINE
from accent_torch.evaluation.papers import Variant, paper_protocol
from accent_torch.evaluation.shortcuts import Check, check_shortcuts, folds_for_a_fitted_model, why_none
from accent_torch.evaluation.study import Excerpt, Study
from accent_torch.listening.answers import Answer, read_answers
from accent_torch.reporting.page import files_folder
from accent_torch.reporting.report import PAGE, Report, score_table
from accent_torch.training.jobs import Jobs
from accent_torch.training.module import global_seed
from accent_torch.workspace import Extracted, Workspace

_MAX_CUE_TRAINING_ROWS = 2000
_METHODS = {
    "holdout": "The model was fitted and tuned on other speakers than these test speakers.",
    "kfold": "The speakers were dealt into {} folds, and each fold was scored by a model fitted on the others.",
    "loso": "Each speaker was scored by a model fitted on all the others.",
}


class Scoring(Jobs):
    def validate(self, ckpt_path: str, out: str | None = None, shortcuts: bool = True) -> None:
        """Score the validation split, or every row if there is no split column.

        Args:
            ckpt_path: A model.ckpt written by `fit`.
            out: The folder for metrics.json, predictions.csv and report.html.
            shortcuts: Check what duration, the pauses and the recording format score by themselves.
        """
        self._score_split("validation", ckpt_path, out, shortcuts, [])

    def test(
        self,
        ckpt_path: str,
        out: str | None = None,
        shortcuts: bool = True,
        listening_key: str | None = None,
        answers: str | None = None,
    ) -> None:
        """Score the test split, or every row if there is no split column.

        Args:
            ckpt_path: A model.ckpt written by `fit`.
            out: The folder for metrics.json, predictions.csv and report.html.
            shortcuts: Check what duration, the pauses and the recording format score by themselves.
            listening_key: The key that `listen` wrote.
            answers: A file that a listener saved, or a folder of them.
        """
        self._score_split("test", ckpt_path, out, shortcuts, _answers(listening_key, answers))

    def evaluate(
        self,
        out: str,
        protocol: splits.Protocol | None = None,
        folds: int = 5,
        shortcuts: bool = True,
        listening_key: str | None = None,
        answers: str | None = None,
    ) -> None:
        """Fit and score a recipe on different speakers.

        Args:
            out: The folder for metrics.json, predictions.csv and report.html.
            protocol: By default holdout if the manifest has a split column, and kfold if not.
            folds: The number of folds of kfold.
            shortcuts: Check what duration, the pauses and the recording format score by themselves.
            listening_key: The key that `listen` wrote.
            answers: A file that a listener saved, or a folder of them.
        """
        rows = self._rows_to_learn()
        protocol = protocol or ("holdout" if rows[0].split else "kfold")
        rows, plan = splits.plan(rows, protocol, folds, global_seed())
        self._evaluate(protocol, rows, plan, [], out, shortcuts, _answers(listening_key, answers))

    def paper(
        self,
        out: str,
        protocol: splits.Protocol | None = None,
        folds: int = 5,
        baseline: bool = True,
        shortcuts: bool = True,
        listening_key: str | None = None,
        answers: str | None = None,
    ) -> None:
        """Evaluate a paper's recipe, and the systems that the paper sets beside it.

        Args:
            out: The folder for metrics.json, predictions.csv and report.html.
            protocol: By default the paper's: holdout for the visual one, and loso for the audio one.
            folds: The number of folds of kfold.
            baseline: Include the audio paper's HMM baseline, which takes most of the time.
            shortcuts: Check what duration, the pauses and the recording format score by themselves.
            listening_key: The key that `listen` wrote.
            answers: A file that a listener saved, or a folder of them.
        """
        planned = paper_protocol(
            self.module.classifier, self._rows_to_learn(), protocol, folds, global_seed(), baseline
        )
        self._evaluate(*planned, out, shortcuts, _answers(listening_key, answers))

    def _rows_to_learn(self) -> list[Row]:
        splits.refuse(splits.training_problems(rows := self.corpus.read()))
        return rows

    def _report_folder(self, out: str, *names: str) -> Path:
        among_the_tables = f"{files_folder(PAGE)}/{Path(self.corpus.manifest or '').name}"
        return self._folder(out, "predictions.csv", among_the_tables, *names)

    def _evaluate(
        self,
        protocol: str,
        rows: Sequence[Row],
        plan: Sequence[splits.Fold],
        variants: Sequence[Variant],
        out: str,
        shortcuts: bool,
        answers: Sequence[Answer],
    ) -> None:
        folder = self._report_folder(out, "config.yaml")
        for training, _ in plan:
            learnt = {rows[index].label for index in training or () if rows[index].split != "validation"}
            self._refuse_other_labels(rows, sorted(learnt))
        self.module.prepare = self.module.prepare_to_learn
        study = self._study(rows, rows if shortcuts else (), variants, answers)
        with self.corpus.job(rows, plan, folder):
            self.trainer.test(self.module, self.corpus, verbose=False)
            notes = {"protocol": protocol, "folds": len(plan), "seed": global_seed()}
            method = _METHODS[protocol].format(len(plan))
            fitted = plan, "Each was fitted on the model's training speakers, and scored under the same splits."
            report = self._collect(study, rows, fitted, answers, method, notes)
        if self.trainer.is_global_zero:
            write_file(folder / "config.yaml", self.config)
        self._publish("test", report, folder)

    def _refuse_other_labels(self, rows: Sequence[Row], classes: Sequence[str]) -> None:
        splits.refuse(
            f'{row.place}: the label "{row.label}" is not among those of the training data ({", ".join(classes)}).'
            for row in rows
            if row.label not in classes
        )

    def _score_split(
        self, split: str, ckpt_path: str, out: str | None, shortcuts: bool, answers: Sequence[Answer]
    ) -> None:
        self._restore(ckpt_path)
        everything, folder = self.corpus.read(), None if out is None else self._report_folder(out)
        splits.refuse(splits.split_problems(everything))
        rows, classifier = [everything[index] for index in splits.in_splits(everything, split)], self.module.classifier
        splits.refuse(splits.missing_cells(rows, "label"))
        self._refuse_other_labels(rows, classifier.classes)
        training = [row for row in everything if row.split == "train" and row.label in classifier.classes]
        training = random.Random(global_seed()).sample(training, min(len(training), _MAX_CUE_TRAINING_ROWS))
        study = self._study(everything, [*rows, *training] if shortcuts else (), (), answers)
        with self.corpus.job(rows, None, folder or Path()):
            run = self.trainer.test if split == "test" else self.trainer.validate
            run(self.module, datamodule=self.corpus, verbose=False)
            fitted = folds_for_a_fitted_model(study.cues, len(rows), global_seed()) if study.cues else ((), "")
            report = self._collect(study, everything, fitted, answers, f"The model is {ckpt_path}.", {})
        report.settings |= {"checkpoint": ckpt_path, "checkpoint's SHA-256 begins": Digests().of(Path(ckpt_path))}
        if heard := classifier.has_heard(row.speaker for row in rows):
            report.warnings.append(
                f'The model was fitted or tuned on {len(heard)} of these speakers (such as "{heard[0]}"), '
                "so this is not a score on unseen speakers."
            )
        self._publish("test" if split == "test" else "val", report, folder)

    def _study(
        self, rows: Sequence[Row], cue_rows: Sequence[Row], variants: Sequence[Variant], answers: Sequence[Answer]
    ) -> Study:
        """Have the module gather what the report needs."""
        segments, labels = sorted({answer.segment for answer in answers}), {row.id: row.label for row in rows}
        splits.refuse(
            f'{self.corpus.manifest}: no row has the id "{s.recording}" and the label "{s.label}", as the listening '
            "test's key says. Give the manifest that the test was built from."
            for s in segments
            if labels.get(s.recording) != s.label
        )
        excerpts = [Excerpt(s.id, s.recording, s.start, s.end) for s in segments]
        study, extract = Study(self.module.classifier, cue_rows, variants, excerpts), self.module.prepare

        def prepare(workspace: Workspace) -> list[Extracted]:
            study.prepare(workspace, versions := extract(workspace))
            return versions

        self.module.prepare, self.module.observe = prepare, partial(study.observe, seed=global_seed())
        return study

    def _collect(
        self,
        study: Study,
        rows: Sequence[Row],
        fitted: tuple[Sequence[splits.Fold], str],
        answers: Sequence[Answer],
        method: str,
        notes: dict[str, Any],
    ) -> Report:
        """Bring the ranks' results together while the store exists. `fitted` says how the shortcuts are fitted."""
        predictions, check = self.module.collect(), Check([], "It was turned off.")
        if study.cues and self.trainer.is_global_zero:
            found = check_shortcuts(study.cues, fitted[0], predictions)
            check = Check(found, fitted[1] if found or not fitted[0] else why_none(study.cues))
        findings, choices = study.findings(self.module.observations.values()), list(self.module.choices.values())
        manifest = Path(self.corpus.manifest or "")
        settings = {"seed": global_seed(), "manifest": manifest, "device": self.trainer.strategy.root_device.type}
        if manifest.is_file():
            settings["manifest's SHA-256 begins"] = Digests().of(manifest)
        return Report(
            study.model, rows, predictions, choices, findings, check, answers, method, notes, settings, self.config
        )

    def _publish(self, stage: str, report: Report, folder: Path | None) -> None:
        if self.trainer.is_global_zero:
            if folder is not None:
                report.write(folder)
            if (metrics := report.metrics)["scored"]:
                Console().print(score_table(metrics))
                for logger in self.trainer.loggers:
                    logger.log_metrics({f"{stage}/{name}": metrics[name] for name in HEADLINE}, step=0)
                    logger.finalize("success")
            for warning in metrics["warnings"]:
                print(warning)
        self._close("Scored", [(p.row, p.failure) for p in report.predictions], folder)


def _answers(key: str | None, answers: str | None) -> list[Answer]:
    if bool(key) != bool(answers):
        raise InputError("Give both --listening_key, the file that `listen` wrote, and the listeners' --answers.")
    return read_answers(Path(answers), Path(key)) if key and answers else []
