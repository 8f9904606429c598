"""Whether an encoder has learnt accents, and not the voices, the text or the microphones that it was trained on."""

from collections.abc import Mapping, Sequence
from copy import deepcopy

import torch
from torch import Tensor

from accent_torch.estimators.calibration import best_scale, cross_entropy, smoothed
from accent_torch.heads import Targets
from accent_torch.ops.precision import full_precision
from accent_torch.training.crops import Crop, Crops, Voices
from accent_torch.training.learner import Learner
from accent_torch.transfer import upload

_SOLVED, _SCORED = 1200, 600  # crops, at most
_BATCH = 24


class Validation:
    """A new head is solved on crops of the training speakers, and scores changed crops of other speakers and text."""

    def __init__(self, crops: Crops, training: Voices, held_back: Voices, labels: Mapping[int, int], seed: int) -> None:
        def draw(voices: Voices, most: int, ends: bool) -> Sequence[Crop]:
            enough = sum(crops.sizes[row] // crops.frames + 4 for own in voices for rows in own for row in rows)
            return crops.draw(voices, range(min(most, enough)), seed + 1, ends)

        self.crops, self.drawn = crops, (draw(training, _SOLVED, False), draw(held_back, _SCORED, True))
        self.labels, self.seed = [[labels[crop.row] for crop in own] for own in self.drawn], seed
        self._inputs: list[list[Tensor]] = []
        self._phones: list[Tensor] = []

    @torch.no_grad()
    @full_precision()
    def __call__(self, learner: Learner, share: float) -> tuple[float, float]:
        """The cross-entropy at the best scale, so that larger scores gain nothing; and the UAR. Classes count alike."""
        if not self._inputs:
            self._inputs = [[*map(learner.inputs, self.crops.batches(own, _BATCH))] for own in self.drawn]
            self._phones = [learner.phones(learner.frames(inputs, {})) for inputs in self._inputs[0]]
        head, weights, classes = deepcopy(learner.head), learner.weights(share), max(self.labels[0]) + 1
        solved, scored = ([learner.batch(learner.frames(part, weights).half()) for part in own] for own in self._inputs)
        for batch, phones in zip(solved, self._phones, strict=True):
            batch["phone"] = batch["frame"].with_values(phones)
        known, labels = (upload(own, head.device) for own in self.labels)
        if not all(batch[head.columns[0]].values.isfinite().all() for batch in solved):
            return torch.inf, 0.0
        head.refit(solved, Targets(known, 0 * known - 1, known >= 0, classes), self.seed)
        scores = torch.cat([head.mean_evidence(head.evidence(batch), head.amounts(batch)) for batch in scored])
        shares = 1 / labels.bincount()[labels] / len(labels.unique())
        truth = smoothed(labels, classes, len(labels)) * shares[:, None]
        loss = cross_entropy(scores * best_scale(scores, truth), truth).sum()
        return float(loss), float(shares[scores.argmax(1) == labels].sum())
