"""Feature selection for LDA, for all groups at once: screen, rank, then score every size of feature set."""

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from accent_torch.estimators.lda import Moments, restrict
from accent_torch.ops.chunks import joined
from accent_torch.ops.groups import Blocks


def screen(moments: Moments, min_variance: float = 1e-3, max_correlation: float = 0.98) -> Bool[Tensor, "group dim"]:
    """Drop features of very low variance, and those whose multiple correlation with earlier kept ones is too high."""
    covariance = moments.covariance()
    variance = covariance.diagonal(0, 1, 2)
    keep = variance >= min_variance
    # A Cholesky factorisation that skips small pivots: each pivot is the variance left unexplained.
    factor = torch.zeros_like(covariance)
    for feature in range(keep.shape[1]):
        column = covariance[:, feature] - (factor[:, None, :feature, feature] @ factor[:, :feature])[:, 0]
        pivot = column[:, feature]
        keep[:, feature] &= pivot > (1 - max_correlation**2) * variance[:, feature]
        factor[:, feature] = column * pivot.rsqrt().where(keep[:, feature], 0)[:, None]
    return keep


def rank(moments: Moments, keep: Bool[Tensor, "group dim"], shrinkage: float = 0) -> Int[Tensor, "group width"]:
    """Order the kept features, best first, by dropping the least significant one by one.

    Significance is the separation of the classes (the Lawley-Hotelling trace) lost with the feature, which is what
    its coefficients in the discriminant functions measure. `width` is the most features that any group kept; a
    group with fewer ends in features that it did not keep.
    """
    features = (~keep).byte().argsort(stable=True)[:, : max(int(keep.sum(1).max()), 1)]
    kept = keep.gather(1, features)
    factor, means = _factorise(moments, features, kept, shrinkage)
    precision = torch.cholesky_inverse(factor).contiguous()
    share = (moments.counts / moments.counts.sum(1, keepdim=True).clamp(min=1))[:, None]
    weights = precision @ ((means - (means * share).sum(2, keepdim=True)) * share.sqrt())
    order = joined(_eliminate, precision, weights, kept.double() - 1, size=128, row_bytes=precision[0].nbytes)
    return features.gather(1, order)


def _eliminate(precision: Tensor, weights: Tensor, penalty: Tensor) -> Int[Tensor, "group width"]:
    """The features in reverse order of dropping. Each drop is a rank-one update, made in place."""
    groups, dropped = torch.arange(len(penalty), device=penalty.device), []
    for _ in range(penalty.shape[1]):
        loss = weights.square().sum(2) / precision.diagonal(0, 1, 2).clamp(min=1e-30)
        worst = (loss + penalty).argmin(1)
        dropped.append(worst)
        penalty[groups, worst] = torch.inf
        column = precision[groups, worst]
        scaled = (column / column[groups, worst, None])[..., None]
        weights.addcmul_(scaled, weights[groups, worst][:, None], value=-1)
        precision.addcmul_(scaled, column[:, None], value=-1)
    return torch.stack(dropped[::-1], 1)


def _factorise(moments: Moments, features: Tensor, kept: Tensor, shrinkage: float) -> tuple[Tensor, Tensor]:
    """The Cholesky factor of the covariance and the (group, width, class) means, on the given features."""
    covariance = moments.covariance(shrinkage).take_along_dim(features[..., None], 1)
    covariance = covariance.take_along_dim(features[:, None], 2)
    means = moments.means().mT.take_along_dim(features[..., None], 1) * kept[..., None]
    return torch.linalg.cholesky(restrict(covariance, kept)), means


class NestedLDA:
    """The discriminants on each group's best 1, 2, 3, ... features.

    Whitened in rank order, each further feature adds one term to the score, so all sizes cost as much as one.
    """

    def __init__(self, moments: Moments, keep: Bool[Tensor, "group dim"], shrinkage: float = 0) -> None:
        self.order = rank(moments, keep, shrinkage)
        factor, means = _factorise(moments, self.order, keep.gather(1, self.order), shrinkage)
        picks = F.one_hot(self.order, keep.shape[1]).double()
        self.whiten = torch.linalg.solve_triangular(factor, picks, upper=False).mT
        self.means = torch.linalg.solve_triangular(factor, means, upper=False).mT

    def hits(
        self, rows: Float[Tensor, "row dim"], labels: Int[Tensor, " row"], groups: Int[Tensor, " row"], weights: Tensor
    ) -> Float[Tensor, "group width"]:
        """The summed weight of the rows that each size of feature set classifies correctly."""
        blocks = Blocks(groups, len(self.means))
        white = blocks.multiply(rows.double(), self.whiten).float()
        means = self.means.float()[groups]  # (row, class, width)
        scores = (means * (white[:, None] - means / 2)).cumsum(2)
        own = scores[torch.arange(len(rows), device=rows.device), labels]
        right = (own >= scores.amax(1)) * weights[:, None]
        return right.new_zeros(len(self.means), right.shape[1]).index_add_(0, groups, right)


def smallest_size(hits: Float[Tensor, "group width"], fraction: float) -> Int[Tensor, " group"]:
    """The fewest features that reach `fraction` of the best single-row accuracy. With no evidence, all of them."""
    best = hits.amax(1, keepdim=True)
    reached = hits >= fraction * best * (1 - 1e-9)
    return (reached.byte().argmax(1) + 1).where(best[:, 0] > 0, hits.shape[1])
