import numpy as np
import pytest
import sklearn.cluster
import sklearn.decomposition
import torch

from accent_torch.estimators.kmeans import Clustering, _without_strays, kmeans, lloyd, nearest
from accent_torch.estimators.pca import PCA
from accent_torch.estimators.sampling import Reservoir, balanced_sample


@pytest.mark.parametrize("count", [20, 300])
def test_pca_matches_scikit_learn(count, device):
    points = torch.randn(count, 40) * 0.8 ** torch.arange(40) + 3
    expected = sklearn.decomposition.PCA(0.95).fit_transform(points.double().numpy())
    np.testing.assert_allclose(PCA(0.95).fit(points.to(device))(points.to(device)).cpu(), expected, atol=1e-3)


def test_lloyd_matches_scikit_learn_from_the_same_seeds(device):
    points = torch.randn(600, 5, dtype=torch.float64)
    seeds = [points[:4], points[4:8], points[10:27]]
    for run, start in zip(lloyd(points.to(device), [seed.to(device) for seed in seeds]), seeds, strict=True):
        expected = sklearn.cluster.KMeans(len(start), init=start.numpy(), n_init=1).fit(points.numpy())
        np.testing.assert_allclose(run.centres.cpu(), expected.cluster_centers_, atol=1e-9)
        assert run.inertia == pytest.approx(expected.inertia_)
        assert run.converged
        assert nearest(points.to(device), [run.centres])[:, 0].tolist() == expected.labels_.tolist()


def test_search_is_as_good_as_scikit_learns(device):
    points = torch.randn(40, 8).repeat(25, 1) * 4 + torch.randn(1000, 8) + 100
    for run, size in zip(kmeans(points.to(device), [16, 40, 64]), [16, 40, 64], strict=True):
        assert run.inertia < 1.03 * sklearn.cluster.KMeans(size, n_init=5, random_state=0).fit(points.numpy()).inertia_


def test_fewer_distinct_points_than_clusters():
    (run,) = kmeans(torch.eye(3).repeat(5, 1), [8])
    assert run.centres.isfinite().all()
    assert run.inertia == pytest.approx(0, abs=1e-5)


def test_reservoir_is_uniform_and_does_not_depend_on_batching():
    samples = []
    for size in (7, 1000, 20_000):
        reservoir = Reservoir(budget=4000, seed=1)
        for part in torch.arange(20_000.0)[:, None].split(size):
            reservoir.add(part)
        samples.append(reservoir.rows()[:, 0])
    assert samples[0].tolist() == samples[1].tolist() == samples[2].tolist()
    assert len(samples[0].unique()) == 1000
    assert (samples[0].histc(4, 0, 20_000) - 250).abs().max() < 50


def test_balanced_sample_keeps_rare_classes():
    labels = torch.tensor([0] * 50 + [1] * 3 + [2] * 50)
    chosen = balanced_sample(labels, torch.arange(103) > 0, 13, seed=0)
    assert labels[chosen].bincount().tolist() == [5, 3, 5]


def test_the_search_through_samples_ends_on_all_points_and_is_as_good(device):
    points = torch.randn(70_000, 4) * torch.tensor([3, 2, 1, 1]) + torch.linspace(0, 9, 70_000)[:, None]  # not shuffled
    for run, size in zip(kmeans(points.to(device), [3, 8], starts=3), [3, 8], strict=True):
        assert run.inertia == pytest.approx(
            torch.cdist(points, run.centres.cpu()).amin(1).square().sum().item(), rel=1e-4
        )
        assert run.inertia < 1.01 * sklearn.cluster.KMeans(size, n_init=3, random_state=0).fit(points.numpy()).inertia_


def test_overshooting_gains_more_in_the_same_steps_and_ends_at_the_means(device):
    points = torch.randn(5000, 12, dtype=torch.float64).to(device)
    plain, quick = (lloyd(points, points[:80].split(10), max_steps=20, overshoot=factor) for factor in (1, 1.8))
    assert sum(run.inertia for run in quick) < sum(run.inertia for run in plain)
    for run in lloyd(points, points[:20].split(10), overshoot=1.8):
        members = nearest(points, [run.centres])[:, 0]
        means = torch.stack([points[members == centre].mean(0) for centre in range(10)])
        torch.testing.assert_close(run.centres, means, atol=0.02, rtol=0)


def test_a_stray_centre_splits_the_largest_cluster_unless_its_points_are_very_far(device):
    points = torch.cat([torch.randn(900, 1), torch.randn(400, 1) + 50, torch.tensor([[-5.0], [900]])]).to(device)
    kept = Clustering(points.new_tensor([[0], [50], [-8], [900]]), inertia=4000, converged=True, steps=1)
    assert _without_strays(points, kept)[:, 0].tolist() == pytest.approx([0, 50, -0.08, 900])


def test_equally_near_centres_go_to_the_first(device):
    centres = torch.tensor([[5.0], [1], [1], [-1]], device=device)
    assert nearest(centres.new_tensor([[0], [2], [-3]]), [centres, centres[1:]]).tolist() == [[1, 0], [1, 0], [3, 2]]
