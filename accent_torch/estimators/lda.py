"""Linear discriminant analysis with equal priors, for many groups of rows in one batched solve."""

from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from accent_torch.estimators.fitted import Fitted
from accent_torch.ops.groups import Blocks


@dataclass(frozen=True)
class Moments:
    """All that LDA needs of its data. Moments of separate batches add."""

    counts: Float[Tensor, "*group class"]
    sums: Float[Tensor, "*group class dim"]
    scatter: Float[Tensor, "*group dim dim"]

    @classmethod
    def of(
        cls,
        rows: Float[Tensor, "row dim"],
        labels: Int[Tensor, " row"],
        groups: Int[Tensor, " row"],
        classes: int,
        group_count: int,
    ) -> "Moments":
        rows, cells = rows.double(), groups * classes + labels
        counts = cells.bincount(minlength=group_count * classes).double()
        sums = rows.new_zeros(len(counts), rows.shape[1]).index_add_(0, cells, rows)
        scatter = Blocks(groups, group_count).scatter(rows)
        return cls(counts.view(-1, classes), sums.view(group_count, classes, -1), scatter)

    def __add__(self, other: "Moments") -> "Moments":
        return Moments(self.counts + other.counts, self.sums + other.sums, self.scatter + other.scatter)

    def __getitem__(self, groups: slice) -> "Moments":
        return Moments(self.counts[groups], self.sums[groups], self.scatter[groups])

    def mix(self, weights: Float[Tensor, "new group"]) -> "Moments":
        """Pool groups into new ones."""
        return Moments(*(torch.tensordot(weights.double(), part, 1) for part in (self.counts, self.sums, self.scatter)))

    def means(self) -> Float[Tensor, "*group class dim"]:
        return self.sums / self.counts.clamp(min=1)[..., None]

    def covariance(self, shrinkage: float | Tensor = 0) -> Float[Tensor, "*group dim dim"]:
        """The pooled covariance within classes, with every correlation reduced by the fraction `shrinkage`."""
        within = (self.scatter - self.sums.mT @ self.means()) / self.counts.sum(-1).clamp(min=1)[..., None, None]
        return shrink(within, shrinkage)


def shrink(covariance: Float[Tensor, "*group dim dim"], shrinkage: float | Tensor) -> Float[Tensor, "*group dim dim"]:
    off_diagonal = 1 - torch.eye(covariance.shape[-1], dtype=covariance.dtype, device=covariance.device)
    return covariance * (1 - (covariance.new_ones(()) * shrinkage)[..., None, None] * off_diagonal)


def restrict(covariance: Float[Tensor, "*group dim dim"], keep: Bool[Tensor, "*group dim"]) -> Tensor:
    """Cut the other features loose, with unit variance, so that groups with different features share one solve."""
    result = covariance * (keep[..., None] & keep[..., None, :])
    # The small ridge keeps the solve finite if the caller keeps features that depend on each other.
    result.diagonal(0, -2, -1).mul_(1 + 1e-9).add_((~keep).to(result.dtype) + 1e-30)
    return result


class LDA(Fitted):
    """One discriminant per group.

    It is a layer: gradients pass from its scores through `fit` to the training rows and to the shrinkage, which may
    be a tensor with one value or one for each group.
    """

    weights: Tensor
    bias: Tensor

    def __init__(self, shrinkage: float | Tensor = 0) -> None:
        super().__init__("weights", "bias")
        self.shrinkage = shrinkage

    def fit(self, rows: Float[Tensor, "row dim"], labels: Int[Tensor, " row"], groups: Tensor | None = None) -> Self:
        groups = torch.zeros_like(labels) if groups is None else groups
        return self.solve(Moments.of(rows, labels, groups, int(labels.max()) + 1, int(groups.max()) + 1))

    def solve(self, moments: Moments, keep: Bool[Tensor, "group dim"] | None = None) -> Self:
        """Fit from moments, on each group's kept features. A group with none gives equal posteriors."""
        covariance = moments.covariance(self.shrinkage)
        keep = covariance.diagonal(0, -2, -1) > 1e-12 if keep is None else keep
        means = (moments.means() * keep[:, None]).mT
        self.weights = torch.cholesky_solve(means, torch.linalg.cholesky(restrict(covariance, keep)))
        self.bias = -(self.weights * means).sum(1) / 2
        return self

    def forward(self, rows: Float[Tensor, "row dim"], groups: Tensor | None = None) -> Float[Tensor, "row class"]:
        """Log posteriors."""
        groups = rows.new_zeros(len(rows), dtype=torch.long) if groups is None else groups
        scores = Blocks(groups, len(self.weights)).multiply(rows.double(), self.weights)
        return F.log_softmax(scores + self.bias[groups], 1)
