"""Fine-tuning a solved model by gradient, as a Lightning job."""

import signal
import threading
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector
from torch.utils.data import DataLoader

from accent_torch.errors import InputError
from accent_torch.extraction.workspace import Extracted
from accent_torch.model.base import Model
from accent_torch.training.episodes import Episode, Episodes

MONITOR = "val/loss"
_STEPS_PER_EPOCH = 5
_EPISODES_PER_STEP = 4
LEAST_GAIN = 1e-4
# Those of a trainer's options that also act in a fold of an evaluation, and in a Python call.
TRAINING_OPTIONS = (
    "max_epochs",
    "max_steps",
    "limit_train_batches",
    "accumulate_grad_batches",
    "gradient_clip_val",
    "gradient_clip_algorithm",
)
StepBatch = list[list[Episode]]  # for each stream


class KeepSigterm(Callback):
    """Lightning takes SIGTERM over. It would then end training with exit status 0, and let a predict loop run on."""

    def setup(self, *_: Any, **__: Any) -> None:
        self.handler = signal.getsignal(signal.SIGTERM)

    def on_predict_start(self, *_: Any) -> None:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self.handler)

    def on_train_start(self, *_: Any) -> None:
        self.on_predict_start()


def early_stopping() -> EarlyStopping:
    return EarlyStopping(MONITOR, LEAST_GAIN, patience=5)


def refuse_if_untunable(model: Model) -> None:
    if not any(stream.head.tunable for stream in model.streams):
        raise InputError("This recipe is solved exactly and has nothing to fine-tune. Leave out --trainer.max_epochs.")


class FineTuning(LightningModule):
    """The ranks share out each step's episodes, so up to four of them give the result that one would."""

    best: Tensor  # the parameters after the best epoch
    record: Tensor  # the validation loss of the solved model, the best loss, and the epochs that it took

    def __init__(self, model: Model, corpus: Extracted, seed: int, learning_rate: float) -> None:
        super().__init__()
        pairs = zip(model.streams, corpus.streams, strict=True)
        self._episodes = [Episodes(stream, part, seed) for stream, part in pairs if stream.head.tunable]
        self.streams, self.learning_rate, self._solved = nn.ModuleList(self._episodes), learning_rate, (model, corpus)
        self.register_buffer("best", parameters_to_vector(self.parameters()).detach())
        with torch.no_grad():
            loss = self._loss([episodes.for_validation() for episodes in self._episodes])
        self.register_buffer("record", torch.stack([loss, loss, 0 * loss]))

    def _loss(self, batch: StepBatch) -> Tensor:
        losses = (stream(episode) for stream, own in zip(self._episodes, batch, strict=True) for episode in own)
        # DDP wants a gradient for every parameter.
        return sum(losses, 0 * parameters_to_vector(self.parameters()).sum().double())

    def train_dataloader(self) -> DataLoader[Any]:
        count = max(_EPISODES_PER_STEP, ranks := self.trainer.world_size)

        def episodes_of(number: int) -> StepBatch:
            step, own = self.current_epoch * _STEPS_PER_EPOCH + number, range(self.global_rank, count, ranks)
            return [episodes.for_training(step, own, count) for episodes in self._episodes]

        return _loader(_STEPS_PER_EPOCH, episodes_of)

    def val_dataloader(self) -> DataLoader[Any]:
        return _loader(1, lambda _: [episodes.for_validation() for episodes in self._episodes])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), self.learning_rate)

    def training_step(self, batch: StepBatch) -> Tensor:
        loss = (ranks := self.trainer.world_size) * self._loss(batch)  # DDP averages the ranks' gradients
        self.log("train/loss", loss, prog_bar=True, on_step=False, on_epoch=True, batch_size=1, sync_dist=ranks > 1)
        return loss

    def validation_step(self, batch: StepBatch) -> None:
        loss = self._loss(batch)
        self.log(MONITOR, loss, prog_bar=True, batch_size=1, sync_dist=self.trainer.world_size > 1)
        if loss < self.record[1] - LEAST_GAIN and not self.trainer.sanity_checking:
            self.best = parameters_to_vector(self.parameters()).detach()
            self.record[1], self.record[2] = loss, self.current_epoch + 1

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["fine_tuning"] = [episodes.identity() for episodes in self._episodes]

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if checkpoint.get("fine_tuning") != [episodes.identity() for episodes in self._episodes]:
            raise InputError("That checkpoint is from fine-tuning with another recipe, corpus or seed.")

    def run(self, trainer: Trainer, ckpt_path: str | None = None) -> dict[str, Any]:
        """Train, and give the model the best epoch's tunable settings if they beat the solved ones."""
        trainer.fit(self, ckpt_path=ckpt_path, weights_only=True)
        (model, corpus), (solved, best, epoch) = self._solved, self.record.tolist()
        result = {"validation_loss": {"solved": solved, "best": best}, "best_epoch": int(epoch)}
        if epoch:
            self.to(trainer.strategy.root_device)  # a trainer leaves it on the CPU
            with torch.no_grad():
                parameters = list(self.parameters())
                for parameter, values in zip(parameters, self.best.split([p.numel() for p in parameters]), strict=True):
                    parameter.copy_(values.view_as(parameter))
            for episodes in self._episodes:
                episodes.adopt()
            return {"fine_tuning": result} | model.combine(corpus)
        return {"fine_tuning": result}


def fold_trainer(outer: Trainer) -> Trainer:
    """A silent trainer on this rank's device alone, for one fold of an evaluation."""
    device = outer.strategy.root_device
    given = outer.early_stopping_callback
    stopping = early_stopping()
    if given:
        stopping = EarlyStopping(given.monitor, abs(given.min_delta), given.patience, mode=given.mode)
    return Trainer(
        accelerator=device.type,
        devices=1 if device.index is None else [device.index],
        plugins=[LightningEnvironment()],
        callbacks=[stopping, KeepSigterm()],
        precision=outer.precision,
        num_sanity_val_steps=0,
        inference_mode=False,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **{name: getattr(outer, name) for name in TRAINING_OPTIONS},
    )


def _loader(steps: int, batch_of: Callable[[Any], StepBatch]) -> DataLoader[Any]:
    numbers: Any = range(steps)
    return DataLoader(numbers, batch_size=None, collate_fn=batch_of)
