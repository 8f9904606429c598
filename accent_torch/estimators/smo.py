"""The soft-margin dual of many RBF SVMs at once, by sequential minimal optimisation.

Pairs are chosen with second-order information (Fan, Chen and Lin, 2005). The unknowns are signed: label times alpha.
A pair's curvature is the objective's second derivative along it: 2 - 2 * kernel.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from accent_torch.ops.chunks import in_chunks, joined
from accent_torch.ops.memory import budget
from accent_torch.replay import replayed, steady_count

_STEPS = 32  # between looks at which problems have finished; each look waits for the GPU
_OVERSHOOT = 1.25  # going past each pair's optimum takes a quarter fewer steps on the hard problems
_CHUNK = 1 << 17
_BARRED = -1e30
_LEAST_CURVATURE = 1e-12  # equal points must not divide by zero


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

    `bounds` is each point's cost times its label (+1 or -1); a zero leaves the point out. Problems of one task and
    gamma share a kernel. Kernels take turns in the memory budget, or in up to twice that of the distances.
    """
    room, residual, points = torch.stack([bounds, -bounds]).clamp(min=0), bounds.sign(), bounds.shape[1]
    kinds, kind_of = torch.stack([tasks.double(), gammas.double()], 1).unique(dim=0, return_inverse=True)
    dtype = torch.float32 if tolerance >= 1e-4 else bounds.dtype  # LIBSVM's kernel is single too
    memory = max(2 * distances.nbytes, budget(bounds.device) // 2)
    slots = min(max(1, memory // (points**2 * dtype.itemsize)), len(kinds))
    held, slot_of = bounds.new_empty(slots, points, points, dtype=dtype), torch.zeros_like(tasks)
    steps_on = replayed(partial(advance, held))

    def gaps_after_steps(problems: Tensor) -> Tensor:
        """The last problem fills the spare places, in each of which it takes the same steps."""
        count = steady_count(len(problems), len(tasks), tasks.device)
        filled = torch.cat([problems, problems[-1:].expand(count - len(problems))])
        rooms, residuals, gaps = steps_on(slot_of[filled], room.index_select(1, filled), residual[filled])
        room.index_copy_(1, problems, rooms[:, : len(problems)])
        residual.index_copy_(0, problems, residuals[: len(problems)])
        return gaps[: len(problems)]

    active, steps, begun = tasks[:0], torch.zeros_like(tasks), 0
    with torch.inference_mode():  # a step is twenty tiny operations, so their overhead counts
        while len(active) or begun < len(kinds):
            if begun < len(kinds):
                free = tasks.new_ones(slots).index_fill_(0, slot_of[active], 0).nonzero()[: len(kinds) - begun, 0]
                if len(free):
                    _fill(held, free, distances, *kinds[begun : begun + len(free)].unbind(1))
                    new = ((kind_of >= begun) & (kind_of < begun + len(free))).nonzero()[:, 0]
                    slot_of[new] = free[kind_of[new] - begun]
                    active, begun = torch.cat([active, new]), begun + len(free)
            steps[active] += _STEPS
            gaps = joined(gaps_after_steps, active, size=max(1, 2 * _CHUNK // points), row_bytes=80 * points)
            active = active[(gaps >= tolerance) & (steps[active] < max_steps)]
    rise, fall = room
    coefficients, bias = torch.where(bounds > 0, fall, -rise), _bias(residual, rise > 0, fall > 0)
    return Dual(coefficients, bias, _gap(room, residual) < tolerance, int(steps.max()))


def _gap(room: Float[Tensor, "2 problem point"], residual: Tensor) -> Float[Tensor, " problem"]:
    """By how much the worst pair of points breaks the optimality conditions."""
    return torch.stack([residual, -residual]).add_(room.clone().eq_(0), alpha=_BARRED).amax(2).sum(0)


def _fill(curvatures: Tensor, slots: Tensor, distances: Tensor, tasks: Tensor, gammas: Tensor) -> None:
    points = distances.shape[1]

    def fill(into: Tensor, source: Tensor, exponents: Tensor) -> None:
        rows = distances.flatten(0, 1).index_select(0, source).to(curvatures.dtype)
        rows.mul_(exponents[:, None]).expm1_().mul_(-2).clamp_(min=_LEAST_CURVATURE)
        curvatures.flatten(0, 1).index_copy_(0, into, rows)

    every = torch.arange(points, device=slots.device)
    into, source = ((first[:, None] * points + every).flatten() for first in (slots, tasks.long()))
    exponents = -gammas.to(curvatures.dtype).repeat_interleave(points)
    in_chunks(fill, into, source, exponents, size=max(1, _CHUNK // points), row_bytes=12 * points)


def _argmax(values: Float[Tensor, "problem point"], into: Int[Tensor, "problem 1"]) -> Callable[[], object]:
    """A function that finds each row's largest value. On a CPU only NumPy's is vectorised."""
    if values.is_cpu and not torch.compiler.is_compiling():
        return partial(values.numpy().argmax, 1, into.numpy()[:, 0])
    return partial(torch.argmax, values, 1, True, out=into)


def advance(
    curvatures: Float[Tensor, "kernel point point"],
    kernels: Int[Tensor, " problem"],
    room: Float[Tensor, "2 problem point"],  # how far each coefficient may still rise and fall
    exact: Float[Tensor, "problem point"],  # the residuals: label minus decision value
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
    return room, exact.add_(residual - before), _gap(room, exact)


def _bias(residual: Tensor, can_rise: Tensor, can_fall: Tensor) -> Tensor:
    """The mean residual on the margin or, with no point there, the middle of the range that the others allow."""
    free = can_rise & can_fall
    lowest, highest = residual.where(can_rise, -torch.inf).amax(1), residual.where(can_fall, torch.inf).amin(1)
    # With one class only, a side is infinite and that class wins everywhere.
    middle = ((lowest + highest) / 2).nan_to_num(0, posinf=1, neginf=-1)
    return torch.where(free.any(1), (residual * free).sum(1) / free.sum(1), middle)
