"""Choose and cut the segments of a listening test, evenly across classes, speakers and lengths."""

import io
import random
import wave
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from accent_torch.data.manifest import Row
from accent_torch.errors import Failure, ItemError
from accent_torch.media.audio import SILENCE, Samples, speech_span
from accent_torch.media.cues import samples_of, span_seconds

MIN_SECONDS = 0.5
_LEVEL = 0.05  # root mean square, of full scale


class Cut(NamedTuple):
    row: Row
    start: float
    end: float
    samples: Samples


def as_wav(samples: Samples, rate: int) -> bytes:
    """At one level and with no metadata, faded so that a cut does not click."""
    gain = min(_LEVEL / max(float(samples.std()), SILENCE), 0.99 / max(float(np.abs(samples).max()), SILENCE))
    edge = np.minimum(np.arange(len(samples)), np.arange(len(samples))[::-1])
    with wave.open(content := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes((samples * gain * (edge / (0.01 * rate)).clip(max=1) * 32767).astype("<i2").tobytes())
    return content.getvalue()


def _in_turn[T](sources: Iterable[Iterator[T]]) -> Iterator[T]:
    waiting = deque(sources)
    while waiting:
        if (item := next(source := waiting.popleft(), None)) is not None:
            waiting.append(source)
            yield item


class Cutter:
    """Reads only the recordings that it comes to. Those that fail are kept in `failures`."""

    def __init__(self, seconds: float, rate: int, seed: int) -> None:
        self.seconds, self.rate, self.random = seconds, rate, random.Random(seed)
        self.failures: dict[Row, Failure] = {}
        self._length = seconds

    def rounds(self, rows: Sequence[Row]) -> Iterator[tuple[Cut, ...]]:
        """One segment of each class at a time, all cut to one length, for as long as every class has speech left."""
        classes = [self._of_class([row for row in rows if row.label == c]) for c in sorted({row.label for row in rows})]
        rounds = zip(*classes, strict=False)
        while True:
            for third in self._shuffled([1, 2, 3]):
                self._length = max(self.seconds * third / 3, MIN_SECONDS)
                if (cuts := next(rounds, None)) is None:
                    return
                yield cuts

    def _shuffled[T](self, items: Iterable[T]) -> list[T]:
        return self.random.sample(listed := list(items), len(listed))

    def _of_class(self, rows: Sequence[Row]) -> Iterator[Cut]:
        """Speakers take turns, genders alternating, and so do each speaker's recordings."""
        speakers, genders = defaultdict(list), defaultdict(list)
        for row in self._shuffled(rows):
            speakers[row.speaker].append(row)
        for own in self._shuffled(speakers.values()):
            genders[own[0].gender[:1]].append(own)
        return _in_turn(_in_turn(map(self._of_row, own)) for own in _in_turn(map(iter, genders.values())))

    def _of_row(self, row: Row) -> Iterator[Cut]:
        """Segments that do not overlap, from anywhere between the leading and the trailing silence."""
        try:
            length = span_seconds(row)
            start, end = speech_span(row.media, row.start, row.end, 0.05, row.track, row.channel)
            if (length := min(end or np.inf, row.start + length) - start) < MIN_SECONDS:
                raise ItemError("too short", f"a segment needs {MIN_SECONDS} s")
            count, usable = max(1, int(length / self.seconds)), False
            for slot in self._shuffled(range(count)):
                wanted = min(self._length, length / count)
                first = start + slot * length / count + self.random.uniform(0, length / count - wanted)
                if cut := self._cut(row, round(first, 2), wanted):
                    usable = True
                    yield cut
            if not usable:
                raise ItemError("no speech", "the level hardly changes")
        except ItemError as error:
            self.failures[row] = error.failure
        except (OSError, ValueError) as error:
            self.failures[row] = Failure("unreadable file", str(error))

    def _cut(self, row: Row, start: float, seconds: float) -> Cut | None:
        """Each end moves inwards to the quietest moment near it, so that few sounds are cut through."""
        hop = self.rate // 100
        samples = samples_of(row, self.rate, start, start + seconds)
        power = samples[: len(samples) // hop * hop].reshape(-1, hop).var(1)
        # Speech rises and falls, and a long pause does not.
        if len(power) < 90 * MIN_SECONDS or power.max() < max(SILENCE**2, 4 * float(np.percentile(power, 10))):
            return None
        reach = min(25, len(power) // 10)
        first, stop = int(power[:reach].argmin()), len(power) - int(power[::-1][:reach].argmin())
        return Cut(row, round(start + first / 100, 2), round(start + stop / 100, 2), samples[first * hop : stop * hop])
