"""An RBF support vector machine for two or more classes, one against one, and its grid search."""

from typing import Self

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from accent_torch.estimators.dual import solve_dual
from accent_torch.estimators.fitted import Fitted
from accent_torch.estimators.implicit import with_gradients
from accent_torch.ops.precision import full_precision


def squared_distances(a: Float[Tensor, "... m dim"], b: Float[Tensor, "... n dim"]) -> Float[Tensor, "... m n"]:
    products = a @ b.mT
    return products.mul_(-2).add_(a.square().sum(-1)[..., None]).add_(b.square().sum(-1)[..., None, :]).clamp_(min=0)


def _contests(classes: int, device: torch.device) -> Float[Tensor, "pair class"]:
    """+1 for the first class of each pair, -1 for the second."""
    first, second = torch.triu_indices(classes, classes, 1, device=device)
    return (F.one_hot(first, classes) - F.one_hot(second, classes)).double()


def _classes(decisions: Float[Tensor, "... pair"]) -> int:
    return round((2 * decisions.shape[-1]) ** 0.5 + 0.5)


def _votes(decisions: Float[Tensor, "... pair"]) -> Float[Tensor, "... class"]:
    """Contests won, plus a fraction from the summed margins that only breaks ties."""
    contests = _contests(classes := _classes(decisions), decisions.device)
    margins = decisions @ contests
    return (decisions.sign() @ contests + classes - 1) / 2 + margins / (3 * (margins.abs() + 1))


def _margins(decisions: Float[Tensor, "... pair"]) -> Float[Tensor, "... class"]:
    """Each class's worst contest. Where every class loses one, the winner by votes is put just ahead."""
    contests = _contests(_classes(decisions), decisions.device)
    worst = (decisions[..., None] * contests).where(contests != 0, torch.inf).amin(-2)
    return worst.scatter(-1, _votes(decisions).argmax(-1, keepdim=True), worst.amax(-1, keepdim=True) + 1e-9)


def _solve_pairs(
    points: Float[Tensor, "view point dim"],
    labels: Int[Tensor, " point"],
    classes: int,
    training: Bool[Tensor, "fold point"],
    costs: Float[Tensor, " setting"],
    gammas: Float[Tensor, "view setting"],
    balanced: bool,
    tolerance: float,
) -> tuple[Float[Tensor, "view setting fold pair point"], Float[Tensor, "view setting fold pair"]]:
    """Coefficients and biases for every view of the points, setting, fold and pair of classes, as one batch."""
    weights = training.double()
    if balanced:
        sizes = weights @ F.one_hot(labels, classes).double()
        weights = weights * (sizes.sum(1, keepdim=True) / (classes * sizes.clamp(min=1)))[:, labels]
    signed = weights[:, None] * _contests(classes, labels.device)[:, labels]  # (fold, pair, point)
    # Each contest works on its own points only.
    members = (signed == 0).byte().argsort(stable=True)[..., : int((signed != 0).sum(-1).max())]
    own = points[:, members]
    distances = squared_distances(own, own).flatten(0, 2)
    shape = (*gammas.shape, *members.shape[:2])
    tasks = torch.arange(len(distances), device=labels.device).view(len(points), 1, *members.shape[:2]).expand(shape)
    bounds = (costs[:, None, None, None] * signed.gather(-1, members)).expand(*shape, -1)
    widths = gammas[..., None, None].expand(shape)
    problems = distances, tasks.flatten(), bounds.flatten(0, 3), widths.flatten()
    with torch.no_grad():
        dual = solve_dual(*problems, tolerance)
    if any(part.requires_grad for part in problems):
        dual = with_gradients(dual, *problems)
    coefficients = points.new_zeros(*shape, len(labels)).scatter_(
        -1, members.expand(*shape, -1), dual.coefficients.view(*shape, -1)
    )
    return coefficients, dual.bias.view(shape)


class SVM(Fitted):
    """The kernel is `exp(-gamma * |a - b|^2)`. `balanced` gives every class the same total cost.

    It is a layer: gradients pass from its scores through `fit` to the training points, the cost and gamma.
    """

    support: Tensor
    coefficients: Tensor
    bias: Tensor
    gamma: Tensor

    def __init__(self, balanced: bool = False, tolerance: float = 1e-3) -> None:
        super().__init__("support", "coefficients", "bias", "gamma")
        self.balanced, self.tolerance = balanced, tolerance

    @full_precision()
    def fit(
        self,
        points: Float[Tensor, "point dim"],
        labels: Int[Tensor, " point"],
        cost: float | Tensor,
        gamma: float | Tensor,
    ) -> Self:
        points = points.double()
        cost, self.gamma = (points.new_ones(()) * value for value in (cost, gamma))
        coefficients, bias = _solve_pairs(
            points[None],
            labels,
            int(labels.max()) + 1,
            torch.ones_like(labels, dtype=torch.bool)[None],
            cost.view(1),
            self.gamma.view(1, 1),
            self.balanced,
            self.tolerance,
        )
        used = coefficients[0, 0, 0].any(0)
        self.support, self.coefficients, self.bias = points[used], coefficients[0, 0, 0][:, used], bias[0, 0, 0]
        return self

    def decisions(self, points: Float[Tensor, "point dim"]) -> Float[Tensor, "point pair"]:
        """Decision values for the pairs (0, 1), (0, 2), ... (1, 2), ...; positive favours the first."""
        kernel = (-self.gamma * squared_distances(points.double(), self.support)).exp()
        return kernel @ self.coefficients.T + self.bias

    def forward(self, points: Float[Tensor, "point dim"]) -> Float[Tensor, "point class"]:
        """Scores whose largest is the predicted class."""
        return _votes(self.decisions(points))

    def margins(self, points: Float[Tensor, "point dim"]) -> Float[Tensor, "point class"]:
        """Scores with the same largest, which unlike counts of votes change smoothly and so suit a loss."""
        return _margins(self.decisions(points))

    @full_precision()
    def search(
        self,
        points: Float[Tensor, "view point dim"],
        labels: Int[Tensor, " point"],
        folds: Int[Tensor, " point"],
        costs: Float[Tensor, " setting"],
        gammas: Float[Tensor, "view setting"],
        margins: bool = False,
    ) -> Float[Tensor, "view setting held_back class"]:
        """Score every point whose fold is not negative, from the points outside its fold, under every setting."""
        points, gammas, classes = points.double(), gammas.double(), int(labels.max()) + 1
        held_back = folds >= 0
        names, fold = folds[held_back].unique(return_inverse=True)
        coefficients, bias = _solve_pairs(
            points, labels, classes, folds != names[:, None], costs.double(), gammas, self.balanced, self.tolerance
        )
        distances = squared_distances(points[:, held_back], points)
        decisions = []
        for part in torch.arange(len(fold), device=fold.device).split(64):  # bounds the kernel's memory
            kernel = (-gammas[..., None, None] * distances[:, None, part]).exp()
            every_fold = torch.einsum("vshn,vsfpn->vsfhp", kernel, coefficients) + bias[:, :, :, None]
            decisions.append(every_fold[:, :, fold[part], part - part[0]])
        return (_margins if margins else _votes)(torch.cat(decisions, 2))
