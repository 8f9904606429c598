"""The papers' measures of a set of predictions."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from accent_torch.evaluation.intervals import Estimate, resample, speaker_of
from accent_torch.model.predictions import Prediction
from accent_torch.ops import scores

HEADLINE = {"uar": "UAR", "mean_f1": "mean F1", "accuracy": "accuracy"}

SURE = 0.9
_BINS = 10


class Bin(NamedTuple):
    """The decisions whose top probability is above `low` and at most `high`."""

    low: float
    high: float
    decisions: int
    confidence: float
    accuracy: float


def reliability(predictions: Sequence[Prediction]) -> list[Bin]:
    """Those of ten bins of equal width that hold a decision."""
    scored = [p for p in predictions if p.predicted is not None]
    confidence = np.array([max(p.probabilities.values()) for p in scored])
    right = np.array([p.predicted == p.row.label for p in scored])
    bins = np.searchsorted(np.arange(1, _BINS) / _BINS, confidence)
    members = {number: bins == number for number in np.unique(bins).tolist()}
    return [
        Bin(n / _BINS, (n + 1) / _BINS, int(among.sum()), float(confidence[among].mean()), float(right[among].mean()))
        for n, among in members.items()
    ]


def calibration_error(bins: Sequence[Bin]) -> float | None:
    """The expected calibration error of the top label."""
    total = sum(b.decisions for b in bins)
    return sum(b.decisions * abs(b.confidence - b.accuracy) for b in bins) / total if total else None


def _scores(matrices: torch.Tensor) -> NDArray[np.float64]:
    """From (draw, class, class) confusion matrices to the `HEADLINE` scores, then each class's recall, then its F1."""
    recall, f1 = scores.recall(matrices), scores.f1(matrices)
    accuracy = matrices.diagonal(0, 1, 2).sum(1) / matrices.sum((1, 2))
    f1 = f1.where(~recall.isnan(), torch.nan)  # a class that does not occur has none
    return torch.column_stack([recall.nanmean(1), f1.nanmean(1), accuracy, recall, f1]).numpy()


class Scores(NamedTuple):
    uar: Estimate
    mean_f1: Estimate
    accuracy: Estimate
    recall: dict[str, Estimate]
    f1: dict[str, Estimate]
    confusion: list[list[int]]

    @property
    def chance(self) -> float:
        """The UAR of guessing among the classes that occur."""
        return 1 / max(1, sum(recall.value is not None for recall in self.recall.values()))


def score(predictions: Iterable[Prediction], classes: Sequence[str]) -> Scores:
    """Failed rows are left out. If that leaves out a whole class, the scores over all classes are undefined."""
    predictions = list(predictions)
    numbers, size = {label: number for number, label in enumerate(classes)}, len(classes)
    decisions = ((p.row, p.predicted) for p in predictions)
    counts = Counter((speaker_of(row), numbers[row.label], numbers[said]) for row, said in decisions if said)
    cells = torch.tensor([label * size + said for _, label, said in counts], dtype=torch.long, device="cpu")
    draws = resample([speaker for speaker, _, _ in counts], [label for _, label, _ in counts])

    def matrices(weights: NDArray[np.float64]) -> torch.Tensor:
        weighted = torch.from_numpy(weights * list(counts.values()))
        return weighted.new_zeros(len(weights), size * size).index_add_(1, cells, weighted).view(-1, size, size)

    observed = matrices(np.ones((1, len(counts))))
    table = np.concatenate([_scores(observed), *(_scores(matrices(weights)) for weights in draws)])
    uar, mean_f1, accuracy, *rest = (Estimate.of(column[0], column[1:]) for column in table.T)
    recall, f1 = (dict(zip(classes, part, strict=True)) for part in (rest[:size], rest[size:]))
    if any(recall[label].value is None for label in {p.row.label for p in predictions}):
        uar = mean_f1 = accuracy = Estimate(None)
    return Scores(uar, mean_f1, accuracy, recall, f1, observed[0].long().tolist())


def measure(
    predictions: Sequence[Prediction],
    classes: Sequence[str],
    unscored: Sequence[Prediction] = (),
    found: Scores | None = None,
) -> dict[str, Any]:
    """What metrics.json holds. Failed rows, the `unscored` ones too, are counted. What is undefined is None.

    `found` spares it the `score` of the predictions whose labels are among the classes.
    """
    failed = {p.id: p.failure for p in (*predictions, *unscored) if p.failure}
    known = [p for p in predictions if p.row.label in classes]
    found = found or score(known, classes)
    scored = sum(map(sum, found.confusion))
    return {
        **{name: getattr(found, name).value for name in HEADLINE},
        "ece": calibration_error(reliability(known)),
        "intervals": {name: list(getattr(found, name)[1:]) for name in HEADLINE},
        "scored": scored,
        "failed": len(failed),
        "classes": list(classes),
        "f1": {label: estimate.value for label, estimate in found.f1.items()},
        "recall": {label: estimate.value for label, estimate in found.recall.items()},
        "confusion": found.confusion,
        "other_labels": {label: own._asdict() for label, own in other_labels(predictions, classes).items()},
        "failures": dict(Counter(failure.reason for failure in failed.values())),
        "failed_rows": {name: str(failure) for name, failure in failed.items()},
        "notes": {p.id: p.note for p in (*predictions, *unscored) if p.note},
    }


def missing_classes(predictions: Sequence[Prediction], classes: Sequence[str]) -> list[str]:
    """Warnings about the classes that the scores say nothing about."""
    listed, scored = (
        {p.row.label for p in predictions if not (only_scored and p.failure)} for only_scored in (False, True)
    )
    found = []
    if lost := sorted(listed - scored):
        found.append(f"Every recording of {', '.join(lost)} failed, so there is no score for the whole task.")
    if absent := sorted(set(classes) - listed):
        found.append(
            f"The scores cover only {len(listed)} of the model's {len(classes)} classes: "
            f"there is no recording of {', '.join(absent)}."
        )
    return found


class OtherLabel(NamedTuple):
    """What the model made of a label that it lacks, where every answer is wrong."""

    recordings: int
    answered: int
    sure: int  # with a probability of `SURE` or more
    most_often: str | None


def other_labels(predictions: Iterable[Prediction], classes: Sequence[str]) -> dict[str, OtherLabel]:
    groups: dict[str, list[Prediction]] = defaultdict(list)
    for prediction in (p for p in predictions if p.row.label not in classes):
        groups[prediction.row.label].append(prediction)
    found = {}
    for label, own in sorted(groups.items()):
        answers = Counter(p.predicted for p in own if p.predicted)
        sure = sum(max(p.probabilities.values(), default=0) >= SURE for p in own)
        found[label] = OtherLabel(len(own), answers.total(), sure, max(answers, key=answers.__getitem__, default=None))
    return found
