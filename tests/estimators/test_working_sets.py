import numpy as np
import pytest
import torch
from sklearn.svm import SVC

from accent_torch.estimators import smo
from accent_torch.estimators.svm import squared_distances


@pytest.mark.parametrize(("tolerance", "error"), [(1e-3, 0.02), (1e-6, 1e-3)])
def test_working_sets_reach_scikit_learns_decision_values(monkeypatch, device, tolerance, error):
    monkeypatch.setattr(smo, "_WORKING_SET", 32)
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
