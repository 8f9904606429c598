"""What training asks of a head."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from copy import deepcopy
from typing import Any, ClassVar, NamedTuple

from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.distributions.constraints import Constraint

from accent_torch.errors import Failure
from accent_torch.estimators.configurable import Configurable
from accent_torch.ragged import Batch, Ragged

Scorer = Callable[[Batch], Float[Tensor, "item class"]]


class Targets(NamedTuple):
    """The labels, and how the speakers are divided for tuning."""

    labels: Int[Tensor, " item"]
    folds: Int[Tensor, " item"]  # items of one fold are held back together; -1 is never held back
    final: Bool[Tensor, " item"]  # what the final model learns from: all but a given validation split
    classes: int

    def take(self, items: slice | Tensor) -> "Targets":
        return Targets(self.labels[items], self.folds[items], self.final[items], self.classes)

    def alongside(self, batches: Iterable[Batch]) -> Iterator[tuple[Batch, "Targets"]]:
        """Each batch with the targets of its items."""
        first = 0
        for batch in batches:
            part = slice(first, first + len(next(iter(batch.values()))))
            yield batch, self.take(part)
            first = part.stop

    def without(self, fold: int) -> "Targets":
        return self._replace(final=self.final & (self.folds != fold))

    def spare_folds(self) -> list[int]:
        """The folds that can be held back and still leave every class to learn from."""
        folds = self.folds[self.folds >= 0].unique().tolist()
        return [fold for fold in folds if len(self.labels[self.without(fold).final].unique()) == self.classes]


class Head(Configurable, ABC):
    summed: ClassVar[bool] = False  # whether the scores grow in proportion to the amount of speech
    unit: ClassVar[str] = "frames"  # of the amount of speech
    least_amount: ClassVar[float] = 0  # less is too little speech, unless the training clips are about as short
    least_crop: ClassVar[float] = float("inf")  # calibration also scores excerpts of at least this many rows
    window_rows: ClassVar[str] = ""  # the column that counts each window's rows, if it learns from augmented crops
    finds_phones: ClassVar[bool] = False  # `fit` then also gets the `phone` of each frame of some recordings
    learns_text: ClassVar[bool] = False  # calibration then also tries it on text that it has not heard
    knows_language: ClassVar[bool] = False  # whether another language is far stranger to it than another text
    tunable: ClassVar[Mapping[str, Constraint]] = {}  # the buffers that fine-tuning may change, and their ranges
    paper: ClassVar[str] = ""  # "visual" or "audio", if it is that paper's method

    def __init_subclass__(cls) -> None:
        """The manual up to version 0.2.1 gave two members other names."""
        for old, new in (("knobs", "tunable"), ("understudy", "without_fold")):
            if old in vars(cls):
                setattr(cls, new, vars(cls)[old])

    @property
    @abstractmethod
    def columns(self) -> list[str]:
        """The front end's columns that it reads. The first has a row for each step in time."""

    @property
    def fitting_columns(self) -> list[str]:
        """Those that `fit` chooses among."""
        return self.columns

    @abstractmethod
    def fit(self, batches: Iterable[Batch], targets: Targets, seed: int = 0) -> dict[str, Any]:
        """Choose and solve, reading the batches as often as needed. Returns what was chosen, as JSON values."""

    def solve(self, batches: Iterable[Batch], targets: Targets, seed: int = 0) -> None:
        """Learn from the final items again, keeping what `fit` chose. Gradients reach the `tunable` buffers."""
        self.fit(batches, targets, seed)

    def refit(self, batches: Iterable[Batch], targets: Targets, seed: int = 0) -> None:
        """As `solve`, but what it learnt of the speech without the labels is learnt again too."""
        self.solve(batches, targets, seed)

    def without_fold(self, fold: int, batches: Iterable[Batch], targets: Targets, seed: int = 0) -> Scorer:
        """The `evidence` of this head as solved without one fold of the items that it was last solved on."""
        (other := deepcopy(self)).solve(batches, targets.without(fold), seed)
        return other.evidence

    def forget(self) -> None:
        """Free whatever it kept for `without_fold`."""

    @abstractmethod
    def forward(self, batch: Batch) -> Float[Tensor, "item class"]:
        """Scores whose largest is the predicted class."""

    def evidence(self, batch: Batch) -> Float[Tensor, "item class"]:
        """Scores with the same largest, whose differences say how sure it is. Calibration starts from these."""
        return self(batch)

    def amounts(self, batch: Batch) -> Float[Tensor, " item"]:
        """How much speech each item has."""
        return batch[self.columns[0]].lengths

    def embedding(self, batch: Batch) -> Float[Tensor, "item dim"]:
        """One vector for each item. Calibration takes one that is far from the training vectors as a warning."""
        rows = batch[self.columns[0]]
        return (
            rows.with_values(rows.values.reshape(len(rows.values), rows.values.shape[1:].numel()).float())
            .mean()
            .nan_to_num()
        )

    def novelty(self, batch: Batch) -> Float[Tensor, "item measure"]:
        """Further measures of how unlike its training recordings each item is."""
        return self._here.new_zeros(len(batch[self.columns[0]]), 0)

    def mean_evidence(self, scores: Float[Tensor, "item class"], amounts: Float[Tensor, " item"]) -> Tensor:
        return scores / amounts.clamp(min=1e-9)[:, None] if self.summed else scores

    def refusals(self, batch: Batch) -> dict[int, Failure]:
        """The items of the batch whose scores mean nothing, with the reason."""
        return {}


class SegmentHead(Head, ABC):
    """A head whose scores are a sum over the phone segments, so that it can say which sounds decided."""

    summed, unit, least_amount, least_crop = True, "phones", 5, 5
    learns_text = True

    @property
    def segment_columns(self) -> list[str]:
        """Those that `segments` and `segment_scores` read."""
        return sorted({*self.columns, "phone", "time"})

    def segments(self, batch: Batch) -> Batch:
        """The `phone` and the `time` of each segment."""
        return {name: batch[name] for name in ("phone", "time")}

    @abstractmethod
    def segment_scores(self, batch: Batch) -> Ragged:
        """Each segment's weighted log posteriors, (segment, class). A segment that casts no vote has zeros."""

    def acoustics(
        self, batch: Batch
    ) -> tuple[Float[Tensor, "segment feature"], Bool[Tensor, "segment feature"]] | None:
        """If it reads the audio paper's acoustic features: their values, and those that score each segment."""
        return None

    def running_scores(self, batch: Batch) -> Ragged:
        """The accumulated score after each segment, (segment, class)."""
        return self.segment_scores(batch).cumsum()

    def forward(self, batch: Batch) -> Float[Tensor, "item class"]:
        return self.segment_scores(batch).sum()
