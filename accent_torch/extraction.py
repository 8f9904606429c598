"""Run a front end over rows and into a store, skipping what the store has."""

import os
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import version
from typing import Any, NamedTuple

import numpy as np
import torch

from accent_torch.data.decoder import Decoder
from accent_torch.data.lanes import interleaved
from accent_torch.data.manifest import Row
from accent_torch.data.nvdec import gpu_decoders
from accent_torch.data.store import Arrays, Store, digest_of
from accent_torch.errors import Failure, InputError, ItemError
from accent_torch.frontends import FrontEnd

Result = str | Failure  # a row's key in the store, or why it has none
_VERSIONS = [version(package) for package in ("accent-torch", "av")]


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@dataclass(frozen=True)
class Resources:
    num_workers: int | None = None
    batch_mb: int | None = None
    timeout: float = 120.0
    retry_failed: bool = False
    recogniser: str = "openai/whisper-base"

    def __post_init__(self) -> None:
        if (self.num_workers or 0) < 0 or (self.batch_mb is not None and self.batch_mb < 1) or self.timeout <= 0:
            raise InputError("num_workers, batch_mb and timeout must be positive.")


class _End(NamedTuple):
    """The last event of a row."""

    key: str
    failure: Failure | None = None


@dataclass
class _Item:
    """A row on its way through."""

    pieces: list[Any] = field(default_factory=list)
    parts: list[Arrays] = field(default_factory=list)
    state: Any = None
    failure: Failure | None = None
    end: _End | None = None


class Extraction:
    def __init__(
        self, frontend: FrontEnd, columns: Collection[str], rows: Sequence[Row], store: Store, resources: Resources
    ) -> None:
        self.frontend, self.columns, self.rows, self.store = frontend, columns, rows, store
        self.resources = resources
        self.budget = (resources.batch_mb or (4096 if frontend.device.type == "cuda" else 96)) << 20
        self._items: dict[int, _Item] = {}

    @torch.no_grad()
    def run(self, share: Sequence[int], advance: Callable[[], None] = lambda: None) -> dict[int, Result]:
        """Process the rows with these indices."""
        results: dict[int, Result] = {}
        workers = usable_cores() if self.resources.num_workers is None else max(1, self.resources.num_workers)
        reader, timeout = self.frontend.reader(), self.resources.timeout
        on_gpu = gpu_decoders(reader, timeout, self.frontend.device)
        lanes = partial(interleaved, reader=reader, timeout_seconds=timeout, others=on_gpu)

        def settle(indices: Collection[int]) -> None:
            for index in indices:
                results[index] = self._finish(index)
                advance()

        def compute() -> None:
            self._compute_all()
            settle([index for index, item in self._items.items() if item.end])

        waiting = 0
        try:
            with lanes(share, self._events, workers=workers, budget=self.budget) as events:
                for index, event in events:
                    item = self._items.setdefault(index, _Item())
                    if isinstance(event, _End):
                        item.end = event
                        if event.failure or not item.pieces:
                            settle([index])
                        continue
                    if waiting and waiting + event.nbytes > self.budget:
                        compute()
                        waiting = 0
                    item.pieces.append(event)
                    waiting += event.nbytes
            compute()
        finally:
            self.store.flush()
        return results

    def _key(self, row: Row) -> str:
        digests = self.store.digests
        return digest_of([digests.of(row.locate(row.path)), row.start, row.end, self.frontend.inputs(row, digests)])

    def _events(self, index: int, decoder: Decoder) -> Iterator[Any]:
        """A row's pieces, unless the store settles it, and then its end. This runs in a lane's thread."""
        row, key = self.rows[index], ""
        if row.failure:
            yield _End(key, row.failure)
            return
        try:
            key = self._key(row)
            if not self.store.has(key, self.columns):
                if not self.resources.retry_failed and (failure := self.store.failures.get(_failure_key(row, key))):
                    raise ItemError(failure.reason, failure.detail)
                yield from decoder.read(row)
                if self._key(row) != key:
                    key = ""
                    raise ItemError("changed while it was read")
            yield _End(key)
        except ItemError as error:
            yield _End(key, error.failure)

    def _compute_all(self) -> None:
        kinds: dict[object, list[_Item]] = {}
        for item in self._items.values():
            if item.pieces:
                kinds.setdefault(item.pieces[0].kind, []).append(item)
        for items in kinds.values():
            work = [(item, piece) for item in items for piece in item.pieces]
            for item in items:
                item.pieces = []
            self._compute(work)

    def _compute(self, work: Sequence[tuple[_Item, Any]]) -> None:
        """Run pieces as one batch or, if the GPU has no room for that, as two halves."""
        pieces: dict[int, list[Any]] = {}
        for item, piece in work:
            pieces.setdefault(id(item), []).append(piece)
        items = list({id(item): item for item, _ in work}.values())
        try:
            batch, states = self.frontend(list(pieces.values()), [item.state for item in items], self.columns)
        except torch.OutOfMemoryError:
            pass  # try again outside this block, whose traceback holds on to the tensors
        else:
            columns = {column: rows.to("cpu").unbind() for column, rows in batch.items()}
            for position, (item, state) in enumerate(zip(items, states, strict=True)):
                item.parts.append({column: rows[position].numpy().copy() for column, rows in columns.items()})
                item.state = state
            return
        torch.cuda.empty_cache()
        if len(work) == 1:
            items[0].failure = Failure("out of memory", "the device has no room for one piece of this recording")
            return
        self.budget = min(self.budget, sum(piece.nbytes for _, piece in work) // 2)
        self._compute(work[: len(work) // 2])
        self._compute(work[len(work) // 2 :])

    def _finish(self, index: int) -> Result:
        row, item = self.rows[index], self._items.pop(index)
        assert item.end
        key, failure, features = item.end.key, item.end.failure or item.failure, None
        if item.parts and not failure:
            features = {column: np.concatenate([part[column] for part in item.parts]) for column in item.parts[0]}
            try:
                self.frontend.check(features, item.state)
            except ItemError as error:
                failure = error.failure
        if failure:
            self.store.record(row.id, _failure_key(row, key), failure)
            return failure
        self.store.record(row.id, key, features)
        return key


def _failure_key(row: Row, key: str) -> str:
    """Unlike features, a failure is not shared by files of equal content, which it names, nor outlasts an upgrade."""
    files = [str(row.locate(name)) for name in (row.path, row.alignment, row.landmarks)]
    return digest_of([key, files, _VERSIONS])
