"""Five starts at each of five sizes. The peers stop after faiss's usual 25 steps, and our inertia must be as low."""

from argparse import Namespace
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from race import OURS, installed, race
from sklearn.cluster import KMeans
from torch import Tensor

from accent_torch.benchmark.problems import STARTS, VOCABULARY_SIZES, stacked_frames
from accent_torch.estimators.kmeans import kmeans

STEPS = 25


def inertia(points: Tensor, centres: Tensor) -> float:
    centres = centres.to(points)
    return sum(float(torch.cdist(part, centres).amin(1).square().sum()) for part in points.split(16_384))


def with_faiss(points: Tensor, size: int) -> Tensor:
    import faiss

    search = faiss.Kmeans(points.shape[1], size, niter=STEPS, nredo=STARTS, max_points_per_centroid=len(points))
    search.train(points.numpy())
    return torch.from_numpy(search.centroids)


def with_scikit_learn(points: Tensor, size: int) -> Tensor:
    """From random points, since its k-means++ takes longer than the steps do."""
    search = KMeans(size, init="random", n_init=STARTS, max_iter=STEPS, random_state=0)
    return torch.from_numpy(search.fit(points.numpy()).cluster_centers_)


def with_flash_kmeans(points: Tensor, size: int) -> Tensor:
    from flash_kmeans import batch_kmeans_Euclid

    runs = [batch_kmeans_Euclid(points[None], size, max_iters=STEPS)[:2] for _ in range(STARTS)]
    return min(runs, key=lambda run: float(F.mse_loss(run[1][0, run[0][0].long()], points)))[1][0]


def every_size(search: Callable[[Tensor, int], Tensor], points: Tensor) -> list[Tensor]:
    return [search(points, size) for size in VOCABULARY_SIZES]


def run(options: Namespace) -> list[dict[str, Any]]:
    points = stacked_frames(options.points, options.device)
    contestants = {OURS: lambda: [run.centres for run in kmeans(points, VOCABULARY_SIZES, STARTS)]}
    if options.device.type == "cuda" and installed("flash_kmeans"):
        contestants["flash-kmeans"] = partial(every_size, with_flash_kmeans, points)
    else:
        contestants["scikit-learn"] = partial(every_size, with_scikit_learn, points.cpu())
        if installed("faiss"):
            contestants["faiss"] = partial(every_size, with_faiss, points.cpu())

    def excess(ours: list[Tensor], theirs: list[Tensor]) -> float:
        return max(inertia(points, own) / inertia(points, other) - 1 for own, other in zip(ours, theirs, strict=True))

    return [race(f"vocabulary search, {len(points):,} x 160", contestants, ("excess inertia", excess, 1e-3), options)]
