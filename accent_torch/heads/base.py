"""What training asks of a head."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from jaxtyping import Bool, Float, Int
from torch import Tensor

from accent_torch.configurable import Configurable
from accent_torch.data.features import Batch
from accent_torch.errors import Failure
from accent_torch.ragged import Ragged


class Targets(NamedTuple):
    """The labels, and how the speakers are divided for tuning."""

    labels: Int[Tensor, " item"]
    folds: Int[Tensor, " item"]  # items of one fold are held back together; -1 is never held back
    final: Bool[Tensor, " item"]  # what the final model learns from: all but a given validation split
    classes: int

    def alongside(self, batches: Iterable[Batch]) -> Iterator[tuple[Batch, "Targets"]]:
        """Each batch with the targets of its items."""
        first = 0
        for batch in batches:
            part = slice(first, first + len(next(iter(batch.values()))))
            yield batch, Targets(self.labels[part], self.folds[part], self.final[part], self.classes)
            first = part.stop


class Head(Configurable, ABC):
    @property
    @abstractmethod
    def columns(self) -> list[str]:
        """The front end's columns that it reads."""

    @abstractmethod
    def fit(self, batches: Iterable[Batch], targets: Targets, seed: int = 0) -> dict[str, Any]:
        """Solve, reading the batches as often as needed. Returns what was chosen on the way, as JSON values."""

    @abstractmethod
    def forward(self, batch: Batch) -> Float[Tensor, "item class"]:
        """Scores whose softmax is the probability of each class."""

    def refusals(self, batch: Batch) -> dict[int, Failure]:
        """The items of the batch whose scores mean nothing, with the reason."""
        return {}


class SegmentHead(Head, ABC):
    """A head whose scores are a sum over the phone segments, so that it can say which sounds decided."""

    @abstractmethod
    def segment_scores(self, batch: Batch) -> Ragged:
        """Each segment's log posteriors, (segment, class). A segment that casts no vote has zeros."""

    def running_scores(self, batch: Batch) -> Ragged:
        """The accumulated score after each segment, (segment, class)."""
        return self.segment_scores(batch).cumsum()

    def forward(self, batch: Batch) -> Float[Tensor, "item class"]:
        return self.segment_scores(batch).sum()
