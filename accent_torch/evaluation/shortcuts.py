"""The check for shortcuts: what classifiers that never hear the pronunciation score on the same speakers."""

import random
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import count
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from accent_torch.data.manifest import Row
from accent_torch.data.splits import CrossValidation, Fold, deal
from accent_torch.errors import Failure
from accent_torch.estimators.lda import LDA, Moments
from accent_torch.evaluation.intervals import Estimate
from accent_torch.evaluation.metrics import score
from accent_torch.extraction.workspace import Extracted, Workspace
from accent_torch.frontends import FrontEnd
from accent_torch.media.batches import MediaBatch
from accent_torch.media.cues import read_cues
from accent_torch.media.decoder import Reader
from accent_torch.model.predictions import Prediction
from accent_torch.ragged import Batch
from accent_torch.store.digests import Digests

CUES = {"duration": "duration", "pauses": "the background noise in the pauses", "format": "the recording format"}
_RIDGE = 0.05  # of a feature's variance within classes, so that one which parts them clearly outweighs the others
_LEAST_VARIANCE = 0.01  # of its whole variance; without it, a feature that never varies within a class would be dropped
_MAX_PROPERTIES = 100
_MAX_ROWS = 2000  # they give a cue's UAR to a few points, and reading more would take longer than the evaluation
_NOT_SAMPLED = Failure("not sampled")


class Shortcut(NamedTuple):
    cue: str
    uar: Estimate
    model: Estimate  # on the same recordings
    chance: float
    recordings: int

    @property
    def above_chance(self) -> bool:
        return ((self.uar.value if self.uar.low is None else self.uar.low) or 0) > self.chance + 1e-9

    @property
    def near(self) -> bool:
        """Whether it has half of the model's lead over chance, or more."""
        lead, own = (self.model.value or 0) - self.chance, (self.uar.value or 0) - self.chance
        return self.above_chance and own >= lead / 2

    @property
    def warning(self) -> str:
        return (
            f"Possible shortcut: {CUES[self.cue]} alone gives a UAR of {self.uar.value:.1%}, against the model's "
            f"{self.model.value:.1%} (guessing gives {self.chance:.1%}). The classes differ in more than "
            "pronunciation, so the model's score may not hold on other recordings."
        )


class Check(NamedTuple):
    shortcuts: list[Shortcut]
    method: str  # what they were fitted on, or why there are none


class CueFeatures(FrontEnd):
    def __init__(self) -> None:
        super().__init__()

    def inputs(self, row: Row, digests: Digests) -> object:
        return None

    def columns(self, needed: Collection[str]) -> list[str]:
        return list(CUES)

    def reader(self) -> Reader:
        return read_cues

    def forward(
        self, batch: MediaBatch, states: Sequence[None], columns: Collection[str]
    ) -> tuple[Batch, Sequence[None]]:
        return {cue: batch.by_recording(cue) for cue in CUES}, states


def sampled(rows: Sequence[Row], seed: int, most: int = _MAX_ROWS) -> list[int]:
    """At most that many of each split, with the classes taking turns, and each class's speakers too."""
    order, turns = random.Random(seed).sample(range(len(rows)), len(rows)), defaultdict[object, Iterator[int]](count)
    order.sort(key=lambda at: next(turns[rows[at].split, rows[at].label, rows[at].speaker]))
    order.sort(key=lambda at: next(turns[rows[at].split, rows[at].label]))
    return sorted(at for at in order if next(turns[rows[at].split]) < most)


def extract_cues(workspace: Workspace, rows: Sequence[Row], seed: int = 0) -> Extracted:
    """Of a sample of the rows. They get a store within the store, so that they are not among the user's features."""
    own = replace(workspace, root=workspace.root / "shortcuts", spare=workspace.spare and workspace.spare / "shortcuts")
    chosen = sampled(rows, seed)
    cues = own.extract(CueFeatures(), [rows[at] for at in chosen], (), "Reading shortcuts")
    results = dict(zip(chosen, cues.results, strict=True))
    return Extracted(rows, [results.get(at, _NOT_SAMPLED) for at in range(len(rows))], cues.store)


