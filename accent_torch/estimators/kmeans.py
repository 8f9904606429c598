"""k-means for several vocabulary sizes and starts at once."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from accent_torch.ops.precision import full_precision


class Clustering(NamedTuple):
    centres: Float[Tensor, "size dim"]
    inertia: float
    converged: bool
    steps: int


def _chunks(points: Tensor, width: int) -> tuple[Tensor, ...]:
    """Split points so that their distances to `width` centres stay in the cache, or fill a GPU."""
    return points.split(max(1, (1 << 27 if points.is_cuda else 1 << 20) // width))


def nearest(points: Float[Tensor, "point dim"], vocabularies: Sequence[Tensor]) -> Int[Tensor, "point vocabulary"]:
    """Each point's closest centre in each (size, dim) vocabulary, from one matrix product."""
    centres = torch.cat(list(vocabularies))
    half_norms = centres.square().sum(1) / 2
    sizes, repeats = torch.tensor([len(v) for v in vocabularies], device="cpu").unique_consecutive(return_counts=True)
    widths, found = (sizes * repeats).tolist(), []
    for chunk in _chunks(points, len(centres)):
        distances = torch.addmm(half_norms, chunk, centres.T, alpha=-1).split(widths, 1)
        parts = [
            part.unflatten(1, (-1, size)).min(2).indices for part, size in zip(distances, sizes.tolist(), strict=True)
        ]
        found.append(torch.cat(parts, 1))
    return torch.cat(found)


def plus_plus(points: Float[Tensor, "point dim"], size: int, starts: int, seed: int) -> Float[Tensor, "start size dim"]:
    """Greedy k-means++ seeds. The first k of them are k-means++ seeds for k centres."""
    trials = 2 + int(math.log(size))
    # Drawn on the CPU, so that a seed means the same on every device.
    generator = torch.Generator().manual_seed(seed)
    draws = torch.rand(size, starts, trials, generator=generator, dtype=torch.float64, device="cpu").to(points.device)
    norms, runs = points.square().sum(1), torch.arange(starts, device=points.device)

    def distances(index: Tensor) -> Tensor:
        flat = index.flatten()
        squared = torch.addmm(norms, points[flat], points.T, alpha=-2).add_(norms[flat, None])
        return squared.clamp_(min=0).view(*index.shape, -1)

    chosen = [(draws[0, :, 0] * len(points)).long()]
    closest = distances(chosen[0])
    for draw in draws[1:]:
        mass = closest.cumsum(1, dtype=torch.float64)
        candidates = torch.searchsorted(mass, draw * mass[:, -1:]).clamp(max=len(points) - 1)
        after = distances(candidates).clamp_(max=closest[:, None])
        best = after.sum(2).argmin(1)
        closest = after[runs, best]
        chosen.append(candidates[runs, best])
    return points[torch.stack(chosen, 1)]


@full_precision()
def lloyd(
    points: Float[Tensor, "point dim"], seeds: Sequence[Tensor], max_steps: int = 300, tolerance: float = 1e-4
) -> list[Clustering]:
    """Run Lloyd's algorithm from every (size, dim) set of seeds together. An empty cluster keeps its centre.

    A run stops once its centres move, in sum of squares, by less than `tolerance` times the mean feature variance.
    """
    device, sizes = points.device, [len(run) for run in seeds]
    centres = torch.cat(list(seeds))
    views = centres.split(sizes)
    runs = torch.repeat_interleave(torch.tensor(sizes, device=device))
    offsets = torch.searchsorted(runs, torch.arange(len(sizes), device=device))
    threshold = tolerance * points.var(0, correction=0).mean()
    # The extra last cluster holds every point at first. After that, only points that change cluster update the sums.
    sums = points.new_zeros(len(centres) + 1, points.shape[1], dtype=torch.float64)
    counts = torch.zeros(len(sums), dtype=torch.long, device=device)
    clusters = torch.full((len(points), len(sizes)), len(centres), device=device)

    def reassign(active: Tensor) -> None:
        old = clusters[:, active]
        new = nearest(points, [views[run] for run in active.tolist()]) + offsets[active]
        clusters[:, active] = new
        for moved in _chunks((old != new).nonzero(), points.shape[1]):
            rows, left, joined = points[moved[:, 0]].double(), old[moved.unbind(1)], new[moved.unbind(1)]
            sums.index_add_(0, joined, rows).index_add_(0, left, rows, alpha=-1)
            counts.add_(joined.bincount(minlength=len(sums)) - left.bincount(minlength=len(sums)))

    everything = active = torch.arange(len(sizes), device=device)
    steps = torch.zeros_like(active)
    for _ in range(max_steps):
        reassign(active)
        means = torch.where(counts[:-1, None] > 0, (sums / counts[:, None])[:-1].to(points.dtype), centres)
        shift = points.new_zeros(len(sizes)).index_add_(0, runs, (means - centres).square().sum(1))
        centres.copy_(means)
        steps[active] += 1
        active = active[shift[active] > threshold]
        if not len(active):
            break
    reassign(everything)
    exact = centres.double()
    saved = (2 * sums[:-1] * exact - counts[:-1, None] * exact.square()).sum(1)
    inertia = points.square().sum(dtype=torch.float64) - saved.new_zeros(len(sizes)).index_add_(0, runs, saved)
    converged = ~torch.isin(everything, active)
    return [Clustering(*run) for run in zip(views, inertia.tolist(), converged.tolist(), steps.tolist(), strict=True)]


@full_precision()
def kmeans(
    points: Float[Tensor, "point dim"], sizes: Sequence[int], starts: int = 5, seed: int = 0
) -> list[Clustering]:
    """For each size, the best of `starts` runs from k-means++ seeds."""
    if len(points) < max(sizes):
        raise ValueError(f"{max(sizes)} clusters need as many points, but there are {len(points)}")
    mean = points.mean(0)  # distances from a matrix product lose precision far from the origin
    centred = points - mean
    seeds = plus_plus(centred, max(sizes), starts, seed)
    runs = lloyd(centred, [start[:size] for size in sizes for start in seeds])
    best = [min(runs[first : first + starts], key=lambda run: run.inertia) for first in range(0, len(runs), starts)]
    return [run._replace(centres=run.centres + mean) for run in best]
