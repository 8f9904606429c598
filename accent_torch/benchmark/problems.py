"""Generated input for the descriptors and the solvers, the same on every run and device."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from accent_torch.estimators.dual import Dual, solve_dual
from accent_torch.estimators.svm import squared_distances
from accent_torch.heads import PhoneLDA, Targets
from accent_torch.phonetics import phones
from accent_torch.ragged import Batch, Ragged
from accent_torch.transfer import upload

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
    """Correlated vectors, 16 for each speaker and phone, in three accents. A fifth of the speakers are to be scored."""

    vectors: Float[Tensor, "speaker phone 16 67"]
    labels: Int[Tensor, " speaker"]
    folds: Int[Tensor, " speaker"]  # of those who train, and come first

    @classmethod
    def generate(cls, speaker_count: int, phone_count: int, device: torch.device) -> "Segments":
        labels, folds = torch.arange(speaker_count) % 3, torch.arange(speaker_count * 4 // 5) // 3 % 5
        vectors = _normal(speaker_count, phone_count, 16, 67) + _normal(3, phone_count, 1, 67, seed=1)[labels] / 10
        vectors = vectors @ (torch.eye(67) + _normal(67, 67, seed=2) / 20)
        return cls(*(part.to(device) for part in (vectors, labels, folds)))

    def fit_and_score(self) -> Float[Tensor, "scored phone 16 class"]:
        """What the head of `phonetic-paper` does in one fold of `evaluate`. Gives log posteriors."""
        (_, count, tokens, _), learning, device = self.vectors.shape, len(self.folds), self.vectors.device
        codes = upload([phones.encode(symbol) for symbol in phones.CMUDICT[:count] for _ in range(tokens)], device)

        def batch(vectors: Tensor) -> Batch:
            rows = Ragged.of(vectors.flatten(0, 2), [len(codes)] * len(vectors))
            return {"vector": rows, "phone": rows.with_values(codes.repeat(len(vectors)))}

        head = PhoneLDA().to(device)
        head.fit([batch(self.vectors[:learning])], Targets(self.labels[:learning], self.folds, self.folds >= 0, 3))
        return head.segment_scores(batch(self.vectors[learning:])).values.view(-1, count, tokens, 3)
