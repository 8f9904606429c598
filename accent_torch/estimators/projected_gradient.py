"""Rough solutions of SVMs, in the terms of `dual`, by projected gradients with Barzilai and Borwein's step lengths.

A step moves every point, and one matrix product serves all the problems of a kernel (Dai and Fletcher, 2006).
"""

from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from accent_torch.estimators.smo import gaps
from accent_torch.ops.chunks import in_chunks
from accent_torch.ops.memory import budget
from accent_torch.ops.products import symmetric_product
from accent_torch.replay import replayed

_STEPS, _FEWEST_ROUNDS, _MOST_ROUNDS = 8, 2, 4
_NEAR_GAP = 2.0
_BIAS_MOVES = (4, 1, 0.25)  # the largest of each correction in a step
_LONGEST = 20  # a step's length over the cost; longer ones would leave too few free points to find the bias from
_CPU_ROW_SUM = 300  # of a kernel; beyond it, a core spends more on the products than it saves
_CHUNK = 1 << 20
_TINY = 1e-30


def rough_solutions(
    curvatures: Float[Tensor, "kernel point point"], bounds: Float[Tensor, "kernel cost point"], tolerance: float
) -> tuple[Float[Tensor, "kernel cost point"], Float[Tensor, "kernel cost point"]]:
    """Coefficients that keep all the constraints, and their residuals."""
    _, costs, points = bounds.shape
    work, size = partial(_rough_solutions, tolerance=tolerance), max(1, _CHUNK // points**2)
    parts = in_chunks(work, curvatures, bounds, size=size, row_bytes=120 * costs * points)
    return torch.cat([own for own, _ in parts]), torch.cat([own for _, own in parts])


def _rough_solutions(curvatures: Tensor, bounds: Tensor, tolerance: float) -> tuple[Tensor, Tensor]:
    # The sum of a kernel's row is about its largest eigenvalue, and the steps are the shorter for it.
    if curvatures.is_cpu and (1 - curvatures[:, ::64] / 2).sum(2).mean() > _CPU_ROW_SUM:
        return torch.zeros_like(bounds), bounds.sign()
    rounded = bounds.to(curvatures.dtype)
    low, high, costs = rounded.clamp(max=0), rounded.clamp(min=0), rounded.abs().amax(2, keepdim=True)
    steps = replayed(partial(descend, curvatures, low, high, _LONGEST * costs))
    lengths = (costs / 2).clamp(max=1)
    state: tuple[Tensor, ...] = torch.zeros_like(rounded), rounded.sign(), torch.zeros_like(costs), lengths
    for done in range(1, _MOST_ROUNDS + 1):
        coefficients, residuals, bias, _ = state = steps(*state)
        room = torch.stack([high - coefficients, coefficients - low]).flatten(1, 2)
        unsolved = (left := gaps(room, residuals.flatten(0, 1))) >= tolerance
        # More rounds pay only for problems that are well on their way, and have many points left for pairs to settle.
        free = (room.amin(0).sign().sum(1) * (unsolved & (left < _NEAR_GAP))).sum()
        if not (free >= bounds[:, 0].numel() if done >= _FEWEST_ROUNDS else unsolved.any()):
            break
    exact = (coefficients / rounded).nan_to_num(0).clamp(0, 1) * bounds  # so that rounded bounds become the true ones
    exact = _balanced(exact, residuals - bias, bounds)
    # In the bounds' precision, since long sums of large coefficients can be further off than the tolerance.
    count, _, points = bounds.shape
    values = _CHUNK // 4 if bounds.is_cpu else budget(bounds.device) // 32
    blocks = curvatures.split(max(1, values // (count * points)), 1)
    return exact, bounds.sign().add_(torch.cat([exact @ rows.to(exact.dtype).mT for rows in blocks], 2), alpha=0.5)


def _balanced(coefficients: Tensor, misses: Tensor, bounds: Tensor) -> Tensor:
    """The point nearest to the margin that has the room brings the sum to zero. With none, all start from zero."""
    moved = coefficients - coefficients.sum(2, keepdim=True)
    able = moved == moved.clamp(bounds.clamp(max=0), bounds.clamp(min=0))
    distance, point = misses.abs().where(able, torch.inf).min(2, keepdim=True)
    return coefficients.scatter(2, point, moved.gather(2, point)).where(distance < torch.inf, 0)


def descend(
    curvatures: Float[Tensor, "kernel point point"],
    low: Float[Tensor, "kernel cost point"],
    high: Float[Tensor, "kernel cost point"],
    longest: Float[Tensor, "kernel cost 1"],
    coefficients: Float[Tensor, "kernel cost point"],
    residuals: Float[Tensor, "kernel cost point"],
    bias: Float[Tensor, "kernel cost 1"],
    length: Float[Tensor, "kernel cost 1"],
) -> tuple[Tensor, ...]:
    """The last four after some steps. The sum of the coefficients only comes near to zero."""

    def dot(first: Tensor, second: Tensor) -> Tensor:
        return (first * second).sum(2, keepdim=True)

    for _ in range(_STEPS):
        wanted = torch.addcmul(coefficients, residuals - bias, length)
        for most in _BIAS_MOVES:
            excess = (free := wanted.clamp(low, high)).sum(2, keepdim=True)
            count = free.eq_(wanted).sum(2, keepdim=True).add_(0.5)
            move = excess.div_(count * length).clamp_(-most, most)
            wanted, bias = wanted.sub_(move * length), bias + move
        direction = (target := wanted.clamp_(low, high)) - coefficients
        change = symmetric_product(direction, curvatures)
        curvature = dot(direction, change).mul_(-0.5).clamp_(min=_TINY)
        # The whole way, unless the objective would end up worse.
        share = dot(direction, residuals - bias).mul_(2).div_(curvature).clamp_(0, 1)
        coefficients, residuals = coefficients.lerp(target, share), residuals.addcmul(change, share, value=0.5)
        bias = bias.addcmul(dot(free, change).div_(count), share, value=0.5)  # it follows the free points' residuals
        length = dot(direction, direction).div_(curvature).clamp_(longest * 1e-6, longest)
    return coefficients, residuals, bias, length
