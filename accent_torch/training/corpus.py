"""The data module: which rows a job works on, their extraction across ranks, and each rank's share of the folds."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, Trainer
from torch.utils.data import DataLoader

from accent_torch.data.manifest import Row, rows_to_process
from accent_torch.evaluation.outputs import scratch_store
from accent_torch.evaluation.splits import Fold
from accent_torch.extraction import Resources, usable_cores
from accent_torch.progress import progress
from accent_torch.workspace import Workspace

_ROWS_PER_STEP = 256


def gather(value: Any) -> list[Any]:
    """Every rank's value, on every rank."""
    if not torch.distributed.is_initialized():
        return [value]
    values = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(values, value)
    return values


class Corpus(LightningDataModule):
    """The recordings.

    Args:
        manifest: A CSV, TSV or JSON Lines file with a `path` column.
        store: A feature store to use and add to. Without one, features last only as long as the command.
        tier: The TextGrid tier that holds the phones, for rows without a `tier` cell.
        mouth_only: The videos are already cropped to the mouth, so no face is looked for.
        num_workers: Decoder processes for each rank. By default the ranks share the cores.
        batch_mb: The memory budget of a batch. By default 96 on a CPU and 4096 on a GPU.
        timeout: Seconds without a sign of life after which a decoder is stopped and its row fails.
        retry_failed: Try the rows again that the store has as failed.
        recogniser: Transcribes rows that have neither an alignment nor a transcript: a Whisper or CTC model on the
            Hugging Face hub, or a folder.
    """

    def __init__(
        self,
        manifest: str | None = None,
        store: str | None = None,
        tier: str = "",
        mouth_only: bool = False,
        num_workers: int | None = None,
        batch_mb: int | None = None,
        timeout: float = 120.0,
        retry_failed: bool = False,
        recogniser: str = Resources.recogniser,
    ) -> None:
        super().__init__()
        self.manifest, self.store, self.tier, self.mouth_only = manifest, store, tier, mouth_only
        self.resources = Resources(num_workers, batch_mb, timeout, retry_failed, recogniser)
        self.rows: Sequence[Row] = ()
        self.folds: Sequence[Fold] = ()
        self._scratch: tempfile.TemporaryDirectory[str] | None = None

    def read(self, media: Sequence[str] = ()) -> list[Row]:
        return rows_to_process(self.manifest, media, self.tier, self.mouth_only)

    @contextmanager
    def job(self, rows: Sequence[Row], folds: Sequence[Fold] | None, near: Path) -> Iterator[None]:
        """Set the rows and folds of one run. Without folds, a fitted model scores every row.

        A temporary store goes in the folder `near`.
        """
        steps = range(0, len(rows), _ROWS_PER_STEP)
        self.rows, self._near = rows, near
        self.folds = (
            [Fold(None, range(len(rows))[at : at + _ROWS_PER_STEP]) for at in steps] if folds is None else folds
        )
        try:
            yield
            gather(None)  # other ranks may still be reading
        finally:
            if self._scratch is not None:
                self._scratch.cleanup()

    def workspace(self, trainer: Trainer) -> Workspace:
        root = self.store
        if root is None and trainer.is_global_zero:
            self._scratch = scratch_store(self._near)
            root = self._scratch.name
        resources = self.resources
        if resources.num_workers is None:
            resources = replace(resources, num_workers=max(1, usable_cores() // trainer.num_devices))
        place = trainer.global_rank, trainer.world_size
        hidden = trainer.progress_bar_callback is None or not trainer.is_global_zero
        return Workspace(Path(gather(root)[0]).absolute(), resources, *place, gather, partial(progress, hidden=hidden))

    def _own_folds(self) -> DataLoader[Any]:
        """The numbers of this rank's folds. Samplers would pad with repeats; a rank with none gets a blank instead."""
        assert self.trainer
        numbers: Any = list(range(self.trainer.global_rank, len(self.folds), self.trainer.world_size)) or [-1]
        return DataLoader(numbers, batch_size=None)

    train_dataloader = val_dataloader = test_dataloader = predict_dataloader = _own_folds
