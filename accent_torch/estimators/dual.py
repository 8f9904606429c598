"""The soft-margin dual of many RBF SVMs at once.

The unknowns are signed coefficients, label times alpha, which add up to zero. A residual is a label minus its decision
value without the bias. A pair's curvature is the objective's second derivative along it: 2 - 2 * kernel.

Sequential minimal optimisation decides when a problem is solved. It moves two points at a time and is slow to settle,
so projected gradients give it a start, and Newton's method skips most of its end.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from accent_torch.estimators.active_set import solve_free_points
from accent_torch.estimators.projected_gradient import rough_solutions
from accent_torch.estimators.smo import Progress, gaps, optimise_pairs
from accent_torch.ops.chunks import in_chunks
from accent_torch.ops.memory import budget

_CHUNK = 1 << 17
_LEAST_CURVATURE = 1e-12  # equal points must not divide by zero
_FOLLOWED_GAP = 1.0  # further from its solution, a problem may still outgrow the bounds of those that would wait for it
_ROUGH_GAPS = (0.5, 0.1)  # at which Newton's method is tried
_FEWEST_POINTS = 100  # with fewer, pairs alone are as fast


class Dual(NamedTuple):
    coefficients: Float[Tensor, "problem point"]
    bias: Float[Tensor, " problem"]
    converged: Bool[Tensor, " problem"]
    steps: int  # of pairs, in the problem that took the most


def solve_dual(
    distances: Float[Tensor, "task point point"],
    tasks: Int[Tensor, " problem"],
    bounds: Float[Tensor, "problem point"],
    gammas: Float[Tensor, " problem"],
    tolerance: float = 1e-3,
    max_steps: int = 200_000,
) -> Dual:
    """Solve each problem on the kernel `exp(-gamma * distances[task])`, where the distances are squared.

    `bounds` is each point's cost times its label (+1 or -1); a zero leaves the point out. Problems of one task and
    gamma share a kernel. Kernels take turns in the memory budget, or in up to twice that of the distances.
    """
    points, names = bounds.shape[1], torch.stack([tasks.double(), gammas.double()], 1)
    kinds, kind_of, counts = names.unique(dim=0, return_inverse=True, return_counts=True)
    order, width = kind_of.argsort(stable=True), int(counts.max())
    ranks = order.argsort() - (counts.cumsum(0) - counts)[kind_of]
    by_kernel = bounds.new_zeros(len(kinds), width, points).index_put_((kind_of, ranks), bounds)

    dtype = torch.float32 if tolerance >= 1e-4 else bounds.dtype  # LIBSVM's kernel is single too
    fitting = max(1, max(2 * distances.nbytes, budget(bounds.device) // 2) // (points**2 * dtype.itemsize))
    held, found = bounds.new_empty(min(fitting, len(kinds)), points, points, dtype=dtype), []
    with torch.inference_mode():  # the steps are many tiny operations, so their overhead counts
        for own, its_bounds in zip(kinds.split(fitting), by_kernel.split(fitting), strict=True):
            _fill(curvatures := held[: len(own)], distances, *own.unbind(1))
            found.append(_solve(curvatures, its_bounds, tolerance, max_steps))
    places, steps = kind_of * width + ranks, torch.cat([own.steps for own in found])
    room = torch.cat([own.room for own in found], 1)[:, places]
    residuals = torch.cat([own.residuals for own in found])[places]
    coefficients, bias = torch.where(bounds > 0, room[1], -room[0]), _bias(residuals, room[0] > 0, room[1] > 0)
    return Dual(coefficients, bias, gaps(room, residuals) < tolerance, int(steps.max()))


def _solve(
    curvatures: Float[Tensor, "kernel point point"],
    bounds: Float[Tensor, "kernel cost point"],
    tolerance: float,
    max_steps: int,
) -> Progress:
    (count, width, points), flat = bounds.shape, bounds.flatten(0, 1)
    small = points < _FEWEST_POINTS
    rough = (torch.zeros_like(bounds), bounds.sign()) if small else rough_solutions(curvatures, bounds, tolerance)
    start, residuals = (part.flatten(0, 1) for part in rough)
    low, high, problems = flat.clamp(max=0), flat.clamp(min=0), torch.arange(count * width, device=flat.device)
    room = torch.stack([high - start, start - low])
    progress = Progress(problems // width, room, residuals, torch.zeros_like(problems))
    if small:
        optimise_pairs(curvatures, progress, tolerance, max_steps, problems >= 0)
        return progress
    leaders = (problems[::width] + bounds.abs().sum(2).argmax(1)).repeat_interleave(width)
    narrower = (flat == flat.clamp(low[leaders], high[leaders])).all(1) & (leaders != problems)

    def following_leaders(solve: Callable[[Tensor], None]) -> None:
        """The solution for a kernel's largest cost is also that for each smaller one whose bounds it keeps."""

        def followers() -> tuple[Tensor, Tensor]:
            led = progress.coefficients(flat)[leaders]
            return narrower & (led == led.clamp(low, high)).all(1), led

        left = gaps(room, residuals)
        waiting = followers()[0] & (left[leaders] < _FOLLOWED_GAP) & (left >= tolerance)
        solve(~waiting)
        still, led = followers()
        torch.where((waiting & still)[:, None], torch.stack([high - led, led - low]), room, out=room)
        torch.where((waiting & still)[:, None], residuals[leaders], residuals, out=residuals)

    for gap in _ROUGH_GAPS:
        following_leaders(partial(optimise_pairs, curvatures, progress, max(gap, tolerance), max_steps))
        following_leaders(partial(solve_free_points, curvatures, progress, flat, tolerance))
        if (gaps(room, residuals) < tolerance).all():
            break
    else:
        following_leaders(partial(optimise_pairs, curvatures, progress, tolerance, max_steps))
        optimise_pairs(curvatures, progress, tolerance, max_steps, problems >= 0)
    return progress


def _fill(curvatures: Tensor, distances: Tensor, tasks: Tensor, gammas: Tensor) -> None:
    points = distances.shape[1]

    def fill(into: Tensor, source: Tensor, exponents: Tensor) -> None:
        into.copy_(distances.flatten(0, 1).index_select(0, source))
        into.mul_(exponents[:, None]).expm1_().mul_(-2).clamp_(min=_LEAST_CURVATURE)

    source = (tasks.long()[:, None] * points + torch.arange(points, device=tasks.device)).flatten()
    exponents = -gammas.to(curvatures.dtype).repeat_interleave(points)
    in_chunks(fill, curvatures.flatten(0, 1), source, exponents, size=max(1, _CHUNK // points), row_bytes=8 * points)


def _bias(residual: Tensor, can_rise: Tensor, can_fall: Tensor) -> Tensor:
    """The mean residual on the margin or, with no point there, the middle of the range that the others allow."""
    free = can_rise & can_fall
    lowest, highest = residual.where(can_rise, -torch.inf).amax(1), residual.where(can_fall, torch.inf).amin(1)
    # With one class only, a side is infinite and that class wins everywhere.
    middle = ((lowest + highest) / 2).nan_to_num(0, posinf=1, neginf=-1)
    return torch.where(free.any(1), (residual * free).sum(1) / free.sum(1), middle)
