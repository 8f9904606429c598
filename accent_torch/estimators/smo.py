"""The soft-margin dual of many RBF SVMs at once, by sequential minimal optimisation.

Pairs are chosen with second-order information (Fan, Chen and Lin, 2005). The unknowns are signed: label times alpha.
"""

from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

_CHECK_EVERY = 16  # steps between looks at which problems have finished; each look waits for the GPU


class Dual(NamedTuple):
    coefficients: Float[Tensor, "problem point"]
    bias: Float[Tensor, " problem"]
    converged: Bool[Tensor, " problem"]
    steps: int


def solve_dual(
    distances: Float[Tensor, "task point point"],
    tasks: Int[Tensor, " problem"],
    bounds: Float[Tensor, "problem point"],
    gammas: Float[Tensor, " problem"],
    tolerance: float = 1e-3,
    max_steps: int = 200_000,
) -> Dual:
    """Solve each problem on the kernel `exp(-gamma * distances[task])`, where the distances are squared.

    `bounds` is each point's cost times its label (+1 or -1); a zero leaves the point out. Kernel rows are computed
    as needed, so a whole grid of costs and widths shares one matrix of distances.
    """
    count, points = bounds.shape
    rows = distances.flatten(0, 1)
    coefficients, bias = torch.zeros_like(bounds), bounds.new_zeros(count)
    converged = torch.zeros(count, dtype=torch.bool, device=bounds.device)
    active = torch.arange(count, device=bounds.device)
    # How far each coefficient may still rise and fall, and label minus decision value.
    rise, fall, residual = bounds.clamp(min=0), (-bounds).clamp(min=0), bounds.sign()
    first_row, exponent = tasks * points, -gammas[:, None]
    steps = 0
    while len(active):
        for _ in range(_CHECK_EVERY):
            top, i = residual.where(rise > 0, -torch.inf).max(1, keepdim=True)
            kernel_i = rows.index_select(0, first_row + i[:, 0]).mul_(exponent).exp_()
            gap = (top - residual).clamp_(min=0).mul_(fall.sign())
            newton = gap / (2 - 2 * kernel_i).clamp_(min=1e-12)
            j = (newton * gap).max(1, keepdim=True).indices
            unsolved = gap.amax(1, keepdim=True) >= tolerance
            step = newton.gather(1, j).minimum(rise.gather(1, i)).minimum(fall.gather(1, j)).where(unsolved, 0)
            kernel_j = rows.index_select(0, first_row + j[:, 0]).mul_(exponent).exp_()
            residual.addcmul_(kernel_j.sub_(kernel_i), step)
            pair, change = torch.cat([i, j], 1), torch.cat([step, -step], 1)
            rise.scatter_add_(1, pair, -change)
            fall.scatter_add_(1, pair, change)
        steps += _CHECK_EVERY
        done = ~unsolved[:, 0] | (steps >= max_steps)
        finished = active[done]
        if len(finished):
            coefficients[finished] = torch.where(bounds[finished] > 0, fall[done], -rise[done])
            bias[finished] = _bias(residual[done], rise[done] > 0, fall[done] > 0)
            converged[finished] = ~unsolved[done, 0]
            keep = (~done).nonzero()[:, 0]
            active, rise, fall, residual = active[keep], rise[keep], fall[keep], residual[keep]
            first_row, exponent = first_row[keep], exponent[keep]
    return Dual(coefficients, bias, converged, steps)


def _bias(residual: Tensor, can_rise: Tensor, can_fall: Tensor) -> Tensor:
    """The mean residual on the margin or, with no point there, the middle of the range that the others allow."""
    free = can_rise & can_fall
    lowest, highest = residual.where(can_rise, -torch.inf).amax(1), residual.where(can_fall, torch.inf).amin(1)
    # With one class only, a side is infinite and that class wins everywhere.
    middle = ((lowest + highest) / 2).nan_to_num(0, posinf=1, neginf=-1)
    return torch.where(free.any(1), (residual * free).sum(1) / free.sum(1), middle)
