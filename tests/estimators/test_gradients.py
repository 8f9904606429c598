import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import gradcheck

from accent_torch.estimators.lda import LDA
from accent_torch.estimators.svm import SVM


def leaves(*values):
    return [torch.as_tensor(value).double().requires_grad_() for value in values]


@pytest.mark.parametrize(("classes", "cost"), [(2, 0.01), (2, 100.0), (3, 1.0)])  # all, none and some at their bound
def test_the_svm_passes_gradcheck(classes, cost):
    labels = torch.arange(12) % classes

    def margins(points, cost, gamma, new):
        return SVM(balanced=True, tolerance=1e-12).fit(points, labels, cost, gamma).margins(new)

    assert gradcheck(margins, leaves(torch.randn(12, 2) + labels[:, None], cost, 0.7, torch.randn(4, 2)))


def test_the_svm_gives_the_same_scores_with_gradients_and_survives_repeated_points():
    labels, points = torch.arange(60) % 4, torch.randn(30, 2).repeat(2, 1).round()
    plain = SVM().fit(points, labels, 3.0, 0.5)
    scores = SVM().fit(tracked := points.clone().requires_grad_(), labels, 3.0, 0.5).margins(new := torch.randn(500, 2))
    torch.testing.assert_close(scores, plain.margins(new))
    assert scores.argmax(1).equal(plain(new).argmax(1))
    scores.sum().backward()
    assert tracked.grad.isfinite().all()


def test_the_gradient_of_large_contests_does_not_depend_on_the_threads():
    """In a process of its own, since the fault that `set_num_threads` brings into MKL would stay."""
    program = """import torch
from accent_torch.estimators.svm import SVM
points, labels = torch.randn(600, 8, generator=torch.Generator().manual_seed(0)).double(), torch.arange(600) % 3
def margin(cost): return SVM(tolerance=1e-9).fit(points, labels, cost, 0.1).decisions(points[:9] + 0.1).sum()
torch.set_num_threads(2)
margin(cost := torch.tensor(2.0).double().requires_grad_()).backward()
torch.testing.assert_close(cost.grad, (margin(2.00001) - margin(1.99999)) / 2e-5, rtol=0.01, atol=0)"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=100)


@pytest.mark.parametrize("shrinkage", [0.3, [0.1, 0.6]])
def test_the_lda_passes_gradcheck(shrinkage):
    labels, groups = torch.arange(24) % 3, torch.arange(24) // 12

    def log_posteriors(rows, shrinkage, new):
        return LDA(shrinkage).fit(rows, labels, groups)(new, torch.tensor([0, 1, 1]))

    assert gradcheck(log_posteriors, leaves(torch.randn(24, 3), shrinkage, torch.randn(3, 3)))


@pytest.mark.parametrize(
    "head", [lambda rows, labels: SVM().fit(rows, labels, 1.0, 0.5).margins, lambda *data: LDA(0.1).fit(*data)]
)
def test_a_module_learns_through_each_head(head):
    """The class is the sign of a product of two of six features."""
    network = nn.Sequential(nn.Linear(6, 32), nn.ReLU(), nn.Linear(32, 2))

    def episode(count):
        points = torch.randn(60 + count, 6)
        labels, rows = (points[:, 0] * points[:, 1] > 0).long(), network(points)
        return head(rows[:60], labels[:60])(rows[60:]), labels[60:]

    def accuracy():
        scores, labels = episode(1000)
        return (scores.argmax(1) == labels).float().mean()

    before, optimiser = accuracy(), torch.optim.Adam(network.parameters(), 0.02)
    for _ in range(150):
        optimiser.zero_grad()
        F.cross_entropy(*episode(100)).backward()
        optimiser.step()
    assert before < 0.7 < 0.8 < accuracy()
