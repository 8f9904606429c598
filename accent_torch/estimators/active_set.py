"""Finish SVMs by Newton's method, in the terms of `dual`: a primal-dual active set (Hintermüller and others, 2002).

A free point is one whose coefficient lies between its bounds. A step puts all of those on the margin by one damped
linear system. Then it fixes the ones that have passed a bound, and frees others that are on the wrong side of the
margin. From a good guess, a few steps reach the solution. A problem that they do not solve is left as it was.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from accent_torch.estimators.smo import Progress, gaps
from accent_torch.ops.chunks import on_cores
from accent_torch.ops.memory import budget
from accent_torch.transfer import upload

_MOST_STEPS = 16
_FEWEST_FREE = 4
_DAMPING, _DECAY = 0.3, 0.5
_CALM = 0.2  # no point is freed in a step that fixes more than this share of them, or the two would alternate
_FREED = 0.3  # of the worst violation
_CPU_PADDING, _CPU_BYTES = 150_000, 1 << 25  # of a group; that many entries take as long as another group's calls
_HELD = 1e12


class _Guess(NamedTuple):
    problems: Int[Tensor, " problem"]
    first_rows: Int[Tensor, "problem 1"]  # of their kernels
    low: Float[Tensor, "problem point"]
    high: Float[Tensor, "problem point"]
    coefficients: Float[Tensor, "problem point"]  # which may have passed their bounds
    residuals: Float[Tensor, "problem point"]
    moving: Bool[Tensor, "problem point"]  # in the next step: to the margin, or else back to their bounds
    damping: Float[Tensor, "problem 1"]


def solve_free_points(
    curvatures: Float[Tensor, "kernel point point"],
    progress: Progress,
    bounds: Float[Tensor, "problem point"],
    tolerance: float,
    among: Bool[Tensor, " problem"],
) -> None:
    kernels, room, residuals, _ = progress
    points, left, free = bounds.shape[1], gaps(room, residuals), room.amin(0) > 0
    counts, order = (free.sum(1) * (among & (left >= tolerance))).sort(descending=True)
    coefficients = progress.coefficients(bounds)
    damping = (_DAMPING * left / coefficients.abs().amax(1))[:, None]
    parts = kernels[:, None] * points, bounds.clamp(max=0), bounds.clamp(min=0), coefficients, residuals, free, damping
    sizes = counts.tolist()

    def solve(group: list[int]) -> None:
        own = order[group[0] : group[-1] + 1]
        guess = _Guess(own, *(part.index_select(0, own) for part in parts))
        _solve(curvatures.flatten(0, 1), guess, sizes[group[0]], progress, tolerance)

    on_cores(solve, _groups(sizes, points, bounds.device), bounds.device)


def _limit(size: int) -> int:
    """The most points that may move in a problem that started with so many free."""
    return size * 3 // 2 + 32


def _groups(sizes: list[int], points: int, device: torch.device) -> list[list[int]]:
    """The places of the systems that are solved together, from their sizes in falling order."""
    on_cpu, groups, largest, padding = device.type == "cpu", list[list[int]](), 0, 0
    memory = min(budget(device) // 2, _CPU_BYTES) if on_cpu else budget(device) // 2
    most = 500 + 16 * points**0.5  # larger systems take longer than the pairs that they spare
    for place, size in enumerate(sizes):
        if _FEWEST_FREE <= size <= most:
            padding += on_cpu * (largest**2 - size**2)
            each = 20 * min(points, _limit(largest)) ** 2 + 120 * points
            if not groups or (len(groups[-1]) + 1) * each > memory or padding > _CPU_PADDING:
                groups.append([])
                largest, padding = size, 0
            groups[-1].append(place)
    return groups


def _solve(
    curvatures: Float[Tensor, "row point"], guess: _Guess, size: int, progress: Progress, tolerance: float
) -> None:
    limit = _limit(size)
    for _ in range(_MOST_STEPS):
        coefficients, residuals, bias = _step(curvatures, guess, size)
        kept, off = coefficients.clamp(guess.low, guess.high), residuals - bias
        rise, fall, fixed = guess.high - kept, kept - guess.low, (kept != coefficients).sum(1, keepdim=True)
        wrong = torch.maximum(off * rise.sign(), off.neg_().mul_(fall.sign()))
        free = guess.moving & (guess.coefficients == guess.coefficients.clamp(guess.low, guess.high))
        worst, count = wrong.amax(1, keepdim=True), free.sum(1, keepdim=True)
        least = worst * torch.where(fixed <= _CALM * count, _FREED * (fixed > 0), 1)
        moving = free | (wrong > least.clamp_(min=tolerance / 4))
        solved = (fixed == 0) & (worst < tolerance / 2)
        found = torch.cat([solved, count - fixed, moving.sum(1, keepdim=True)], 1).tolist()
        if done := [place for place, (ended, _, _) in enumerate(found) if ended]:
            problems = guess.problems.index_select(0, places := upload(done, kept.device))
            for whole, own in zip((*progress.room, progress.residuals), (rise, fall, residuals), strict=True):
                whole.index_copy_(0, problems, own.index_select(0, places))
        going = [place for place, (ended, left, more) in enumerate(found) if not ended and left > 0 and more <= limit]
        if not going:
            break
        guess = _Guess(*guess[:4], coefficients, residuals, moving, guess.damping * _DECAY)
        size = max(found[place][2] for place in going)
        if len(going) < len(found):
            places = upload(going, kept.device)
            guess = _Guess(*(part.index_select(0, places) for part in guess))


def _step(
    curvatures: Float[Tensor, "row point"], guess: _Guess, size: int
) -> tuple[Float[Tensor, "problem point"], Float[Tensor, "problem point"], Float[Tensor, "problem 1"]]:
    """The next coefficients, residuals and bias, when at most `size` points are moving."""
    (count, points), dtype = guess.moving.shape, curvatures.dtype
    ranks = torch.arange(1, size + 1, device=curvatures.device).expand(count, -1).contiguous()
    places = torch.searchsorted(guess.moving.cumsum(1), ranks)
    present, places = places < points, places.clamp_(max=points - 1)
    kept, rows = guess.coefficients.clamp(guess.low, guess.high), guess.first_rows + places
    change = (kept - guess.coefficients).gather(1, places).mul_(present)
    free = present & (change == 0)
    block = curvatures.take((rows * points)[..., None] + places[:, None])
    block.diagonal(0, 1, 2).sub_(guess.damping * free, alpha=2)
    # One free point, the pivot, keeps the sum at zero, and the others' residuals are brought to its own.
    pivot, excess = free.byte().argmax(1, keepdim=True), kept.sum(1, keepdim=True)
    misses = torch.bmm(change.scatter(1, pivot, -excess).to(dtype)[:, None], block)[:, 0]
    misses = misses.add(guess.residuals.gather(1, places), alpha=2)
    misses = misses.sub_(misses.gather(1, pivot)).mul_(free.scatter_(1, pivot, False))
    to_pivot = block.gather(1, pivot[..., None].expand(-1, 1, size))
    system = torch.sub(to_pivot, block, out=block).add_(to_pivot.mT - to_pivot.gather(2, pivot[..., None]))
    system.diagonal(0, 1, 2).mul_(1 + 8 * torch.finfo(dtype).eps).masked_fill_(~free, _HELD)
    factor = torch.linalg.cholesky_ex(system).L
    half = torch.linalg.solve_triangular(factor, misses.to(dtype)[..., None], upper=False)
    found = torch.linalg.solve_triangular(factor.mT, half, upper=True)[..., 0].to(change.dtype).mul_(free)
    found.scatter_(1, pivot, at_pivot := -(excess + found.sum(1, keepdim=True)))
    moved = F.embedding_bag(rows, curvatures, mode="sum", per_sample_weights=(found + change).to(dtype))
    residuals = guess.residuals.add(moved, alpha=0.5)
    bias = residuals.gather(1, places.gather(1, pivot)) - guess.damping * at_pivot
    return kept.scatter_add_(1, places, found), residuals, bias