def _matrix(cues: Extracted, cue: str) -> Tensor:
    """(row, feature), NaN for rows that failed or are not in the sample."""
    keys = cues.keys()
    arrays = cues.store.read(list(keys.values()), cue)
    if cue == "format":
        properties = [array.tobytes().decode().split("\n") for array in arrays]
        common = [name for name, _ in Counter(n for names in properties for n in names).most_common(_MAX_PROPERTIES)]
        arrays = [np.array([[name in names for name in common]]) for names in properties]
    matrix = np.full((len(cues.rows), arrays[0].shape[1]), np.nan)
    matrix[list(keys)] = np.concatenate(arrays)
    return torch.from_numpy(matrix)


def _classify(features: Tensor, labels: Tensor, folds: Iterable[Fold], classes: int) -> Iterator[tuple[int, int]]:
    """Each scored row that has the cue, with the class that a discriminant fitted on its fold's training rows says."""
    known = ~features.isnan().any(1)
    for fold in folds:
        training, scored = (part[known[part]] for part in map(labels.new_tensor, fold))
        if not len(training) or not len(scored):
            continue
        learnt = features[training]
        centre, spread = learnt.mean(0), learnt.std(0, correction=0)
        scale = (1 / spread).where(spread > 1e-6, 0)
        moments = Moments.of((learnt - centre) * scale, labels[training], torch.zeros_like(training), classes, 1)
        ridge = _RIDGE * len(training) * (moments.covariance()[0].diagonal() + _LEAST_VARIANCE).diag()
        posteriors = LDA().solve(replace(moments, scatter=moments.scatter + ridge))((features[scored] - centre) * scale)
        said = posteriors.masked_fill(moments.counts == 0, -torch.inf).argmax(1)
        yield from zip(scored.tolist(), said.tolist(), strict=True)


def check_shortcuts(cues: Extracted, folds: Sequence[Fold], predictions: Iterable[Prediction]) -> list[Shortcut]:
    """`folds` index the rows of `cues`. Each cue is scored on the rows that have it and that the model scored."""
    model = {p.id: p for p in predictions if not p.failure}
    classes = sorted({row.label for row in cues.rows}.union(*(p.probabilities for p in model.values())))
    labels = torch.tensor([classes.index(row.label) for row in cues.rows], device="cpu")
    shortcuts, model_on = [], cache(lambda ids: score((model[name] for name in ids), classes))
    for cue in CUES if cues.keys() else ():
        decisions = _classify(_matrix(cues, cue), labels, folds, len(classes))
        own = [Prediction(cues.rows[at], {classes[said]: 1.0}) for at, said in decisions if cues.rows[at].id in model]
        if len({p.row.label for p in own}) > 1:
            theirs = model_on(tuple(p.id for p in own))
            shortcuts.append(Shortcut(cue, score(own, classes).uar, theirs.uar, theirs.chance, len(own)))
    return shortcuts


def why_none(cues: Extracted) -> str:
    """The reason for a check that had folds and found nothing to score."""
    if cues.results and not cues.keys():
        return f"It could read no recording ({next(result for result in cues.results if result is not _NOT_SAMPLED)})."
    return "It needs scored recordings of two classes."


def folds_for_a_fitted_model(cues: Extracted, scored: int, seed: int) -> tuple[Sequence[Fold], str]:
    """A checkpoint does not hold its training data. The first `scored` rows are the scored ones; any others train."""
    rows, training = cues.rows[:scored], [index for index in cues.keys() if index >= scored]  # noqa: SIM118
    if {row.label for row in rows} <= {cues.rows[index].label for index in training}:
        return [Fold(training, range(scored))], f"Each was fitted on {len(training)} recordings of the train split."
    if not all(row.speaker for row in rows):
        return [], "It needs a train split or a speaker column, to be fitted on some speakers and scored on others."
    return CrossValidation(deal(rows, 5, seed)), (
        "The model's training data is not in this manifest, so each was cross-validated among the scored speakers, "
        "in five folds. That shows whether this corpus has a shortcut, and not whether the training data had it."
    )
