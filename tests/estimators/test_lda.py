import numpy as np
import pytest
import torch
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from accent_torch.estimators.lda import LDA, Moments
from accent_torch.estimators.selection import NestedLDA, rank, screen, smallest_size
from accent_torch.estimators.shared_lda import SharedLDA, SharedMoments


@pytest.fixture
def data():
    labels, groups = torch.arange(900) % 3, torch.randint(2, (900,))
    rows = torch.randn(900, 6) @ torch.randn(6, 6) + torch.randn(2, 3, 6)[groups, labels] / 2
    return rows.double(), labels, groups


def reference(rows, labels):
    """Equal priors, and a covariance that pools all rows alike."""
    model = LinearDiscriminantAnalysis("lsqr").fit(rows, labels)
    model.intercept_ -= np.log(model.priors_)
    return model


def test_log_posteriors_match_scikit_learn_in_every_group(data, device):
    rows, labels, groups = data
    ours = LDA().fit(*(part.to(device) for part in data))(rows.to(device), groups.to(device)).cpu()
    for own in (groups == 0, groups == 1):
        np.testing.assert_allclose(ours[own], reference(rows[own], labels[own]).predict_log_proba(rows[own]), atol=1e-4)


def test_full_shrinkage_leaves_a_diagonal_covariance(data):
    rows, labels, _ = data
    model = LinearDiscriminantAnalysis("lsqr").fit(rows, labels)
    np.testing.assert_allclose(LDA(1).fit(rows, labels).weights[0].T, model.means_ / model.covariance_.diagonal(), 1e-6)


def test_moments_of_batches_add_up(data):
    parts = [Moments.of(*(column[part] for column in data), 3, 2) for part in (slice(100), slice(100, None))]
    torch.testing.assert_close((parts[0] + parts[1]).covariance(), Moments.of(*data, 3, 2).covariance())


def test_screening_drops_constant_copied_and_dependent_features(data):
    rows, labels, groups = data
    a, b = torch.randn(2, 900)
    rows = torch.stack([a, torch.ones(900), a + torch.randn(900) / 100, b, a - b, torch.randn(900)], 1)
    assert screen(Moments.of(rows, labels, groups, 3, 2)).tolist() == [[True, False, False, True, False, True]] * 2


def test_ranking_equals_backward_elimination_by_refitting(data):
    rows, labels, groups = data
    keep = torch.tensor([[True] * 6, [True, False, True, True, False, True]])
    order = rank(Moments.of(*data, 3, 2), keep)
    for group in range(2):

        def separation(features, own=groups == group):
            model = LinearDiscriminantAnalysis("lsqr").fit(rows[own][:, features], labels[own])
            means = model.means_ - model.priors_ @ model.means_
            return np.trace(np.linalg.solve(model.covariance_, means.T @ (model.priors_[:, None] * means)))

        left, dropped = keep[group].nonzero()[:, 0].tolist(), []
        while len(left) > 1:
            dropped.append(max(left, key=lambda feature, left=left: separation([f for f in left if f != feature])))
            left.remove(dropped[-1])
        assert order[group, : int(keep[group].sum())].tolist() == left + dropped[::-1]


def test_every_set_size_scores_as_its_own_refitted_model(data):
    rows, labels, groups = data
    nested = NestedLDA(Moments.of(*data, 3, 2), torch.ones(2, 6, dtype=torch.bool))
    hits = nested.hits(rows, labels, groups, torch.ones(900))
    for group, size in np.ndindex(2, 6):
        own, truth = rows[groups == group][:, nested.order[group, : size + 1]], labels[groups == group].numpy()
        assert hits[group, size] == (reference(own, truth).predict(own) == truth).sum()


def test_the_papers_set_sizes():
    hits = torch.tensor([[80.0, 91, 96, 100, 99], [0, 0, 0, 0, 0]])
    assert [smallest_size(hits, share).tolist() for share in (1, 0.95, 0.9)] == [[4, 5], [3, 5], [2, 5]]


@pytest.mark.parametrize("own", [0, 0.999999])
def test_shared_discriminants_range_from_one_covariance_to_one_for_each_group(data, own, device):
    rows, labels, groups = data
    on_device = [part.to(device) for part in data]
    ours = SharedLDA(0).borrow(SharedMoments.of(*on_device, 3, torch.eye(2, device=device), own))(*on_device[::2]).cpu()
    for group in range(2):
        mine = groups == group
        if own:
            expected = reference(rows[mine], labels[mine]).decision_function(rows[mine])
        else:
            expected = reference(rows, 3 * groups + labels).decision_function(rows[mine])[:, 3 * group : 3 * group + 3]
        np.testing.assert_allclose(ours[mine].diff(), np.diff(expected), atol=0.02, rtol=0.01)


def test_a_small_class_is_not_held_back_by_the_noise_in_its_mean():
    labels = torch.tensor([0] * 300 + [1] * 300 + [2] * 10)
    moments = SharedMoments.of(torch.randn(610, 100), labels, 0 * labels, 3, torch.eye(1))
    scores = SharedLDA(1.0).borrow(moments)(torch.randn(3000, 100)).mean(0)
    assert abs(scores[2] - scores[0]) < 1.5  # 100 / (2 * 10) without the correction
