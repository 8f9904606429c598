"""Principal component analysis."""

from typing import Self

import torch
from jaxtyping import Float
from torch import Tensor

from accent_torch.estimators.fitted import Fitted
from accent_torch.ops.precision import full_precision
from accent_torch.ops.products import linear


class PCA(Fitted):
    """Projects on the fewest components that hold `variance` of the total."""

    mean: Tensor
    components: Tensor

    def __init__(self, variance: float = 0.95) -> None:
        super().__init__("mean", "components")
        self.variance = variance

    @full_precision()
    def fit(self, points: Float[Tensor, "point dim"]) -> Self:
        self.mean = points.mean(0)
        centred = points - self.mean
        few = len(points) < points.shape[1]  # then the Gram matrix is the smaller eigenproblem
        spread, vectors = torch.linalg.eigh(centred @ centred.T if few else centred.T @ centred)
        spread = spread.flip(0).clamp(min=0).double()
        count = int((spread.cumsum(0) < self.variance * spread.sum()).sum()) + 1
        vectors = vectors.flip(1)[:, :count]
        if few:
            vectors = torch.nn.functional.normalize(centred.T @ vectors, dim=0)
        # An eigenvector's sign is arbitrary; fixing it makes devices agree.
        self.components = vectors * vectors.gather(0, vectors.abs().argmax(0, keepdim=True)).sign()
        return self

    @full_precision()
    def forward(self, points: Float[Tensor, "point dim"]) -> Float[Tensor, "point component"]:
        return linear(points, self.components.T, -self.mean @ self.components)
