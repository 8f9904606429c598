"""Viterbi search and the forward pass over a batch of HMM graphs. The only loop is over time.

Each state has a self-loop and one way in, from another state or from a hub. Hubs emit nothing: between two frames a
path may leave a state for a hub, follow one link to a hub, and enter a state from there. That covers a transcript
with variants, pauses, skips and repeats as well as a phone loop with a bigram, at a cost linear in the states.
All weights are logarithms; padding has the weight minus infinity.
"""

from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from accent_torch.ops.logarithms import NEGLIGIBLE, log_add, log_sum
from accent_torch.ragged import Ragged
from accent_torch.replay import replayed, steady_count

_BLOCK = 64  # the frames whose scores are held at once


class Graphs(NamedTuple):
    columns: Int[Tensor, "item state"]  # the column of the emissions that each state reads
    loops: Float[Tensor, "item state"]
    sources: Int[Tensor, "item state"]  # a state or, counting on after the states, a hub
    entries: Float[Tensor, "item state"]
    exits: Int[Tensor, "item exit hub"]  # the states that lead to each hub
    exit_weights: Float[Tensor, "item exit hub"]
    links: Int[Tensor, "item link hub"]  # the hubs that lead to each hub, itself included
    link_weights: Float[Tensor, "item link hub"]
    start: Float[Tensor, "item state"]
    end: Float[Tensor, "item state"]

    def first(self, count: int) -> "Graphs":
        return Graphs(*(part[:count] for part in self))


def advance(
    graphs: Graphs,
    either: Callable[..., Tensor],
    among: Callable[..., Tensor],
    scores: Float[Tensor, "item state"],
    frames: Float[Tensor, "frame item column"],
) -> tuple[Float[Tensor, "item state"], Float[Tensor, "frame item node"]]:
    """The scores of entering each state after these frames; and each frame's scores of the states, then the hubs."""
    live, states, hubs = graphs.first(len(scores)), scores.shape[1], graphs.exits.shape[2]
    exits, links = live.exits.flatten(1), live.links.flatten(1)
    block = frames.gather(2, F.pad(live.columns, (0, hubs)).expand(len(frames), -1, -1))
    for nodes in block.unbind():
        in_states = nodes[:, :states].add_(scores)
        arrived = among(nodes.gather(1, exits).view_as(live.exits).add_(live.exit_weights), 1)
        nodes[:, states:] = among(arrived.gather(1, links).view_as(live.links).add_(live.link_weights), 1)
        scores = either(in_states + live.loops, nodes.gather(1, live.sources).add_(live.entries))
    return scores, block


def _sweep(
    graphs: Graphs, emissions: Ragged, either: Callable[..., Tensor], among: Callable[..., Tensor], final: Tensor
) -> Iterator[tuple[slice, Graphs, Float[Tensor, "frame item node"]]]:
    """Blocks of frames, the graphs of the items that reach them, and the scores of their nodes.

    It fills `final` with the score of ending in each state.
    """
    frames, scores, states = emissions.padded().transpose(0, 1), graphs.start, graphs.columns.shape[1]
    steps = replayed(partial(advance, graphs, either, among))
    final.fill_(-torch.inf)
    for times, count in _stages(emissions):
        live, (scores, block) = graphs.first(count), steps(scores[:count], frames[times, :count])
        if any(times.start < size <= times.stop for size in emissions.sizes):
            last = emissions.lengths[:count] - 1 - times.start
            ending = block.gather(0, last.clamp(0, len(block) - 1)[None, :, None].expand(1, -1, states))[0] + live.end
            final[:count] = ending.where(last[:, None] >= 0, final[:count])
        yield times, live, block


def _stages(emissions: Ragged) -> list[tuple[slice, int]]:
    """Blocks of frames, and how many items to step through each.

    Items that have ended drop off the back of the batch, so it is fastest with the longest first.
    """
    sizes, stages = np.array(emissions.sizes), []
    for first in range(0, sizes.max(), _BLOCK):
        count = steady_count(int(np.flatnonzero(sizes > first)[-1]) + 1, len(sizes), emissions.device)
        stages.append((slice(first, min(first + _BLOCK, sizes.max())), count))
    return stages


def _last_frames(emissions: Ragged) -> Bool[Tensor, "frame item 1"]:
    return (torch.arange(1, max(emissions.sizes) + 1, device=emissions.device)[:, None] == emissions.lengths)[..., None]


