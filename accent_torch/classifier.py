"""A front end and a head together: fit on extracted rows, score them, or predict from files."""

import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from accent_torch import alignment
from accent_torch.data.features import Batches
from accent_torch.data.manifest import Row, rows_from_paths
from accent_torch.data.store import digest_of
from accent_torch.errors import Failure, InputError
from accent_torch.evaluation.results import Prediction
from accent_torch.evaluation.splits import tuning_folds
from accent_torch.extraction import Resources
from accent_torch.frontends import Aligner, FrontEnd
from accent_torch.heads import Head, Targets
from accent_torch.workspace import Extracted, Workspace


class Classifier(nn.Module):
    def __init__(self, frontend: FrontEnd, head: Head, aligner: Aligner | None = None) -> None:
        super().__init__()
        frontend.columns(head.columns)  # refuses a pair that does not go together
        self.frontend, self.head, self.aligner = frontend, head, aligner or Aligner()
        self.classes: list[str] = []
        self.speakers: list[str] = []  # hashes of their names, to notice a test on training speakers

    def extract(self, workspace: Workspace, rows: Sequence[Row], training: Iterable[int] | None = None) -> Extracted:
        """Features of the rows, by way of automatic phones where they are needed.

        The aligner is first trained on the rows with the indices `training`, if given.
        """
        needed = self.frontend.phones_needed
        bare = not all(row.alignment for row in rows)
        if bare and (needed == "always" or (needed and training is not None)):
            if self.aligner.fitted or training is not None:
                rows = alignment.transcribe(workspace, self.aligner, rows)
            if training is not None:
                self.train_aligner(workspace, [rows[index] for index in training])
            rows = alignment.with_phones(workspace, self.aligner, rows, required=needed == "always")
        return workspace.extract(self.frontend, rows, self.head.columns)

    def train_aligner(self, workspace: Workspace, rows: Sequence[Row]) -> None:
        alignment.train_aligner(workspace, self.aligner, [row for row in rows if row.split != "validation"])

    def complete(self, workspace: Workspace, corpus: Extracted) -> None:
        """Add what only new recordings will need, so that a checkpoint can predict from plain media."""
        self.frontend.prepare(corpus.rows)
        if self.frontend.phones_needed == "always" and all(row.alignment for row in corpus.rows):
            self.train_aligner(workspace, corpus.take(corpus.keys()).rows)

    def batches(self, corpus: Extracted) -> Batches:
        return Batches(corpus.store, list(corpus.keys().values()), self.head.columns, self.head.device)

    @torch.no_grad()
    def fit(self, corpus: Extracted, seed: int = 0) -> dict[str, Any]:
        """Learn from the rows, except those of the validation split, which only tune. Returns what was chosen."""
        self.classes = sorted({row.label for row in corpus.rows})
        rows = corpus.take(corpus.keys()).rows
        if missing := set(self.classes) - {row.label for row in rows if row.split != "validation"}:
            label = min(missing)
            failures = [r for row, r in corpus.outcomes() if row.label == label and isinstance(r, Failure)]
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

    def probabilities(self, scores: Tensor, amounts: Tensor) -> Tensor:
        """From (item, class) scores of the head and the number of segments or frames behind each."""
        return scores.softmax(1)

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
            return self.score(self.extract(Workspace(Path(folder), Resources(**resources)), rows))
