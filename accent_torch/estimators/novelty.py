"""How far a recording lies from the training recordings, for its amount of speech."""

from typing import Self

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor

from accent_torch.estimators.fitted import Fitted
from accent_torch.estimators.lda import shrink
from accent_torch.ops.precision import full_precision

_SHRINKAGE = 0.01  # the directions in which the training recordings hardly vary are the ones that tell
_WIDEST, _NARROWED = 2048, 512


def _narrowed(rows: Float[Tensor, "item dim"]) -> Float[Tensor, "item narrow"]:
    """A fit costs the cube of the width, so rows as wide as a picture are averaged over neighbouring values."""
    return rows if rows.shape[1] <= _WIDEST else F.adaptive_avg_pool1d(rows, _NARROWED)


class Distance(Fitted):
    """Two measures: the log squared Mahalanobis distance from the mean, and the way gone towards the harsh rows."""

    mean: Tensor
    whitening: Tensor
    towards_harsh: Tensor

    def __init__(self) -> None:
        super().__init__("mean", "whitening", "towards_harsh")

    @full_precision()
    def fit(self, rows: Float[Tensor, "item dim"], harsh: Bool[Tensor, " item"]) -> Self:
        rows = _narrowed(rows)
        self.mean = rows.double().mean(0)
        centred, unit = rows.double() - self.mean, torch.eye(rows.shape[1], dtype=torch.float64, device=rows.device)
        covariance = shrink(centred.T @ centred / len(rows), _SHRINKAGE)
        factor = torch.linalg.cholesky(covariance + (1e-6 * covariance.diagonal().mean() + 1e-12) * unit)
        self.whitening = torch.linalg.solve_triangular(factor, unit, upper=False).float()
        self.towards_harsh = F.normalize(self.whitening @ (harsh.double() @ centred).float(), dim=0)
        return self

    @full_precision()
    def forward(self, rows: Float[Tensor, "item dim"]) -> Float[Tensor, "item 2"]:
        white = (_narrowed(rows) - self.mean).float() @ self.whitening.T
        return torch.stack([(white.square().mean(1) + 1e-6).log(), white @ self.towards_harsh], 1)


class Trend(Fitted):
    """What is usual for some measures: each lies on a line over the logarithm of the amount of speech."""

    line: Tensor  # (3, measure): the value at the mean log amount, the slope, and the spread
    amounts: Tensor  # the least log amount, the mean and the largest

    def __init__(self) -> None:
        super().__init__("line", "amounts")

    @property
    def fitted(self) -> bool:
        return bool(self.amounts.numel())

    def fit(self, measures: Float[Tensor, "item measure"], amounts: Float[Tensor, " item"]) -> Self:
        logs, measures = amounts.double().log(), measures.double()
        self.amounts = torch.stack([logs.min(), logs.mean(), logs.max()])
        logs = logs - logs.mean()
        slope = logs @ measures / (logs.square().sum() + 0.1)  # equal amounts leave it level
        residuals = measures - measures.mean(0) - logs[:, None] * slope
        self.line = torch.stack([measures.mean(0), slope, residuals.square().mean(0).sqrt().clamp(min=0.02)])
        return self

    def forward(self, measures: Float[Tensor, "item measure"], amounts: Float[Tensor, " item"]) -> Tensor:
        """In standard deviations above the line, which stays level beyond the largest amount."""
        logs = amounts.double().clamp(min=1e-3).log().minimum(self.amounts[2]) - self.amounts[1]
        return (measures - self.line[0] - logs[:, None] * self.line[1]) / self.line[2]
