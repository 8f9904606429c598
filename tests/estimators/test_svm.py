import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.svm import SVC

from accent_torch.estimators.dual import solve_dual
from accent_torch.estimators.svm import SVM, squared_distances


def blobs(count, classes):
    labels = torch.cat([torch.arange(classes), torch.randint(classes, (count - classes,))])
    return (torch.randn(classes, 4)[labels] + torch.randn(count, 4)).double(), labels


@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("balanced", [False, True])
@pytest.mark.parametrize(("cost", "gamma"), [(0.01, 0.5), (1, 0.2), (300, 0.02)])
def test_decision_values_match_scikit_learn(classes, balanced, cost, gamma, device):
    (points, labels), new = blobs(90, classes), torch.randn(30, 4).double()
    ours = SVM(balanced, tolerance=1e-7).fit(points.to(device), labels.to(device), cost, gamma)
    theirs = SVC(C=cost, gamma=gamma, tol=1e-7, class_weight="balanced" if balanced else None).fit(points, labels)
    if classes > 2:
        np.testing.assert_allclose(ours(new.to(device)).cpu(), theirs.decision_function(new), atol=1e-3)
    expected = theirs.set_params(decision_function_shape="ovo").decision_function(new).reshape(30, -1)
    np.testing.assert_allclose(ours.decisions(new.to(device)).cpu(), expected if classes > 2 else -expected, atol=1e-3)


def test_the_batched_grid_equals_separate_fits(device):
    points, labels = blobs(80, 3)
    views, folds = torch.stack([points, points * torch.rand(4)]), torch.arange(80) % 3 - 1
    costs, gammas = torch.tensor([0.5, 20]), torch.tensor([[0.1, 0.3], [1, 0.2]])
    grid = SVM(tolerance=1e-7).search(*(part.to(device) for part in (views, labels, folds, costs, gammas))).cpu()
    for view, setting, fold in np.ndindex(2, 2, 2):
        model = SVC(C=costs[setting].item(), gamma=gammas[view, setting].item(), tol=1e-7)
        expected = model.fit(views[view, folds != fold], labels[folds != fold]).decision_function(
            views[view, folds == fold]
        )
        np.testing.assert_allclose(grid[view, setting, folds[folds >= 0] == fold], expected, atol=1e-3)


@pytest.mark.parametrize(("cost", "gamma"), [(2**15, 2**-15), (2**15, 2**-11), (2**10, 2**-3), (2**-5, 32)])
def test_single_precision_steps_meet_the_tolerance_on_the_exact_kernel(cost, gamma, device):
    points, labels = (part.to(device) for part in blobs(100, 2))
    distances, signs = squared_distances(points, points), 2.0 * labels.double() - 1
    dual = solve_dual(distances[None], labels.new_zeros(1), cost * signs[None], points.new_tensor([gamma]))
    alpha = dual.coefficients[0] * signs
    margins = signs * ((-gamma * distances).exp() @ dual.coefficients[0] + dual.bias)
    assert dual.converged.all()
    assert (margins[alpha < cost * (1 - 1e-9)] > 1 - 1.2e-3).all()
    assert (margins[alpha > 0] < 1 + 1.2e-3).all()


def test_the_steps_that_a_gpu_takes_equal_the_cpus(monkeypatch):
    points, labels = blobs(60, 3)
    expected = SVM().fit(points, labels, 10, 0.2).coefficients
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    monkeypatch.setattr(torch.Tensor, "numpy", None)
    assert SVM().fit(points, labels, 10, 0.2).coefficients.equal(expected)


@given(st.integers(0, 999), st.floats(0.01, 100), st.floats(0.01, 10))
def test_the_optimality_conditions_hold_with_repeated_points(seed, cost, gamma):
    torch.manual_seed(seed)
    points, labels = blobs(25, 2)
    distances, signs = squared_distances(points.round(), points.round()), 2.0 * labels.double() - 1
    dual = solve_dual(distances[None], torch.tensor([0]), cost * signs[None], torch.tensor([gamma]).double(), 1e-6)
    alpha = dual.coefficients[0] * signs
    margins = signs * ((-gamma * distances).exp() @ dual.coefficients[0] + dual.bias)
    assert dual.converged.all()
    assert abs(dual.coefficients.sum()) < 1e-8
    assert ((alpha >= 0) & (alpha <= cost + 1e-9)).all()
    assert (margins[alpha < cost - 1e-9] > 1 - 1e-4).all()
    assert (margins[alpha > 1e-9] < 1 + 1e-4).all()
