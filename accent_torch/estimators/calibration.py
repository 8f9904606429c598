"""Turn scores into probabilities that come true as often as they say, without changing which class wins."""

from typing import Self

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from accent_torch.estimators.fitted import Fitted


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
    It does not grow beyond the largest amount that was fitted on.
    """

    curve: Tensor  # the scale, the half and the largest amount

    def __init__(self) -> None:
        super().__init__("curve")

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

    def forward(self, scores: Float[Tensor, "item class"], amounts: Float[Tensor, " item"]) -> Tensor:
        """Log probabilities."""
        scale, half, largest = self.curve
        amounts = amounts.double().minimum(largest)
        return (scores.double() * (scale * amounts / (amounts + half))[:, None]).log_softmax(1)


def best_weights(scores: Float[Tensor, "2 item class"], targets: Float[Tensor, "item class"]) -> Float[Tensor, " 2"]:
    """How much of each of two sets of log probabilities to add. Both count fully unless the items show otherwise."""
    steps = torch.linspace(0, 1.5, 31, dtype=scores.dtype, device=scores.device)
    weights = torch.cartesian_prod(steps, steps)[1:]
    losses = cross_entropy(torch.tensordot(weights, scores, 1), targets).sum(1)
    return weights[(losses + 2 * (weights - 1).square().sum(1)).argmin()]
