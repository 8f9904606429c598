"""Gradients of a solved SVM, from its optimality conditions and not from the solver's steps."""

import torch
from jaxtyping import Float, Int
from torch import Tensor

from accent_torch.estimators.dual import Dual


def with_gradients(
    dual: Dual,
    distances: Float[Tensor, "task point point"],
    tasks: Int[Tensor, " problem"],
    bounds: Float[Tensor, "problem point"],
    gammas: Float[Tensor, " problem"],
) -> Dual:
    """The same solution of `solve_dual`, as a differentiable function of its arguments.

    Under a small change, a coefficient at a bound stays there. The others keep their points on the margin and the
    coefficients' sum at zero, which is a linear system for their change and that of the bias.
    """
    share = dual.coefficients / bounds.detach().where(bounds != 0, 1)
    capped, free = share > 1 - 1e-9, (share > 1e-9) & (share <= 1 - 1e-9)
    coefficients = dual.coefficients + capped * (bounds - bounds.detach())
    kernel = (-gammas[:, None, None] * distances[tasks]).exp()
    residual = bounds.sign() - (kernel @ coefficients[..., None])[..., 0]

    on_margin, any_free = free.to(kernel.dtype), free.any(1)
    system = kernel.detach() * on_margin[:, None] * on_margin[..., None]
    system.diagonal(0, 1, 2).add_(1 - on_margin + 1e-10)  # the ridge settles how equal points share their coefficient
    misses, excess = residual * free, coefficients.sum(1)
    # Not by `linalg.solve`, whose batches of large systems come out wrong on a CPU after `torch.set_num_threads`.
    sides = torch.stack([misses - misses.detach(), on_margin], 2)
    by_misses, by_bias = torch.cholesky_solve(sides, torch.linalg.cholesky(system)).unbind(2)
    shift = (by_misses.sum(1) + excess - excess.detach()) / by_bias.sum(1).where(any_free, 1)

    # With no point on the margin, the bias is half-way between the nearest points on either side of it.
    rises = torch.where(bounds > 0, ~capped, capped)
    lowest = residual.where(rises, -torch.inf).amax(1)
    highest = residual.where(~rises & (bounds != 0), torch.inf).amin(1)
    middle = ((lowest + highest) / 2).nan_to_num(0, 0, 0)
    bias = dual.bias + shift.where(any_free, middle - middle.detach())
    return dual._replace(coefficients=coefficients + by_misses - shift[:, None] * by_bias, bias=bias)
