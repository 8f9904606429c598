"""k-means for several vocabulary sizes and starts at once."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import compress
from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from accent_torch.ops.chunks import in_chunks, joined
from accent_torch.ops.precision import full_precision
from accent_torch.ragged import Ragged
from accent_torch.transfer import upload

_POINTS_PER_CENTRE = 128  # of the largest size, in the sample on which starts compete
_GROWTH = 4
_MIN_GAIN = 2e-5
_OVERSHOOT = 1.8


class Clustering(NamedTuple):
    centres: Float[Tensor, "size dim"]
    inertia: float
    converged: bool
    steps: int


@full_precision()
def nearest(points: Float[Tensor, "point dim"], vocabularies: Sequence[Tensor]) -> Int[Tensor, "point vocabulary"]:
    """Each point's closest centre in each (size, dim) vocabulary, from one matrix product."""
    centres = torch.cat(list(vocabularies)).detach()
    half_norms = centres.square().sum(1, keepdim=True) / 2
    sizes, repeats = torch.tensor([len(v) for v in vocabularies], device="cpu").unique_consecutive(return_counts=True)
    groups = list(zip(repeats.tolist(), sizes.tolist(), strict=True))
    work = partial(closest, centres, half_norms, groups)
    return joined(work, points.detach(), size=max(512, (1 << 19) // len(centres)), row_bytes=5 * len(centres))


def closest(
    centres: Float[Tensor, "centre dim"],
    half_norms: Float[Tensor, "centre 1"],
    groups: Sequence[tuple[int, int]],  # how many vocabularies in a row have which size
    points: Float[Tensor, "point dim"],
) -> Int[Tensor, "point vocabulary"]:
    distances = torch.addmm(half_norms, centres, points.T, alpha=-1).split([count * size for count, size in groups])
    return torch.cat([_argmin(part.unflatten(0, group)) for part, group in zip(distances, groups, strict=True)]).T


def _argmin(distances: Float[Tensor, "vocabulary centre point"]) -> Int[Tensor, "vocabulary point"]:
    """Overwrites its input. On a CPU `argmin` is not vectorised, and takes longer than the matrix product."""
    if distances.is_cuda:
        return distances.argmin(1)
    size = distances.shape[1]
    countdown = torch.arange(size - 1, -1, -1, dtype=distances.dtype, device=distances.device)[:, None]
    return size - 1 - distances.eq_(distances.amin(1, keepdim=True)).mul_(countdown).amax(1).long()


def plus_plus(points: Float[Tensor, "point dim"], size: int, starts: int, seed: int) -> Float[Tensor, "start size dim"]:
    """Greedy k-means++ seeds. The first k of them are k-means++ seeds for k centres."""
    trials = 2 + int(math.log(size))
    # Drawn on the CPU, so that a seed means the same on every device.
    generator = torch.Generator().manual_seed(seed)
    draws = upload(
        torch.rand(size, starts, trials, generator=generator, dtype=torch.float64, device="cpu"), points.device
    )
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
    points: Float[Tensor, "point dim"],
    seeds: Sequence[Tensor],
    max_steps: int = 300,
    tolerance: float = 1e-4,
    min_gain: float = 0.0,
    overshoot: float = 1.0,
) -> list[Clustering]:
    """Run Lloyd's algorithm from every (size, dim) set of seeds together. An empty cluster keeps its centre.

    A run stops once its centres move, in sum of squares, by less than `tolerance` times the mean feature variance,
    or once moving them takes less than `min_gain` of the points' scatter off the inertia. That share is
    for the largest run, and is less in proportion for smaller ones, whose steps cost less.
    Until then its centres move `overshoot` times as far as to their means. Below 2, that still lowers the inertia.
    """
    device, sizes = points.device, [len(run) for run in seeds]
    centres = torch.cat(list(seeds))
    views = centres.split(sizes)
    runs = Ragged.of(centres, sizes)
    chunks = partial(in_chunks, size=1024, row_bytes=16 * points.shape[1])
    squares = torch.stack(chunks(lambda part: part.square().sum(dtype=torch.float64), points)).sum()
    scatter = squares - len(points) * points.mean(0).double().square().sum()
    # Every point starts in an extra last cluster. Only points that change cluster update the sums and the counts.
    sums = points.new_zeros(len(centres) + 1, points.shape[1], dtype=torch.float64)
    counts = torch.zeros(len(sums), dtype=torch.long, device=device)
    clusters = torch.full((len(points), len(sizes)), len(centres), device=device)

    def gains(members: Tensor, old: Tensor, new: Tensor) -> Tensor:
        rows = points.index_select(0, members)
        return _sums(rows, new, len(sums)) - _sums(rows, old, len(sums))

    def reassign(active: list[int]) -> None:
        own = upload(active, device)
        old, new = clusters[:, own], nearest(points, [views[run] for run in active]) + runs.starts[own]
        moved = (old != new).nonzero().unbind(1)
        clusters[:, own], old, new = new, old[moved], new[moved]
        for part in chunks(gains, moved[0], old, new, size=1 << 14):
            sums.add_(part)
        counts.index_add_(0, new, torch.ones_like(new)).index_add_(0, old, torch.ones_like(old), alpha=-1)

    least_shift, least_gain = tolerance * scatter / points.numel(), min_gain * scatter * runs.lengths / max(sizes)
    move = partial(move_centres, runs.lengths, runs.owners, least_shift, least_gain, overshoot)
    going, steps = torch.ones_like(runs.lengths, dtype=torch.bool), torch.zeros_like(runs.lengths)
    everything = active = list(range(len(sizes)))
    for _ in range(max_steps):
        reassign(active)
        steps += going
        moved, going = move(centres, sums[:-1], counts[:-1], going)
        centres.copy_(moved)
        if not (active := list(compress(everything, going.tolist()))):
            break
    reassign(everything)
    exact = centres.double()
    inertia = squares - runs.with_values((2 * sums[:-1] * exact - counts[:-1, None] * exact.square()).sum(1)).sum()
    return [Clustering(*run) for run in zip(views, inertia.tolist(), (~going).tolist(), steps.tolist(), strict=True)]


def move_centres(
    sizes: Int[Tensor, " run"],
    owners: Int[Tensor, " centre"],
    least_shift: Float[Tensor, ""],
    least_gain: Float[Tensor, " run"],
    overshoot: float,
    centres: Float[Tensor, "centre dim"],
    sums: Float[Tensor, "centre dim"],
    counts: Int[Tensor, " centre"],
    going: Bool[Tensor, " run"],
) -> tuple[Float[Tensor, "centre dim"], Bool[Tensor, " run"]]:
    """The next centres, and which runs go on."""
    means = torch.where(counts[:, None] > 0, (sums / counts[:, None]).to(centres.dtype), centres)
    moved = (means - centres).square().sum(1)
    shift, gain = Ragged(torch.stack([moved, moved * counts], 1), sizes).sum().unbind(1)
    going = going & (shift > least_shift) & (gain > least_gain)
    return centres.lerp(means, overshoot).where(going[owners, None], means), going


def _sums(rows: Float[Tensor, "row dim"], clusters: Int[Tensor, " row"], count: int) -> Float[Tensor, "cluster dim"]:
    """A GPU adds up a bag one row after another, and a CPU does that in `index_add_`."""
    if rows.is_cuda:  # in double precision, the order of the additions hardly shows
        return rows.new_zeros(count, rows.shape[1], dtype=torch.float64).index_add_(0, clusters, rows.double())
    sizes = clusters.bincount(minlength=count)
    return F.embedding_bag(clusters.argsort(stable=True), rows, sizes.cumsum(0) - sizes, mode="sum")


@full_precision()
def kmeans(
    points: Float[Tensor, "point dim"], sizes: Sequence[int], starts: int = 5, seed: int = 0
) -> list[Clustering]:
    """For each size, the best of `starts` runs from k-means++ seeds.

    With many points, the starts compete on a random sample, and are judged on one four times as large. Each size's
    winner goes on through ever larger samples to all the points, where by then it needs few steps.
    """
    if len(points) < max(sizes):
        raise ValueError(f"{max(sizes)} clusters need as many points, but there are {len(points)}")
    mean = points.mean(0)  # distances from a matrix product lose precision far from the origin
    counts = [len(points)]
    while counts[0] >= 2 * (least := _POINTS_PER_CENTRE * max(*sizes, 256)):
        counts.insert(0, max(counts[0] // _GROWTH, least))

    def seeds(sample: Tensor) -> list[Tensor]:
        every = plus_plus(sample, max(sizes), starts, seed)
        return [start[:size] for size in sizes for start in every]

    def winners(runs: list[Clustering]) -> list[Clustering]:
        return [min(runs[first : first + starts], key=lambda run: run.inertia) for first in range(0, len(runs), starts)]

    if len(counts) == 1:
        best = winners(lloyd(centred := points - mean, seeds(centred)))
    else:
        order = torch.randperm(len(points), generator=torch.Generator().manual_seed(seed), device="cpu")
        centred = points.index_select(0, upload(order, points.device)).sub_(mean)
        sample, larger = centred[: counts[0]], centred[: _GROWTH * counts[0]]
        runs = lloyd(sample, seeds(sample), min_gain=10 * _MIN_GAIN, overshoot=_OVERSHOOT)
        best = winners(lloyd(larger, [run.centres for run in runs], max_steps=0))
        best = [run._replace(centres=_without_strays(larger, run)) for run in best]
        for count in counts[1:]:
            best = lloyd(centred[:count], [run.centres for run in best], min_gain=_MIN_GAIN, overshoot=_OVERSHOOT)
    return [run._replace(centres=run.centres + mean) for run in best]


def _without_strays(points: Float[Tensor, "point dim"], run: Clustering) -> Float[Tensor, "size dim"]:
    """A centre that settled on an outlier of a small sample never leaves it. Use those to split the largest clusters.

    One stays if losing it would cost over a tenth of the average cluster's inertia.
    """
    centres, size = run.centres, len(run.centres)
    members = nearest(points, [centres])[:, 0].bincount(minlength=size)
    loss = members * torch.cdist(centres, centres).fill_diagonal_(torch.inf).amin(1).square()
    strays = ((members <= _GROWTH) & (loss < run.inertia / size / 10)).nonzero()[:, 0]
    largest = members.argsort(descending=True, stable=True)[: len(strays)]
    return centres.index_copy(0, strays, centres[largest].lerp(centres[strays], 0.01))
