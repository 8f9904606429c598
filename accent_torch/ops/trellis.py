"""Viterbi search and the forward pass over a batch of HMM graphs. The only loop is over time.

Each state has a self-loop and one way in, from another state or from a hub. Hubs emit nothing: between two frames a
path may leave a state for a hub, follow one link to a hub, and enter a state from there. That covers a transcript
with variants, pauses, skips and repeats as well as a phone loop with a bigram, at a cost linear in the states.
All weights are logarithms; padding has the weight minus infinity.
"""

from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from accent_torch.ops.logarithms import NEGLIGIBLE, log_add, log_sum
from accent_torch.ragged import Ragged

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


def _sweep(
    graphs: Graphs, emissions: Ragged, either: Callable[..., Tensor], among: Callable[..., Tensor], final: Tensor
) -> Iterator[tuple[slice, Graphs, Float[Tensor, "frame item node"]]]:
    """Blocks of frames, the graphs of the items that reach them, and the scores of their states and then their hubs.

    It fills `final` with the score of ending in each state.
    """
    states, hubs = graphs.columns.shape[1], graphs.exits.shape[2]
    frames, scores = emissions.padded().transpose(0, 1), graphs.start
    final.fill_(-torch.inf)
    for times, count in _stages(emissions):
        live, scores = Graphs(*(part[:count] for part in graphs)), scores[:count]
        exits, links = live.exits.flatten(1), live.links.flatten(1)
        block = frames.new_empty(times.stop - times.start, count, states + hubs)
        torch.gather(frames[times, :count], 2, live.columns.expand(len(block), -1, -1), out=block[..., :states])
        for nodes, in_states, at_hubs in zip(block, *block.split([states, hubs], 2), strict=True):
            in_states.add_(scores)
            arrived = among(nodes.gather(1, exits).view_as(live.exits).add_(live.exit_weights), 1)
            among(arrived.gather(1, links).view_as(live.links).add_(live.link_weights), 1, out=at_hubs)
            scores = either(in_states + live.loops, nodes.gather(1, live.sources).add_(live.entries))
        last = emissions.lengths[:count] - 1 - times.start
        ending = block.gather(0, last.clamp(0, len(block) - 1)[None, :, None].expand(1, -1, states))[0] + live.end
        final[:count] = ending.where(last[:, None] >= 0, final[:count])
        yield times, live, block


