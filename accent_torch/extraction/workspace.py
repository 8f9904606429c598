"""Where a job keeps its features, and how it shares the work between ranks."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch

from accent_torch.data.fingerprints import Fingerprint, same_content
from accent_torch.data.given_phones import take_turns
from accent_torch.data.manifest import Row
from accent_torch.errors import Failure
from accent_torch.extraction.frontend_pass import FrontEndPass
from accent_torch.extraction.passes import Pass, Result, drive_directly
from accent_torch.extraction.resources import Resources
from accent_torch.frontends import FrontEnd
from accent_torch.media.batches import MediaBatch
from accent_torch.store.shards import FINGERPRINT, NOTE, Arrays, Store

Advance = Callable[[], None]
_SKIPPED = Failure("not processed", "the trainer ended the pass early")


class Extracted(NamedTuple):
    """Rows whose features are in a store, or which have failed."""

    rows: Sequence[Row]
    results: Sequence[Result]
    store: Store
    parts: Sequence["Extracted"] = ()  # those of a fused model's streams; a row has then failed only if both did
    copies: Sequence["Extracted"] = ()  # of the same rows, changed, to learn from
    harsh: Sequence["Extracted"] = ()  # at most one, of some rows in heavy noise or a hall, to calibrate on

    @property
    def streams(self) -> Sequence["Extracted"]:
        return self.parts or [self]

    def take(self, indices: Iterable[int]) -> "Extracted":
        indices = list(indices)
        others = ([other.take(indices) for other in own] for own in (self.parts, self.copies, self.harsh))
        return Extracted([self.rows[i] for i in indices], [self.results[i] for i in indices], self.store, *others)

    def keys(self) -> dict[int, str]:
        """The key of each row that has not failed."""
        return {index: result for index, result in enumerate(self.results) if not isinstance(result, Failure)}

    def fingerprints(self) -> dict[int, Fingerprint]:
        """Of each row that has not failed."""
        keys = self.keys()
        return dict(zip(keys, self.store.read(list(keys.values()), FINGERPRINT), strict=True))

    def notes(self) -> dict[int, str]:
        """What the decoders had to say about rows that have not failed."""
        parts = [(part, index, key) for part in self.streams for index, key in part.keys().items()]
        noted = (own for own in parts if NOTE in (slots := own[0].store.entries[own[2]]) and slots[NOTE].rows)
        return {index: part.store.read([key], NOTE)[0].tobytes().decode() for part, index, key in noted}

    def duplicates(self) -> Iterator[tuple[Row, Row]]:
        """Each row that holds the same sound or pictures as an earlier one, with that one.

        Two speakers' tiers of one conversation differ, by their phones.
        """
        for part in self.streams:
            indices = list(fingerprints := part.fingerprints())
            for pair in same_content(list(fingerprints.values())):
                later, earlier = (part.rows[indices[at]] for at in pair)
                if not take_turns(later, earlier):
                    yield later, earlier

    def rows_with_failures(self) -> list[Row]:
        return [row._replace(failure=r) if isinstance(r, Failure) else row for row, r in self.outcomes()]

    def outcomes(self) -> list[tuple[Row, Result]]:
        return list(zip(self.rows, self.results, strict=True))


def _no_progress(description: str, total: int) -> AbstractContextManager[Advance]:
    return nullcontext(lambda: None)


@dataclass
class Workspace:
    """All ranks make the same calls in the same order, and all of them get the whole result."""

    root: Path
    resources: Resources = field(default_factory=Resources)
    rank: int = 0
    ranks: int = 1
    gather: Callable[[Any], list[Any]] = lambda value: [value]
    progress: Callable[[str, int], AbstractContextManager[Advance]] = _no_progress
    drive: Callable[[Pass, Iterator[MediaBatch]], None] = drive_directly
    precision: torch.dtype | None = None  # of the networks, if the user has chosen one
    spare: Path | None = None  # takes what is new, if the store is read-only
    _stores: dict[str, Store] = field(default_factory=dict)

    def store(self, settings: Mapping[str, Any]) -> Store:
        store = Store.create(self.root, settings, self.spare)
        self._stores[store.folder.name] = store
        return store

    def run(self, work: Pass, description: str) -> Extracted:
        """Each rank takes a share of the rows."""
        work.share = range(self.rank, len(work.rows), self.ranks)
        try:
            with self.progress(description, len(work.share)) as work.advance, closing(work.batches()) as batches:
                self.drive(work, batches)
        finally:
            work.store.flush()
        shares = self.gather(work.results)
        work.store.refresh()
        return Extracted(
            work.rows, [shares[i % self.ranks].get(i, _SKIPPED) for i in range(len(work.rows))], work.store
        )

    def extract(
        self, frontend: FrontEnd, rows: Sequence[Row], columns: Collection[str] = (), description: str = "Extracting"
    ) -> Extracted:
        frontend.precision, store = self.precision, self.store(frontend.fingerprint())
        work = FrontEndPass(frontend, frontend.columns(columns), rows, store, self.resources, self._with_phones)
        return self.run(work, description)

    def alignment(self, row: Row) -> Arrays:
        """The automatic one that the row names."""
        name, _, key = row.aligned.partition("/")
        return self._stores[name].entry(key)

    def _with_phones(self, row: Row) -> Row:
        if not row.aligned:
            return row
        found = self.alignment(row)
        return row._replace(phones=list(zip(*found["time"].T.tolist(), found["phone"].tolist(), strict=True)))