@torch.no_grad()
def forward(graphs: Graphs, emissions: Ragged) -> Float[Tensor, " item"]:
    """The log of the summed weight of all paths, given (frame, column) log likelihoods."""
    deque(_sweep(graphs, emissions, log_add, log_sum, final := torch.empty_like(graphs.end)), maxlen=0)
    return final.logsumexp(1)


@torch.no_grad()
def occupancy(graphs: Graphs, emissions: Ragged) -> Ragged:
    """The posterior probability of each column in each frame; zero if no path fits.

    It is the gradient of `forward`, found by handing each node's share back along the arcs that fed it.
    """
    blocks = list(_sweep(graphs, emissions, log_add, log_sum, final := torch.empty_like(graphs.end)))
    shares, ends, columns = torch.zeros_like(final), _last_frames(emissions).to(final.dtype), emissions.values.shape[1]
    result = final.new_zeros(len(ends), len(emissions), columns)
    steps = replayed(partial(hand_back, graphs, final.softmax(1).nan_to_num(), columns))
    for times, _, block in reversed(blocks):
        count = block.shape[1]
        shares[:count], result[times, :count] = steps(shares[:count], block, ends[times, :count])
    return emissions.with_values(result[emissions.steps(), emissions.owners])


def hand_back(
    graphs: Graphs,
    posterior: Float[Tensor, "item state"],  # of ending in each state
    columns: int,
    share: Float[Tensor, "item state"],
    block: Float[Tensor, "frame item node"],
    ends: Float[Tensor, "frame item 1"],
) -> tuple[Float[Tensor, "item state"], Float[Tensor, "frame item column"]]:
    """From the states' shares after a block to those in its first frame, and to the columns' in every frame."""
    (count, states), live = share.shape, graphs.first(len(share))
    exits, links, posterior = live.exits.flatten(1), live.links.flatten(1), posterior[:count]
    # What share of each node's score came along each arc does not depend on later frames.
    odds = _gathered(block, live.sources, live.entries).sub_(block[..., :states]).sub_(live.loops)
    moving = odds.nan_to_num_().clamp_(NEGLIGIBLE, -NEGLIGIBLE).sigmoid_()
    arrived = log_sum(leaving := _gathered(block, live.exits, live.exit_weights), 2)
    by_link = _shares(_gathered(arrived, live.links, live.link_weights), block[..., states:])
    by_exit, result, share = _shares(leaving, arrived), block.new_zeros(len(block), count, columns), share.clone()
    for time in reversed(range(len(block))):
        moved = torch.threshold_(moving[time].mul_(share), 1e-12, 0)  # denormal numbers would slow a CPU severalfold
        back = block.new_zeros(block.shape[1:]).scatter_add_(1, live.sources, moved)
        via = by_link[time].mul_(back[:, None, states:]).flatten(1)
        left = by_exit[time].mul_(block.new_zeros(arrived.shape[1:]).scatter_add_(1, links, via)[:, None]).flatten(1)
        share.sub_(moved).add_(back[:, :states]).scatter_add_(1, exits, left).addcmul_(posterior, ends[time])
        result[time].scatter_add_(1, live.columns, share)
    return share, result


def _gathered(scores: Float[Tensor, "frame item node"], origins: Int[Tensor, "item ..."], weights: Tensor) -> Tensor:
    """The score that each arc carries after each frame."""
    return scores.gather(2, origins.flatten(1).expand(len(scores), -1, -1)).view(-1, *origins.shape).add_(weights)


def _shares(parts: Float[Tensor, "frame item part hub"], total: Float[Tensor, "frame item hub"]) -> Tensor:
    return parts.sub_(total[:, :, None]).nan_to_num_(NEGLIGIBLE).clamp_(NEGLIGIBLE, 0).exp_()


def _best(parts: Float[Tensor, "frame item part hub"], origins: Tensor) -> tuple[Tensor, Tensor]:
    """The best score among the arcs into each hub, and that arc's origin. This is far quicker than `argmax`."""
    best = parts.amax(2)
    return best, parts.eq_(best[:, :, None]).mul_(origins).amax(2)


