"""Aligned speech, cut into pieces of bounded length that hold whole segments."""

import math
from bisect import bisect_left
from collections.abc import Generator
from dataclasses import dataclass
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray

from accent_torch.data.fingerprints import Fingerprint, Peaks
from accent_torch.data.given_phones import given_phones
from accent_torch.data.manifest import Row
from accent_torch.errors import ItemError
from accent_torch.formats.alignments import TIMIT_RATE, Interval
from accent_torch.media.alignment_fit import fits
from accent_torch.media.audio import AudioSpan, Samples
from accent_torch.media.pieces import Piece
from accent_torch.phonetics import phones

_LONGEST_PHONE_SECONDS = 5.0  # anything longer is an alignment error, and casts no vote
_OVERRUN_SECONDS = 0.2  # how far an alignment may outlast its audio, for rounding and encoder padding


@dataclass
class SpeechPiece(Piece):
    samples: Samples
    offset: float  # the time of the first sample
    times: NDArray[np.float64]  # (segment, 2), from the start of the file
    phones: NDArray[np.int64]
    contexts: NDArray[np.bool_]  # (segment, 51)

    @property
    def nbytes(self) -> int:
        return 16 * self.samples.nbytes  # most of it overlapping windows


@dataclass(frozen=True)
class SpeechReader:
    sample_rate: int
    high_hz: float
    margin_seconds: float  # audio kept on either side of a piece's segments
    piece_seconds: float = 60.0

    def __call__(self, row: Row) -> Generator[SpeechPiece, None, Fingerprint]:
        rate, audio = self.sample_rate, AudioSpan(row, self.sample_rate, self.high_hz)
        given = SpanPhones(row, audio)
        times, codes, spoken = given.spoken()
        contexts = phones.contexts([interval.label for interval in given.intervals])[spoken]

        cuts = np.flatnonzero(np.diff((times[:, 0] - row.start).clip(0) // self.piece_seconds)) + 1
        for part in np.split(np.arange(len(times)), cuts):
            # Pieces start on the 10 ms frame grid of the span, so that their frames are those of the whole.
            first = max(0, math.floor((times[part[0], 0] - row.start - self.margin_seconds) * 100)) * (rate // 100)
            samples = audio.cut(first, math.ceil((times[part[-1], 1] - row.start + self.margin_seconds) * rate))
            if len(samples):
                yield SpeechPiece(samples, row.start + first / rate, times[part], codes[part], contexts[part])
        return finish(audio, given)


def finish(audio: AudioSpan, given: "SpanPhones | None") -> Fingerprint:
    """Read to the end. Raises ItemError if there is no sound, or if the phones are not those of this sound."""
    heard_until = audio.finish()
    if given:
        given.check(heard_until, audio.peaks)
    return audio.peaks.fingerprint()


class SpanPhones:
    """The given or automatic phones that lie inside a row's span."""

    def __init__(self, row: Row, audio: AudioSpan) -> None:
        if row.aligned:
            whole = [Interval(start, end, phones.decode(code)) for start, end, code in row.phones]
        else:
            whole = given_phones(row, audio.own_rate or TIMIT_RATE, audio.declared_seconds)
        end, self._row = row.end or math.inf, row
        first, stop = (bisect_left(whole, time, key=attrgetter("start")) for time in (row.start - 1e-4, end + 1e-4))
        self.intervals = [interval for interval in whole[first:stop] if interval.end <= end + 1e-4]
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

    def check(self, heard_until: float, peaks: Peaks) -> None:
        if heard_until < self._until - _OVERRUN_SECONDS:
            raise ItemError("alignment longer than audio", f"{self._until:.2f} s against {heard_until:.2f} s")
        if self._row.alignment and not fits(self.intervals, self._row.start, peaks.heights()):
            raise ItemError("alignment does not fit", "the sound is not loud and quiet where its phones say")
