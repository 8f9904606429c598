"""Operations along time that never reach from one sequence into the next."""

import torch
from jaxtyping import Float, Int
from torch import Tensor

from accent_torch.ragged import Ragged, ranges
from accent_torch.transfer import upload


def subtract_mean(frames: Ragged) -> Ragged:
    """Remove each utterance's mean: (frame, dim) -> (frame, dim). NaN stays NaN and does not count."""
    return frames.with_values(frames.values - frames.mean()[frames.owners])


def neighbours(frames: Ragged, radius: int) -> Int[Tensor, "frame window"]:
    """The rows from `radius` before each frame to `radius` after it. An utterance's first and last frames repeat."""
    first, last = frames.bounds()
    offsets = torch.arange(-radius, radius + 1, device=frames.device)
    return (frames.positions()[:, None] + offsets).clamp(first[:, None], last[:, None])


def stack_neighbours(frames: Ragged, radius: int = 2) -> Ragged:
    """Join each frame with `radius` frames on either side: (frame, dim) -> (frame, (2 * radius + 1) * dim)."""
    return frames.with_values(frames.values[neighbours(frames, radius)].flatten(1))


def histograms(words: Ragged, size: int) -> Float[Tensor, "item ... size"]:
    """The share of each word in each utterance: (frame, ...) integers below `size` -> (item, ..., size)."""
    shape = words.values.shape[1:]
    slots = torch.arange(len(words) * shape.numel(), device=words.device).view(len(words), *shape)
    bins = slots[words.owners] * size + words.values
    counts = bins.new_zeros(len(words), *shape, size).put_(bins, torch.ones_like(bins), accumulate=True)
    return counts / counts.sum(-1, keepdim=True).clamp(min=1)


def windows(signals: Ragged, size: int, hop: int) -> Ragged:
    """Cut (sample,) signals into (frame, size) windows, with zeros beyond their ends.

    Frame `k` is centred on sample `k * hop`, so a signal has `length // hop + 1` frames.
    """
    gap = signals.values.new_zeros(size)
    laid_out = torch.cat([gap, *(part for signal in signals.unbind() for part in (signal, gap))])
    counts = [length // hop + 1 for length in signals.sizes]
    frames = Ragged.of(signals.values.new_empty(sum(counts), 0), counts)
    origins = signals.starts + size * torch.arange(1, len(signals) + 1, device=signals.device) - size // 2
    return frames.with_values(
        laid_out.unfold(0, size, 1).index_select(0, origins[frames.owners] + frames.steps() * hop)
    )


def span_means(
    frames: Float[Tensor, "frame dim"],
    first: Int[Tensor, " span"],
    count: Int[Tensor, " span"],
    total: int | None = None,
) -> Float[Tensor, "span dim"]:
    """Average `count` frames from `first`, for every span, passing over NaN. `total` is the sum of the counts."""
    rows = ranges(first, count, total)
    return rows.with_values(frames[rows.values]).mean()


def deltas(frames: Ragged, radius: int = 2) -> Ragged:
    """The least-squares slope of (frame, dim) values over `radius` frames on either side."""
    around = neighbours(frames, radius).T
    slope = torch.zeros_like(frames.values)
    for step in range(1, radius + 1):
        slope.add_(frames.values[around[radius + step]] - frames.values[around[radius - step]], alpha=step)
    return frames.with_values(slope / (radius * (radius + 1) * (2 * radius + 1) / 3))


def quantiles(values: Ragged, shares: list[float]) -> Float[Tensor, "item share"]:
    """The value at each share of the way through each sorted sequence, rounded down. None may be empty."""
    ordered, order = values.values.sort()
    ordered = ordered[values.owners[order].argsort(stable=True)]
    return ordered[
        values.starts[:, None] + ((values.lengths[:, None] - 1) * upload(shares, ordered.device, ordered.dtype)).long()
    ]


def part_means(frames: Ragged, parts: int) -> Float[Tensor, "item part dim"]:
    """Average (frame, dim) values over equal parts of each sequence, which overlap so that no frame jumps across."""
    place = ((frames.steps() + 0.5) / frames.lengths[frames.owners] * parts - 0.5).clamp(0, parts - 1)
    weights = (1 - (place[:, None] - torch.arange(parts, device=frames.device)).abs()).clamp(min=0)
    totals = frames.with_values(weights[..., None] * frames.values[:, None]).sum()
    return totals / frames.with_values(weights).sum().clamp(min=1e-6)[..., None]
