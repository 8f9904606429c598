"""Viterbi search and the forward pass over a batch of HMM graphs. The only loop is over time.

Each state has a self-loop and one way in, from another state or from a hub. Hubs emit nothing: between two frames a
path may leave a state for a hub, follow one link to a hub, and enter a state from there. That covers a transcript
with variants, pauses, skips and repeats as well as a phone loop with a bigram, at a cost linear in the states.
All weights are logarithms; padding has the weight minus infinity.
"""

from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from accent_torch.ops.logarithms import NEGLIGIBLE, log_add, log_sum
from accent_torch.ragged import Ragged

_STRIDE = 16  # the frames that one step of the backtrace looks over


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


class _Step(NamedTuple):
    """The scores after one frame, for the items that have not ended."""

    time: int
    nodes: Float[Tensor, "item node"]  # the states, then the hubs
    leaving: Float[Tensor, "item exit hub"]
    arrived: Float[Tensor, "item hub"]  # before the links
    stayed: Float[Tensor, "item state"]  # the two ways into each state for the next frame
    moved: Float[Tensor, "item state"]


def _sweep(
    graphs: Graphs,
    emissions: Ragged,
    either: Callable[..., Tensor],
    among: Callable[..., Tensor],
    remember: Callable[[_Step], object] = lambda step: None,
) -> Float[Tensor, "item state"]:
    """The score of ending in each state."""
    states, hubs = graphs.columns.shape[1], graphs.exits.shape[2]
    frames, final, scores = emissions.padded(), torch.full_like(graphs.end, -torch.inf), graphs.start
    for times, count in _stages(emissions):
        live, scores = Graphs(*(part[:count] for part in graphs)), scores[:count]
        exits, links, nodes = live.exits.flatten(1), live.links.flatten(1), frames.new_empty(count, states + hubs)
        in_states, at_hubs = nodes.split([states, hubs], 1)
        for time, frame in zip(times, frames[:count, times.start : times.stop].unbind(1), strict=True):
            torch.add(scores, frame.gather(1, live.columns), out=in_states)
            leaving = nodes.gather(1, exits).view_as(live.exits).add_(live.exit_weights)
            arrived = among(leaving, 1)
            at_hubs.copy_(among(arrived.gather(1, links).view_as(live.links).add_(live.link_weights), 1))
            stayed, moved = in_states + live.loops, nodes.gather(1, live.sources).add_(live.entries)
            scores = either(stayed, moved)
            remember(_Step(time, nodes, leaving, arrived, stayed, moved))
        final[:count] = torch.where(emissions.lengths[:count, None] == times.stop, in_states + live.end, final[:count])
    return final


def _stages(emissions: Ragged) -> list[tuple[range, int]]:
    """The frames between one item's end and the next, and how many items to step through them.

    Items that have ended drop off the back of the batch, so it is fastest with the longest first.
    """
    counts = {length: item + 1 for item, length in enumerate(emissions.lengths.tolist()) if length}
    stops = sorted(counts, reverse=True)
    spans = [range(start, stop) for stop, start in pairwise([*stops, 0])]
    return list(zip(spans, accumulate((counts[stop] for stop in stops), max), strict=True))[::-1]


@torch.no_grad()
def forward(graphs: Graphs, emissions: Ragged) -> Float[Tensor, " item"]:
    """The log of the summed weight of all paths, given (frame, column) log likelihoods."""
    return _sweep(graphs, emissions, log_add, log_sum).logsumexp(1)


