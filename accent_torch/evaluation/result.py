"""What `accent_torch.evaluate` returns."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from accent_torch.formats.files import as_json
from accent_torch.model.predictions import Prediction


class Evaluation(Mapping[str, Any]):
    """Each entry of metrics.json, as `result.uar` or `result["uar"]`, and the scored rows' `predictions`."""

    def __init__(self, metrics: Mapping[str, Any], predictions: Sequence[Prediction]) -> None:
        self.metrics: dict[str, Any] = json.loads(as_json(metrics))
        self.predictions = list(predictions)

    def __getitem__(self, name: str) -> Any:
        return self.metrics[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.metrics)

    def __len__(self) -> int:
        return len(self.metrics)

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("metrics", ()):
            raise AttributeError(f'An evaluation has no "{name}".')
        return self.metrics[name]

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self.metrics]

    def __repr__(self) -> str:
        shown = ("protocol", "uar", "mean_f1", "accuracy", "scored", "failed")
        return f"Evaluation({', '.join(f'{name}={self[name]!r}' for name in shown)})"
