"""The commands that run through a Lightning trainer. A method's arguments are its command's options."""

import json
from collections.abc import Sequence
from pathlib import Path

from lightning.pytorch import Trainer

from accent_torch import alignment
from accent_torch.checkpoint import read_aligner, read_checkpoint, refuse_unless_resumable, write_checkpoint
from accent_torch.data.files import write_file
from accent_torch.data.manifest import Row
from accent_torch.errors import Failure, InputError
from accent_torch.evaluation import splits
from accent_torch.evaluation.aligned import TABLE, refuse_to_overwrite, textgrid_names, unknown_words, write_alignments
from accent_torch.evaluation.outputs import close, output_folder, predictions_file, store_to_fill, write_failures
from accent_torch.evaluation.results import write_predictions
from accent_torch.training.corpus import Corpus
from accent_torch.training.module import AccentModule
from accent_torch.training.tuning import refuse_if_untunable
from accent_torch.workspace import Extracted, Workspace


class Jobs:
    def __init__(self, trainer: Trainer, module: AccentModule, corpus: Corpus, config: str = "") -> None:
        self.trainer, self.module, self.corpus, self.config = trainer, module, corpus, config

    def fit(self, out: str, ckpt_path: str | None = None) -> None:
        """Fit a recipe.

        Args:
            out: The folder for model.ckpt.
            ckpt_path: The checkpoints/last.ckpt of a fine-tuning run, to resume it.
        """
        epochs = self.trainer.max_epochs
        if ckpt_path:
            refuse_unless_resumable(Path(ckpt_path))
            if not epochs:
                raise InputError("To resume, also give --trainer.max_epochs.")
        if epochs:
            refuse_if_untunable(self.module.classifier)
        rows, folder = self.corpus.read(), self._folder(out, "fit.json", "config.yaml")
        splits.refuse(splits.split_problems(rows))
        rows = [rows[index] for index in splits.in_splits(rows, "train", "validation")]
        splits.refuse(splits.training_problems(rows))
        self.module.prepare = self.module.prepare_to_learn
        with self.corpus.job(rows, [], folder):
            self.trainer.fit_loop.max_epochs = 0
            self.trainer.fit(self.module, self.corpus)
            if epochs:
                self._fine_tune(epochs, ckpt_path)
        outcomes = self.module.extracted[0].outcomes()
        if self.trainer.is_global_zero:
            write_checkpoint(folder / "model.ckpt", self.module.classifier)
            failed = {row.id: str(result) for row, result in outcomes if isinstance(result, Failure)}
            record = {"chosen": self.module.choices[0], "failed": failed, "unknown_words": self._unknown_words()}
            write_file(folder / "fit.json", json.dumps(record, indent=2, ensure_ascii=False) + "\n")
            write_file(folder / "config.yaml", self.config)
        self._close("Fitted on", outcomes, folder / "model.ckpt")

    def _fine_tune(self, epochs: int, ckpt_path: str | None) -> None:
        self.trainer.fit_loop.max_epochs = epochs
        self.module.to(self.trainer.strategy.root_device)  # a trainer leaves it on the CPU
        self.module.choices[0] |= self.module.fine_tuning(self.module.extracted[0]).run(self.trainer, ckpt_path)
        result = self.module.choices[0]["fine_tuning"]
        if self.trainer.is_global_zero:
            losses = "from {solved:.4f} to {best:.4f}".format(**result["validation_loss"])
            print(
                f"Fine-tuning took the validation loss {losses}, at epoch {result['best_epoch']}."
                if result["best_epoch"]
                else "Fine-tuning did not lower the validation loss, so the solved model is kept."
            )

    def predict(self, ckpt_path: str, out: str, media: Sequence[str] = ()) -> None:
        """Classify recordings.

        Args:
            ckpt_path: A model.ckpt written by `fit`.
            out: The CSV file to write.
            media: Files and folders, in place of a manifest.
        """
        self._restore(ckpt_path)
        rows, path = self.corpus.read(media), predictions_file(out, self.corpus.manifest)
        with self.corpus.job(rows, None, path.parent):
            self.trainer.predict(self.module, self.corpus, return_predictions=False)
        predictions = self.module.collect()
        if self.trainer.is_global_zero:
            write_predictions(path, predictions, self.module.classifier.classes)
        self._close("Classified", [(p.row, p.failure) for p in predictions], path)

    def extract(self, out: str | None = None) -> None:
        """Fill a feature store. A second run continues where the first stopped.

        Args:
            out: The store's folder.
        """
        rows, store = self.corpus.read(), store_to_fill(out, self.corpus.store)
        self.corpus.store = str(store)
        self.module.prepare = lambda workspace: [self.module.classifier.extract(workspace, rows, range(len(rows)))]
        with self.corpus.job(rows, [], store):
            extracted = self._only_prepare()
        outcomes, folder = extracted.outcomes(), store / extracted.store.folder.name
        if self.trainer.is_global_zero:
            write_failures(folder, outcomes)
        self._close("Extracted", outcomes, folder)

    def align(self, out: str, ckpt_path: str | None = None, media: Sequence[str] = ()) -> None:
        """Write a TextGrid for each recording, from its transcript. An `alignment` column is not read.

        Args:
            out: The folder for the TextGrids, alignments.csv and aligner.ckpt.
            ckpt_path: An aligner.ckpt or a model.ckpt. Without it, an aligner is trained on this corpus.
            media: Files and folders, in place of a manifest.
        """
        rows, folder = [row._replace(alignment="") for row in self.corpus.read(media)], self._folder(out, TABLE)
        refuse_to_overwrite(folder, names := textgrid_names(rows))
        aligner = self.module.aligner = read_aligner(Path(ckpt_path)) if ckpt_path else self.module.aligner

        def prepare(workspace: Workspace) -> list[Extracted]:
            transcribed = alignment.transcribe(workspace, aligner, rows)
            if not ckpt_path:
                alignment.train_aligner(workspace, aligner, transcribed)
            return [alignment.align(workspace, aligner, transcribed)]

        self.module.prepare = prepare
        with self.corpus.job(rows, [], folder):
            aligned = self._only_prepare()
            if self.trainer.is_global_zero:
                write_alignments(folder, aligned, names, aligner.dictionary)
                if aligner.fitted and not ckpt_path:
                    write_checkpoint(folder / "aligner.ckpt", aligner)
        self._close("Aligned", aligned.outcomes(), folder)

    def _only_prepare(self) -> Extracted:
        """Run the module's setup on every rank, with no steps after it."""
        if self.trainer.progress_bar_callback:
            self.trainer.progress_bar_callback.disable()
        self.trainer.predict(self.module, self.corpus, return_predictions=False)
        return self.module.extracted[0]

    def _unknown_words(self) -> list[str]:
        return unknown_words(self.module.extracted[0].rows, self.module.aligner)

    def _folder(self, out: str, *names: str) -> Path:
        return output_folder(out, self.corpus.manifest, *names)

    def _restore(self, ckpt_path: str) -> None:
        given, restored = self.module.recipe, read_checkpoint(Path(ckpt_path))
        if given is not None and self.trainer.is_global_zero:
            wanted, found = ([(s.frontend.describe(), s.head.describe()) for s in m.streams] for m in (given, restored))
            if wanted != found:
                print(f"Using the recipe in {ckpt_path}, which differs from the one given.")
        self.module.recipe, self.module.aligner = restored, restored.streams[0].aligner

    def _close(self, verb: str, outcomes: Sequence[tuple[Row, object]], written: Path | None) -> None:
        if self.trainer.is_global_zero:
            close(verb, outcomes, self._unknown_words(), written)