@torch.no_grad()
def viterbi(graphs: Graphs, emissions: Ragged) -> tuple[Ragged, Float[Tensor, " item"]]:
    """The best path's state in each frame, and its score, which is minus infinity if no path fits the frames.

    Each state's predecessor is worked out for a block of frames at once, and kept in two bytes where that is enough.
    """
    final, ends = torch.empty_like(graphs.end), _last_frames(emissions)
    choose, steps = replayed(partial(_predecessors, graphs)), replayed(trace_back)
    sweep = _sweep(graphs, emissions, torch.maximum, torch.amax, final)
    blocks = [(times, choose(block)[0]) for times, _, block in sweep]
    score, last = final.max(1, keepdim=True)
    path = last.repeat(len(ends) + 1, 1, 1)
    for times, before in reversed(blocks):
        count = before.shape[1]
        (path[times, :count],) = steps(path[times.stop, :count], before, ends[times, :count], last[:count])
    return emissions.with_values(path[emissions.steps(), emissions.owners, 0]), score[:, 0]


def _predecessors(graphs: Graphs, block: Float[Tensor, "frame item node"]) -> tuple[Int[Tensor, "frame item state"]]:
    """The state in each frame from which each state of the next is best reached."""
    live, states = graphs.first(block.shape[1]), graphs.columns.shape[1]
    own = torch.arange(states, device=block.device, dtype=block.dtype)
    entered = _gathered(block, live.sources, live.entries).sub_(live.loops).gt_(block[..., :states])
    arrived, left = _best(_gathered(block, live.exits, live.exit_weights), live.exits.to(block.dtype))
    via = _best(_gathered(arrived, live.links, live.link_weights), live.links.to(block.dtype))[1]
    block[..., :states], block[..., states:] = own, left.gather(2, via.long())
    before = _gathered(block, live.sources, -own).mul_(entered).add_(own)
    return (before.to(torch.int16 if states < 1 << 15 else torch.int32),)


def trace_back(
    state: Int[Tensor, "item 1"],
    before: Int[Tensor, "frame item state"],
    ends: Bool[Tensor, "frame item 1"],
    last: Int[Tensor, "item 1"],
) -> tuple[Int[Tensor, "frame item 1"]]:
    """A block's states, from the one after it. In an item's last frame, every state leads back to its `last`."""
    path = []
    for origins in last.to(before.dtype).where(ends, before).long().unbind()[::-1]:
        state = origins.gather(1, state)
        path.append(state)
    return (torch.stack(path[::-1]),)


@torch.no_grad()
def chain_scores(
    chains: Int[Tensor, "item chain state"], emissions: Ragged, optional: int
) -> Float[Tensor, "item chain"]:
    """The best score of several left-to-right chains of columns for each item, with no weights on the arcs.

    A chain starts and ends in the `optional` column, whose states may be skipped, and is padded with -1. With no hubs
    and no path to trace, this costs far less for each chain than `viterbi`.
    """
    frames, ends = emissions.padded().transpose(0, 1), _last_frames(emissions)
    skips = torch.zeros_like(chains, dtype=frames.dtype).masked_fill_(chains.roll(1, 2) != optional, -torch.inf)
    scores = F.pad(torch.full_like(skips, -torch.inf), (2, 0), value=-torch.inf)
    scores[..., 2] = 0
    last = (chains >= 0).sum(2, keepdim=True) + torch.arange(2, device=chains.device)
    steps = replayed(partial(advance_chains, chains.clamp(min=0).flatten(1), skips, last))
    result = torch.full_like(skips[..., 0], -torch.inf)
    for times, count in _stages(emissions):
        scores, ending = steps(scores[:count], frames[times, :count], ends[times, :count])
        result[:count].clamp_(min=ending)
    return result


def advance_chains(
    columns: Int[Tensor, "item chain*state"],
    skips: Float[Tensor, "item chain state"],
    last: Int[Tensor, "item chain 2"],
    scores: Float[Tensor, "item chain 2+state"],
    frames: Float[Tensor, "frame item column"],
    ends: Bool[Tensor, "frame item 1"],
) -> tuple[Float[Tensor, "item chain 2+state"], Float[Tensor, "item chain"]]:
    """The scores after these frames, and the best of the `last` states for the items that end in them."""
    columns, skips, last = (part[: len(scores)] for part in (columns, skips, last))
    scores, endings = scores.clone(), []
    here, before, two_before = scores[..., 2:], scores[..., 1:-1], scores[..., :-2]
    for frame in frames.unbind():
        best = (two_before + skips).clamp_(min=before)
        here.clamp_(min=best).add_(frame.gather(1, columns).view_as(best))
        endings.append(scores.gather(2, last))
    return scores, torch.stack(endings).amax(3).where(ends, -torch.inf).amax(0)
