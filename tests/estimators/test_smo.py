import numpy as np
import pytest
import torch
from sklearn.svm import SVC

from accent_torch.estimators import smo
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
    dual = smo.solve_dual(*(part.to(device) for part in (distances, tasks.long(), bounds, gammas)), tolerance)
    assert dual.converged.all()
    for (task, cost, gamma, count), coefficients, bias in zip(settings, dual[0].cpu(), dual[1].cpu(), strict=True):
        expected = SVC(C=cost, gamma=gamma, tol=1e-7).fit(points[task, :count], signs[:count])
        found = (-gamma * distances[task]).exp() @ coefficients + bias
        np.testing.assert_allclose(found, expected.decision_function(points[task]), atol=error)


def test_kernels_that_take_turns_give_the_solutions_of_those_held_together(monkeypatch, device):
    signs = torch.arange(90, device=device) % 2 * 2.0 - 1
    points = torch.randn(2, 90, 3, device=device).double() + signs[:, None]
    settings = torch.cartesian_prod(*(torch.tensor(v).double() for v in ([0.5, 30], [2, 0.1, 0.5, 1, 4], [1, 0])))
    costs, gammas, tasks = settings.to(device).unbind(1)
    problems = squared_distances(points, points), tasks.long(), costs[:, None] * signs, gammas
    together = smo.solve_dual(*problems)
    monkeypatch.setattr(smo, "budget", lambda device: 0)
    in_turn = smo.solve_dual(*problems)
    assert in_turn.converged.all()
    torch.testing.assert_close(in_turn[:2], together[:2], atol=0.05, rtol=0)


def test_a_solver_that_runs_out_of_steps_says_so():
    points, signs = torch.randn(1, 200, 2).double(), torch.arange(200) % 2 * 2.0 - 1
    problem = squared_distances(points, points), torch.tensor([0]), 100 * signs[None].double(), torch.ones(1).double()
    dual = smo.solve_dual(*problem, max_steps=64)
    assert (dual.steps, dual.converged.item()) == (64, False)
