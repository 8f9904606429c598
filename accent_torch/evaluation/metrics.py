"""The papers' measures of a set of predictions."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from accent_torch.evaluation.results import Prediction
from accent_torch.ops import scores

HEADLINE = {"uar": "UAR", "mean_f1": "mean F1", "accuracy": "accuracy"}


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
        "scored": len(pairs),
        "failed": len(predictions) - len(pairs),
        "classes": list(classes),
        "f1": dict(zip(classes, map(number, f1), strict=True)),
        "recall": dict(zip(classes, map(number, recall), strict=True)),
        "confusion": matrix.long().tolist(),
        "failures": dict(Counter(p.failure.reason for p in predictions if p.failure)),
    }
