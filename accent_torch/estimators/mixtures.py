"""Gaussian mixtures with one shared diagonal covariance, a mixture for each HMM state, all estimated together.

Sharing the covariance keeps any state from becoming a broad catch-all, which matters most on little data.
"""

from typing import Self

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from accent_torch.estimators.fitted import Fitted
from accent_torch.ops.chunks import joined
from accent_torch.ops.groups import Blocks
from accent_torch.ops.logarithms import log_sum

Statistics = Float[Tensor, "state component term"]  # the sum of the frames, then their number


def with_ones(frames: Float[Tensor, "frame dim"]) -> Float[Tensor, "frame term"]:
    return F.pad(frames, (0, 1), value=1)


class Mixtures(Fitted):
    """Log likelihoods leave out the terms that are the same for every state."""

    means: Tensor  # (state, component, dim)
    weights: Tensor  # (state, component)
    precision: Tensor  # (dim,)

    def __init__(self) -> None:
        super().__init__("means", "weights", "precision")

    def _coefficients(self, means: Tensor | None = None) -> Float[Tensor, "state component term"]:
        means = self.means if means is None else means
        scaled = means * self.precision
        return torch.cat([scaled, (self.weights.log() - (scaled * means).sum(-1) / 2)[..., None]], -1)

    def forward(self, frames: Float[Tensor, "frame dim"], means: Tensor | None = None) -> Float[Tensor, "frame state"]:
        """Log likelihoods, with adapted `means` in place of its own if given."""
        coefficients = self._coefficients(means).transpose(0, 1)
        matrix = coefficients.flatten(0, 1).T
        if len(coefficients) == 1:
            return with_ones(frames) @ matrix

        def mixed(part: Tensor) -> Tensor:
            return log_sum((with_ones(part) @ matrix).view(len(part), *coefficients.shape[:2]), 1)

        return joined(mixed, frames, size=512, row_bytes=12 * matrix.shape[1])

    def statistics(self, frames: Float[Tensor, "frame dim"], states: Int[Tensor, " frame"]) -> Statistics:
        """The expectation step, for frames whose state is known. Statistics of separate batches add."""
        blocks = Blocks(states, len(self.means))
        packed = blocks.pack(with_ones(frames))
        return blocks.total((packed @ self._coefficients().mT[blocks.groups]).softmax(2).mT @ packed)

    def adapt(self, statistics: Statistics, prior: Float[Tensor, "state component dim"], strength: float) -> Self:
        """The maximisation step for means and weights, with each mean drawn to `prior` as if by `strength` frames."""
        counts = statistics[..., -1] + strength
        self.means = (statistics[..., :-1] + strength * prior) / counts[..., None]
        self.weights = counts / counts.sum(-1, keepdim=True)
        return self

    def estimate(
        self, statistics: Statistics, squares: Float[Tensor, " dim"], families: Int[Tensor, " state"], strength: float
    ) -> Self:
        """The whole maximisation step, given also the frames' sum of squares. A state leans on its family's mean."""
        totals = statistics.sum(1)
        family = (families[:, None] == families).to(totals.dtype) @ totals + totals.sum(0) / totals[:, -1].sum()
        self.adapt(statistics, (family[:, :-1] / family[:, -1:])[:, None], strength)
        explained = (statistics[..., :-1].square() / statistics[..., -1:].clamp(min=1e-3)).sum((0, 1))
        self.precision = 1 / ((squares - explained) / totals[:, -1].sum()).clamp(min=1e-3)
        return self

    def fit(
        self,
        frames: Float[Tensor, "frame dim"],
        states: Int[Tensor, " frame"],
        families: Int[Tensor, " state"],
        components: int = 1,
        strength: float = 10,
    ) -> Self:
        """Start from one Gaussian a state, and double the components until there are at least `components`."""
        squares = frames.square().sum(0)
        sums = frames.new_zeros(len(families), frames.shape[1] + 1).index_add_(0, states, with_ones(frames))
        self.estimate(sums[:, None], squares, families, strength)
        single, generator = self.means, torch.Generator().manual_seed(0)
        while self.means.shape[1] < components:
            noise = torch.randn(self.means.shape, generator=generator, device="cpu").to(self.means)
            nudge = 0.2 * noise * self.precision.rsqrt()
            self.means, self.weights = torch.cat([self.means + nudge, self.means - nudge], 1), self.weights.repeat(1, 2)
            for _ in range(4):
                statistics = self.statistics(frames, states)
                self.estimate(statistics, squares, families, strength).adapt(statistics, single, strength)
        return self
