"""Two classifiers, for sound and for lips, with one decision."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from accent_torch.data.manifest import Row
from accent_torch.errors import Failure
from accent_torch.estimators.calibration import best_weights, smoothed
from accent_torch.extraction.workspace import Extracted, Workspace
from accent_torch.model.base import Model, Outcome
from accent_torch.model.classifier import Classifier


class Fusion(Model):
    """A weighted sum of the streams' log probabilities. A recording that lacks one is scored by the other."""

    weights: Tensor

    def __init__(self, sound: Classifier, lips: Classifier) -> None:
        super().__init__("weights")
        self.sound, self.lips = sound, lips

    @property
    def streams(self) -> list[Classifier]:
        return [self.sound, self.lips]

    def extract(self, workspace: Workspace, rows: Sequence[Row], training: Iterable[int] | None = None) -> Extracted:
        training = None if training is None else list(training)
        sound, lips = (stream.extract(workspace, rows, training) for stream in self.streams)
        results = [_either(*pair) for pair in zip(sound.results, lips.results, strict=True)]
        return Extracted(sound.rows, results, sound.store, (sound, lips))

    def for_fitting(self, workspace: Workspace, corpus: Extracted, training: Iterable[int]) -> Extracted:
        training, pairs = list(training), zip(self.streams, corpus.streams, strict=True)
        return corpus._replace(parts=[stream.for_fitting(workspace, part, training) for stream, part in pairs])

    def fit(self, corpus: Extracted, seed: int = 0) -> dict[str, Any]:
        sound, lips = (stream.fit(part, seed) for stream, part in zip(self.streams, corpus.streams, strict=True))
        self.classes, self.speakers = self.sound.classes, sorted({*self.sound.speakers, *self.lips.speakers})
        return {"sound": sound, "lips": lips} | self.combine(corpus)

    def combine(self, corpus: Extracted) -> dict[str, Any]:
        both = sorted(self.sound.out_of_fold.keys() & self.lips.out_of_fold.keys())
        self.weights = self.sound.calibration.curve.new_ones(2)
        if both:
            scores = torch.stack([torch.stack([stream.out_of_fold[row] for row in both]) for stream in self.streams])
            labels = torch.tensor([self.classes.index(corpus.rows[row].label) for row in both], device=scores.device)
            self.weights = best_weights(scores, smoothed(labels, len(self.classes), len(both)))
        return {"weights": dict(zip(("sound", "lips"), self.weights.tolist(), strict=True))}

    def outcomes(
        self, corpus: Extracted, groups: Sequence[Sequence[int]] | None = None
    ) -> Iterator[tuple[Outcome, str]]:
        weights = self.weights.tolist()
        streams = (stream.outcomes(part, groups) for stream, part in zip(self.streams, corpus.streams, strict=True))
        for (sound, note), (lips, _) in zip(*streams, strict=True):
            if isinstance(sound, Failure):
                yield _either(sound, lips), f"decided by the lips alone; the sound failed with {sound}"
            elif isinstance(lips, Failure):
                yield sound, f"decided by the sound alone; the lips failed with {lips}"
            else:
                yield (weights[0] * sound + weights[1] * lips).log_softmax(0), note


def _either(sound: Any, lips: Any) -> Any:
    """The first that is not a failure, or else the reasons of both."""
    if not isinstance(sound, Failure):
        return sound
    if not isinstance(lips, Failure) or lips == sound:
        return lips
    return Failure(f"{sound.reason}, and {lips.reason}", "; ".join(filter(None, [sound.detail, lips.detail])))
