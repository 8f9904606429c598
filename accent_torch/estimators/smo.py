"""The soft-margin dual of many RBF SVMs at once, by sequential minimal optimisation.

Pairs are chosen with second-order information (Fan, Chen and Lin, 2005). The unknowns are signed: label times alpha.
A large problem is solved a working set at a time, so that a step's cost does not grow with the number of points.
"""

import math
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from accent_torch.ops.chunks import joined

_CHECK_EVERY = 16  # steps between looks at which problems have finished; each look waits for the GPU
_WORKING_SET = 256
_CHUNK = 1 << 16
_BARRED = -1e30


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
    # How far each coefficient may still rise and fall, and label minus decision value.
    room, residual = torch.stack([bounds, -bounds]).clamp(min=0), bounds.sign()
    solve = _by_pairs if bounds.shape[1] <= 8 * _WORKING_SET else _by_working_sets
    limits = torch.full_like(bounds[:, 0], tolerance)
    with torch.inference_mode():  # a step is two dozen tiny operations, so their overhead counts
        steps = solve(distances, tasks, -gammas[:, None] / math.log(2), room, residual, limits, max_steps)
    rise, fall = room
    coefficients, bias = torch.where(bounds > 0, fall, -rise), _bias(residual, rise > 0, fall > 0)
    return Dual(coefficients, bias, _gap(_pulls(room, residual)) < tolerance, steps)


def _pulls(room: Float[Tensor, "2 problem point"], residual: Tensor) -> Float[Tensor, "2 problem point"]:
    """What each coefficient gains by rising and by falling, where it may."""
    pulls = room.clone().eq_(0).mul_(_BARRED)
    pulls[0] += residual
    pulls[1] -= residual
    return pulls


def _gap(pulls: Float[Tensor, "2 problem point"]) -> Float[Tensor, " problem"]:
    """By how much the worst pair of points breaks the optimality conditions."""
    return pulls.amax(2).sum(0)


