"""Sequential minimal optimisation of many SVMs at once, in the terms of `dual`.

Pairs are chosen with second-order information (Fan, Chen and Lin, 2005).
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from accent_torch.ops.chunks import joined
from accent_torch.replay import replayed, steady_count

_STEPS = 32  # between looks at which problems have finished; each look waits for the GPU
_OVERSHOOT = 1.4  # going past each pair's optimum takes fewer steps on the hard problems
_CHUNK = 1 << 17
_BARRED = -1e30


class Progress(NamedTuple):
    """The solvers change it in place."""

    kernels: Int[Tensor, " problem"]
    room: Float[Tensor, "2 problem point"]  # how far each coefficient may still rise and fall
    residuals: Float[Tensor, "problem point"]
    steps: Int[Tensor, " problem"]

    def coefficients(self, bounds: Float[Tensor, "problem point"]) -> Float[Tensor, "problem point"]:
        return torch.where(bounds > 0, self.room[1], -self.room[0])


def optimise_pairs(
    curvatures: Float[Tensor, "kernel point point"],
    progress: Progress,
    tolerance: float,
    max_steps: int,
    among: Bool[Tensor, " problem"],
) -> None:
    """Until the gap of each problem `among` them is below the tolerance."""
    kernels, room, residuals, steps = progress
    steps_on, points = replayed(partial(advance, curvatures)), residuals.shape[1]

    def gaps_after_steps(problems: Tensor) -> Tensor:
        """The last problem fills the spare places, in each of which it takes the same steps."""
        count = steady_count(len(problems), len(kernels), kernels.device)
        filled = torch.cat([problems, problems[-1:].expand(count - len(problems))])
        own_room, own_residuals, left = steps_on(kernels[filled], room.index_select(1, filled), residuals[filled])
        room.index_copy_(1, problems, own_room[:, : len(problems)])
        residuals.index_copy_(0, problems, own_residuals[: len(problems)])
        return left[: len(problems)]

    active, left = torch.arange(len(kernels), device=kernels.device), gaps(room, residuals) * among
    while len(active := active[(left >= tolerance) & (steps[active] < max_steps)]):
        steps[active] += _STEPS
        left = joined(gaps_after_steps, active, size=max(1, 2 * _CHUNK // points), row_bytes=80 * points)


def gaps(room: Float[Tensor, "2 problem point"], residuals: Tensor) -> Float[Tensor, " problem"]:
    """By how much the worst pair of points breaks the optimality conditions."""
    return torch.stack([residuals, -residuals]).add_(room.clone().eq_(0), alpha=_BARRED).amax(2).sum(0)


def _argmax(values: Float[Tensor, "problem point"], into: Int[Tensor, "problem 1"]) -> Callable[[], object]:
    """A function that finds each row's largest value. On a CPU only NumPy's is vectorised."""
    if values.is_cpu and not torch.compiler.is_compiling():
        return partial(values.numpy().argmax, 1, into.numpy()[:, 0])
    return partial(torch.argmax, values, 1, True, out=into)


def advance(
    curvatures: Float[Tensor, "kernel point point"],
    kernels: Int[Tensor, " problem"],
    room: Float[Tensor, "2 problem point"],
    exact: Float[Tensor, "problem point"],  # the residuals
) -> tuple[Float[Tensor, "2 problem point"], Float[Tensor, "problem point"], Float[Tensor, " problem"]]:
    """The room, the residuals and the gaps after some steps. The first two overwrite their arguments.

    What a step computes for every point has the curvatures' precision. The coefficients keep their own.
    """
    rows, zero = curvatures.flatten(0, 1), curvatures.new_zeros(())
    signs = 2 * torch.eye(2, dtype=room.dtype, device=room.device).flip(0)[:, None] - 1
    # Only differences count, and rounding harms them least near zero.
    before = (exact - exact.mean(1, keepdim=True)).to(rows.dtype)
    # Allocations and views would take a quarter of a step's time, so all are made here.
    residual, first_row = before.clone(), kernels[:, None] * curvatures.shape[1]
    cannot_rise, cannot_fall = barred = torch.eq(room, zero, out=rows.new_empty(room.shape))
    gap, wanted, from_i, from_j = rows.new_empty(4, *residual.shape)
    (top, rounded), step = rows.new_empty(2, len(kernels), 1), room.new_empty(len(kernels), 1)
    i, j = pair = first_row.new_empty(2, len(kernels), 1)
    both, row = pair.permute(2, 1, 0).expand(2, -1, -1), torch.empty_like(first_row)
    own_room, own_barred = room.new_empty(both.shape), rows.new_empty(both.shape)
    rise, fall, flat_row = own_room[0, :, :1], own_room[1, :, 1:], row.view(-1)
    choose_i, choose_j = _argmax(gap, i), _argmax(gap, j)
    for _ in range(_STEPS):
        torch.add(residual, cannot_rise, alpha=_BARRED, out=gap)
        choose_i()
        torch.add(first_row, i, out=row)
        torch.index_select(rows, 0, flat_row, out=from_i)
        torch.sub(torch.gather(gap, 1, i, out=top), residual, out=gap).add_(cannot_fall, alpha=_BARRED).relu_()
        gap.mul_(torch.addcdiv(zero, gap, from_i, value=_OVERSHOOT, out=wanted))
        choose_j()
        torch.add(first_row, j, out=row)
        torch.index_select(rows, 0, flat_row, out=from_j)
        torch.gather(room, 2, both, out=own_room)
        step.copy_(torch.gather(wanted, 1, j, out=rounded)).clamp_max_(rise).clamp_max_(fall)
        residual.addcmul_(from_i.sub_(from_j), rounded.copy_(step), value=0.5)
        room.scatter_(2, both, own_room.addcmul_(step, signs))
        barred.scatter_(2, both, torch.eq(own_room, zero, out=own_barred))
    return room, exact.add_(residual - before), gaps(room, exact)
