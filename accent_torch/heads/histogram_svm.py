"""What the heads that give one vector for each clip to an SVM have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from accent_torch.errors import InputError
from accent_torch.estimators.sampling import Reservoir, balanced_sample
from accent_torch.estimators.svm import SVM
from accent_torch.heads.base import Head, Scorer, Targets
from accent_torch.ops.precision import full_precision
from accent_torch.ragged import Batch, Ragged

_TUNING_CLIPS = 1500


class HistogramSVM(Head, ABC):
    least_amount, least_crop = 8, 30
    cost: Tensor
    gamma: Tensor

    def __init__(
        self, costs: Sequence[float], widths: Sequence[float], sample_mb: int, max_clips: int, *buffers: str
    ) -> None:
        super().__init__("cost", "gamma", *buffers)
        if not (costs and widths) or min(*costs, *widths, sample_mb, max_clips) <= 0:
            raise InputError(f"{type(self).__name__} needs at least one cost and width, and positive numbers.")
        self.costs, self.widths, self.sample_mb, self.max_clips = sorted(costs), sorted(widths), sample_mb, max_clips
        self.svm = SVM(balanced=True)

    @abstractmethod
    def embed(self, batch: Batch) -> Float[Tensor, "item dim"]:
        """What the SVM reads."""

    def _sample(
        self, frames_of: Callable[[Batch], Ragged], batches: Iterable[Batch], targets: Targets, seed: int
    ) -> Float[Tensor, "frame dim"]:
        reservoir = Reservoir(self.sample_mb << 20, seed)
        for batch, part in targets.alongside(batches):
            frames = frames_of(batch)
            reservoir.add(frames.values[part.final[frames.owners]])
        return reservoir.rows()

    def _tuning_clips(self, targets: Targets, seed: int) -> Bool[Tensor, " item"]:
        learning, other = (
            balanced_sample(targets.labels, m, _TUNING_CLIPS, seed) for m in (targets.final, ~targets.final)
        )
        return learning | other

    def _grid(self, points: Float[Tensor, "view item dim"]) -> tuple[Tensor, Float[Tensor, "view setting"]]:
        """Every pair of a cost and a gamma. Softer margins and smoother kernels come first."""
        spread = 2 * points.var(1, correction=0).sum(1, keepdim=True).clamp(min=1e-12)
        costs, widths = torch.cartesian_prod(points.new_tensor(self.costs), points.new_tensor(self.widths)).unbind(1)
        return costs, widths / spread

    @full_precision()
    def solve(self, batches: Iterable[Batch], targets: Targets, seed: int = 0) -> None:
        learning = balanced_sample(targets.labels, targets.final, self.max_clips, seed)
        points = rows_of(self.embed, batches, targets, learning)
        self.svm.fit(points, targets.labels[learning], self.cost, self.gamma)

    def without_fold(self, fold: int, batches: Iterable[Batch], targets: Targets, seed: int = 0) -> Scorer:
        other = deepcopy(self)
        other.max_clips = min(self.max_clips, _TUNING_CLIPS)
        other.solve(batches, targets.without(fold), seed)
        return other.evidence

    @full_precision()
    def forward(self, batch: Batch) -> Float[Tensor, "item class"]:
        return self.svm(self.embed(batch))

    @full_precision()
    def evidence(self, batch: Batch) -> Float[Tensor, "item class"]:
        return self.svm.margins(self.embed(batch))


def rows_of(
    embed: Callable[[Batch], Tensor], batches: Iterable[Batch], targets: Targets, wanted: Bool[Tensor, " item"]
) -> Tensor:
    parts = targets._replace(final=wanted).alongside(batches)
    return torch.cat([embed(batch)[part.final] for batch, part in parts if part.final.any()])
