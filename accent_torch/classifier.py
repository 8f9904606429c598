"""A front end and a head together: fit on extracted rows, score them, or predict from files."""

import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from accent_torch.data.features import Batches
from accent_torch.data.manifest import Row, rows_from_paths
from accent_torch.data.store import Store, digest_of
from accent_torch.errors import Failure, InputError
from accent_torch.evaluation.results import Prediction
from accent_torch.evaluation.splits import tuning_folds
from accent_torch.extraction import Extraction, Resources, Result
from accent_torch.frontends import FrontEnd
from accent_torch.heads import Head, Targets


class Extracted(NamedTuple):
    """Rows whose features are in a store, or which have failed."""

    rows: Sequence[Row]
    results: Sequence[Result]
    store: Store

    def take(self, indices: Iterable[int]) -> "Extracted":
        indices = list(indices)
        return Extracted([self.rows[i] for i in indices], [self.results[i] for i in indices], self.store)

    def succeeded(self) -> list[int]:
        return [index for index, result in enumerate(self.results) if not isinstance(result, Failure)]


class Classifier(nn.Module):
    def __init__(self, frontend: FrontEnd, head: Head) -> None:
        super().__init__()
        self.frontend, self.head = frontend, head
        self.columns = frontend.columns(head.columns)
        self.classes: list[str] = []
        self.speakers: list[str] = []  # hashes of their names, to notice a test on training speakers

    def batches(self, corpus: Extracted) -> Batches:
        keys = [result for result in corpus.results if not isinstance(result, Failure)]
        return Batches(corpus.store, keys, self.head.columns, self.head.device)

    @torch.no_grad()
    def fit(self, corpus: Extracted, seed: int = 0) -> dict[str, Any]:
        """Learn from the rows, except those of the validation split, which only tune. Returns what was chosen."""
        self.classes = sorted({row.label for row in corpus.rows})
        rows = corpus.take(corpus.succeeded()).rows
        if missing := set(self.classes) - {row.label for row in rows if row.split != "validation"}:
            label = min(missing)
            failures = [r for row, r in zip(*corpus[:2], strict=True) if row.label == label and isinstance(r, Failure)]
            cause = f" The first failed with: {failures[0]}" if failures else ""
            raise InputError(f'No training recording of the class "{label}" could be used.{cause}')
        self.speakers = sorted({digest_of(speaker) for speaker in {row.speaker for row in rows}})
        numbers = {label: number for number, label in enumerate(self.classes)}
        columns = (
            [numbers[row.label] for row in rows],
            tuning_folds(rows, seed),
            [row.split != "validation" for row in rows],
        )
        labels, folds, final = (torch.tensor(column, device=self.head.device) for column in columns)
        return self.head.fit(self.batches(corpus), Targets(labels, folds, final, len(self.classes)), seed)

    def has_heard(self, speakers: Iterable[str]) -> list[str]:
        """Those of the speakers whose names were in the training data."""
        known = set(self.speakers)
        return sorted(speaker for speaker in set(speakers) if digest_of(speaker) in known)

    @torch.no_grad()
    def score(self, corpus: Extracted) -> list[Prediction]:
        """One prediction for each row, the failed ones too."""
        outcomes: list[Failure | list[float]] = []
        for batch in self.batches(corpus):
            refusals = self.head.refusals(batch)
            outcomes += [refusals.get(item, p) for item, p in enumerate(self.head(batch).softmax(1).tolist())]
        scored = iter(outcomes)
        return [
            Prediction.of(row, result if isinstance(result, Failure) else next(scored), self.classes)
            for row, result in zip(corpus.rows, corpus.results, strict=True)
        ]

    def predict(self, inputs: str | Path | Row | Iterable[str | Path | Row], **resources: Any) -> list[Prediction]:
        """Classify media files, the recordings in folders, or manifest rows. Keywords are those of `Resources`."""
        inputs = [inputs] if isinstance(inputs, str | Path | Row) else inputs
        rows = [row for item in inputs for row in ([item] if isinstance(item, Row) else rows_from_paths([item]))]
        with tempfile.TemporaryDirectory() as folder:
            store = Store.create(Path(folder), self.frontend.fingerprint())
            results = Extraction(self.frontend, self.columns, rows, store, Resources(**resources)).run(range(len(rows)))
            return self.score(Extracted(rows, [results[index] for index in range(len(rows))], store))
