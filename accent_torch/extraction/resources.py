"""What a job may use."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from accent_torch.data.manifest import Row, read_manifest, rows_from_paths
from accent_torch.errors import InputError


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@dataclass
class Resources:
    """Processes, memory and models for extraction.

    Args:
        num_workers: Decoder processes for each rank. By default the ranks share the cores.
        batch_mb: The memory that a batch and the work on it may take. By default 256 on a CPU and 4096 on a GPU.
        timeout: Seconds without a sign of life after which a decoder is stopped and its row fails.
        retry_failed: Try the rows again that the store has as failed.
        recogniser: Transcribes rows that have neither an alignment nor a transcript: a Whisper or CTC model on the
            Hugging Face hub, or a folder.
    """

    num_workers: int | None = None
    batch_mb: int | None = None
    timeout: float = 120.0
    retry_failed: bool = False
    recogniser: str = "openai/whisper-base"

    def __post_init__(self) -> None:
        if (self.num_workers or 0) < 0 or (self.batch_mb is not None and self.batch_mb < 1) or self.timeout <= 0:
            raise InputError("num_workers, batch_mb and timeout must be positive.")


@dataclass
class Corpus(Resources):
    """The recordings, and what may be used to read them.

    Args:
        manifest: A CSV, TSV or JSON Lines file with path, speaker and label columns.
        store: A feature store to use and add to. Without one, features last only as long as the command.
        tier: The TextGrid tier that holds the phones, for rows without a `tier` cell.
        mouth_only: The videos are already cropped to the mouth, so no face is looked for.
    """

    manifest: str | None = None
    store: str | None = None
    tier: str = ""
    mouth_only: bool = False

    def read(self, media: Sequence[str] = ()) -> list[Row]:
        """The manifest's rows or, in its place, those of files and folders."""
        if bool(media) == bool(self.manifest):
            raise InputError("Give a manifest or media files, not both." if media else "Give --data.manifest FILE.")
        rows = read_manifest(Path(self.manifest)) if self.manifest else rows_from_paths(media)
        if self.tier or self.mouth_only:
            return [row._replace(tier=row.tier or self.tier, mouth_only=self.mouth_only) for row in rows]
        return rows


def choose_device(accelerator: str | None = None) -> torch.device:
    """A CUDA GPU if there is one, unless the CPU is asked for. Apple's GPUs lack the float64 that the solvers need."""
    if accelerator == "mps" or (accelerator in ("gpu", "cuda") and not torch.cuda.is_available()):
        raise InputError("There is no CUDA GPU that torch can use. Leave out --trainer.accelerator.")
    return torch.device("cuda" if accelerator != "cpu" and torch.cuda.is_available() else "cpu")
