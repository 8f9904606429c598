from copy import deepcopy
from functools import partial

import pytest
import torch

from accent_torch.benchmark.problems import SVMGrid
from accent_torch.estimators import active_set, kmeans, projected_gradient, smo
from accent_torch.estimators.dual import solve_dual
from accent_torch.estimators.topology import Costs, Passage, word_graphs
from accent_torch.ops import trellis
from accent_torch.ops.logarithms import log_add, log_sum
from accent_torch.ragged import Ragged
from accent_torch.replay import replayed

CPU = torch.device("cpu")


def graphs_on(device, items):
    passages = [Passage([[[item % 3, 1], [2]], [[0]]] * (1 + item % 4)) for item in range(items)]
    return word_graphs(passages, torch.linspace(0.3, 0.9, 11, dtype=torch.float64).to(device), Costs()).graphs


def test_replays_follow_their_input_and_keep_their_results(device):
    calls = []
    steps = replayed(lambda values: calls.append(1) or (values * 2,))
    given = [torch.randn(size).to(device) for size in (3, 3, 3, 3, 5, 3)]
    torch.testing.assert_close([steps(values)[0] for values in given], [values * 2 for values in given])
    assert len(calls) == (6 if device.type == "cpu" else 5)  # the second is run twice, and the next two are replayed


@pytest.mark.parametrize("fault", ["host state", "sync"])
def test_a_loop_that_cannot_be_replayed_runs_plainly(device, fault):
    if device.type == "cpu":
        pytest.skip("nothing is replayed on a CPU")
    state = {}

    def scaled(values):
        state["calls"] += 1
        return (values * (state["calls"] if fault == "host state" else int(values[0])),)

    steps, found = replayed(scaled), []
    with pytest.warns(UserWarning, match="without its CUDA graph"):
        for number in range(1, 5):
            state["calls"] = number - 1
            found.append(float(steps(torch.full((1,), float(number)).to(device))[0]))
    assert found == [1, 4, 9, 16]


def test_a_batch_of_many_blocks_equals_its_items_alone_on_the_cpu(device):
    def search(device, emissions, graphs, chains):
        frames = Ragged.from_list([own.to(device) for own in emissions])
        states, best = trellis.viterbi(graphs, frames)
        shares, chained = trellis.occupancy(graphs, frames), trellis.chain_scores(chains.to(device), frames, 9)
        return [part.cpu() for part in (states.values, best, trellis.forward(graphs, frames), shares.values, chained)]

    emissions = [torch.randn(length, 11).double() for length in (330, 64, 257, 40)]
    chains, graphs = torch.tensor([[9, 0, 1, 9, 2, 9], [9, 4, 9, -1, -1, -1]]).repeat(4, 1, 1), graphs_on(CPU, 4)
    alone = [
        search(CPU, [own], trellis.Graphs(*(part[[item]] for part in graphs)), chains[:1])
        for item, own in enumerate(emissions)
    ]
    expected = [torch.cat(parts) for parts in zip(*alone, strict=True)]
    torch.testing.assert_close(search(device, emissions, graphs_on(device, 4), chains), expected)


def test_a_grid_that_shrinks_gives_the_solution_of_the_cpu(device):
    def solve(device):
        grid = SVMGrid.generate(100, device)
        costs, gammas = torch.cartesian_prod(grid.costs, grid.gammas).repeat(3, 1).unbind(1)
        distances = torch.cdist(grid.points, grid.points).square()[None]
        dual = solve_dual(distances, 0 * costs.long(), costs[:, None] * grid.signs, gammas, 1e-7)
        assert dual.converged.all()
        return dual.coefficients.cpu()

    torch.testing.assert_close(solve(device), solve(CPU), atol=1e-3, rtol=1e-3)


def loop_bodies():
    graphs, frames = graphs_on(CPU, 2), torch.randn(2, 2, 11).double()
    ends, start = torch.tensor([[False, True], [True, False]])[..., None], torch.rand_like(graphs.start)
    block, state = trellis.advance(graphs, log_add, log_sum, start, frames)[1], torch.tensor([[1], [0]])
    chains = torch.randint(11, (2, 3)), torch.zeros(2, 1, 3), torch.tensor([3, 4]).repeat(2, 1, 1)
    centres, points, sizes = torch.randn(5, 2), torch.randn(9, 2), torch.tensor([2, 3])
    runs = sizes, sizes.repeat_interleave(sizes) - 2, torch.tensor(0.1), torch.tensor([0, 99]), 1.8
    signs, pair = torch.tensor([1.0, -1.0] * 4 + [1.0]).repeat(2, 1), torch.arange(2)
    curvatures = (2 - 2 * (-torch.cdist(points, points).square()).exp()).clamp(min=1e-12)[None]
    ones = torch.ones(1, 2, 1)
    guess = active_set._Guess(
        pair, 0 * pair[:, None], -(-signs).relu(), signs.relu(), signs / 4, signs, signs != 0, ones[0]
    )
    return {
        "newton": partial(active_set._step, curvatures[0], guess, 9),
        "smo": partial(smo.advance, curvatures, 0 * pair, torch.stack([signs, -signs]).relu(), signs),
        "descend": partial(
            projected_gradient.descend,
            curvatures,
            -(-signs).relu()[None],
            signs.relu()[None],
            ones,
            0 * signs[None],
            signs[None],
            0 * ones,
            ones,
        ),
        "closest": partial(kmeans.closest, centres, centres.square().sum(1, True) / 2, [(1, 2), (1, 3)], points),
        "centres": partial(kmeans.move_centres, *runs, centres, points[:5], torch.arange(5), sizes > 0),
        "viterbi": partial(trellis.advance, graphs, torch.maximum, torch.amax, start, frames),
        "forward": partial(trellis.advance, graphs, log_add, log_sum, start, frames),
        "occupancy": partial(trellis.hand_back, graphs, start.softmax(1), 11, start, block, ends.double()),
        "backtrace": partial(trellis.trace_back, state, torch.randint(5, (2, 2, 5)), ends, state + 2),
        "chains": partial(trellis.advance_chains, *chains, torch.randn(2, 1, 5), frames.float(), ends),
    }


@pytest.mark.parametrize(
    "name", ["viterbi", "forward", "occupancy", "backtrace", "chains", "smo", "descend", "newton", "closest", "centres"]
)
def test_a_loop_body_compiles_whole(name, monkeypatch):
    monkeypatch.setattr(smo, "_STEPS", 2)
    monkeypatch.setattr(projected_gradient, "_STEPS", 2)
    body = loop_bodies()[name]
    compiled, own = torch.compile(body.func, fullgraph=True, backend="eager"), deepcopy(body)
    torch.testing.assert_close(compiled(*own.args), body())
