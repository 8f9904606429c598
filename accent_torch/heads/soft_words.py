"""Soft bags of words from several descriptors and from the shape of the lips, in coarse time order."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor
from torch.distributions import constraints

from accent_torch.errors import InputError
from accent_torch.estimators.calibration import best_scale, cross_entropy, smoothed
from accent_torch.estimators.kmeans import kmeans
from accent_torch.estimators.svm import squared_distances
from accent_torch.heads.base import Targets
from accent_torch.heads.histogram_svm import HistogramSVM, rows_of
from accent_torch.ops.precision import full_precision
from accent_torch.ops.sequences import part_means, stack_neighbours, subtract_mean
from accent_torch.ragged import Batch, Ragged

Descriptor = Literal["dct", "dwt", "lbp", "hog", "still-dct", "still-dwt", "lips"]
_STEPS = ("scaling", "soft assignment", "time order", "lip shape")
_FRAMES_PER_WORD = 8


class SoftWords(HistogramSVM):
    """Starts with every step and descriptor, and drops each one that held-back speakers do clearly better without.

    Args:
        descriptors: Each gets a vocabulary of its own. `lips` is the 16 pose-free lip points, and the `still` ones
            describe the mouth itself where the others describe its change.
        radius: Frames stacked on either side of each frame.
        words: The size of each vocabulary, if the training clips have eight frames for every word.
        softness: A frame is shared among the words within about this many times the usual squared distance to the
            nearest.
        parts: The equal parts of a clip that get histograms of their own.
        costs: The soft-margin costs to choose from.
        widths: The kernel widths to choose from: gamma times the mean squared distance between training clips.
        sample_mb: k-means sees a random sample of the training frames if there are more than fit in this.
        max_clips: The SVM sees a sample, as even across classes as it can be, if there are more clips than this.
    """

    tunable: ClassVar[Mapping[str, Any]] = {"vocabularies": constraints.real} | dict.fromkeys(
        ["cost", "gamma", "reach", "weights"], constraints.positive
    )
    kept: Tensor  # (step + descriptor,)
    units: Tensor  # (descriptor,) the root mean square of the frames
    vocabularies: Tensor  # (descriptor, word, dim), padded with zeros to the widest descriptor
    reach: Tensor  # (descriptor,) the softness as a squared distance
    weights: Tensor  # (descriptor + 1,) of the histograms and the lip shape

    def __init__(
        self,
        descriptors: Sequence[Descriptor] = ("dct", "dwt", "still-dct", "still-dwt", "lips"),
        radius: int = 1,
        words: int = 128,
        softness: float = 0.5,
        parts: int = 3,
        costs: Sequence[float] = (1.0, 16.0),
        widths: Sequence[float] = (0.25, 1.0),
        sample_mb: int = 64,
        max_clips: int = 10_000,
    ) -> None:
        super().__init__(costs, widths, sample_mb, max_clips, "kept", "units", "vocabularies", "reach", "weights")
        if not descriptors or min(radius + 1, words - 1, softness, parts) <= 0:
            raise InputError("SoftWords needs a descriptor, two words or more, and positive numbers throughout.")
        self.descriptors, self.radius = list(dict.fromkeys(descriptors)), radius
        self.words, self.softness, self.parts = words, softness, parts

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys([*(name.removeprefix("still-") for name in self.descriptors), "lips"]))

    def _dynamic(self, descriptor: str, scaling: bool, batch: Batch) -> Ragged:
        frames = batch[descriptor.removeprefix("still-")]
        # DCT and DWT are linear, so those of the differences add up to that of the picture, but for a constant.
        frames = subtract_mean(frames.cumsum() if descriptor.startswith("still-") else frames)
        if scaling:
            power = frames.with_values(frames.values.square().mean(1, keepdim=True)).mean()
            frames = frames.with_values(frames.values / power.sqrt().clamp(min=1e-9)[frames.owners])
        return stack_neighbours(frames, self.radius)

    def _learn_words(self, batches: Iterable[Batch], targets: Targets, seed: int, scaling: bool) -> list[Tensor]:
        """The units, vocabularies and reach."""
        samples = [
            self._sample(partial(self._dynamic, name, scaling), batches, targets, seed) for name in self.descriptors
        ]
        size, width = (
            max(2, min(self.words, min(map(len, samples)) // _FRAMES_PER_WORD)),
            max(s.shape[1] for s in samples),
        )
        units = [sample.square().mean().sqrt().clamp(min=1e-9) for sample in samples]
        runs = [kmeans(sample / unit, [size], 1, seed)[0] for sample, unit in zip(samples, units, strict=True)]
        vocabularies = [F.pad(run.centres, (0, width - run.centres.shape[1])) for run in runs]
        reach = [self.softness * max(run.inertia / len(s), 1e-3) for run, s in zip(runs, samples, strict=True)]
        return [torch.stack(units), torch.stack(vocabularies), vocabularies[0].new_tensor(reach)]

    def _blocks(self, batch: Batch) -> Float[Tensor, "item block dim"]:
        """Each descriptor's histograms and then the mean lip shapes, padded to one width. A dropped block is zero."""
        scaling, soft, ordered, shape, *used = self.kept.tolist()
        parts, blocks = self.parts if ordered else 1, []
        for name, unit, words, reach in zip(self.descriptors, self.units, self.vocabularies, self.reach, strict=True):
            frames = self._dynamic(name, scaling, batch)
            distances = squared_distances(frames.values / unit, words[:, : frames.values.shape[1]])
            shares = (-distances / reach).softmax(1) if soft else F.one_hot(distances.argmin(1), len(words)).float()
            blocks.append((part_means(frames.with_values(shares), parts).flatten(1) + 1e-6).sqrt())
        blocks.append(part_means(batch["lips"], parts).flatten(1))
        width = max(block.shape[1] for block in blocks)
        return torch.stack(
            [F.pad(b, (0, width - b.shape[1])) * on for b, on in zip(blocks, [*used, shape], strict=True)], 1
        )

    def embed(self, batch: Batch) -> Float[Tensor, "item dim"]:
        return (self._blocks(batch) * self.weights[:, None]).flatten(1)

    @full_precision()
    def fit(self, batches: Iterable[Batch], targets: Targets, seed: int = 0) -> dict[str, Any]:
        words = {scaling: self._learn_words(batches, targets, seed, scaling) for scaling in (False, True)}
        tuning = self._tuning_clips(targets, seed)
        labels, folds, final, classes = targets.take(tuning)
        truth = smoothed(labels[folds >= 0], classes, len(labels))

        def adopt(kept: Tensor) -> Float[Tensor, " held_back"]:
            """Take these steps, with the best cost and width for them. Returns the held-back clips' losses."""
            self.kept, (self.units, self.vocabularies, self.reach) = kept, words[bool(kept[0])]
            blocks = rows_of(self._blocks, batches, targets, tuning)
            spread = blocks[final].var(0, correction=0).sum(1).sqrt()
            self.weights = (1 / spread).where(spread > 1e-4, 1)
            self.weights[-1] /= 2  # a shape also tells of the face
            points = (blocks * self.weights[:, None]).flatten(1)[None]
            costs, gammas = self._grid(points[:, final])
            margins = self.svm.search(points, labels, folds, costs, gammas, margins=True)[0]
            losses = cross_entropy(margins * best_scale(margins, truth)[:, None, None], truth)
            best = losses.mean(1).argmin()
            self.cost, self.gamma = costs[best], gammas[0, best]
            return losses[best]

        names = [*_STEPS, *self.descriptors]
        kept = torch.ones(len(names), dtype=torch.bool, device=self.device)
        losses = adopt(kept)
        for index in range(len(names)):
            fewer = kept.index_fill(0, labels.new_tensor(index), False)
            if fewer[len(_STEPS) :].any():
                gains = losses - adopt(fewer)
                if gains.mean() > 2 * gains.std(correction=0) / len(gains) ** 0.5:
                    kept, losses = fewer, losses - gains
        adopt(kept)
        self.solve(batches, targets, seed)
        chosen = {"kept": [name for name, on in zip(names, kept.tolist(), strict=True) if on]}
        return chosen | {"words": self.vocabularies.shape[1], "cost": float(self.cost), "gamma": float(self.gamma)}
