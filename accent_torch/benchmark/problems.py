"""Generated input for the descriptors and the solvers, the same on every run and device."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from accent_torch.estimators.lda import LDA, Moments
from accent_torch.estimators.selection import rank, screen
from accent_torch.estimators.smo import Dual, solve_dual
from accent_torch.estimators.svm import squared_distances
from accent_torch.ops.precision import full_precision

VOCABULARY_SIZES, STARTS = (16, 32, 64, 128, 256), 5


def _normal(*shape: int, seed: int = 0) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def differences(count: int, device: torch.device) -> Float[Tensor, "frame 64 64"]:
    """Smooth patterns with a little noise, of the size of real difference images."""
    smooth = F.interpolate(_normal(count, 1, 12, 12), (64, 64), mode="bilinear")[:, 0]
    return (smooth / 50 + _normal(count, 64, 64, seed=1) / 500).to(device)


def stacked_frames(count: int, device: torch.device) -> Float[Tensor, "frame 160"]:
    """Five successive frames of 32 values that change slowly and come in bursts. Like lips, they have no clusters."""
    frames = (_normal(count + 6, 32) * 0.9 ** torch.arange(32)).unfold(0, 3, 1).sum(2)
    bursts = (_normal(count // 10 + 2, 1, seed=1) / 2).exp().repeat_interleave(10, 0)[: len(frames)]
    return (frames * bursts).unfold(0, 5, 1).mT.flatten(1).contiguous().to(device)


class SVMGrid(NamedTuple):
    """Two overlapping classes, ten costs and ten kernel widths."""

    points: Float[Tensor, "point 64"]
    signs: Float[Tensor, " point"]
    costs: Float[Tensor, " 10"]
    gammas: Float[Tensor, " 10"]

    @classmethod
    def generate(cls, count: int, device: torch.device) -> "SVMGrid":
        signs = torch.arange(count) % 2 * 2.0 - 1
        points = (_normal(count, 64) + 0.2 * signs[:, None]) * 0.97 ** torch.arange(64)
        costs, gammas = 2.0 ** torch.arange(-2, 8), 2.0 ** torch.arange(-6, 4) / (2 * points.var(0).sum())
        return cls(*(part.double().to(device) for part in (points, signs, costs, gammas)))

    def solve(self) -> Dual:
        """One problem for each width and, within it, each cost."""
        gammas, costs = torch.cartesian_prod(self.gammas, self.costs).unbind(1)
        distances = squared_distances(self.points, self.points)[None]
        return solve_dual(distances, torch.zeros_like(costs).long(), costs[:, None] * self.signs, gammas)


class Segments(NamedTuple):
    """Correlated vectors, 20 for each speaker and phone, in three accents."""

    vectors: Float[Tensor, "segment 67"]
    labels: Int[Tensor, " segment"]
    speakers: Int[Tensor, " segment"]
    phones: Int[Tensor, " segment"]

    @classmethod
    def generate(cls, speaker_count: int, phone_count: int, device: torch.device) -> "Segments":
        speakers, phones, _ = torch.cartesian_prod(*map(torch.arange, (speaker_count, phone_count, 20))).unbind(1)
        labels = speakers % 3
        vectors = _normal(len(labels), 67) + _normal(phone_count, 3, 67, seed=1)[phones, labels] / 10
        vectors = vectors @ (torch.eye(67) + _normal(67, 67, seed=2) / 20)
        return cls(*(part.to(device) for part in (vectors, labels, speakers, phones)))

    @full_precision()
    def leave_each_speaker_out(self, kept: int) -> Float[Tensor, "segment class"]:
        """Log posteriors from each phone's `kept` best features, as ranked and fitted without the segment's speaker."""
        shape = int(self.speakers.max()) + 1, int(self.phones.max()) + 1
        groups = self.speakers * shape[1] + self.phones
        own = Moments.of(self.vectors, self.labels, groups, 3, shape[0] * shape[1])
        by_speaker = (part.unflatten(0, shape) for part in (own.counts, own.sums, own.scatter))
        others = Moments(*((part.sum(0) - part).flatten(0, 1) for part in by_speaker))
        usable = screen(others)
        best = torch.zeros_like(usable).scatter_(1, rank(others, usable)[:, :kept], True)
        return LDA().solve(others, best & usable)(self.vectors, groups)
