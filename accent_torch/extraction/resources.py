"""What a job may use."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from accent_torch.data.inputs import rows_from
from accent_torch.data.labels import LabelMap, choose_classes, summarise_left_out
from accent_torch.data.manifest import Row, parse_channel, read_manifest
from accent_torch.data.records import say
from accent_torch.errors import InputError

if TYPE_CHECKING:
    import torch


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
        manifest: A CSV, TSV or JSON Lines file with path, speaker and label columns; Parquet or WebDataset shards, by
            name, pattern or folder; a NeMo or lhotse manifest; or an audio folder with a metadata.csv.
        store: A feature store to use and add to. Without one, features last only as long as the command.
        tier: The TextGrid tier that holds the phones, for rows without a `tier` cell.
        mouth_only: The videos are already cropped to the mouth, so no face is looked for.
        channel: For rows without a `channel` cell: 0, 1 and so on, or mix.
        columns: The corpus's own names for manifest columns, such as {label: accent}. With null, a column is ignored.
        labels: Maps the corpus's labels to classes, and leaves out the other rows: a mapping, a JSON or YAML file
            of one, or a table with the columns accent (or speaker) and label.
        min_speakers: Leaves out the classes that have fewer speakers.
    """

    manifest: str | None = None
    store: str | None = None
    tier: str = ""
    mouth_only: bool = False
    channel: int | str | None = None
    columns: dict[str, str | None] | None = None
    labels: dict[Any, Any] | str | None = None
    min_speakers: int = 0

    def read(self, media: Any = (), sample_rate: int | None = None) -> list[Row]:
        """The manifest's rows or, in its place, those of anything that `rows_from` takes."""
        given = not (media is None or (isinstance(media, list | tuple) and not media))
        if given == bool(self.manifest):
            raise InputError("Give a manifest or media files, not both." if given else "Give --data.manifest FILE.")
        if self.min_speakers < 0:
            raise InputError("--data.min_speakers must not be negative.")
        labels = None if self.labels is None else LabelMap(self.labels)
        if self.manifest and sample_rate is None:
            rows = read_manifest(Path(self.manifest), self.columns)
        else:
            rows = rows_from(self.manifest or media, sample_rate, self.columns)
        if labels or self.min_speakers:
            rows = _in_classes(rows, labels, self.min_speakers)
        try:
            channel = parse_channel("" if self.channel is None else str(self.channel))
        except ValueError:
            raise InputError("--data.channel is 0, 1 and so on, or mix.") from None
        if not (self.tier or self.mouth_only or channel is not None):
            return rows
        return [
            row._replace(
                tier=row.tier or self.tier,
                mouth_only=self.mouth_only,
                channel=channel if row.channel is None else row.channel,
            )
            for row in rows
        ]


def _in_classes(rows: list[Row], labels: LabelMap | None, min_speakers: int) -> list[Row]:
    kept, left_out = choose_classes(rows, labels, min_speakers)
    summary = summarise_left_out(left_out, len(rows))
    if not kept:
        hint = "" if any(row.label for row in rows) else " Name the column of labels with --data.columns.label."
        raise InputError(f"{summary}\nNo row is left.{hint}")
    if left_out:
        say(summary)
    return kept


def choose_device(accelerator: str | None = None) -> "torch.device":
    """A CUDA GPU if there is one, unless the CPU is asked for. Apple's GPUs lack the float64 that the solvers need."""
    import torch  # `check` does without it

    if accelerator == "mps" or (accelerator in ("gpu", "cuda") and not torch.cuda.is_available()):
        raise InputError("There is no CUDA GPU that torch can use. Leave out --trainer.accelerator.")
    return torch.device("cuda" if accelerator != "cpu" and torch.cuda.is_available() else "cpu")


def launched_ranks() -> int:
    """The processes that a launcher has started. `sbatch` sets SLURM_NTASKS too, but only `srun` starts them."""
    names = ["WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", *["SLURM_NTASKS"] * started_by_srun()]
    return next((int(value) for name in names if (value := os.environ.get(name, "")).isdecimal()), 1)


def started_by_srun() -> bool:
    step = os.environ.get("SLURM_STEP_ID") or os.environ.get("SLURM_STEPID") or ""
    # The batch script and an interactive shell have step numbers near 2 ** 32.
    return int(step) < 1 << 31 if step.isdecimal() else os.environ.get("SLURM_PROCID", "0") != "0"
