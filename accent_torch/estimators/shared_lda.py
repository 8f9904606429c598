"""Linear discriminants for groups that each have too few rows for their many dimensions."""

from typing import NamedTuple, Self

import torch
from jaxtyping import Float, Int
from torch import Tensor

from accent_torch.estimators.lda import LDA, shrink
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
        members: Float[Tensor, "group group"] | None = None,
        own: float = 0.0,
        weights: Float[Tensor, " row"] | None = None,
    ) -> "SharedMoments":
        """`members` says whose rows make each group's means. `own` is the share of a group's own covariance."""
        dtype = torch.promote_types(rows.dtype, torch.float32)
        members = rows.new_ones(1, 1) if members is None else members
        weights = rows.new_ones(len(rows), dtype=dtype) if weights is None else weights
        parts = []
        # A group at a time, since the rows may take most of the memory.
        for chosen in groups.argsort(stable=True).split(groups.bincount(minlength=len(members)).tolist()):
            values, shares = rows[chosen].to(dtype), weights[chosen, None]
            by_class = ((labels[chosen, None] == torch.arange(classes, device=rows.device)) * shares).T
            counts, sums = by_class.sum(1), by_class @ values
            residuals = ((values - (sums / counts.clamp(min=1e-6)[:, None])[labels[chosen]]) * shares.sqrt()).T
            parts.append((counts, sums, linear(residuals, residuals)))
        counts, sums, scatters = map(torch.stack, zip(*parts, strict=True))
        within, sizes = scatters.sum(0) / counts.sum(), counts.sum(1)[:, None, None]
        covariances = within[None]
        if own:
            covariances = torch.addcmul(within * (1 - own * (sizes > 0)), scatters, own / sizes.clamp(min=1))
        counts, sums = (torch.tensordot(members.to(dtype), part, 1) for part in (counts, sums))
        return cls(counts, sums / counts.clamp(min=1e-6)[..., None], within, covariances)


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
