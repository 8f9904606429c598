"""Where a job keeps its features, and how it shares the work between ranks."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from accent_torch.data.manifest import Row
from accent_torch.data.store import Store
from accent_torch.errors import Failure
from accent_torch.extraction import Extraction, Resources, Result
from accent_torch.frontends import FrontEnd

Advance = Callable[[], None]


class Extracted(NamedTuple):
    """Rows whose features are in a store, or which have failed."""

    rows: Sequence[Row]
    results: Sequence[Result]
    store: Store
    parts: Sequence["Extracted"] = ()  # those of a fused model's streams; a row has then failed only if both did

    @property
    def streams(self) -> Sequence["Extracted"]:
        return self.parts or [self]

    def take(self, indices: Iterable[int]) -> "Extracted":
        indices = list(indices)
        parts = [part.take(indices) for part in self.parts]
        return Extracted([self.rows[i] for i in indices], [self.results[i] for i in indices], self.store, parts)

    def keys(self) -> dict[int, str]:
        """The key of each row that has not failed."""
        return {index: result for index, result in enumerate(self.results) if not isinstance(result, Failure)}

    def contents(self) -> list[object]:
        """For rows that have not failed, values that are equal where they hold the same stretch of the same sound.

        Two speakers' tiers of one conversation differ, by their phones.
        """
        spans = [(self.store.digests.of(row.locate(row.path)), row.start, row.end) for row in self.rows]
        counts = Counter(spans)
        return [
            (span, self.store.read([key], "phone")[0].tobytes())
            if counts[span] > 1 and "phone" in self.store.entries.get(key, ())
            else span
            for span, key in zip(spans, self.keys().values(), strict=True)
        ]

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

    def shared_out(
        self,
        description: str,
        rows: Sequence[Row],
        store: Store,
        work: Callable[[Sequence[int], Advance], dict[int, Result]],
    ) -> Extracted:
        """Have each rank do `work` on the indices of its share of the rows."""
        share = range(self.rank, len(rows), self.ranks)
        with self.progress(description, len(share)) as advance:
            own = work(share, advance)
        results = self.gather(own)
        store.refresh()
        return Extracted(rows, [results[index % self.ranks][index] for index in range(len(rows))], store)

    def extract(
        self, frontend: FrontEnd, rows: Sequence[Row], columns: Collection[str] = (), description: str = "Extracting"
    ) -> Extracted:
        store = Store.create(self.root, frontend.fingerprint())
        extraction = Extraction(frontend, frontend.columns(columns), rows, store, self.resources)
        return self.shared_out(description, rows, store, extraction.run)
