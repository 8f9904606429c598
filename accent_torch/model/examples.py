"""What a head learns from and is calibrated on: recordings, their changed copies, and parts of those."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import groupby, islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from accent_torch.data.manifest import Row
from accent_torch.extraction.workspace import Extracted
from accent_torch.heads import Head
from accent_torch.phonetics import phones
from accent_torch.ragged import Batch, Ragged, ranges
from accent_torch.store.features import Batches, Deferred
from accent_torch.transfer import upload

HARSH = -1


class Example(NamedTuple):
    """Some steps of a stored entry."""

    copy: int  # 0 for the recording itself, 1 and up for the corpus's copies, or HARSH
    row: int  # its index in the corpus
    first: int
    stop: int
    steps: int  # in the whole entry

    def half(self, second: bool) -> "Example":
        """The part that lies in one half of the entry."""
        middle = self.steps // 2
        return self._replace(first=max(self.first, middle)) if second else self._replace(stop=min(self.stop, middle))


def _version(corpus: Extracted, copy: int) -> Extracted:
    return corpus.harsh[0] if copy == HARSH else [corpus, *corpus.copies][copy]


def whole(corpus: Extracted, head: Head, copy: int = 0) -> list[Example]:
    """Of each row that has not failed."""
    own, usable = _version(corpus, copy), corpus.keys()
    steps = {row: own.store.entries[key][head.columns[0]].rows for row, key in own.keys().items() if row in usable}
    return [Example(copy, row, 0, count, count) for row, count in steps.items()]


def windows(corpus: Extracted, head: Head, copy: int = 0) -> list[Example]:
    """The parts that the encoder took by themselves, if the head has such a column; else the whole."""
    entries, own = whole(corpus, head, copy), _version(corpus, copy)
    if not head.window_rows:
        return entries
    counts = own.store.read([str(own.results[entry.row]) for entry in entries], head.window_rows)
    return [
        entry._replace(first=int(stop - size), stop=int(stop))
        for entry, sizes in zip(entries, counts, strict=True)
        for size, stop in zip(sizes, sizes.cumsum(), strict=True)
    ]


class Examples:
    """Batches of examples in order. Columns that do not have a row for each step are taken whole."""

    def __init__(
        self, corpus: Extracted, head: Head, examples: Sequence[Example], columns: Collection[str], phoned: bool = False
    ) -> None:
        """If `phoned`, each frame gets its `phone` from the row's alignment."""
        self.rows, self.phoned, self.device = corpus.rows, phoned, head.device
        self.sets: list[tuple[Batches, list[list[Example]]]] = []
        for copy, of_copy in groupby(examples, lambda example: example.copy):
            own, entries = _version(corpus, copy), [list(same) for _, same in groupby(of_copy, lambda e: e.row)]
            keys = [str(own.results[entry[0].row]) for entry in entries]
            self.sets.append((Batches(own.store, keys, columns, head.device), entries))

    def __iter__(self) -> Iterator[Batch]:
        for batches, entries in self.sets:
            remaining = iter(entries)
            for keys, batch in zip(batches.parts, batches, strict=True):
                own = list(islice(remaining, len(keys)))
                if self.phoned:
                    times = zip(own, batches.store.read(keys, "frame"), strict=True)
                    codes = [_phones_at(self.rows[entry[0].row], spans.mean(1)) for entry, spans in times]
                    batch = batch | {"phone": Ragged.from_arrays(codes, self.device)}
                yield _cut(batch, own, self.device)


def _cut(batch: Batch, entries: Sequence[Sequence[Example]], device: torch.device) -> Batch:
    steps, examples = [own[0].steps for own in entries], [(at, e) for at, own in enumerate(entries) for e in own]
    if [e.stop - e.first for _, e in examples] == steps:
        return batch

    def excerpts(rows: Ragged) -> Ragged:
        starts, stepwise = np.cumsum(rows.sizes) - rows.sizes, rows.sizes == steps
        firsts = [int(starts[at]) + e.first * stepwise for at, e in examples]
        sizes = [e.stop - e.first if stepwise else rows.sizes[at] for at, e in examples]

        def read() -> Tensor:
            spans = upload([firsts, sizes], device)
            return rows.values.index_select(0, ranges(spans[0], spans[1], sum(sizes)).values)

        return Deferred.reading(read, sizes, device)

    return {name: excerpts(rows) for name, rows in batch.items()}


def _phones_at(row: Row, times: np.ndarray) -> np.ndarray:
    """Between the row's phones is the pause. It is -1 for a row without phones, and for an unknown word."""
    if not row.phones:
        return np.full(len(times), -1, np.int64)
    starts, ends, codes = (np.array(column) for column in zip(*row.phones, strict=True))
    place = (np.searchsorted(starts, times, "right") - 1).clip(0)
    found = np.where((starts[place] <= times) & (times < ends[place]), codes[place], phones.encode(phones.PAUSE))
    return np.where(found == phones.encode(phones.UNKNOWN), -1, found)


def long_enough(examples: Iterable[Example], head: Head) -> list[Example]:
    return [example for example in examples if example.stop - example.first >= head.least_crop]
