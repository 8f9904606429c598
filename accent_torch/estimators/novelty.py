"""How far a recording lies from the training recordings, for its amount of speech."""

from typing import Self

import torch
from jaxtyping import Float
from torch import Tensor

from accent_torch.estimators.fitted import Fitted
from accent_torch.estimators.lda import shrink
from accent_torch.ops.precision import full_precision

_SHRINKAGE = 0.01  # the directions in which the training recordings hardly vary are the ones that tell


class Distance(Fitted):
    """The logarithm of the squared Mahalanobis distance from the mean."""

    mean: Tensor
    whitening: Tensor

    def __init__(self) -> None:
        super().__init__("mean", "whitening")

    @full_precision()
    def fit(self, rows: Float[Tensor, "item dim"]) -> Self:
        self.mean = rows.double().mean(0)
        centred, unit = rows.double() - self.mean, torch.eye(rows.shape[1], dtype=torch.float64, device=rows.device)
        covariance = shrink(centred.T @ centred / len(rows), _SHRINKAGE)
        factor = torch.linalg.cholesky(covariance + (1e-6 * covariance.diagonal().mean() + 1e-12) * unit)
        self.whitening = torch.linalg.solve_triangular(factor, unit, upper=False).float()
        return self

    @full_precision()
    def forward(self, rows: Float[Tensor, "item dim"]) -> Float[Tensor, " item"]:
        return (((rows - self.mean).float() @ self.whitening.T).square().mean(1) + 1e-6).log()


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
