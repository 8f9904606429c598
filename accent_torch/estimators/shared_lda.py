"""Linear discriminants for groups that each have too few rows for their many dimensions."""

from typing import NamedTuple, Self

import torch
from jaxtyping import Float, Int
from torch import Tensor

from accent_torch.estimators.lda import LDA, shrink
from accent_torch.ops.groups import Blocks
from accent_torch.ops.products import linear


class SharedMoments(NamedTuple):
    counts: Float[Tensor, "group class"]
    means: Float[Tensor, "group class dim"]
    within: Float[Tensor, "dim dim"]  # the covariance within classes, over all groups
    covariances: Float[Tensor, "#group dim dim"]

    @classmethod
    def of(
        cls,
        rows: Float[Tensor, "row dim"],
        labels: Int[Tensor, " row"],
        groups: Int[Tensor, " row"],
        classes: int,
        members: Float[Tensor, "group group"],
        own: float = 0.0,
    ) -> "SharedMoments":
        """`members` says whose rows make each group's means. `own` is the share of a group's own covariance."""
        cells = groups * classes + labels
        counts = cells.bincount(minlength=len(members) * classes).to(rows.dtype)
        sums = rows.new_zeros(len(counts), rows.shape[1]).index_add(0, cells, rows)
        residuals = rows - (sums / counts.clamp(min=1)[:, None])[cells]
        counts, sums = counts.view(-1, classes), sums.view(len(members), classes, -1)
        if own:
            scatters = Blocks(groups, len(members), min(512, int(counts.sum(1).max()))).scatter(residuals)
            within, sizes = scatters.sum(0) / len(rows), counts.sum(1)[:, None, None]
            covariances = torch.addcmul(within * (1 - own * (sizes > 0)), scatters, own / sizes.clamp(min=1))
        else:
            within = linear(residuals.T, residuals.T) / len(rows)
            covariances = within[None]
        counts, sums = (torch.tensordot(members.to(rows.dtype), part, 1) for part in (counts, sums))
        return cls(counts, sums / counts.clamp(min=1)[..., None], within, covariances)


class SharedLDA(LDA):
    """Groups borrow their covariance from each other, and the fraction `sharing` of their classes' differences."""

    def __init__(self, shrinkage: float | Tensor = 0.1, sharing: float | Tensor = 0.0) -> None:
        super().__init__(shrinkage)
        self.sharing = sharing

    def borrow(self, moments: SharedMoments) -> Self:
        """Fit. A group that lacks a class gives equal posteriors."""
        counts, means, within, covariances = moments
        complete, centres = counts.all(1)[:, None, None], means.mean(1, keepdim=True)
        sizes = counts.sum(1)[:, None, None] * complete
        common = ((means - centres) * sizes).sum(0) / sizes.sum().clamp(min=1)
        effects = ((1 - self.sharing) * (means - centres) + self.sharing * common) * complete
        floor = 1e-6 * within.diagonal().mean().detach() + 1e-12

        def factor(covariance: Tensor) -> Tensor:
            shrunk = shrink(covariance, self.shrinkage)
            shrunk.diagonal(0, -2, -1).add_(floor)
            return torch.linalg.cholesky(shrunk)

        shared = factor(within)
        if len(covariances) == 1:
            weights = torch.cholesky_solve(effects.flatten(0, 1).T, shared).T.reshape(effects.shape)
        else:
            weights = torch.cholesky_solve(effects.mT, factor(covariances)).mT
        # Noise makes the mean of a small class look further from the others than it is, which would count against it.
        left = (1 - self.sharing) * (1 - self.sharing + 2 * self.sharing / counts.shape[1])
        noise = left * (torch.cholesky_inverse(shared) * within).sum()
        self.weights = weights.mT.double()
        bias = noise * complete[..., 0] / (2 * counts.clamp(min=1)) - (weights * (centres + effects / 2)).sum(2)
        self.bias = bias.double()
        return self
