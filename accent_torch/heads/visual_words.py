"""The visual paper's head: a bag of dynamic visual words, and an RBF support vector machine."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, Literal

from jaxtyping import Float
from torch import Tensor
from torch.distributions import constraints

from accent_torch.errors import InputError
from accent_torch.estimators.kmeans import kmeans, nearest
from accent_torch.estimators.pca import PCA
from accent_torch.heads.base import Targets
from accent_torch.heads.histogram_svm import HistogramSVM, rows_of
from accent_torch.ops import scores
from accent_torch.ops.precision import full_precision
from accent_torch.ops.sequences import histograms, stack_neighbours, subtract_mean
from accent_torch.ragged import Batch, Ragged


class VisualWords(HistogramSVM):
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

    tunable: ClassVar[Mapping[str, Any]] = {"cost": constraints.positive, "gamma": constraints.positive}
    paper = "visual"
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
        super().__init__(costs, widths, sample_mb, max_clips, "vocabulary")
        if not sizes or min(*sizes, starts, radius + 1) <= 0:
            raise InputError("VisualWords needs at least one size, and positive numbers throughout.")
        self.descriptor, self.radius, self.sizes, self.starts = descriptor, radius, sorted(sizes), starts
        self.pca = PCA(0.95) if descriptor == "pca" else None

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

    def embed(self, batch: Batch) -> Float[Tensor, "item word"]:
        return self._histograms(batch, [self.vocabulary])[:, 0]

    @full_precision()
    def fit(self, batches: Iterable[Batch], targets: Targets, seed: int = 0) -> dict[str, Any]:
        if self.pca is not None:
            self.pca.fit(self._sample(self._frames, batches, targets, seed))
        frames = self._sample(self._dynamic, batches, targets, seed)
        sizes = [size for size in self.sizes if size <= len(frames)]
        if not sizes:
            raise InputError(f"The training clips have {len(frames)} frames, too few for {self.sizes[0]} visual words.")
        vocabularies = [run.centres for run in kmeans(frames, sizes, self.starts, seed)]

        tuning = self._tuning_clips(targets, seed)
        views = rows_of(lambda batch: self._histograms(batch, vocabularies), batches, targets, tuning).transpose(0, 1)
        labels, folds, final, classes = targets.take(tuning)
        costs, gammas = self._grid(views[:, final])
        predicted = self.svm.search(views, labels, folds, costs, gammas).argmax(-1)
        mean_f1 = scores.f1(scores.confusion(labels[folds >= 0], predicted, classes)).nanmean(-1)
        view, setting = divmod(int(mean_f1.argmax()), len(costs))  # ties go to the first, and so the fewest words
        self.vocabulary, self.cost, self.gamma = vocabularies[view], costs[setting], gammas[view, setting]
        self.solve(batches, targets, seed)
        return {
            "words": sizes[view],
            "cost": float(self.cost),
            "gamma": float(self.gamma),
            "descriptor_dimensions": frames.shape[1] // (2 * self.radius + 1),
            "validation_mean_f1": dict(zip(map(str, sizes), mean_f1.amax(1).tolist(), strict=True)),
        }
