"""Aligned speech, cut into pieces of bounded length that hold whole segments."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from accent_torch.data import phones
from accent_torch.data.alignments import TIMIT_RATE, Interval, as_phones, read_intervals
from accent_torch.data.audio import SILENCE, Samples, audio_stream, read_audio
from accent_torch.data.manifest import Row
from accent_torch.data.media import open_media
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
        """An estimate of the memory needed to process it, most of it spectra of overlapping windows."""
        return 50 * self.samples.nbytes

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
        path, rate = row.locate(row.path), self.sample_rate
        with open_media(path) as container:
            stream = audio_stream(container)
            own_rate, duration = stream.codec_context and stream.sample_rate, (container.duration or 0) / 1e6
        if own_rate and own_rate < 2 * self.high_hz:
            raise ItemError(
                "sample rate too low", f"{own_rate} Hz does not reach the {self.high_hz:g} Hz that is analysed"
            )
        intervals = given_phones(row, own_rate or TIMIT_RATE, duration)
        aligned_until = min(intervals[-1].end if intervals else 0, row.end or math.inf)
        intervals = [i for i in intervals if i.start >= row.start - 1e-4 and i.end <= (row.end or math.inf) + 1e-4]
        symbols = [interval.label for interval in intervals]
        times = np.array([interval[:2] for interval in intervals]).reshape(-1, 2)
        spoken = np.array([symbol not in (phones.PAUSE, phones.UNKNOWN) for symbol in symbols], bool)
        spoken &= times[:, 1] - times[:, 0] <= _LONGEST_PHONE_SECONDS
        if not spoken.any():
            raise ItemError("no phones", "the alignment has only pauses here")
        codes = np.array([phones.encode(symbol) for symbol in symbols], np.int64)[spoken]
        times, contexts = times[spoken], phones.contexts(symbols)[spoken]

        blocks = read_audio(path, rate, row.start, row.end)
        held, held_from, peak = np.zeros(0, np.float32), 0, 0.0
        cuts = np.flatnonzero(np.diff((times[:, 0] - row.start).clip(0) // self.piece_seconds)) + 1
        for part in np.split(np.arange(len(times)), cuts):
            # Pieces start on the 10 ms frame grid of the span, so that their frames are those of the whole.
            first = max(0, math.floor((times[part[0], 0] - row.start - self.margin_seconds) * 100)) * (rate // 100)
            stop = math.ceil((times[part[-1], 1] - row.start + self.margin_seconds) * rate)
            parts, reached = [held], held_from + len(held)
            while reached < stop and (block := next(blocks, None)) is not None:
                if reached <= first:
                    parts, held_from = [], reached
                parts.append(block)
                reached += len(block)
            held = np.concatenate(parts)
            if reached <= first or row.start + reached / rate < times[part[-1], 1] - _OVERRUN_SECONDS:
                break
            held, held_from = held[first - held_from :], first
            samples = held[: stop - first]
            peak = max(peak, float(np.ptp(samples)) / 2)
            yield SpeechPiece(samples, row.start + first / rate, times[part], codes[part], contexts[part])
        heard_until = row.start + (held_from + len(held) + sum(map(len, blocks))) / rate
        if heard_until < aligned_until - _OVERRUN_SECONDS or heard_until == row.start:
            raise ItemError("alignment longer than audio", f"{aligned_until:.2f} s against {heard_until:.2f} s")
        if peak < SILENCE:
            raise ItemError("silent audio")


def alignment_names(row: Row) -> tuple[str, ...]:
    """What a CTM or MLF file may call this row's recording."""
    return PurePosixPath(row.path.replace("\\", "/")).stem, row.id


def given_phones(row: Row, sample_rate: int = TIMIT_RATE, duration: float = 0.0) -> list[Interval]:
    if not row.alignment:
        raise ItemError(
            "no alignment", 'name one in an "alignment" column, or put a TextGrid of the same name beside it'
        )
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
