import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import logsumexp

from accent_torch.estimators.topology import Costs, Passage, loop_graphs, word_graphs
from accent_torch.ops.trellis import Graphs, forward, occupancy, viterbi
from accent_torch.ragged import Ragged


def every_path(graph, emissions):
    """Each way through one item's graph, arc by arc, as (score, states)."""
    graph, emissions = Graphs(*(part.numpy() for part in graph)), emissions.numpy()
    states = len(graph.columns)
    arcs = [[(state, graph.loops[state])] for state in range(states)]
    for state, source in enumerate(graph.sources):
        if source < states:
            arcs[source].append((state, graph.entries[state]))
            continue
        for hub, link in zip(graph.links[:, source - states], graph.link_weights[:, source - states], strict=True):
            for before, leave in zip(graph.exits[:, hub], graph.exit_weights[:, hub], strict=True):
                arcs[before].append((state, leave + link + graph.entries[state]))
    paths = [(graph.start[state] + emissions[0, graph.columns[state]], [state]) for state in range(states)]
    for frame in emissions[1:]:
        paths = [
            (score + weight + frame[graph.columns[state]], [*path, state])
            for score, path in paths
            for state, weight in arcs[path[-1]]
            if score + weight > -math.inf
        ]
    return [(total, path) for score, path in paths if (total := score + graph.end[path[-1]]) > -math.inf]


def assert_equal_to_enumeration(graphs, emissions):
    ragged = Ragged.from_list(emissions)
    best_states, best = viterbi(graphs, ragged)
    found = zip(best_states.unbind(), best, forward(graphs, ragged), occupancy(graphs, ragged).unbind(), strict=True)
    for item, (states, score, total, shares) in enumerate(found):
        paths = every_path([part[item] for part in graphs], emissions[item])
        expected, scores = np.zeros(shares.shape), [weight for weight, _ in paths] or [-math.inf]
        assert score == pytest.approx(max(scores))
        assert total == pytest.approx(logsumexp(scores))
        for weight, path in paths:
            expected[range(len(path)), graphs.columns[item, path]] += math.exp(weight - total)
        np.testing.assert_allclose(shares, expected, atol=1e-8)
        if paths:
            assert max(weight for weight, path in paths if path == states.tolist()) == pytest.approx(max(scores))


@given(st.integers(0, 9999), st.lists(st.integers(1, 4), min_size=1, max_size=3))
def test_random_graphs(seed, lengths):
    torch.manual_seed(seed)

    def weights(*shape):
        return torch.randn(len(lengths), *shape).double().where(torch.rand(len(lengths), *shape) > 0.25, -torch.inf)

    def indices(below, *shape):
        return torch.randint(below, (len(lengths), *shape))

    parts = indices(3, 4), weights(4), indices(6, 4), weights(4), indices(4, 2, 2), weights(2, 2), indices(2, 2, 2)
    graphs = Graphs(*parts, weights(2, 2), weights(4), weights(4))
    assert_equal_to_enumeration(graphs, [torch.randn(length, 3).double() for length in lengths])


@pytest.mark.parametrize("costs", [Costs(1, 1, 1, 1), Costs(1, math.inf, math.inf, math.inf)])
def test_word_graphs(costs):
    passages = [Passage([[[0], [1]]]), Passage([[[1]], []], complete=False), Passage([[[0, 1]]])]
    graphs = word_graphs(passages, torch.rand(8).double(), costs).graphs
    assert_equal_to_enumeration(graphs, [torch.randn(length, 8).double() for length in (5, 4, 3)])


def test_phone_loops():
    graphs = loop_graphs(torch.rand(8).double(), torch.randn(2, 3, 3).double())
    assert_equal_to_enumeration(graphs, [torch.randn(length, 7).double() for length in (6, 2)])
