"""Viterbi search and the forward pass over a batch of HMM graphs. The only loop is over time.

Each state has a self-loop and one way in, from another state or from a hub. Hubs emit nothing: between two frames a
path may leave a state for a hub, follow one link to a hub, and enter a state from there. That covers a transcript
with variants, pauses, skips and repeats as well as a phone loop with a bigram, at a cost linear in the states.
All weights are logarithms; padding has the weight minus infinity.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from accent_torch.ops.logarithms import NEGLIGIBLE, log_add, log_sum
from accent_torch.ragged import Ragged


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
    graphs: Graphs, emissions: Ragged, either: Callable[..., Tensor], among: Callable[..., Tensor], remember: bool
) -> tuple[Float[Tensor, "frame item node"], Float[Tensor, "item state"]]:
    """Scores of states and hubs after each frame (or only after the last), and each item's final state scores."""
    (items, states), hubs = graphs.columns.shape, graphs.exits.shape[2]
    lengths, frames = emissions.lengths.tolist(), emissions.padded().unbind(1)
    history = emissions.values.new_empty(len(frames) if remember else 1, items, states + hubs)
    exits, links, endings = graphs.exits.flatten(1), graphs.links.flatten(1), set(lengths)
    final, scores = torch.full_like(graphs.end, -torch.inf), graphs.start
    for time, frame in enumerate(frames):
        nodes = history[time if remember else 0]
        scores = torch.add(scores, frame.gather(1, graphs.columns), out=nodes[:, :states])
        if time + 1 in endings:
            final = torch.where((emissions.lengths == time + 1)[:, None], scores + graphs.end, final)
        arrived = among(nodes.gather(1, exits).view_as(graphs.exits).add_(graphs.exit_weights), 1)
        nodes[:, states:] = among(arrived.gather(1, links).view_as(graphs.links).add_(graphs.link_weights), 1)
        scores = either(scores + graphs.loops, nodes.gather(1, graphs.sources).add_(graphs.entries))
    return history, final


@torch.no_grad()
def forward(graphs: Graphs, emissions: Ragged) -> Float[Tensor, " item"]:
    """The log of the summed weight of all paths, given (frame, column) log likelihoods."""
    return _sweep(graphs, emissions, log_add, log_sum, remember=False)[1].logsumexp(1)


@torch.no_grad()
def occupancy(graphs: Graphs, emissions: Ragged) -> Ragged:
    """The posterior probability of each column in each frame; zero if no path fits.

    It is the gradient of `forward`, found by handing each node's share back along the arcs that fed it.
    """
    history, final = _sweep(graphs, emissions, log_add, log_sum, remember=True)
    states, endings = graphs.columns.shape[1], set(emissions.lengths.tolist())
    exits, links = graphs.exits.flatten(1), graphs.links.flatten(1)
    result = history.new_zeros(len(history), len(emissions), emissions.values.shape[1])
    share = torch.zeros_like(final)
    for time in range(len(history) - 1, -1, -1):
        if time + 1 in endings:
            share = torch.where(emissions.lengths[:, None] == time + 1, final.softmax(1).nan_to_num(), share)
        result[time].scatter_add_(1, graphs.columns, share)
        nodes = history[time - 1]
        odds = nodes.gather(1, graphs.sources).add_(graphs.entries).sub_(nodes[:, :states]).sub_(graphs.loops)
        moved = odds.nan_to_num_().clamp_(NEGLIGIBLE, -NEGLIGIBLE).sigmoid_().mul_(share)
        moved = torch.threshold_(moved, 1e-12, 0)  # denormal numbers would slow a CPU severalfold
        back = torch.zeros_like(nodes).scatter_add_(1, graphs.sources, moved)
        leaving = nodes.gather(1, exits).view_as(graphs.exits).add_(graphs.exit_weights)
        arrived = log_sum(leaving, 1)
        linked = arrived.gather(1, links).view_as(graphs.links).add_(graphs.link_weights)
        via = _shares(linked, nodes[:, states:], back[:, states:])
        left = _shares(leaving, arrived, torch.zeros_like(arrived).scatter_add_(1, links, via))
        share = share.sub_(moved).add_(back[:, :states]).scatter_add_(1, exits, left)
    return emissions.with_values(result[emissions.steps(), emissions.owners])


def _shares(parts: Float[Tensor, "item part hub"], total: Tensor, share: Tensor) -> Float[Tensor, "item part*hub"]:
    return (
        (parts - total[:, None]).nan_to_num_(NEGLIGIBLE).clamp_(min=NEGLIGIBLE).exp_().mul_(share[:, None]).flatten(1)
    )


@torch.no_grad()
def viterbi(graphs: Graphs, emissions: Ragged) -> tuple[Ragged, Float[Tensor, " item"]]:
    """The best path's state in each frame, and its score, which is minus infinity if no path fits the frames.

    Finding which arc won everywhere would cost more than the search, so that is redone along the one path.
    """
    history, final = _sweep(graphs, emissions, torch.maximum, torch.amax, remember=True)
    score, last = final.max(1)
    (items, states), rows = graphs.columns.shape, torch.arange(len(last), device=last.device)
    # For every hub, the states that can come before it and the weights of those arcs: its rivals.
    exits, weights = (
        table.mT[rows[:, None, None], graphs.links.mT] for table in (graphs.exits, graphs.exit_weights)
    )  # (item, hub, link, exit)
    exits, weights = exits.flatten(2), (weights + graphs.link_weights.mT[..., None]).flatten(2)
    from_hub, hub = graphs.sources >= states, (graphs.sources - states).clamp(min=0)
    path, state, endings = [], last[:, None], set(emissions.lengths.tolist())
    for time in range(len(history) - 1, -1, -1):
        if time + 1 in endings:
            state = torch.where(emissions.lengths[:, None] == time + 1, last[:, None], state)
        path.append(state)
        if time:
            nodes, source, via = history[time - 1], graphs.sources.gather(1, state), hub.gather(1, state)[:, 0]
            stayed = nodes.gather(1, state) + graphs.loops.gather(1, state)
            moved = nodes.gather(1, source) + graphs.entries.gather(1, state)
            rivals = exits[rows, via]
            winner = rivals.gather(1, (nodes.gather(1, rivals) + weights[rows, via]).argmax(1, keepdim=True))
            state = torch.where(moved > stayed, torch.where(from_hub.gather(1, state), winner, source), state)
    padded = torch.cat(path[::-1], 1) if path else last.new_empty(items, 0)
    return emissions.with_values(padded[emissions.owners, emissions.steps()]), score
