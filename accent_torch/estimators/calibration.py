"""Turn scores into probabilities that come true as often as they say, without changing which class wins."""

import math
from typing import Self

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from accent_torch.estimators.fitted import Fitted
from accent_torch.transfer import upload

_UNKNOWN_SHARE = 0.05  # of the recordings that a model is given


def smoothed(labels: Int[Tensor, " item"], classes: int, count: float) -> Float[Tensor, "item class"]:
    """Targets that allow for one chance guess among `count` cases, so that a few clean ones never buy certainty."""
    return (count * F.one_hot(labels, classes).double() + 1 / classes) / (count + 1)


def cross_entropy(logits: Float[Tensor, "... item class"], targets: Float[Tensor, "item class"]) -> Tensor:
    """For each item."""
    return -(logits.log_softmax(-1) * targets).sum(-1)


def best_scale(scores: Float[Tensor, "... item class"], targets: Float[Tensor, "item class"]) -> Float[Tensor, " ..."]:
    """The positive factor that minimises cross-entropy. A row of `targets` sums to that item's weight."""
    centred = (scores - scores.mean(-1, keepdim=True)).detach()
    unit = centred.square().mean((-2, -1)).sqrt().clamp(min=1e-30)
    wanted, weights = (centred * targets).sum((-2, -1)), targets.sum(-1, keepdim=True)
    exponent, step = torch.zeros_like(unit), 4.0
    for _ in range(14):  # the loss is convex, so bisect on its slope
        probabilities = (centred * (exponent.exp() / unit)[..., None, None]).softmax(-1)
        exponent -= step * ((centred * probabilities * weights).sum((-2, -1)) - wanted).sign()
        step /= 2
    return exponent.exp() / unit


class Calibration(Fitted):
    """The logits are `scale * scores * amount / (amount + half)`, where scores are means over that amount of speech.

    More speech averages out the differences between tokens but not those between speakers, so certainty levels off.
    It does not grow beyond the largest amount that was fitted on. `refine` adds two kinds of doubt: the logits shrink
    as an item departs from the training items, and a small margin may mean that the item is of none of the classes.
    """

    curve: Tensor  # the scale, the half and the largest amount
    caution: Tensor  # (measure,) how fast the logits shrink with each measure of departure
    unknown: Tensor  # the log odds of an unknown class with no margin, and how fast they fall with it
    context: Tensor  # only in checkpoints of format 2: an amount, and the power by which less than that weakens scores

    def __init__(self) -> None:
        super().__init__("curve", "caution", "unknown", "context")

    def fit(
        self, scores: Float[Tensor, "item class"], amounts: Float[Tensor, " item"], targets: Float[Tensor, "item class"]
    ) -> Self:
        """From scores by models that had not seen these items' speakers. Rows of `targets` sum to their weights."""
        scores, amounts = scores.detach().double(), amounts.double()
        if not len(scores):
            self.curve = scores.new_ones(3)
            return self
        octaves = torch.arange(-5, 5.5, 0.5, device=scores.device)
        halves = amounts.median() * 2**octaves
        damped = scores * (amounts / (amounts + halves[:, None]))[..., None]
        scales = best_scale(damped, targets)
        losses = cross_entropy(damped * scales[:, None, None], targets).sum(1) / targets.sum()
        best = (losses + 1e-4 * octaves.square()).argmin()  # equal amounts leave the half open
        self.curve = torch.stack([scales[best], halves[best], amounts.max()])
        return self

    def refine(self, scores: Tensor, amounts: Tensor, departures: Tensor, targets: Tensor, cases: float) -> Self:
        """After `fit`, from items under all conditions. `cases` is how many independent ones they amount to.

        Leaving out an item's own class makes it one of an unknown class, to which all the others are equally wrong.
        """
        device, classes = scores.device, scores.shape[1]
        scores, amounts, departures, targets, curve = (
            part.detach().double().cpu() for part in (scores, amounts, departures, targets, self.curve)
        )  # a few thousand numbers, and many small steps
        targets, count = targets / targets.sum(), departures.shape[1]
        others = F.one_hot(targets.argmax(1), classes) == 0
        share = _UNKNOWN_SHARE * (classes > 2)
        start = torch.cat([curve[:2].log(), curve.new_tensor([-2.0, -1.0] + [-3.0] * count)])
        free, trial = start.clone().requires_grad_(), Calibration()

        def adopt(model: Calibration, values: Tensor, largest: Tensor) -> None:
            model.curve, model.caution = torch.cat([values[:2].exp(), largest]), values[4:].exp()
            model.unknown = torch.stack([values[2], values[3].exp()])[: 2 * bool(share)]

        def loss() -> Tensor:
            adopt(trial, free, curve[2:])
            total = -(1 - share) * (trial(scores, amounts, departures) * targets).sum()
            if share:
                rest = trial(scores[others].view(-1, classes - 1), amounts, departures)
                total = total - share * rest.mean(1) @ targets.sum(1)
            total = total + (free - start).square().sum() / (8 * cases)
            (free.grad,) = torch.autograd.grad(total, free)
            return total

        with torch.enable_grad(), torch.device("cpu"):
            torch.optim.LBFGS([free], max_iter=100, tolerance_change=1e-12, line_search_fn="strong_wolfe").step(loss)
        adopt(self, upload(free.detach(), device), self.curve[2:])
        return self

    def forward(
        self,
        scores: Float[Tensor, "item class"],
        amounts: Float[Tensor, " item"],
        departures: Float[Tensor, "item measure"] | None = None,
    ) -> Tensor:
        """Log probabilities. Departures are 0 for an item that is like the training items."""
        scale, half, largest = self.curve
        if self.context.numel():
            scale = scale * (amounts / self.context[0]).clamp(max=1) ** self.context[1]
        if departures is not None and self.caution.numel():
            scale = scale * (-departures @ self.caution).exp()
        amounts = amounts.double().minimum(largest)
        found = (scores.double() * (scale * amounts / (amounts + half))[:, None]).log_softmax(1)
        if not self.unknown.numel():
            return found
        odds = self.unknown[0] + self.unknown[1] * found.topk(2).values.diff()
        return torch.logaddexp(found + F.logsigmoid(-odds), F.logsigmoid(odds) - math.log(found.shape[1]))


def best_weights(scores: Float[Tensor, "2 item class"], targets: Float[Tensor, "item class"]) -> Float[Tensor, " 2"]:
    """How much of each of two sets of log probabilities to add. Both count fully unless the items show otherwise."""
    steps = torch.linspace(0, 1.5, 31, dtype=scores.dtype, device=scores.device)
    weights = torch.cartesian_prod(steps, steps)[1:]
    losses = cross_entropy(torch.tensordot(weights, scores, 1), targets).sum(1)
    return weights[(losses + 2 * (weights - 1).square().sum(1)).argmin()]
