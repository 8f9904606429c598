"""Training a pretrained encoder through its head, as a Lightning job on crops of audio."""

import math
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.cli import instantiate_class
from torch import Tensor
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.optim.lr_scheduler import LambdaLR

from accent_torch.errors import InputError
from accent_torch.extraction.workspace import Extracted, Workspace
from accent_torch.frontends import SpeechEncoder
from accent_torch.heads import FramePhoneLDA
from accent_torch.model.classifier import Classifier
from accent_torch.model.recipe import Recipe
from accent_torch.store.shards import digest_of
from accent_torch.training.crops import Crops, Decoded
from accent_torch.training.discriminants import TOO_FEW, out_of_fold_discriminants
from accent_torch.training.learner import SOURCE_FRAMES, Learner
from accent_torch.training.tuning import LEAST_GAIN, MONITOR
from accent_torch.training.validation import Validation

_WARM_UP = 0.05  # of the steps
Chosen = dict[str, Any]


class _Loader:
    """Lightning counts its batches, and reads them anew in each epoch."""

    def __init__(self, count: int, batches: Callable[[], Iterator[Any]]) -> None:
        self.count, self.batches = count, batches

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Any]:
        yield from self.batches()


class EncoderTuning(LightningModule):
    """Starts from a classifier that is fitted with the frozen encoder. The ranks share out each batch's crops."""

    best: Tensor  # the parameters after the best epoch
    record: Tensor  # the epoch, the validation loss and the UAR: of the frozen encoder, and of the best one

    def __init__(
        self,
        classifier: Classifier,
        corpus: Extracted,
        workspace: Workspace,
        recipe: Recipe,
        seed: int,
        optimization: Mapping[str, Any],
    ) -> None:
        super().__init__()
        assert recipe.encoder_training
        self.settings, self.seed, self.optimization = recipe.encoder_training, seed, optimization
        self._fitted, self.workspace = (classifier, corpus), workspace  # in a tuple, it stays out of the state dict
        self.crops = Crops(corpus, SOURCE_FRAMES, classifier.augmentation, workspace.resources)
        targets = classifier.targets(corpus, seed)
        self.fold = next(iter(targets.spare_folds()), -1)
        folds = dict(zip(corpus.keys(), targets.folds.tolist(), strict=True))
        self.voices, held_back = (
            self.crops.voices([row for row, fold in folds.items() if (fold == self.fold) == held]) for held in (0, 1)
        )
        if self.fold < 0 or len(self.voices) < targets.classes or not held_back:
            raise InputError(TOO_FEW)
        frontend, head = classifier.frontend, classifier.head
        assert isinstance(frontend, SpeechEncoder) and isinstance(head, FramePhoneLDA)
        discriminants, self.solvers = out_of_fold_discriminants(classifier, corpus, self.fold, seed)
        self.learner = Learner(frontend, head, discriminants, self.settings, seed)
        self.labels = {row: classifier.classes.index(corpus.rows[row].label) for row in folds}
        self.validation = Validation(self.crops, self.voices, held_back, self.labels, seed)
        self.register_buffer("best", parameters_to_vector(self.parameters()).detach())
        self.register_buffer("record", torch.full((2, 3), math.nan, dtype=torch.float64))

    def setup(self, stage: str) -> None:
        if self.settings.batch_size < self.trainer.world_size:
            raise InputError("--model.encoder_training.batch_size counts all devices, and leaves some without a crop.")
        self.learner.build(scaled=self.trainer.precision == "16-mixed")

    def train_dataloader(self) -> _Loader:
        size, steps = self.settings.batch_size, self.settings.steps_per_epoch

        def batches() -> Iterator[list[Decoded]]:
            first, own = self.current_epoch * steps, range(self.global_rank, size, self.trainer.world_size)
            numbers = [step * size + place for step in range(first, first + steps) for place in own]
            return self.crops.batches(self.crops.draw(self.voices, numbers, self.seed), len(own))

        return _Loader(steps, batches)

    def val_dataloader(self) -> _Loader:
        return _Loader(1, lambda: iter([self.validation]))

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        """The step joins the crops and their changes, and uploads them."""
        return batch

    def configure_optimizers(self) -> Any:
        given, steps = self.optimization, self.trainer.estimated_stepping_batches
        rate = self.settings.learning_rate or (2e-3 if self.settings.learn == "adapters" else 1e-4)
        usual = {"class_path": "torch.optim.AdamW", "init_args": {"lr": rate}}
        try:
            optimizer = instantiate_class(self.parameters(), given.get("optimizer", usual))
            scheduler = "lr_scheduler" in given and instantiate_class(optimizer, given["lr_scheduler"])
        except (TypeError, ValueError, KeyError, ImportError, AttributeError) as error:
            raise InputError(f"The optimizer or the lr_scheduler cannot be made: {error}") from None
        if scheduler:
            return [optimizer], [{"scheduler": scheduler, "monitor": getattr(scheduler, "monitor", MONITOR)}]
        warm_up = min(_WARM_UP * steps, 500)
        usual_schedule = LambdaLR(optimizer, lambda step: max(0, min((step + 1) / warm_up, 1 - step / steps)))
        return [optimizer], [{"scheduler": usual_schedule, "interval": "step"}]

    def on_train_start(self) -> None:
        if self.record.isnan().any():  # unless it is resumed
            scores = self._validate()
            self.record[:] = self.record.new_tensor([0, *scores.values()])
            for logger in self.loggers:
                logger.log_metrics(scores, 0)

    def training_step(self, batch: list[Decoded]) -> Tensor:
        labels, solvers = ([known[crop.row] for crop in batch] for known in (self.labels, self.solvers))
        share = (ranks := self.trainer.world_size) / self.settings.batch_size  # DDP averages the ranks' gradients
        accent, drift = share * self.learner(batch, labels, solvers)
        for name, value in (("train/loss", accent), ("train/drift", drift)):
            self.log(name, value, prog_bar=True, on_step=False, on_epoch=True, batch_size=1, sync_dist=ranks > 1)
        return accent + self.settings.anchor * drift

    def _validate(self) -> dict[str, float]:
        """Every rank takes the first one's scores, so that all decide alike."""
        loss, uar = self.trainer.strategy.broadcast(self.validation(self.learner, self.settings.share))
        return {MONITOR: loss, "val/uar": uar}

    def validation_step(self, batch: Validation) -> None:
        self.log_dict(scores := self._validate(), prog_bar=True, batch_size=1)
        if scores[MONITOR] < self.record[1, 1] - LEAST_GAIN and not self.trainer.sanity_checking:
            self.best = parameters_to_vector(self.parameters()).detach()
            self.record[1] = self.record.new_tensor([self.current_epoch + 1, *scores.values()])

    def _identity(self) -> str:
        (classifier, corpus), keys = self._fitted, list(self.crops.keys.values())
        recipe = classifier.frontend.fingerprint(), classifier.head.describe(), asdict(self.settings)
        speakers = [(row.speaker, row.label, row.split) for row in corpus.rows]
        return digest_of([recipe, asdict(classifier.augmentation), self.optimization, keys, speakers, self.seed])

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["fine_tuning"] = self._identity()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if checkpoint.get("fine_tuning") != self._identity():
            raise InputError("That checkpoint is from training with another recipe, optimizer, corpus or seed.")

    def run(self, trainer: Trainer, chosen: Chosen, ckpt_path: str | None = None) -> tuple[Extracted, Chosen]:
        """Train. If an epoch beats the frozen encoder, fit the classifier again on the features of the best one.

        Only the validation speakers then calibrate it. Returns its corpus, and what it has chosen.
        """
        trainer.fit(self, ckpt_path=ckpt_path, weights_only=True)
        (classifier, corpus), workspace = self._fitted, self.workspace
        (_, *frozen), (epoch, *best) = self.record.nan_to_num().tolist()
        scores = {name: {"frozen": frozen[at], "best": best[at]} for at, name in enumerate(("loss", "UAR"))}
        if epoch:
            vector_to_parameters(self.best, self.parameters())
            with torch.no_grad():  # the ranks must agree to the last bit, which names the features
                own = None if workspace.rank else self.learner.adapters.cpu()(self.settings.share)
                changes = workspace.gather(own)[0]
            columns = classifier.head.fitting_columns
            classifier.frontend = self.learner.frontend.trained(changes, columns)
            fresh = workspace.extract(classifier.frontend, corpus.rows_with_failures(), columns, "Trained encoder")
            if lost := sorted(corpus.keys().keys() - fresh.keys().keys()):  # the folds would no longer be the same
                raise InputError(f"{corpus.rows[lost[0]].place}: it failed after training ({fresh.results[lost[0]]}).")
            corpus = classifier.with_copies(workspace, fresh._replace(rows=corpus.rows))
            with workspace.progress("Fitting", 1) as advance:
                chosen = classifier.fit(corpus, self.seed, [self.fold])
                advance()
        return corpus, chosen | {"encoder_training": {"validation": scores, "best_epoch": int(epoch)}}


class FoldEncoders:
    """Each fold of an evaluation starts from the frozen encoder, on one rank, and its features last until the next."""

    def __init__(
        self, classifier: Classifier, workspace: Workspace, recipe: Recipe, seed: int, optimization: Mapping[str, Any]
    ) -> None:
        self.classifier, self.frozen, self.settings = classifier, classifier.frontend, (recipe, seed, optimization)
        root = Path(tempfile.mkdtemp(dir=workspace.spare))
        self.workspace = Workspace(root, workspace.resources, precision=workspace.precision)

    def fit(self, trainer: Trainer, training: Extracted, scored: Extracted) -> tuple[Chosen, Extracted]:
        classifier, workspace = self.classifier, self.workspace
        shutil.rmtree(workspace.root, ignore_errors=True)
        classifier.frontend = self.frozen
        chosen = classifier.fit(training, self.settings[1])
        _, chosen = EncoderTuning(classifier, training, workspace, *self.settings).run(trainer, chosen)
        if classifier.frontend is not self.frozen:
            fresh = workspace.extract(classifier.frontend, scored.rows_with_failures(), classifier.head.columns)
            scored = fresh._replace(rows=scored.rows)
        return chosen, scored
