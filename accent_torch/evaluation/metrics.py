"""The papers' measures of a set of predictions."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from accent_torch.evaluation.results import Prediction
from accent_torch.ops import scores

HEADLINE = {"uar": "UAR", "mean_f1": "mean F1", "accuracy": "accuracy"}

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


def measure(predictions: Sequence[Prediction], classes: Sequence[str]) -> dict[str, Any]:
    """Failed rows are counted, and left out of the scores. A score that is undefined is None."""
    numbers = {label: number for number, label in enumerate(classes)}
    pairs = [(numbers[p.row.label], numbers[p.predicted]) for p in predictions if p.predicted is not None]
    labels, predicted = torch.tensor(pairs, dtype=torch.long, device="cpu").view(-1, 2).unbind(1)
    matrix = scores.confusion(labels, predicted, len(classes))
    recall, f1 = scores.recall(matrix), scores.f1(matrix)

    def number(value: torch.Tensor) -> float | None:
        return None if value.isnan() else value.item()

    return {
        "uar": number(recall.nanmean()),
        "accuracy": number(matrix.trace() / matrix.sum()),
        "mean_f1": number(f1.nanmean()),
        "ece": calibration_error(reliability(predictions)),
        "scored": len(pairs),
        "failed": len(predictions) - len(pairs),
        "classes": list(classes),
        "f1": dict(zip(classes, map(number, f1), strict=True)),
        "recall": dict(zip(classes, map(number, recall), strict=True)),
        "confusion": matrix.long().tolist(),
        "failures": dict(Counter(p.failure.reason for p in predictions if p.failure)),
    }