@torch.no_grad()
def occupancy(graphs: Graphs, emissions: Ragged) -> Ragged:
    """The posterior probability of each column in each frame; zero if no path fits.

    It is the gradient of `forward`, found by handing each node's share back along the arcs that fed it.
    """
    size = int(emissions.lengths.max()), len(emissions), graphs.columns.shape[1] + graphs.exits.shape[2]
    history = graphs.start.new_empty(size)
    final = _sweep(graphs, emissions, log_add, log_sum, lambda s: history[s.time, : len(s.nodes)].copy_(s.nodes))
    states, shares, posterior = graphs.columns.shape[1], torch.zeros_like(final), final.softmax(1).nan_to_num()
    result = history.new_zeros(len(history), len(emissions), emissions.values.shape[1])
    for times, count in reversed(_stages(emissions)):
        shares = torch.where(emissions.lengths[:, None] == times.stop, posterior, shares)
        live, share = Graphs(*(part[:count] for part in graphs)), shares[:count]
        exits, links = live.exits.flatten(1), live.links.flatten(1)
        for time in reversed(times):
            result[time, :count].scatter_add_(1, live.columns, share)
            nodes = history[max(time - 1, 0), :count]
            odds = nodes.gather(1, live.sources).add_(live.entries).sub_(nodes[:, :states]).sub_(live.loops)
            moved = odds.nan_to_num_().clamp_(NEGLIGIBLE, -NEGLIGIBLE).sigmoid_().mul_(share)
            moved = torch.threshold_(moved, 1e-12, 0)  # denormal numbers would slow a CPU severalfold
            back = torch.zeros_like(nodes).scatter_add_(1, live.sources, moved)
            leaving = nodes.gather(1, exits).view_as(live.exits).add_(live.exit_weights)
            arrived = log_sum(leaving, 1)
            linked = arrived.gather(1, links).view_as(live.links).add_(live.link_weights)
            via = _shares(linked, nodes[:, states:], back[:, states:])
            left = _shares(leaving, arrived, torch.zeros_like(arrived).scatter_add_(1, links, via))
            share.sub_(moved).add_(back[:, :states]).scatter_add_(1, exits, left)
    return emissions.with_values(result[emissions.steps(), emissions.owners])


def _shares(parts: Float[Tensor, "item part hub"], total: Tensor, share: Tensor) -> Float[Tensor, "item part*hub"]:
    return (
        (parts - total[:, None]).nan_to_num_(NEGLIGIBLE).clamp_(min=NEGLIGIBLE).exp_().mul_(share[:, None]).flatten(1)
    )


@torch.no_grad()
def viterbi(graphs: Graphs, emissions: Ragged) -> tuple[Ragged, Float[Tensor, " item"]]:
    """The best path's state in each frame, and its score, which is minus infinity if no path fits the frames.

    Memory is what limits it, so it keeps a byte for each state and frame, and finds the winning links on the way back.
    """
    (items, states), (_, slots, hubs), device = graphs.columns.shape, graphs.exits.shape, emissions.device
    frames, ranks = int(emissions.lengths.max()), torch.arange(slots, dtype=graphs.start.dtype, device=device)[:, None]
    entering = torch.empty(frames, items, states, dtype=torch.bool, device=device)
    arrivals, winners = (
        graphs.start.new_empty(frames, items, hubs),
        entering.new_empty(frames, items, hubs, dtype=torch.uint8),
    )

    def remember(step: _Step) -> None:
        here = step.time, slice(len(step.nodes))
        entering[here], arrivals[here] = step.moved.gt_(step.stayed), step.arrived
        winners[here] = step.leaving.eq_(step.arrived[:, None]).mul_(ranks).amax(1)  # far quicker than argmax

    score, state = _sweep(graphs, emissions, torch.maximum, torch.amax, remember).max(1, keepdim=True)
    rows, back = torch.arange(items, device=device)[:, None], torch.arange(1, _STRIDE + 1, device=device)
    links, link_weights = (table.mT.flatten(0, 1) for table in (graphs.links, graphs.link_weights))
    # Each item goes back at its own pace, a whole stay in a state at a time, and marks the last frame of each stay.
    time, marks = (emissions.lengths[:, None] - 1).clamp(min=0), state.new_full((items, frames + 1), -1)
    while True:
        for _ in range(_STRIDE):
            marks.scatter_(1, time, state)
            earlier = entering.take(((time - back).clamp_(min=0) * items + rows) * states + state)
            ago = back.where(earlier & (back <= time), _STRIDE + 1).amin(1, keepdim=True)
            entered, time = ago <= _STRIDE, (time - ago.clamp(max=_STRIDE)).clamp_(min=0)
            source, now = graphs.sources.gather(1, state), (time * items + rows) * hubs
            hub = ((source - states).clamp_(min=0) + rows * hubs)[:, 0]
            rivals = links.index_select(0, hub)
            best = arrivals.take(now + rivals).add_(link_weights.index_select(0, hub)).argmax(1, keepdim=True)
            origin = rivals.gather(1, best)
            left = graphs.exits.take((rows * slots + winners.take(now + origin)) * hubs + origin)
            state = torch.where(entered, torch.where(source >= states, left, source), state)
        if not time.any():
            break
    marks.scatter_(1, time, state)
    marked = torch.arange(marks.shape[1], device=marks.device).where(marks >= 0, marks.shape[1] - 1)
    path = marks.gather(1, marked.flip(1).cummin(1).values.flip(1))
    return emissions.with_values(path[emissions.owners, emissions.steps()]), score[:, 0]
