"""One pass over some rows, as the three parts of a predict loop: its batches, its step and its writing."""

from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch

from accent_torch.data.manifest import Row
from accent_torch.errors import Failure, ItemError
from accent_torch.extraction.progress import Tally
from accent_torch.media.batches import MediaBatch
from accent_torch.media.prefetch import Prefetch
from accent_torch.ops.memory import budget, within_memory
from accent_torch.store.shards import Arrays, Store

Result = str | Failure  # a row's key in the store, or why it has none
_NO_ROOM = Failure("out of memory", "the device has no room for one piece of this recording")


class End(NamedTuple):
    """What follows a row's pieces: the keys for its features and for a failure."""

    key: str
    failure_key: str
    failure: Failure | None = None
    extras: Arrays | None = None  # further columns


class Output(NamedTuple):
    """What a step made of some pieces of one row."""

    row_index: int
    pieces: int
    result: Arrays | Failure


@dataclass
class _Unfinished:
    parts: list[Arrays] = field(default_factory=list)
    pending: int = 0  # pieces; all are counted once the end is known
    end: End | None = None
    failure: Failure | None = None


class Pass(ABC):
    def __init__(self, rows: Sequence[Row], store: Store, device: torch.device) -> None:
        self.rows, self.store, self.device = rows, store, device
        self.batch_bytes = budget(device) // 2  # the other half is for the work on it
        self.share: Sequence[int] = range(len(rows))
        self.advance: Callable[[], None] = lambda: None
        self.results: dict[int, Result] = {}
        self._unfinished: dict[int, _Unfinished] = defaultdict(_Unfinished)
        self._states: dict[int, Any] = {}

    @abstractmethod
    def events(self) -> AbstractContextManager[Iterator[tuple[int, Any]]]:
        """The pieces of each row in the share that the store does not settle, and every row's `End`."""

    @abstractmethod
    def compute(self, batch: MediaBatch, states: Sequence[Any]) -> tuple[Sequence[Arrays | Failure], Sequence[Any]]:
        """A result for each recording, and the state with which its next pieces continue."""

    def check(self, features: Arrays, state: Any) -> None:  # noqa: B027
        """Raise ItemError if a finished row's features are not fit to use."""

    def batches(self) -> Generator[MediaBatch, None, None]:
        """A thread gathers them into pinned memory, one ahead."""
        last = None
        self._tally(0)
        with self.events() as events, Prefetch(self._gathered(events), 1 << 20) as ahead:
            for place, event in ahead:
                if isinstance(event, MediaBatch):
                    if last:
                        last.following = event
                    yield (last := event)
                else:
                    index, pieces = place
                    self._unfinished[index].end = event
                    self._count(index, pieces)

    def _gathered(self, events: Iterator[tuple[int, Any]]) -> Iterator[tuple[Any, MediaBatch | End]]:
        """Batches, and each end with its row and the number of its pieces."""
        kinds: dict[object, list[tuple[int, Any]]] = defaultdict(list)
        counts, waiting = Counter[int](), 0

        def full() -> Iterator[tuple[None, MediaBatch]]:
            return ((None, MediaBatch(self.rows, kinds.pop(kind), self.device)) for kind in list(kinds))

        for index, event in events:
            if isinstance(event, End):
                yield (index, counts.pop(index, 0)), event
                continue
            if waiting + event.nbytes > self.batch_bytes:
                yield from full()
                waiting = 0
            kinds[event.kind].append((index, event))
            counts[index], waiting = counts[index] + 1, waiting + event.nbytes
        yield from full()

    @torch.no_grad()
    def step(self, batch: MediaBatch) -> list[Output]:
        """If the GPU has no room for the batch, its halves run in turn, and later batches are that small."""
        with suppress(torch.OutOfMemoryError):  # go on outside, since the traceback holds on to the tensors
            compute = within_memory(self.compute) if len(batch.pieces) == 1 else self.compute
            results, states = compute(batch.upload(), [self._states.get(index) for index in batch.indices])
            self._states.update(zip(batch.indices, states, strict=True))
            batch.release()
            return list(map(Output, batch.indices, map(len, batch.recordings), results))
        if batch.following:
            batch.following.release()
        batch.release()
        if len(batch.pieces) == 1:
            return [Output(batch.indices[0], 1, _NO_ROOM)]
        self.batch_bytes = min(self.batch_bytes, batch.nbytes // 2)
        return [output for half in batch.halves() for output in self.step(half)]

    def write(self, outputs: Sequence[Output]) -> None:
        for index, pieces, result in outputs:
            if isinstance(result, Failure):
                self._unfinished[index].failure = result
            else:
                self._unfinished[index].parts.append(result)
            self._count(index, -pieces)

    def _count(self, index: int, pieces: int) -> None:
        """Store the row once it has ended and all its pieces are computed."""
        row = self._unfinished[index]
        row.pending += pieces
        if row.pending or not row.end:
            return
        del self._unfinished[index]
        state, failure, features = self._states.pop(index, None), row.end.failure or row.failure, None
        if row.parts and not failure:
            features = {column: np.concatenate([part[column] for part in row.parts]) for column in row.parts[0]}
            try:
                features |= row.end.extras or {}
                self.check(features, state)
            except ItemError as error:
                failure = error.failure
        self.store.record(self.rows[index].id, row.end.failure_key if failure else row.end.key, failure or features)
        self.results[index] = failure or row.end.key
        self._tally(bool(failure))
        self.advance()

    def _tally(self, failures: int) -> None:
        if isinstance(self.advance, Tally):
            self.advance.failed = (self.advance.failed or 0) + failures


def drive_directly(work: Pass, batches: Iterator[MediaBatch]) -> None:
    """Lightning's predict loop, for callers that would rather not import it. It too fetches one batch ahead."""
    for batch, _ in pairwise(chain(batches, [None])):
        assert batch
        work.write(work.step(batch))