def _stages(emissions: Ragged) -> list[tuple[slice, int]]:
    """Blocks of frames, and how many items to step through each.

    Items that have ended drop off the back of the batch, so it is fastest with the longest first.
    """
    sizes = np.array(emissions.sizes)
    return [
        (slice(first, min(first + _BLOCK, sizes.max())), int(np.flatnonzero(sizes > first)[-1]) + 1)
        for first in range(0, sizes.max(), _BLOCK)
    ]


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
    states, final = graphs.columns.shape[1], torch.empty_like(graphs.end)
    blocks = list(_sweep(graphs, emissions, log_add, log_sum, final))
    shares, posterior, ends = torch.zeros_like(final), final.softmax(1).nan_to_num(), set(emissions.sizes)
    result = final.new_zeros(max(ends), len(emissions), emissions.values.shape[1])
    for times, live, block in reversed(blocks):
        count, exits, links = block.shape[1], live.exits.flatten(1), live.links.flatten(1)
        # What share of each node's score came along each arc does not depend on later frames.
        odds = _gathered(block, live.sources, live.entries).sub_(block[..., :states]).sub_(live.loops)
        moving = odds.nan_to_num_().clamp_(NEGLIGIBLE, -NEGLIGIBLE).sigmoid_()
        arrived = log_sum(leaving := _gathered(block, live.exits, live.exit_weights), 2)
        by_link = _shares(_gathered(arrived, live.links, live.link_weights), block[..., states:])
        arcs, share = (
            zip(moving.unbind(), by_link.unbind(), _shares(leaving, arrived).unbind(), strict=True),
            shares[:count],
        )
        for time, (entering, linking, exiting) in reversed(list(enumerate(arcs, times.start))):
            moved = torch.threshold_(entering.mul_(share), 1e-12, 0)  # denormal numbers would slow a CPU severalfold
            back = torch.zeros_like(block[0]).scatter_add_(1, live.sources, moved)
            via = linking.mul_(back[:, None, states:]).flatten(1)
            left = exiting.mul_(torch.zeros_like(arrived[0]).scatter_add_(1, links, via)[:, None]).flatten(1)
            share.sub_(moved).add_(back[:, :states]).scatter_add_(1, exits, left)
            if time + 1 in ends:
                share.copy_(posterior[:count].where(emissions.lengths[:count, None] == time + 1, share))
            result[time, :count].scatter_add_(1, live.columns, share)
    return emissions.with_values(result[emissions.steps(), emissions.owners])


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
    states, final, blocks = graphs.columns.shape[1], torch.empty_like(graphs.end), []
    own = torch.arange(states, device=final.device, dtype=final.dtype)
    for times, live, block in _sweep(graphs, emissions, torch.maximum, torch.amax, final):
        entered = _gathered(block, live.sources, live.entries).sub_(live.loops).gt_(block[..., :states])
        arrived, left = _best(_gathered(block, live.exits, live.exit_weights), live.exits.to(final.dtype))
        via = _best(_gathered(arrived, live.links, live.link_weights), live.links.to(final.dtype))[1]
        block[..., :states], block[..., states:] = own, left.gather(2, via.long())
        before = _gathered(block, live.sources, -own).mul_(entered).add_(own)
        blocks.append((times, before.to(torch.int16 if states < 1 << 15 else torch.int32)))
    score, last = final.max(1, keepdim=True)
    path, ends = last.repeat(max(emissions.sizes) + 1, 1, 1), set(emissions.sizes)
    for times, before in reversed(blocks):
        steps, count = path[:, : before.shape[1]], before.shape[1]
        for time, origins in reversed(list(enumerate(before.long(), times.start))):
            torch.gather(origins, 1, steps[time + 1], out=steps[time])
            if time + 1 in ends:
                steps[time] = last[:count].where(emissions.lengths[:count, None] == time + 1, steps[time])
    return emissions.with_values(path[emissions.steps(), emissions.owners, 0]), score[:, 0]


@torch.no_grad()
def chain_scores(
    chains: Int[Tensor, "item chain state"], emissions: Ragged, optional: int
) -> Float[Tensor, "item chain"]:
    """The best score of several left-to-right chains of columns for each item, with no weights on the arcs.

    A chain starts and ends in the `optional` column, whose states may be skipped, and is padded with -1. With no hubs
    and no path to trace, this costs far less for each chain than `viterbi`.
    """
    frames, columns = emissions.padded().transpose(0, 1), chains.clamp(min=0).flatten(1)
    skips = torch.zeros_like(chains, dtype=frames.dtype).masked_fill_(chains.roll(1, 2) != optional, -torch.inf)
    scores, ends = F.pad(torch.full_like(skips, -torch.inf), (2, 0), value=-torch.inf), set(emissions.sizes)
    scores[..., 2] = 0
    last, result = (chains >= 0).sum(2, keepdim=True), skips[..., 0].clone()
    for times, count in _stages(emissions):
        here, before, two_before = (scores[:count, :, first:][..., : chains.shape[2]] for first in (2, 1, 0))
        for time, frame in enumerate(frames[times, :count], times.start):
            best = torch.maximum(torch.maximum(here, before), two_before + skips[:count])
            torch.add(best, frame.gather(1, columns[:count]).view_as(best), out=here)
            if time + 1 in ends:
                ending = scores.gather(2, torch.cat([last, last + 1], 2)).amax(2)
                result = ending.where(emissions.lengths[:, None] == time + 1, result)
    return result
