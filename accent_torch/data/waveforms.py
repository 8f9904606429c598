"""Whole recordings as pieces of bounded length, for front ends that need no alignment."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from accent_torch.data import phones
from accent_torch.data.audio import Samples, Tape
from accent_torch.data.manifest import Row
from accent_torch.data.speech import SpanPhones

MARGIN_FRAMES = 2
_PIECE_FRAMES = 6000


class FramesPiece(NamedTuple):
    samples: Samples
    skip: int  # the 10 ms frames at the start that belong to the piece before
    count: int  # type: ignore[assignment]
    phones: NDArray[np.int64]  # the recording's given phones, with its first piece
    bounds: NDArray[np.int64]  # (segment, 2): their first frames, and the frames after their last

    @property
    def nbytes(self) -> int:
        return 20 * self.samples.nbytes

    @property
    def kind(self) -> object:
        return None


@dataclass(frozen=True)
class FramesReader:
    sample_rate: int
    high_hz: float

    def __call__(self, row: Row) -> Iterator[FramesPiece]:
        hop, tape = self.sample_rate // 100, Tape(row, self.sample_rate, self.high_hz)
        given = SpanPhones(row, tape) if row.has_phones else None
        spoken = [interval for interval in (given.intervals if given else ()) if interval.label != phones.PAUSE]
        codes = np.array([phones.encode(interval.label) for interval in spoken], np.int64)
        times = np.array([interval[:2] for interval in spoken]).reshape(-1, 2) - row.start
        bounds, done = np.ceil(100 * times - 1e-3).clip(0).astype(np.int64), 0
        while True:
            skip = min(done, MARGIN_FRAMES)
            samples = tape.cut((done - skip) * hop, (done + _PIECE_FRAMES + MARGIN_FRAMES) * hop)
            if (count := min(len(samples) // hop - skip, _PIECE_FRAMES)) <= 0:
                break
            yield FramesPiece(samples, skip, count, codes, bounds)
            codes, bounds, done = codes[:0], bounds[:0], done + count
        heard_until = tape.finish()
        if given:
            given.check(heard_until)


class Excerpt(NamedTuple):
    samples: Samples

    @property
    def nbytes(self) -> int:
        return 6 << 20  # a recogniser's activations, whatever the length

    @property
    def kind(self) -> object:
        return None


@dataclass(frozen=True)
class ExcerptReader:
    """Excerpts of at most 30 s at 16 kHz, cut where it is quietest so that no word is split."""

    def __call__(self, row: Row) -> Iterator[Excerpt]:
        rate, first = 16_000, 0
        tape = Tape(row, rate)
        while len(samples := tape.cut(first, first + 30 * rate + 1)):
            if len(samples) > 30 * rate:
                power = samples[22 * rate : 30 * rate].reshape(-1, rate // 50).var(1)
                samples = samples[: 22 * rate + (np.convolve(power, np.ones(8), "valid").argmin() + 4) * (rate // 50)]
            yield Excerpt(samples)
            first += len(samples)
        tape.finish()
