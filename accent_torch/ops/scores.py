"""Confusion matrices and the scores read from them. Rows are true classes, columns predicted ones."""

import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor


def confusion(
    labels: Int[Tensor, " item"], predicted: Int[Tensor, "... item"], classes: int
) -> Float[Tensor, "... class class"]:
    return F.one_hot(labels, classes).double().T @ F.one_hot(predicted, classes).double()


def recall(matrix: Float[Tensor, "... class class"]) -> Float[Tensor, "... class"]:
    """NaN for a class with no items."""
    return matrix.diagonal(0, -2, -1) / matrix.sum(-1)


def f1(matrix: Float[Tensor, "... class class"]) -> Float[Tensor, "... class"]:
    """NaN for a class that has no items and was never predicted."""
    return 2 * matrix.diagonal(0, -2, -1) / (matrix.sum(-1) + matrix.sum(-2))
