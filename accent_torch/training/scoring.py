"""The commands that score a model and write its report."""

from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from rich.console import Console

from accent_torch.data.files import write_file
from accent_torch.data.manifest import Row
from accent_torch.evaluation import splits
from accent_torch.evaluation.metrics import HEADLINE, measure
from accent_torch.evaluation.report import score_table, write_report
from accent_torch.training.jobs import Jobs
from accent_torch.training.module import global_seed


class Scoring(Jobs):
    def validate(self, ckpt_path: str, out: str | None = None) -> None:
        """Score the validation split, or every row if there is no split column.

        Args:
            ckpt_path: A model.ckpt written by `fit`.
            out: The folder for metrics.json, predictions.csv and report.html.
        """
        self._score_split("validation", ckpt_path, out)

    def test(self, ckpt_path: str, out: str | None = None) -> None:
        """Score the test split, or every row if there is no split column.

        Args:
            ckpt_path: A model.ckpt written by `fit`.
            out: The folder for metrics.json, predictions.csv and report.html.
        """
        self._score_split("test", ckpt_path, out)

    def evaluate(self, out: str, protocol: splits.Protocol | None = None, folds: int = 5) -> None:
        """Fit and score a recipe on different speakers.

        Args:
            out: The folder for metrics.json, predictions.csv and report.html.
            protocol: By default holdout if the manifest has a split column, and kfold if not.
            folds: The number of folds of kfold.
        """
        rows, folder = self.corpus.read(), self._folder(out, "predictions.csv", "config.yaml")
        splits.refuse(splits.training_problems(rows))
        protocol = protocol or ("holdout" if rows[0].split else "kfold")
        rows, plan = splits.plan(rows, protocol, folds, global_seed())
        learnt = {row.label for row in rows if row.split in ("", "train")}
        self._refuse_other_labels(rows, sorted(learnt))
        self.module.prepare = self.module.prepare_to_learn
        with self.corpus.job(rows, plan, folder):
            self.trainer.test(self.module, self.corpus, verbose=False)
        if self.trainer.is_global_zero:
            write_file(folder / "config.yaml", self.config)
        self._report("test", folder, {"protocol": protocol, "seed": global_seed(), "warnings": []})

    def _refuse_other_labels(self, rows: Sequence[Row], classes: Sequence[str]) -> None:
        splits.refuse(
            f'{row.place}: the label "{row.label}" is not among those of the training data ({", ".join(classes)}).'
            for row in rows
            if row.label not in classes
        )

    def _score_split(self, split: str, ckpt_path: str, out: str | None) -> None:
        self._restore(ckpt_path)
        rows, folder = self.corpus.read(), None if out is None else self._folder(out, "predictions.csv")
        splits.refuse(splits.split_problems(rows))
        rows = [rows[index] for index in splits.in_splits(rows, split)]
        splits.refuse(splits.missing_cells(rows, "label"))
        self._refuse_other_labels(rows, self.module.classifier.classes)
        with self.corpus.job(rows, None, folder or Path()):
            run = self.trainer.test if split == "test" else self.trainer.validate
            run(self.module, datamodule=self.corpus, verbose=False)
        warnings = []
        if heard := self.module.classifier.has_heard(row.speaker for row in rows):
            warnings.append(
                f'The model was fitted or tuned on {len(heard)} of these speakers (such as "{heard[0]}"), '
                "so this is not a score on unseen speakers."
            )
        self._report("test" if split == "test" else "val", folder, {"warnings": warnings})

    def _report(self, stage: str, folder: Path | None, notes: dict[str, Any]) -> None:
        predictions, classifier = self.module.collect(), self.module.classifier
        classes = classifier.classes or sorted({row.label for row in self.corpus.rows})
        metrics: dict[str, Any] = measure(predictions, classes) | notes | {"chosen": list(self.module.choices.values())}
        if self.trainer.is_global_zero:
            if folder is not None:
                settings = {"frontend": classifier.frontend.describe(), "head": classifier.head.describe()}
                settings["versions"] = {name: version(name) for name in ("accent-torch", "torch", "av")}
                write_report(
                    folder, predictions, metrics, settings | {k: v for k, v in notes.items() if k != "warnings"}
                )
            if metrics["scored"]:
                Console().print(score_table(metrics))
                for logger in self.trainer.loggers:
                    logger.log_metrics({f"{stage}/{name}": metrics[name] for name in HEADLINE}, step=0)
                    logger.finalize("success")
            for warning in notes["warnings"]:
                print(warning)
        self._close("Scored", [(p.row, p.failure) for p in predictions], folder)
