"""A grid of ten widths and ten costs, from points to coefficients and biases."""

from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import sklearn
import torch
from race import OURS, installed, race
from sklearn.svm import SVC
from torch import Tensor

from accent_torch.benchmark.problems import SVMGrid
from accent_torch.estimators.svm import squared_distances
from accent_torch.extraction.resources import usable_cores

Solution = Tensor  # (width, cost, 1 + point): the bias, then the signed coefficients


def ours(grid: SVMGrid) -> Solution:
    dual = grid.solve()
    return torch.cat([dual.bias[:, None], dual.coefficients], 1).unflatten(0, (10, 10))


def with_scikit_learn(grid: SVMGrid) -> Solution:
    """Each kernel is computed once. LIBSVM lets go of the GIL, so threads share it."""
    distances, signs = squared_distances(grid.points, grid.points), grid.signs.cpu().numpy()
    kernel, solution = torch.empty_like(distances), torch.zeros(10, 10, 1 + len(signs), dtype=torch.float64)

    def fit(kernel: Any, cost: float, into: Any) -> None:
        with sklearn.config_context(assume_finite=True, skip_parameter_validation=True):
            model = SVC(C=cost, kernel="precomputed", cache_size=500).fit(kernel, signs)
        into[0], into[1 + model.support_] = model.intercept_[0], model.dual_coef_[0]

    with ThreadPoolExecutor(usable_cores()) as threads:
        for gamma, rows in zip(grid.gammas, solution.numpy(), strict=True):
            shared = torch.mul(distances, -gamma, out=kernel).exp_().cpu().numpy()
            list(threads.map(partial(fit, shared), grid.costs.tolist()[::-1], rows[::-1]))  # the slowest first
    return solution


def with_torchkm(grid: SVMGrid) -> Solution:
    """It always cross-validates too, so it gets the fewest folds."""
    from torchkm.cvksvm import cvksvm

    distances, paths = squared_distances(grid.points, grid.points), []
    for gamma in grid.gammas:
        penalties = 1 / (2 * len(grid.signs) * grid.costs)
        model = cvksvm((-gamma * distances).exp_(), grid.signs, 10, penalties, nfolds=2, device=str(distances.device))
        model.fit()
        paths.append(model.alpmat.T)
    return torch.stack(paths)


def excess(grid: SVMGrid, *solutions: Solution) -> float:
    """The most by which our primal objective exceeds the peer's."""
    distances, ratios = squared_distances(grid.points, grid.points), []
    for gamma, both in zip(grid.gammas, torch.stack([s.to(distances) for s in solutions], 1), strict=True):
        values = both[..., 1:] @ (-gamma * distances).exp_()
        hinge = (1 - grid.signs * (values + both[..., :1])).relu().sum(2)
        own, other = (values * both[..., 1:]).sum(2) / 2 + grid.costs * hinge
        ratios.append(float((own / other).max()) - 1)
    return max(ratios)


def run(options: Namespace) -> list[dict[str, Any]]:
    results = []
    for count in options.clips:
        grid = SVMGrid.generate(count, options.device)
        contestants = {OURS: partial(ours, grid), "scikit-learn": partial(with_scikit_learn, grid)}
        if options.device.type == "cuda" and installed("torchkm"):
            contestants["TorchKM"] = partial(with_torchkm, grid)
        agreement = "excess objective", partial(excess, grid), 0.02
        results.append(race(f"SVM grid of 100 settings, n = {count:,}", contestants, agreement, options))
    return results
