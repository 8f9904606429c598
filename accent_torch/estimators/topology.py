"""HMM graphs over three-state units: a sequence of words, or a loop of all units with a bigram.

Unit `u` emits columns `3u` to `3u + 2`. The two columns after those of the units are the pause and the garbage model.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from accent_torch.ops.trellis import Graphs
from accent_torch.transfer import upload

STATES = 3
Word = Sequence[Sequence[int]]  # its variants, as units; none for a word that is left to the garbage model


class Costs(NamedTuple):
    """In nats. Infinity rules a thing out."""

    pause: float = 3.0
    garbage: float = 12.0
    skip: float = 15.0  # for each word
    repeat: float = 20.0


def self_loops(units: int, device: torch.device) -> Float[Tensor, " column"]:
    """The probability of staying in each state. A unit's first state takes one frame: the change from the last unit."""
    return upload([1e-20, 0.72, 0.72] * units + [0.95, 0.95], device)


class Passage(NamedTuple):
    words: Sequence[Word]
    complete: bool = True  # if not, the recording goes on, so the path may end anywhere


class WordGraphs(NamedTuple):
    graphs: Graphs
    words: Int[Tensor, "item state"]  # the word that each state is part of, or -1 between words
    hubs: Int[Tensor, "item state"]  # the number of words before it
    opens: Bool[Tensor, "item state"]  # whether it is the first state of a unit
    opens_word: Bool[Tensor, "item state"]


def _one(passage: Passage, units: int, costs: Costs) -> dict[str, np.ndarray]:
    """Hub `h` lies before word `h`. Chains join the hubs: a pause and garbage at each, and the words' variants."""
    pause, garbage, hubs = STATES * units, STATES * units + 1, len(passage.words) + 1
    chains = [(h, h, slot, [column]) for slot, column in enumerate((pause, garbage)) for h in range(hubs)]
    for h, word in enumerate(passage.words):
        variants = [[STATES * unit + state for unit in variant for state in range(STATES)] for variant in word]
        chains += [(h, h + 1, slot, chain) for slot, chain in enumerate(variants or [[garbage] * 2 * STATES], 2)]
    origin, target, slot = np.array([chain[:3] for chain in chains]).T
    lengths = np.array([len(chain[3]) for chain in chains])
    columns = np.array([column for chain in chains for column in chain[3]])
    last = lengths.cumsum() - 1
    first = last - lengths + 1

    opens_word, entries = np.zeros(len(columns), bool), np.zeros(len(columns))
    opens_word[first], entries[:hubs], entries[hubs : 2 * hubs] = True, -costs.pause, -costs.garbage
    exits = np.full((hubs, slot.max() + 1), -1)
    exits[target, slot] = last

    def skipping(words: np.ndarray) -> np.ndarray:
        return np.where(words > 0, -costs.skip * np.minimum(np.maximum(words, 1), 3 + words / 4), 0)

    start, end = np.full((2, len(columns)), -np.inf)
    start[first], end[last] = entries[first] + skipping(origin), skipping(hubs - 1 - target)
    start[0] = 0
    return {
        "columns": columns,
        "entries": entries,
        "start": start,
        "end": end if passage.complete else np.zeros_like(end),
        "exits": exits,
        "words": np.repeat(np.where(target > origin, origin, -1), lengths),
        "hubs": np.repeat(origin, lengths),
        "opens": opens_word | ((columns < pause) & (columns % STATES == 0)),
        "opens_word": opens_word,
    }


def word_graphs(passages: Sequence[Passage], stay: Float[Tensor, " column"], costs: Costs) -> WordGraphs:
    """`stay` is the probability of each column's self-loop."""
    built = [_one(passage, (len(stay) - 2) // STATES, costs) for passage in passages]
    width = max(graph["exits"].shape[1] for graph in built)
    for graph in built:
        graph["exits"] = np.pad(graph["exits"], ((0, 0), (0, width - graph["exits"].shape[1])), constant_values=-1)

    def table(name: str, fill: float) -> Tensor:
        padded = pad_sequence([torch.from_numpy(graph[name]) for graph in built], True, fill)
        return upload(padded, stay.device, stay.dtype if padded.is_floating_point() else None)

    columns, exits, hubs, opens_word = (
        table("columns", 0),
        table("exits", -1).mT,
        table("hubs", 0),
        table("opens_word", 0),
    )
    states, leave = columns.shape[1], (1 - stay).log()[columns]
    before = (torch.arange(states, device=stay.device) - 1).expand_as(columns)
    exit_weights = leave.gather(1, exits.clamp(min=0).flatten(1)).view_as(exits).where(exits >= 0, -torch.inf)
    jumps = {0: 0.0} | {n: costs.skip * n for n in (1, 2, 3)} | {-n: costs.repeat + 2 * n for n in range(1, 6)}
    jumps = {words: cost for words, cost in jumps.items() if cost < np.inf}  # skipped or, if negative, said again
    links = torch.arange(exits.shape[2], device=stay.device) - upload(list(jumps), stay.device)[:, None]
    inside = (links >= 0) & (links < exits.shape[2])
    graphs = Graphs(
        columns,
        stay.log()[columns],
        torch.where(opens_word, states + hubs, before),
        table("entries", -np.inf) + leave.roll(1, 1) * ~opens_word,
        exits.clamp(min=0).contiguous(),
        exit_weights.contiguous(),
        (links * inside).repeat(len(built), 1, 1),
        (-upload(list(jumps.values()), stay.device, stay.dtype)[:, None])
        .where(inside, -torch.inf)
        .repeat(len(built), 1, 1),
        table("start", -np.inf),
        table("end", -np.inf),
    )
    return WordGraphs(graphs, table("words", -1), hubs, table("opens", 0), opens_word)


def loop_graphs(stay: Float[Tensor, " column"], bigrams: Float[Tensor, "item unit unit"]) -> Graphs:
    """Any unit may follow any other, with the weight `bigrams[item, before, after]`. The last unit is the pause."""
    items, units = bigrams.shape[:2]
    states = torch.arange(STATES * (units - 1) + 1, device=stay.device)
    opens, leave = states % STATES == 0, (1 - stay[: len(states)]).log()
    hubs = torch.arange(units, device=stay.device)
    last = (STATES * hubs + STATES - 1).clamp(max=len(states) - 1)
    shared = Graphs(
        states,
        stay[: len(states)].log(),
        torch.where(opens, len(states) + states // STATES, states - 1),
        leave.roll(1) * ~opens,
        last[None],
        leave[last][None],
        hubs[:, None].expand(-1, units),
        bigrams[0],
        torch.zeros_like(leave).where(opens, -torch.inf),
        torch.zeros_like(leave),
    )
    return Graphs(*(part.expand(items, *part.shape).contiguous() for part in shared))._replace(link_weights=bigrams)
