import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize_scalar
from scipy.spatial.distance import cdist

from accent_torch.estimators.calibration import Calibration, best_scale, best_weights, smoothed
from accent_torch.estimators.novelty import Distance, Trend


def evidence(count, amounts, between=1.0, within=30.0):
    """Mean scores of two classes at +1 and -1, and the exact probabilities of the first."""
    labels, variance = torch.randint(2, (count,)), between + within / amounts
    means = (1 - 2 * labels) + torch.randn(count) * variance.sqrt()
    return torch.stack([means, -means], 1).double(), labels, (2 * means / variance).sigmoid().double()


def test_the_scale_matches_scipy(device):
    scores, labels, _ = evidence(300, torch.full((300,), 20.0))
    expected = minimize_scalar(lambda scale: F.cross_entropy(scale * scores, labels).item(), bounds=(0.01, 10)).x
    found = best_scale(scores.to(device), F.one_hot(labels).double().to(device))
    assert found.item() == pytest.approx(expected, rel=2e-3)


def test_it_finds_the_exact_posterior_for_every_amount_of_speech():
    amounts = (torch.rand(20_000) * np.log(100)).exp() * 4
    scores, labels, exact = evidence(len(amounts), amounts)
    calibration = Calibration().fit(scores, amounts, F.one_hot(labels).double())
    assert (calibration(scores, amounts).exp()[:, 0] - exact).abs().max() < 0.03
    torch.testing.assert_close(calibration(scores, amounts * 1e4), calibration(scores, amounts * 1e6))


@given(st.integers(0, 999), st.integers(0, 30), st.sampled_from([-1.0, 0.0, 50.0]))
def test_decisions_never_change_and_a_few_cases_never_give_certainty(seed, count, signal):
    torch.manual_seed(seed)
    labels, amounts = torch.randint(3, (count,)), torch.rand(count) * 100 + 1
    scores = torch.randn(count, 3) + signal * F.one_hot(labels, 3)
    probabilities = Calibration().fit(scores, amounts, smoothed(labels, 3, count))(scores, amounts).exp()
    assert probabilities.argmax(1).equal(scores.argmax(1))
    assert not count or probabilities.amax(1).mean() < 0.995


def test_fusion_adds_independent_evidence_and_shares_repeated_evidence():
    labels = torch.randint(2, (4000,))
    signs = (1 - 2 * labels)[:, None] * torch.tensor([1.0, -1])
    first, second = (signs + torch.randn(2, 4000, 1) * torch.tensor([1.0, -1])).double().log_softmax(2)
    noise, truth = torch.randn(4000, 2).double().log_softmax(1), F.one_hot(labels).double()
    assert best_weights(torch.stack([first, second]), truth).tolist() == pytest.approx([1, 1], abs=0.11)
    assert best_weights(torch.stack([first, first]), truth).tolist() == pytest.approx([0.5, 0.5], abs=0.11)
    assert best_weights(torch.stack([first, noise]), truth).tolist() == pytest.approx([1, 0], abs=0.11)


def test_it_learns_how_departures_weaken_the_evidence():
    count = 6000
    labels, departures = torch.randint(2, (count,)), torch.rand(count, 2).double() * 3
    strength = (-0.5 * departures[:, 0]).exp()  # the second measure means nothing
    means = (1 - 2 * labels) * strength + torch.randn(count)
    scores, amounts, truth = torch.stack([means, -means], 1), torch.full((count,), 50.0), F.one_hot(labels).double()
    calibration = Calibration().fit(scores, amounts, truth).refine(scores, amounts, departures, truth, count)
    assert calibration.caution.tolist() == pytest.approx([0.5, 0], abs=0.07)
    found = calibration(scores, amounts, departures).exp()[:, 0]
    assert (found - (2 * strength * means).sigmoid()).abs().mean() < 0.02


@given(st.integers(0, 999), st.integers(3, 6))
def test_doubt_about_an_unknown_class_changes_no_decision(seed, classes):
    torch.manual_seed(seed)
    labels, amounts, departures = torch.arange(30) % classes, torch.rand(30) * 100 + 1, torch.rand(30, 1).double()
    scores, truth = torch.randn(30, classes) + 2 * F.one_hot(labels), smoothed(labels, classes, 30)
    calibration = Calibration().fit(scores, amounts, truth).refine(scores, amounts, departures, truth, 30)
    found = calibration(scores, amounts, departures).exp()
    assert found.argmax(1).equal(scores.argmax(1))
    torch.testing.assert_close(found.sum(1), torch.ones(30).double())


def test_the_distance_matches_scipy_and_the_trend_numpy(device):
    rows, amounts = torch.randn(500, 4) @ torch.randn(4, 4), torch.rand(500) * 50 + 1
    covariance = np.cov(rows.T, bias=True) * (0.99 + 0.01 * np.eye(4))
    expected = cdist(rows, rows.mean(0)[None], "mahalanobis", VI=np.linalg.inv(covariance))[:, 0] ** 2 / 4
    harsh = rows[:, 0] > rows[:, 0].median()
    found = Distance().fit(rows.to(device), harsh.to(device))(rows.to(device)).cpu()
    np.testing.assert_allclose(found[:, 0].exp(), expected, rtol=1e-2)
    assert found[harsh, 1].mean() > 0.5 > -0.5 > found[~harsh, 1].mean()
    measure = rows[:, 0] - amounts.log()
    residuals = measure.numpy() - np.polyval(np.polyfit(amounts.log(), measure, 1), amounts.log())
    trend = Trend().fit(measure[:, None], amounts)
    np.testing.assert_allclose(trend(measure[:, None], amounts)[:, 0], residuals / residuals.std(), atol=1e-2)


def test_rows_as_wide_as_a_picture_keep_a_small_model_that_still_finds_strangers():
    rows = torch.randn(60, 4096)
    distance = Distance().fit(rows, torch.zeros(60, dtype=torch.bool))
    assert sum(tensor.nbytes for tensor in distance.state_dict().values()) < 2 << 20
    assert distance(3 * torch.randn(9, 4096))[:, 0].min() > distance(torch.randn(9, 4096))[:, 0].max() + 1
