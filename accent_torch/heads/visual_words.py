"""The visual paper's head: a bag of dynamic visual words, and an RBF support vector machine."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from accent_torch.data.features import Batch
from accent_torch.errors import InputError
from accent_torch.estimators.kmeans import kmeans, nearest
from accent_torch.estimators.pca import PCA
from accent_torch.estimators.sampling import Reservoir, balanced_sample
from accent_torch.estimators.svm import SVM
from accent_torch.heads.base import Head, Targets
from accent_torch.ops import scores
from accent_torch.ops.precision import full_precision
from accent_torch.ops.sequences import histograms, stack_neighbours, subtract_mean
from accent_torch.ragged import Ragged

_TUNING_CLIPS = 1500


class VisualWords(Head):
    """Subtracts the clip's mean, stacks frames, quantises them, and classifies the histogram of words.

    Args:
        descriptor: What describes each difference image.
        radius: Frames stacked on either side of each frame.
        sizes: The vocabulary sizes to choose from.
        starts: k-means runs for each size.
        costs: The soft-margin costs to choose from.
        widths: The kernel widths to choose from: gamma times the mean squared distance between training histograms.
        sample_mb: PCA and k-means see a random sample of the training frames if there are more than fit in this.
        max_clips: The SVM sees a sample, as even across classes as it can be, if there are more clips than this.
    """

    vocabulary: Tensor

    def __init__(
        self,
        descriptor: Literal["pca", "dct", "dwt", "lbp", "hog"] = "dct",
        radius: int = 2,
        sizes: Sequence[int] = (16, 32, 64, 128, 256),
        starts: int = 5,
        costs: Sequence[float] = (0.25, 1.0, 4.0, 16.0, 64.0, 256.0),
        widths: Sequence[float] = (0.0625, 0.125, 0.25, 0.5, 1.0, 2.0, 4.0),
        sample_mb: int = 128,
        max_clips: int = 10_000,
    ) -> None:
        super().__init__("vocabulary")
        if (
            not (sizes and costs and widths)
            or min(*sizes, *costs, *widths, starts, sample_mb, max_clips, radius + 1) <= 0
        ):
            raise InputError("VisualWords needs at least one size, cost and width, and positive numbers throughout.")
        self.descriptor, self.radius, self.starts = descriptor, radius, starts
        self.sizes, self.costs, self.widths = sorted(sizes), sorted(costs), sorted(widths)
        self.sample_mb, self.max_clips = sample_mb, max_clips
        self.pca = PCA(0.95) if descriptor == "pca" else None
        self.svm = SVM(balanced=True)

    @property
    def columns(self) -> list[str]:
        return ["difference" if self.descriptor == "pca" else self.descriptor]

    def _frames(self, batch: Batch) -> Ragged:
        frames = batch[self.columns[0]]
        return frames.with_values(frames.values.flatten(1).float())

    def _dynamic(self, batch: Batch) -> Ragged:
        frames = self._frames(batch)
        if self.pca is not None:
            frames = frames.with_values(self.pca(frames.values))
        return stack_neighbours(subtract_mean(frames), self.radius)

    def _histograms(self, batch: Batch, vocabularies: Sequence[Tensor]) -> Float[Tensor, "item vocabulary word"]:
        frames = self._dynamic(batch)
        return histograms(frames.with_values(nearest(frames.values, vocabularies)), max(map(len, vocabularies)))

    @full_precision()
    def fit(self, batches: Iterable[Batch], targets: Targets, seed: int = 0) -> dict[str, Any]:
        def sample(stacked: bool) -> Tensor:
            reservoir = Reservoir(self.sample_mb << 20, seed)
            for batch, part in targets.alongside(batches):
                frames = self._dynamic(batch) if stacked else self._frames(batch)
                reservoir.add(frames.values[part.final[frames.owners]])
            return reservoir.rows()

        if self.pca is not None:
            self.pca.fit(sample(stacked=False))
        frames = sample(stacked=True)
        sizes = [size for size in self.sizes if size <= len(frames)]
        if not sizes:
            raise InputError(f"The training clips have {len(frames)} frames, too few for {self.sizes[0]} visual words.")
        vocabularies = [run.centres for run in kmeans(frames, sizes, self.starts, seed)]

        def some(among: Bool[Tensor, " item"], count: int) -> Tensor:
            return balanced_sample(targets.labels, among, count, seed)

        learning = some(targets.final, self.max_clips)
        tuning = some(targets.final, _TUNING_CLIPS) | some(~targets.final, _TUNING_CLIPS)
        used = learning | tuning
        parts = targets._replace(final=used).alongside(batches)
        views = torch.cat([self._histograms(batch, vocabularies)[part.final] for batch, part in parts]).transpose(0, 1)
        labels, folds, learning, tuning = targets.labels[used], targets.folds[used], learning[used], tuning[used]

        spread = 2 * views[:, learning].var(1, correction=0).sum(1, keepdim=True).clamp(min=1e-12)
        costs, widths = torch.cartesian_prod(views.new_tensor(self.costs), views.new_tensor(self.widths)).unbind(1)
        gammas = widths / spread
        predicted = self.svm.search(views[:, tuning], labels[tuning], folds[tuning], costs, gammas).argmax(-1)
        mean_f1 = scores.f1(scores.confusion(labels[tuning & (folds >= 0)], predicted, targets.classes)).nanmean(-1)
        # Ties go to the first: the smallest vocabulary, then the softest margin and the smoothest kernel.
        view, setting = divmod(int(mean_f1.argmax()), len(costs))
        self.vocabulary = vocabularies[view]
        cost, gamma = float(costs[setting]), float(gammas[view, setting])
        self.svm.fit(views[view, learning, : sizes[view]], labels[learning], cost, gamma)
        return {
            "words": sizes[view],
            "cost": cost,
            "gamma": gamma,
            "descriptor_dimensions": frames.shape[1] // (2 * self.radius + 1),
            "validation_mean_f1": dict(zip(map(str, sizes), mean_f1.amax(1).tolist(), strict=True)),
        }

    @full_precision()
    def forward(self, batch: Batch) -> Float[Tensor, "item class"]:
        return self.svm(self._histograms(batch, [self.vocabulary])[:, 0])
