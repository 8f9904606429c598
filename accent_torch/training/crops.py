"""Crops of speech of one length, drawn evenly from classes and speakers, and decoded as they are needed."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import batched
from typing import NamedTuple

import numpy as np

from accent_torch.errors import InputError, ItemError
from accent_torch.extraction.resources import Resources, usable_cores
from accent_torch.extraction.workspace import Extracted
from accent_torch.frontends.augmentation import Augmentation, Copy, Draw
from accent_torch.frontends.encoder import FRAME
from accent_torch.media.decoder import Decoder
from accent_torch.media.prefetch import interleaved
from accent_torch.media.waveforms import ExcerptReader
from accent_torch.networks.pretrained import RATE

_HELD_BACK = 0.25  # of each recording's speech, at its end
_LONGEST_SPAN = 30  # seconds that are decoded for one crop, pauses included
_AHEAD_BYTES = 256 << 20
Voices = list[list[list[int]]]  # rows, by class and speaker


class Crop(NamedTuple):
    row: int
    first: int  # among the row's frames of speech
    stop: int


class Decoded(NamedTuple):
    """A crop on the host. Drawing its changes takes longer than a GPU needs to learn from it, so its thread does."""

    samples: np.ndarray
    draw: Draw
    row: int

    @property
    def nbytes(self) -> int:
        return self.samples.nbytes + self.draw.room.nbytes + self.draw.noise.nbytes


class Crops:
    """From rows whose stored `frame` column says where their speech is. Pauses are cut out, as in extraction."""

    def __init__(self, corpus: Extracted, frames: int, augmentation: Augmentation, resources: Resources) -> None:
        self.corpus, self.keys, self.frames, self.resources = corpus, corpus.keys(), frames, resources
        self.copy = Copy(augmentation, 0)
        self.sizes = {row: corpus.store.entries[key]["frame"].rows for row, key in self.keys.items()}

    def voices(self, rows: Sequence[int]) -> Voices:
        """The rows with speech on both sides of the cut, by class and speaker."""
        found: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
        for index in (index for index in rows if self.sizes[index] * _HELD_BACK >= 1):
            found[self.corpus.rows[index].label][self.corpus.rows[index].speaker].append(index)
        return [list(found[label].values()) for label in sorted(found)]

    def draw(self, voices: Voices, numbers: Sequence[int], seed: int, held_back: bool = False) -> list[Crop]:
        """The classes take turns. A crop depends on its number alone, and so not on the rank or on a restart."""
        crops = []
        for number in numbers:
            choose, speakers = np.random.default_rng([seed, number]).integers, voices[number % len(voices)]
            rows = speakers[choose(len(speakers))]
            size = self.sizes[row := rows[choose(len(rows))]]
            cut = size - int(size * _HELD_BACK)
            start, stop = (cut, size) if held_back else (0, cut)
            first = start + int(choose(max(1, stop - start - self.frames + 1)))
            crops.append(Crop(row, first, min(stop, first + self.frames)))
        return crops

    def batches(self, crops: Sequence[Crop], size: int) -> Iterator[list[Decoded]]:
        workers = usable_cores() if self.resources.num_workers is None else max(1, self.resources.num_workers)
        decoders = [Decoder(ExcerptReader(0), self.resources.timeout) for _ in range(workers)]
        with interleaved(range(len(crops)), lambda at, own: self._read(crops[at], own), decoders, _AHEAD_BYTES) as read:
            for pairs in batched(read, size):
                yield [decoded for _, decoded in pairs]

    def _read(self, crop: Crop, decoder: Decoder) -> Iterator[Decoded]:
        """Speech that is too short is repeated."""
        row, (times,) = self.corpus.rows[crop.row], self.corpus.store.read([self.keys[crop.row]], "frame")
        starts = times[crop.first : crop.stop, 0].astype(float)
        starts = starts[starts < starts[0] + _LONGEST_SPAN]
        try:
            span = row._replace(start=float(starts[0]), end=float(starts[-1]) + FRAME / RATE, phones=())
            sound = np.concatenate([piece.samples for piece in decoder.read(span)])
        except ItemError as error:
            if error.failure.reason not in ("silent audio", "unclear channel"):  # which a crop of a good row may be
                raise InputError(f"{row.place}: it could not be read again for training ({error}).") from None
            sound = np.zeros(1, np.float32)
        places = np.round((starts - starts[0]) * RATE).astype(int)[:, None] + np.arange(FRAME)
        samples = np.resize(sound.take(places, mode="clip"), self.frames * FRAME)
        yield Decoded(samples, self.copy.draw(samples, RATE, False), crop.row)
