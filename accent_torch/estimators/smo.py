"""The soft-margin dual of many RBF SVMs at once, by sequential minimal optimisation.

Pairs are chosen with second-order information (Fan, Chen and Lin, 2005). The unknowns are signed: label times alpha.
A large problem is solved a working set at a time, so that a step's cost does not grow with the number of points.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from accent_torch.ops.chunks import in_chunks, joined

_STEPS = 32  # between looks at which problems have finished; each look waits for the GPU
_OVERSHOOT = 1.25  # going past each pair's optimum takes a quarter fewer steps on the hard problems
_WORKING_SET = 256
_LOOKS_PER_SET = 3
_MOST_BY_PAIRS = 2048
_KERNEL_BYTES = 256 << 20
_CHUNK = 1 << 17
_BARRED = -1e30
_LEAST_CURVATURE = 1e-12  # equal points must not divide by zero


class Dual(NamedTuple):
    coefficients: Float[Tensor, "problem point"]
    bias: Float[Tensor, " problem"]
    converged: Bool[Tensor, " problem"]
    steps: int


class _Problems(NamedTuple):
    """The solver's state. A pair's curvature is the objective's second derivative along it: 2 - 2 * kernel."""

    curvatures: Float[Tensor, "kernel point point"]
    kernels: Int[Tensor, " problem"]
    rooms: Float[Tensor, "2 problem point"]  # how far each coefficient may still rise and fall
    residuals: Float[Tensor, "problem point"]  # label minus decision value
    limits: Float[Tensor, " problem"]  # of the gap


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
    gamma share a kernel. Kernels take turns in 256 MB (4 GB on a GPU), or up to twice the memory of the distances.
    """
    room, residual, points = torch.stack([bounds, -bounds]).clamp(min=0), bounds.sign(), bounds.shape[1]
    kinds, kind_of = torch.stack([tasks.double(), gammas.double()], 1).unique(dim=0, return_inverse=True)
    by_sets = points > _MOST_BY_PAIRS
    dtype = torch.float32 if tolerance >= 1e-4 else bounds.dtype  # LIBSVM's kernel is single too
    memory = max(distances.nbytes * (2 if by_sets else 1), _KERNEL_BYTES * (16 if bounds.is_cuda else 1))
    slots = min(max(1, memory // (points**2 * dtype.itemsize)), len(kinds))
    held = bounds.new_empty(slots, points, points, dtype=dtype)
    problems = _Problems(held, torch.zeros_like(tasks), room, residual, torch.full_like(bounds[:, 0], tolerance))
    advance, stride = (
        (_by_working_sets(problems), _LOOKS_PER_SET * _STEPS) if by_sets else (_by_pairs(problems), _STEPS)
    )
    active, steps, begun = tasks[:0], torch.zeros_like(tasks), 0
    with torch.inference_mode():  # a step is two dozen tiny operations, so their overhead counts
        while len(active) or begun < len(kinds):
            if begun < len(kinds):
                free = (problems.kernels[active].bincount(minlength=slots) == 0).nonzero()[: len(kinds) - begun, 0]
                if len(free):
                    _fill(held, free, distances, *kinds[begun : begun + len(free)].unbind(1))
                    new = ((kind_of >= begun) & (kind_of < begun + len(free))).nonzero()[:, 0]
                    problems.kernels[new] = free[kind_of[new] - begun]
                    active, begun = torch.cat([active, new]), begun + len(free)
            steps[active] += stride
            active = advance(active)
            active = active[steps[active] < max_steps]
    rise, fall = room
    coefficients, bias = torch.where(bounds > 0, fall, -rise), _bias(residual, rise > 0, fall > 0)
    return Dual(coefficients, bias, _gap(_pulls(room, residual)) < tolerance, int(steps.max()))


def _pulls(room: Float[Tensor, "2 problem point"], residual: Tensor) -> Float[Tensor, "2 problem point"]:
    """What each coefficient gains by rising and by falling, where it may."""
    pulls = room.clone().eq_(0).mul_(_BARRED)
    pulls[0] += residual
    pulls[1] -= residual
    return pulls


def _gap(pulls: Float[Tensor, "2 problem point"]) -> Float[Tensor, " problem"]:
    """By how much the worst pair of points breaks the optimality conditions."""
    return pulls.amax(2).sum(0)


def _fill(curvatures: Tensor, slots: Tensor, distances: Tensor, tasks: Tensor, gammas: Tensor) -> None:
    points = distances.shape[1]

    def fill(into: Tensor, source: Tensor, exponents: Tensor) -> None:
        rows = distances.flatten(0, 1).index_select(0, source).to(curvatures.dtype)
        rows.mul_(exponents[:, None]).expm1_().mul_(-2).clamp_(min=_LEAST_CURVATURE)
        curvatures.flatten(0, 1).index_copy_(0, into, rows)

    every = torch.arange(points, device=slots.device)
    into, source = ((first[:, None] * points + every).flatten() for first in (slots, tasks.long()))
    exponents = -gammas.to(curvatures.dtype).repeat_interleave(points)
    in_chunks(fill, into, source, exponents, size=max(1, _CHUNK // points))


def _argmax(values: Float[Tensor, "problem point"], into: Int[Tensor, "problem 1"]) -> Callable[[], object]:
    """A function that finds each row's largest value. On a CPU only NumPy's is vectorised."""
    if values.is_cpu:
        return partial(values.numpy().argmax, 1, into.numpy()[:, 0])
    return partial(torch.argmax, values, 1, True, out=into)


def _by_pairs(problems: _Problems) -> Callable[[Tensor], Tensor]:
    """A function that takes some steps on the given problems, and returns those that are still unsolved.

    What a step computes for every point has the curvatures' precision. The coefficients keep their own.
    """
    curvatures, kernels, rooms, residuals, limits = problems
    rows, signs, zero = curvatures.flatten(0, 1), rooms.new_tensor([[[-1, 1]], [[1, -1]]]), curvatures.new_zeros(())

    def advance(active: Tensor) -> Tensor:
        room, exact = rooms.index_select(1, active), residuals.index_select(0, active)
        # Only differences count, and rounding harms them least near zero.
        before = (exact - exact.mean(1, keepdim=True)).to(rows.dtype)
        # Allocations and views would take a quarter of a step's time, so all are made here.
        residual, first_row = before.clone(), kernels[active, None] * curvatures.shape[1]
        cannot_rise, cannot_fall = barred = torch.eq(room, zero, out=rows.new_empty(room.shape))
        gap, wanted, from_i, from_j = rows.new_empty(4, *residual.shape)
        (top, rounded), step = rows.new_empty(2, len(active), 1), room.new_empty(len(active), 1)
        i, j = pair = first_row.new_empty(2, len(active), 1)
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
        rooms.index_copy_(1, active, room)
        residuals.index_copy_(0, active, exact.add_(residual - before))
        return active[_gap(_pulls(room, exact)) >= limits[active]]

    size = max(1, 2 * _CHUNK // residuals.shape[1])  # below that, threads would mostly wait for the GIL
    return lambda active: advance(active) if len(active) <= size else joined(advance, active, size=size)


def _by_working_sets(problems: _Problems) -> Callable[[Tensor], Tensor]:
    """As `_by_pairs`. Each round keeps the newer half of the set, and adds points that pull hardest either way."""
    curvatures, kernels, rooms, residuals, limits = problems
    rows, points, half = curvatures.flatten(0, 1), curvatures.shape[1], _WORKING_SET // 2
    kept, few = torch.arange(half, device=rows.device).repeat(len(kernels), 1), max(1, _CHUNK // points)
    among_kept = rows.new_empty(len(kernels), half, half)
    fresh = torch.ones_like(kernels, dtype=torch.bool)

    def between(active: Tensor, some: Tensor, others: Tensor) -> Tensor:
        index = (kernels[active, None] * points + some)[..., None] * points + others[:, None]
        return rows.view(-1).index_select(0, index.view(-1)).view_as(index)

    def choose(active: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The unsolved problems, their next working sets, and the curvatures within those."""
        pulls = _pulls(rooms.index_select(1, active), residuals.index_select(0, active))
        unsolved, chosen = _gap(pulls) >= limits[active], kept[active]
        for side in pulls:  # `topk` is slow, so it sees only the best of each run of points
            side.scatter_(1, chosen, -torch.inf)
            best, index = F.max_pool1d(side, points // (2 * _WORKING_SET), ceil_mode=True, return_indices=True)
            chosen = torch.cat([chosen, index.gather(1, best.topk(half // 2, sorted=False).indices)], 1)
        active, chosen = active[unsolved], chosen[unsolved]
        if len(first := active[fresh[active]]):
            among_kept[first], fresh[first] = between(first, kept[first], kept[first]), False
        chosen[:, half:] = chosen[:, half:].sort().values
        new = between(active, chosen[:, half:], chosen)
        small = rows.new_empty(len(active), _WORKING_SET, _WORKING_SET)
        small[:, :half, :half], small[:, :half, half:], small[:, half:] = among_kept[active], new[..., :half].mT, new
        kept[active], among_kept[active] = chosen[:, half:], new[..., half:]
        return active, chosen, small

    def apply(active: Tensor, chosen: Tensor, change: Tensor) -> None:
        """Update every residual. A problem's changes add up to zero, so the curvature's constant drops out."""
        moved, index = change != 0, kernels[active, None] * points + chosen
        starts, weights = moved.sum(1).cumsum(0) - moved.sum(1), change[moved].to(rows.dtype)
        effect = F.embedding_bag(index[moved], rows, starts, mode="sum", per_sample_weights=weights)
        residuals.index_add_(0, active, effect.to(residuals.dtype), alpha=0.5)

    def advance(active: Tensor) -> Tensor:
        active, chosen, small = map(torch.cat, zip(*in_chunks(choose, active, size=few), strict=True))
        if len(active):
            before, residual = rooms[:, active[:, None], chosen], residuals[active[:, None], chosen]
            room, own = before.clone(), torch.arange(len(active), device=active.device)
            # The set's optimum is not the problem's, so it is not worth reaching closely.
            near = (_gap(_pulls(room, residual)) / 10).maximum(limits[active] / 2)
            inner = _by_pairs(_Problems(small, own, room, residual, near))
            for _ in range(_LOOKS_PER_SET):
                if not len(own := inner(own)):
                    break
            rooms[:, active[:, None], chosen] = room
            in_chunks(apply, active, chosen, room[1] - before[1], size=few)
        return active

    return advance


def _bias(residual: Tensor, can_rise: Tensor, can_fall: Tensor) -> Tensor:
    """The mean residual on the margin or, with no point there, the middle of the range that the others allow."""
    free = can_rise & can_fall
    lowest, highest = residual.where(can_rise, -torch.inf).amax(1), residual.where(can_fall, torch.inf).amin(1)
    # With one class only, a side is infinite and that class wins everywhere.
    middle = ((lowest + highest) / 2).nan_to_num(0, posinf=1, neginf=-1)
    return torch.where(free.any(1), (residual * free).sum(1) / free.sum(1), middle)
