"""What every kind of corpus is read into: one record for each row, with its columns under the manifest's names."""

import logging
import os
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from accent_torch.data.sources import Source
from accent_torch.errors import InputError
from accent_torch.formats.tables import PADDING

COLUMNS = (
    *("id", "path", "speaker", "label", "gender", "split"),
    *("start", "end", "transcript", "alignment", "tier", "landmarks", "track", "channel"),
)
AUDIO_SUFFIXES = frozenset(".wav .flac .mp3 .m4a .aac .ogg .oga .opus .sph .aif .aiff .au .caf .wma .amr .mka".split())
VIDEO_SUFFIXES = frozenset(".mp4 .m4v .mov .mkv .webm .avi .mpg .mpeg .3gp .wmv .flv .mts .ogv .mxf".split())
SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "val", "valid", "dev", "development"], "validation"),
    **dict.fromkeys(["test", "testing", "eval", "evaluation"], "test"),
}
FILE_NAMES = ("file_name", "audio_file_name", "video_file_name")  # in the metadata of Hugging Face's folders
# What other tools call them.
_USUAL = {
    "path": (*FILE_NAMES, "audio_filepath"),
    "label": ("cls",),
    "speaker": ("speaker_id", "client_id"),
    "transcript": ("text", "sentence", "transcription", "txt"),
}


class Record(NamedTuple):
    origin: str  # the file, to which its paths are relative
    number: int
    cells: dict[str, str]  # those that are filled
    source: Source | None = None
    unit: str = "line"  # what `number` counts
    name: str = ""  # its id if it has none, in place of its path and span


class Columns:
    """Finds the manifest's columns among a corpus's own, in any case. `given` maps ours to theirs, or to None."""

    def __init__(self, given: Mapping[str, str | None] | None = None) -> None:
        self.given = {
            "path" if ours == "audio" else ours: str("" if theirs is None else theirs).strip().casefold()
            for ours, theirs in (given or {}).items()
        }
        if unknown := sorted(self.given.keys() - COLUMNS):
            raise InputError(
                f'--data.columns: "{unknown[0]}" is not a manifest column. Put one of those first and your own name '
                f"second, as in {{label: accent}}. They are {', '.join(COLUMNS)}."
            )
        if self.given.get("path") == "":
            raise InputError("--data.columns.path must name the column that holds the recordings.")
        # A column that the user has taken for one thing is not also another, unless they say so.
        taken = {"", *self.given.values()}
        own = {ours: [theirs] if theirs else [] for ours, theirs in self.given.items()}
        self.exact = {ours: [ours] * (ours not in taken) for ours in COLUMNS} | own
        self.usual = {ours: [n for n in (ours, *_USUAL.get(ours, ())) if n not in taken] for ours in COLUMNS} | own
        self.names = {name for names in self.usual.values() for name in names}
        self._seen: dict[str, None] = {}

    def saw(self, names: Iterable[str]) -> None:
        if self.given and len(self._seen) < 10_000:
            self._seen.update(dict.fromkeys(names))

    def folded(self, fields: Mapping[Any, Any]) -> dict[str, Any]:
        """With the names in lower case, and with nested fields as "outer.inner" if the user has asked for them."""
        found = {str(name).strip().casefold(): value for name, value in fields.items()}
        for name in self.given.values():
            value: Any = found
            for part in name.split(".") if "." in name and name not in found else ():
                value = {str(k).casefold(): v for k, v in value.items()}.get(part) if isinstance(value, dict) else None
            if value is not found and value is not None:
                found[name] = value
        self.saw(found)
        return found

    def cells(self, fields: Mapping[str, Any], place: str, exact: bool = False) -> dict[str, str]:
        """From fields that are `folded`."""
        cells: dict[str, str] = {}
        for ours, names in (self.exact if exact else self.usual).items():
            for name in names:
                if name in fields and ours not in cells:
                    if (cell := as_text(fields[name])) is None:
                        raise InputError(
                            f'{place}: "{name}" must be text or a number. If it means something else, leave it out '
                            f"with --data.columns.{ours} null."
                        )
                    if cell:
                        cells[ours] = cell
        return cells

    def check(self, origin: str) -> None:
        """Once every row is read."""
        for ours, theirs in self.given.items():
            if theirs and theirs not in self._seen:
                found = f" It has {', '.join(list(self._seen)[:40])}." if self._seen else ""
                raise InputError(f'{origin}: no column "{theirs}", which --data.columns gives as the {ours}.{found}')


def say(message: str) -> None:
    """What was left out of a corpus. Unless logging is set up, it goes to the standard error, from the first rank."""
    if all(os.environ.get(name, "0") == "0" for name in ("RANK", "LOCAL_RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK")):
        logging.getLogger("accent_torch").warning("%s", message)


def is_missing(value: Any) -> bool:
    """pandas has three ways to say so."""
    return (
        value is None or type(value).__name__ in ("NAType", "NaTType") or (isinstance(value, float) and value != value)
    )


def as_text(value: Any) -> str | None:
    """As it would stand in a CSV file, or None if it could not."""
    if isinstance(value, str | os.PathLike):
        return str(value).strip(PADDING).strip()
    if getattr(value, "ndim", None) == 0:  # one of NumPy's or torch's numbers
        value = value.item()
    if is_missing(value):
        return ""
    if isinstance(value, float) and value.is_integer():  # pandas makes floats of whole numbers with gaps
        return str(int(value))
    if isinstance(value, bytes):
        return value.decode(errors="replace").strip()
    return None if hasattr(value, "__len__") else str(value)
