"""What every fitted model offers: it scores extracted rows, and predicts from files."""

import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from jaxtyping import Float
from torch import Tensor

from accent_torch.data.fingerprints import known_content, packed, unpacked
from accent_torch.data.manifest import Row, rows_from_paths
from accent_torch.errors import Failure
from accent_torch.estimators.fitted import Fitted
from accent_torch.extraction.resources import Resources
from accent_torch.extraction.workspace import Extracted, Workspace
from accent_torch.model.predictions import Prediction
from accent_torch.ops.memory import limited_to, within_memory
from accent_torch.ops.precision import named_dtype
from accent_torch.store.shards import digest_of

if TYPE_CHECKING:
    from accent_torch.model.classifier import Classifier

Outcome = Failure | Float[Tensor, " class"]  # log probabilities


class Model(Fitted, ABC):
    """What a checkpoint holds: one classifier, or two that are fused."""

    def __init__(self, *buffers: str) -> None:
        super().__init__(*buffers)
        self.classes: list[str] = []
        self.speakers: list[str] = []  # hashes of their names, to notice a test on training speakers

    @property
    @abstractmethod
    def streams(self) -> list["Classifier"]: ...

    @abstractmethod
    def extract(self, workspace: Workspace, rows: Sequence[Row], training: Iterable[int] | None = None) -> Extracted:
        """Features of the rows. To fit, give the indices of the `training` rows, on which an aligner may be trained."""

    @abstractmethod
    def fit(self, corpus: Extracted, seed: int = 0) -> dict[str, Any]:
        """Learn from the rows, except those of the validation split, which only tune. Returns what was chosen."""

    @abstractmethod
    def outcomes(self, corpus: Extracted) -> Iterator[tuple[Outcome, str]]:
        """One for each row, with anything that the user should know about it."""

    def combine(self, corpus: Extracted) -> dict[str, Any]:
        """Weigh the streams, once they are calibrated. Returns what was chosen."""
        return {}

    def complete(self, workspace: Workspace, corpus: Extracted) -> None:
        """Add what only new recordings will need, so that a checkpoint can predict from media and know its own."""
        for stream, part in zip(self.streams, corpus.streams, strict=True):
            for name, tuning in (("learnt", False), ("tuned_on", True)):
                own = [
                    mark for at, mark in part.fingerprints().items() if (part.rows[at].split == "validation") == tuning
                ]
                setattr(stream, name, torch.from_numpy(packed(own)))
            stream.frontend.prepare(part.rows)
            stream.frontend.keep_for(stream.head.columns)
            if stream.frontend.phones_needed == "always" and all(row.alignment for row in part.rows):
                stream.train_aligner(workspace, part.take(part.keys()).rows)

    def has_heard(self, speakers: Iterable[str]) -> list[str]:
        """Those of the speakers whose names were in the training data."""
        known = set(self.speakers)
        return sorted(
            speaker for speaker in set(speakers) if {digest_of(speaker), digest_of(speaker.casefold())} & known
        )

    def has_learnt(self, corpus: Extracted, or_tuned: bool) -> list[int]:
        """The rows whose sound or pictures were in the training data. A checkpoint before format 3 cannot tell."""
        found: set[int] = set()
        for stream, part in zip(self.streams, corpus.streams, strict=True):
            known = [
                mark for own in (stream.learnt, stream.tuned_on)[: 1 + or_tuned] for mark in unpacked(own.cpu().numpy())
            ]
            indices = list(own_marks := part.fingerprints())
            found |= {indices[at] for at in known_content(known, list(own_marks.values()))}
        return sorted(found)

    @within_memory
    @torch.no_grad()
    def score(self, corpus: Extracted) -> list[Prediction]:
        """One prediction for each row, the failed ones too."""
        notes, predictions = corpus.notes(), []
        for index, (row, (outcome, note)) in enumerate(zip(corpus.rows, self.outcomes(corpus), strict=True)):
            if isinstance(outcome, Failure):
                predictions.append(Prediction(row, {}, outcome))
            else:
                probabilities = dict(zip(self.classes, outcome.exp().tolist(), strict=True))
                predictions.append(
                    Prediction(row, probabilities, None, "; ".join(filter(None, [notes.get(index), note])))
                )
        return predictions

    def predict(
        self, inputs: str | Path | Row | Iterable[str | Path | Row], precision: str | None = None, **resources: Any
    ) -> list[Prediction]:
        """Classify media files, the recordings in folders, or manifest rows.

        `precision` is as `--trainer.precision`, and the other keywords are those of `Resources`.
        """
        inputs, allowed = [inputs] if isinstance(inputs, str | Path | Row) else inputs, Resources(**resources)
        rows = [row for item in inputs for row in ([item] if isinstance(item, Row) else rows_from_paths([item]))]
        with tempfile.TemporaryDirectory() as folder, limited_to(allowed.batch_mb):
            return self.score(self.extract(Workspace(Path(folder), allowed, precision=named_dtype(precision)), rows))
