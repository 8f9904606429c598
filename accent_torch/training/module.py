"""Extraction as Lightning's predict loop: the module, the data module, and the callback that fills the store."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import Any

import torch
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.callbacks import BasePredictionWriter

from accent_torch.extraction.passes import Output, Pass
from accent_torch.extraction.resources import Corpus
from accent_torch.media.batches import MediaBatch
from accent_torch.model.recipe import Recipe


class AccentModule(LightningModule):
    """A recipe, and the step of the pass at hand.

    Neither is a submodule, so a trainer does not cast the heads, nor move the model to the CPU after every pass.
    """

    work: Pass

    def __init__(self, **recipe: Any) -> None:
        super().__init__()
        self.recipe = Recipe(**recipe)

    def predict_step(self, batch: MediaBatch) -> list[Output]:
        return self.work.step(batch)


class MediaDataModule(LightningDataModule):
    """The recordings, and this rank's batches of the pass at hand."""

    batches: Iterator[MediaBatch]

    def __init__(self, **corpus: Any) -> None:
        super().__init__()
        self.corpus = Corpus(**corpus)

    def predict_dataloader(self) -> Iterator[MediaBatch]:
        return self.batches

    def transfer_batch_to_device(self, batch: MediaBatch, device: torch.device, dataloader_idx: int) -> MediaBatch:
        with suppress(torch.OutOfMemoryError):  # the step then splits it
            batch.upload()
        return batch


class StoreWriter(BasePredictionWriter):
    def write_on_batch_end(self, trainer: Trainer, module: Any, prediction: list[Output], *_: Any) -> None:
        module.work.write(prediction)


class EpochProgress(Callback):
    """Counts the epochs of fine-tuning, where Lightning's own bar would show nothing."""

    def __init__(self, progress: Callable[[str, int], AbstractContextManager[Callable[[], None]]]) -> None:
        self.progress, self.stack, self.advance = progress, ExitStack(), lambda: None

    def on_train_start(self, trainer: Trainer, *_: Any) -> None:
        if trainer.is_global_zero and (left := (trainer.max_epochs or 0) - trainer.current_epoch) > 0:
            self.advance = self.stack.enter_context(self.progress("Fine-tuning epochs", left))

    def on_train_epoch_end(self, *_: Any) -> None:
        self.advance()

    def on_train_end(self, *_: Any) -> None:
        self.stack.close()

    def on_exception(self, *_: Any) -> None:
        self.stack.close()
