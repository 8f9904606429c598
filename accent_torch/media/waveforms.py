"""Whole recordings as pieces of bounded length, for front ends that need no alignment."""

import zlib
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from itertools import count, repeat

import numpy as np
from numpy.typing import NDArray

from accent_torch.data.fingerprints import Fingerprint
from accent_torch.data.manifest import Row
from accent_torch.media.audio import AudioSpan, Samples
from accent_torch.media.pieces import Piece
from accent_torch.media.speech import SpanPhones, finish
from accent_torch.phonetics import phones

MARGIN_FRAMES = 2
LONGEST_WINDOW = 1.25  # times the usual one
_PIECE_FRAMES = 6000
_RATE = 16_000
_CROP_SECONDS = 2.5, 8


@dataclass
class FramesPiece(Piece):
    samples: Samples
    skip: int  # the 10 ms frames at the start that belong to the piece before
    count: int
    phones: NDArray[np.int64]  # the recording's given phones, with its first piece
    bounds: NDArray[np.int64]  # (segment, 2): their first frames, and the frames after their last

    @property
    def nbytes(self) -> int:
        return 20 * self.samples.nbytes


@dataclass(frozen=True)
class FramesReader:
    sample_rate: int
    high_hz: float

    def __call__(self, row: Row) -> Generator[FramesPiece, None, Fingerprint]:
        hop, audio = self.sample_rate // 100, AudioSpan(row, self.sample_rate, self.high_hz)
        given = SpanPhones(row, audio) if row.has_phones else None
        spoken = [interval for interval in (given.intervals if given else ()) if interval.label != phones.PAUSE]
        codes = np.array([phones.encode(interval.label) for interval in spoken], np.int64)
        times = np.array([interval[:2] for interval in spoken]).reshape(-1, 2) - row.start
        bounds, done = np.ceil(100 * times - 1e-3).clip(0).astype(np.int64), 0
        while True:
            skip = min(done, MARGIN_FRAMES)
            samples = audio.cut((done - skip) * hop, (done + _PIECE_FRAMES + MARGIN_FRAMES) * hop)
            if (frames := min(len(samples) // hop - skip, _PIECE_FRAMES)) <= 0:
                break
            yield FramesPiece(samples, skip, frames, codes, bounds)
            codes, bounds, done = codes[:0], bounds[:0], done + frames
        return finish(audio, given)


def _excerpts(audio: AudioSpan, lengths: Iterable[tuple[float, float]]) -> Iterator[tuple[int, Samples]]:
    """Successive stretches, with their first sample. They are cut where it is quietest, so that no word is split.

    `lengths` has the usual and the longest seconds of each.
    """
    first, step = 0, _RATE // 50
    for usual_seconds, longest_seconds in lengths:
        usual, longest = round(usual_seconds * 50) * step, round(longest_seconds * _RATE)
        earliest = round(usual_seconds * 50 * 11 / 15) * step
        if not len(samples := audio.cut(first, first + longest + 1)):
            return
        if len(samples) > longest:
            power = samples[earliest:usual].reshape(-1, step).var(1)
            samples = samples[: earliest + (np.convolve(power, np.ones(8), "valid").argmin() + 4) * step]
        yield first, samples
        first += len(samples)


@dataclass
class Excerpt(Piece):
    samples: Samples
    needs: int

    @property
    def nbytes(self) -> int:
        return self.needs


@dataclass(frozen=True)
class ExcerptReader:
    """Excerpts of at most 30 s at 16 kHz."""

    nbytes: int  # what the recogniser needs for one, whatever its length

    def __call__(self, row: Row) -> Iterator[Excerpt]:
        audio = AudioSpan(row, _RATE)
        yield from (Excerpt(samples, self.nbytes) for _, samples in _excerpts(audio, repeat((30, 30))))
        audio.finish()


@dataclass
class Window(Piece):
    samples: Samples
    offset: float  # the time of the first sample
    times: NDArray[np.float64]  # (segment, 2)
    phones: NDArray[np.int64]

    @property
    def nbytes(self) -> int:
        return 16 * self.samples.nbytes  # with the speech detector; the encoder takes its windows in groups that fit


@dataclass(frozen=True)
class WindowReader:
    """Windows at 16 kHz, each with the segments whose centres lie in it."""

    seconds: float
    high_hz: float
    with_phones: bool
    crop_seed: tuple[int, ...] = ()  # with one, the windows are short crops of random lengths

    def __call__(self, row: Row) -> Generator[Window, None, Fingerprint]:
        audio = AudioSpan(row, _RATE, self.high_hz)
        given = SpanPhones(row, audio) if self.with_phones else None
        times, codes = given.spoken()[:2] if given else (np.zeros((0, 2)), np.zeros(0, np.int64))
        centres = (times.mean(1) - row.start) * _RATE
        random = np.random.default_rng([*self.crop_seed, zlib.crc32(audio.cut(0, _RATE).tobytes())])
        usual = (random.uniform(*_CROP_SECONDS) if self.crop_seed else self.seconds for _ in count())
        for first, samples in _excerpts(audio, ((seconds, LONGEST_WINDOW * seconds) for seconds in usual)):
            own = slice(*np.searchsorted(centres, [first, first + len(samples)]))
            yield Window(samples, row.start + first / _RATE, times[own], codes[own])
        return finish(audio, given)
