"""Aligned speech, cut into pieces of bounded length that hold whole segments."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np
import safetensors
from numpy.typing import NDArray

from accent_torch.data import phones
from accent_torch.data.alignments import TIMIT_RATE, Interval, as_phones, read_intervals
from accent_torch.data.audio import Samples, Tape
from accent_torch.data.manifest import Row, StoredPhones
from accent_torch.errors import InputError, ItemError

_LONGEST_PHONE_SECONDS = 5.0  # anything longer is an alignment error, and casts no vote
_OVERRUN_SECONDS = 0.2  # how far an alignment may outlast its audio, for rounding and encoder padding


class SpeechPiece(NamedTuple):
    samples: Samples
    offset: float  # the time of the first sample
    times: NDArray[np.float64]  # (segment, 2), from the start of the file
    phones: NDArray[np.int64]
    contexts: NDArray[np.bool_]  # (segment, 51)

    @property
    def nbytes(self) -> int:
        """An estimate of the memory needed to process it, most of it overlapping windows."""
        return 16 * self.samples.nbytes

    @property
    def kind(self) -> object:
        return None


@dataclass(frozen=True)
class SpeechReader:
    sample_rate: int
    high_hz: float
    margin_seconds: float  # audio kept on either side of a piece's segments
    piece_seconds: float = 60.0

    def __call__(self, row: Row) -> Iterator[SpeechPiece]:
        rate, tape = self.sample_rate, Tape(row, self.sample_rate, self.high_hz)
        given = SpanPhones(row, tape)
        times, codes, spoken = given.spoken()
        contexts = phones.contexts([interval.label for interval in given.intervals])[spoken]

        cuts = np.flatnonzero(np.diff((times[:, 0] - row.start).clip(0) // self.piece_seconds)) + 1
        for part in np.split(np.arange(len(times)), cuts):
            # Pieces start on the 10 ms frame grid of the span, so that their frames are those of the whole.
            first = max(0, math.floor((times[part[0], 0] - row.start - self.margin_seconds) * 100)) * (rate // 100)
            samples = tape.cut(first, math.ceil((times[part[-1], 1] - row.start + self.margin_seconds) * rate))
            if len(samples):
                yield SpeechPiece(samples, row.start + first / rate, times[part], codes[part], contexts[part])
        given.check(tape.finish())


class SpanPhones:
    """The given or automatic phones that lie inside a row's span."""

    def __init__(self, row: Row, tape: Tape) -> None:
        whole = (
            _stored(row.aligned)
            if row.aligned
            else given_phones(row, tape.own_rate or TIMIT_RATE, tape.declared_seconds)
        )
        end = row.end or math.inf
        self.intervals = [i for i in whole if i.start >= row.start - 1e-4 and i.end <= end + 1e-4]
        self._until = min(whole[-1].end if whole else 0, end)

    def spoken(self) -> tuple[NDArray[np.float64], NDArray[np.int64], NDArray[np.bool_]]:
        """The (segment, 2) times and the codes of the phones that vote, and which of the intervals those are."""
        times = np.array([interval[:2] for interval in self.intervals]).reshape(-1, 2)
        spoken = np.array([interval.label not in (phones.PAUSE, phones.UNKNOWN) for interval in self.intervals], bool)
        spoken &= times[:, 1] - times[:, 0] <= _LONGEST_PHONE_SECONDS
        if not spoken.any():
            raise ItemError("no phones", "the alignment has only pauses here")
        codes = np.array([phones.encode(interval.label) for interval in self.intervals], np.int64)
        return times[spoken], codes[spoken], spoken

    def check(self, heard_until: float) -> None:
        if heard_until < self._until - _OVERRUN_SECONDS:
            raise ItemError("alignment longer than audio", f"{self._until:.2f} s against {heard_until:.2f} s")


def _stored(place: StoredPhones) -> list[Interval]:
    with safetensors.safe_open(place.shard, "numpy") as file:
        times, codes = (
            file.get_slice(name)[place.first : place.first + place.rows].tolist() for name in ("time", "phone")
        )
    return [Interval(start, end, phones.decode(code)) for (start, end), code in zip(times, codes, strict=True)]


def alignment_names(row: Row) -> tuple[str, ...]:
    """What a CTM or MLF file may call this row's recording."""
    return PurePosixPath(row.path.replace("\\", "/")).stem, row.id


def given_phones(row: Row, sample_rate: int = TIMIT_RATE, duration: float = 0.0) -> list[Interval]:
    path = row.locate(row.alignment)
    try:
        intervals = read_intervals(path, row.tier, alignment_names(row), row.speaker)
        if path.suffix.lower() == ".phn" and intervals and duration and (end := intervals[-1].end):
            # These count samples: TIMIT's own, if the audio has been resampled since, or else the recording's.
            scale = min(1, TIMIT_RATE / sample_rate, key=lambda scale: abs(math.log(end * scale / duration)))
            intervals = [Interval(start * scale, end * scale, label) for start, end, label in intervals]
        return as_phones(path, intervals)
    except InputError as error:
        raise ItemError("bad alignment", str(error)) from None