def _by_pairs(
    distances: Tensor,
    tasks: Tensor,
    exponents: Tensor,
    rooms: Tensor,
    residuals: Tensor,
    limits: Tensor,
    max_steps: int,
) -> int:
    """Update `rooms` and `residuals` until each problem's gap is below its limit. Returns the number of steps.

    The kernel is `2 ** (exponent * distance)`, which takes half as long as `exp`.
    """
    rows, signs = distances.flatten(0, 1), residuals.new_tensor([[[-0.5, 0.5]], [[0.5, -0.5]]])
    nearly_one = residuals.new_tensor(1 + 4 * torch.finfo(residuals.dtype).eps)

    def advance(active: Tensor) -> Tensor:
        """Take some steps, and return the problems that are still unsolved."""
        room, residual, exponent = rooms.index_select(1, active), residuals.index_select(0, active), exponents[active]
        first_row, barred = tasks[active, None] * distances.shape[1], torch.empty_like(room)
        (rise, fall), (cannot_rise, cannot_fall) = room, barred
        for _ in range(_CHECK_EVERY):
            torch.eq(room, 0, out=barred)
            top, i = residual.add(cannot_rise, alpha=_BARRED).max(1, keepdim=True)
            kernel_i = rows.index_select(0, (first_row + i).view(-1)).mul_(exponent).exp2_()
            gap = (top - residual).add_(cannot_fall, alpha=_BARRED).relu_()
            twice_newton = gap / (nearly_one - kernel_i)
            j = gap.mul_(twice_newton).max(1, keepdim=True).indices
            twice_step = rise.gather(1, i).minimum(fall.gather(1, j))
            twice_step = twice_step.add_(twice_step).minimum(twice_newton.gather(1, j))
            kernel_j = rows.index_select(0, (first_row + j).view(-1)).mul_(exponent).exp2_()
            residual.addcmul_(kernel_j.sub_(kernel_i), twice_step, value=0.5)
            room.scatter_add_(2, torch.cat([i, j], 1).expand(2, -1, -1), twice_step * signs)
        rooms.index_copy_(1, active, room)
        residuals.index_copy_(0, active, residual)
        return active[_gap(_pulls(room, residual)) >= limits[active]]

    active, steps = torch.arange(len(tasks), device=tasks.device), 0
    while len(active) and steps < max_steps:
        active, steps = joined(advance, active, size=max(1, _CHUNK // residuals.shape[1])), steps + _CHECK_EVERY
    return steps


def _by_working_sets(
    distances: Tensor,
    tasks: Tensor,
    exponents: Tensor,
    rooms: Tensor,
    residuals: Tensor,
    limits: Tensor,
    max_steps: int,
) -> int:
    """As `_by_pairs`. Each round keeps the newer half of the set, and adds the points that pull hardest either way."""
    if limits.min() >= 1e-4:  # LIBSVM also holds its kernel in single precision
        distances, exponents = distances.float(), exponents.float()
    rows, points, half = distances.flatten(0, 1), distances.shape[1], _WORKING_SET // 2
    active, steps = torch.arange(len(tasks), device=tasks.device), 0
    kept = active.new_empty(len(tasks), 0)
    few = max(1, (1 << 13) // points)

    def choose(problems: Tensor, chosen: Tensor) -> Tensor:
        """The next working sets, or -1 for a problem that is solved."""
        pulls = _pulls(rooms[:, problems], residuals[problems])
        unsolved, count = _gap(pulls) >= limits[problems], (_WORKING_SET - chosen.shape[1]) // 2
        for side in pulls:
            chosen = torch.cat([chosen, side.scatter_(1, chosen, -torch.inf).topk(count, sorted=False).indices], 1)
        return chosen.where(unsolved[:, None], -1)

    def among(problems: Tensor, chosen: Tensor) -> Tensor:
        return rows.take((tasks[problems, None] * points + chosen)[..., None] * points + chosen[:, None])

    def effect(problems: Tensor, chosen: Tensor, change: Tensor) -> Tensor:
        """What the changed coefficients add to every decision value."""
        order = (change == 0).byte().argsort(stable=True)[:, : int((change != 0).sum(1).max())]
        index, change = tasks[problems, None] * points + chosen.gather(1, order), change.gather(1, order).to(rows.dtype)
        total, exponent = residuals.new_zeros(len(problems), points), exponents[problems, None]
        for part, weights in zip(index.split(32, 1), change.split(32, 1), strict=True):
            kernel = rows.index_select(0, part.flatten()).view(*part.shape, points).mul_(exponent).exp2_()
            total += (weights[:, None] @ kernel)[:, 0]
        return total

    while steps < max_steps:
        chosen = joined(choose, active, kept, size=8 * few)
        active, chosen = active[chosen[:, 0] >= 0], chosen[chosen[:, 0] >= 0]
        if not len(active):
            break
        kept, chosen = chosen[:, half:], chosen.sort().values
        before, residual = rooms[:, active[:, None], chosen], residuals[active[:, None], chosen]
        room, own = before.clone(), torch.arange(len(active), device=active.device)
        # The set's optimum is not the problem's, so it is not worth reaching closely.
        near = (_gap(_pulls(room, residual)) / 10).maximum(limits[active] / 2)
        small = joined(among, active, chosen, size=2).to(room.dtype)
        steps += _by_pairs(small, own, exponents[active].to(room.dtype), room, residual, near, half // 2)
        rooms[:, active[:, None], chosen] = room
        residuals[active] -= joined(effect, active, chosen, room[1] - before[1], size=few)
    return steps


def _bias(residual: Tensor, can_rise: Tensor, can_fall: Tensor) -> Tensor:
    """The mean residual on the margin or, with no point there, the middle of the range that the others allow."""
    free = can_rise & can_fall
    lowest, highest = residual.where(can_rise, -torch.inf).amax(1), residual.where(can_fall, torch.inf).amin(1)
    # With one class only, a side is infinite and that class wins everywhere.
    middle = ((lowest + highest) / 2).nan_to_num(0, posinf=1, neginf=-1)
    return torch.where(free.any(1), (residual * free).sum(1) / free.sum(1), middle)
