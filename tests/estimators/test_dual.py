import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.svm import SVC

from accent_torch.benchmark.problems import SVMGrid
from accent_torch.estimators import dual, projected_gradient
from accent_torch.estimators.svm import squared_distances


@pytest.mark.parametrize(("tolerance", "error"), [(1e-3, 0.02), (1e-6, 1e-3)])
def test_problems_of_unequal_size_reach_scikit_learns_decision_values(device, tolerance, error):
    signs = torch.where(torch.arange(300) % 3 == 0, 1.0, -1).double()
    points = torch.randn(2, 300, 5).double() + signs[:, None] / 2
    settings = [(0, 0.1, 0.5, 300), (1, 10, 0.1, 300), (0, 3, 0.3, 20)]  # task, cost, gamma, points that take part
    tasks, costs, gammas, counts = torch.tensor(settings, dtype=torch.float64).unbind(1)
    bounds, distances = (
        costs[:, None] * signs * (torch.arange(300) < counts[:, None]),
        squared_distances(points, points),
    )
    found = dual.solve_dual(*(part.to(device) for part in (distances, tasks.long(), bounds, gammas)), tolerance)
    assert found.converged.all()
    for (task, cost, gamma, count), coefficients, bias in zip(settings, found[0].cpu(), found[1].cpu(), strict=True):
        expected = SVC(C=cost, gamma=gamma, tol=1e-7).fit(points[task, :count], signs[:count])
        values = (-gamma * distances[task]).exp() @ coefficients + bias
        np.testing.assert_allclose(values, expected.decision_function(points[task]), atol=error)


def test_kernels_that_take_turns_give_the_solutions_of_those_held_together(monkeypatch, device):
    signs = torch.arange(90, device=device) % 2 * 2.0 - 1
    points = torch.randn(2, 90, 3, device=device).double() + signs[:, None]
    settings = torch.cartesian_prod(*(torch.tensor(v).double() for v in ([0.5, 30], [2, 0.1, 0.5, 1, 4], [1, 0])))
    costs, gammas, tasks = settings.to(device).unbind(1)
    problems = squared_distances(points, points), tasks.long(), costs[:, None] * signs, gammas
    together = dual.solve_dual(*problems)
    monkeypatch.setattr(dual, "budget", lambda device: 0)
    in_turn = dual.solve_dual(*problems)
    assert in_turn.converged.all()
    torch.testing.assert_close(in_turn[:2], together[:2], atol=0.05, rtol=0)


def test_a_solver_that_runs_out_of_steps_says_so():
    points, signs = torch.randn(1, 200, 2).double(), torch.arange(200) % 2 * 2.0 - 1
    problem = squared_distances(points, points), torch.tensor([0]), 100 * signs[None].double(), torch.ones(1).double()
    found = dual.solve_dual(*problem, max_steps=64)
    assert (found.steps, found.converged.item()) == (64, False)


def assert_optimal(distances, bounds, gammas, found, tolerance=1.2e-3):
    assert found.converged.all()
    for own, gamma, coefficients, bias in zip(bounds, gammas, found.coefficients, found.bias, strict=True):
        margins = own.sign() * ((-gamma * distances).exp() @ coefficients + bias)
        shares = (coefficients / own)[own != 0]
        assert abs(coefficients.sum()) < 1e-7
        assert not coefficients[own == 0].any()
        assert ((shares >= 0) & (shares <= 1 + 1e-12)).all()
        assert (margins[own != 0][shares < 1 - 1e-9] > 1 - tolerance).all()
        assert (margins[own != 0][shares > 1e-9] < 1 + tolerance).all()


@given(st.integers(0, 999), st.sampled_from([3, 8, 40]), st.floats(0.05, 0.5), st.booleans(), st.booleans())
def test_a_grid_is_optimal_on_the_exact_kernel(seed, dim, share, repeated, masked):
    """With the classes in order, as in a manifest, and with problems of one kernel that leave out other points."""
    torch.manual_seed(seed)
    signs = torch.where(torch.arange(100) < 100 * share, 1.0, -1).double()
    points = torch.randn(100, dim).double() + signs[:, None] / dim**0.5
    points[50:60] = points[60:70] if repeated else points[50:60]
    settings = torch.cartesian_prod(torch.tensor([0.01, 1, 256, 16]), torch.tensor([0.1, 1, 8]) / dim)
    costs, gammas = settings[torch.randperm(12)[:10]].double().unbind(1)
    bounds, distances = costs[:, None] * signs, squared_distances(points, points)
    bounds[:, 1:] *= torch.rand(10, 99) > masked / 5
    assert_optimal(distances, bounds, gammas, dual.solve_dual(distances[None], 0 * costs.long(), bounds, gammas))


@pytest.mark.parametrize("count", [200, 900])
def test_pairs_are_left_with_few_steps_of_a_grid(count, monkeypatch):
    grid = SVMGrid.generate(count, torch.device("cpu"))
    grid = grid._replace(costs=grid.costs[5::2], gammas=grid.gammas[4::2])
    gammas, costs = torch.cartesian_prod(grid.gammas, grid.costs).unbind(1)
    found = grid.solve()
    assert_optimal(squared_distances(grid.points, grid.points), costs[:, None] * grid.signs, gammas, found)
    monkeypatch.setattr(projected_gradient, "_CPU_ROW_SUM", 0)
    monkeypatch.setattr(dual, "solve_free_points", lambda *arguments: None)
    assert 0 <= found.steps < grid.solve().steps / 2


@pytest.mark.parametrize("spoilt", [torch.nan, 0.0, 3.0])
def test_a_factorisation_that_fails_costs_no_accuracy(spoilt, monkeypatch):
    grid, factorise, calls = SVMGrid.generate(100, torch.device("cpu")), torch.linalg.cholesky_ex, []

    def failing(system):
        calls.append(found := factorise(system))
        found.L.mul_(spoilt)
        return found

    monkeypatch.setattr(torch.linalg, "cholesky_ex", failing)
    gammas, costs = torch.cartesian_prod(grid.gammas, grid.costs).unbind(1)
    assert_optimal(squared_distances(grid.points, grid.points), costs[:, None] * grid.signs, gammas, grid.solve())
    assert calls
