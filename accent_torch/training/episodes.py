"""The loss that fine-tuning follows: solve a head on some speakers, and score others."""

from collections.abc import Iterable
from copy import deepcopy
from typing import NamedTuple

import torch
from jaxtyping import Int
from torch import Tensor, nn
from torch.distributions import constraints, transform_to

from accent_torch.data.splits import deal
from accent_torch.errors import InputError
from accent_torch.estimators.calibration import Calibration, cross_entropy, smoothed
from accent_torch.estimators.sampling import balanced_sample
from accent_torch.extraction.workspace import Extracted
from accent_torch.heads import Head, Targets
from accent_torch.model.classifier import Classifier
from accent_torch.model.out_of_fold import HeldBack
from accent_torch.ops.precision import full_precision
from accent_torch.store.features import Batches
from accent_torch.store.shards import digest_of

_ITEMS = 500  # the most that an episode solves on, and the most that it scores
_VALIDATION_ITEMS = 2000


class Episode(NamedTuple):
    """The features and targets to solve a head on, and those of other speakers to score."""

    solved: Batches
    lesson: Targets
    scored: Batches
    labels: Int[Tensor, " item"]
    seed: int
    weight: float = 1.0


class Episodes(nn.Module):
    """A solved head's tunable buffers as parameters. The validation speakers take no part in a training episode."""

    def __init__(self, classifier: Classifier, corpus: Extracted, seed: int) -> None:
        super().__init__()
        head, self.seed = classifier.head, seed
        self.corpus, self.usable, self.targets = corpus, corpus.take(corpus.keys()), classifier.targets(corpus, seed)
        # In a tuple they stay out of the state dict, and on their device when a trainer moves this module.
        self._models = classifier, deepcopy(head)
        self.validation = next(iter(self.targets.spare_folds()), -1)
        if self.validation < 0 or not self._dealt(0, 4).spare_folds():
            raise InputError("Too few speakers to fine-tune. Add some, or leave out --trainer.max_epochs.")
        self.free = nn.ParameterDict()
        for name, limits in head.tunable.items():
            value = getattr(head, name)
            inside = value.clamp(1e-3, 1 - 1e-3) if limits is constraints.unit_interval else value
            self.free[name] = transform_to(limits).inv(inside).clone()

    def identity(self) -> str:
        return digest_of([self._models[1].describe(), self.usable.results, self.targets.labels.tolist(), self.seed])

    def _with_parameters(self, head: Head) -> Head:
        for name, limits in head.tunable.items():
            setattr(head, name, transform_to(limits)(self.free[name]).clone())
        return head

    def _dealt(self, step: int, hands: int) -> Targets:
        """The training speakers in new folds."""
        training = self.targets.without(self.validation)
        folds = training.folds.new_tensor(deal(self.usable.rows, hands, self.seed + 1 + step))
        return training._replace(folds=folds.where(training.final, -1))

    def for_training(self, step: int, numbers: Iterable[int], count: int) -> list[Episode]:
        """Some of the `count` episodes of a step."""
        spare = (targets := self._dealt(step, count)).spare_folds()
        return [self._episode(targets, n, _ITEMS, step)._replace(weight=1 / len(spare)) for n in numbers if n in spare]

    def for_validation(self) -> list[Episode]:
        return [self._episode(self.targets, self.validation, _VALIDATION_ITEMS, self.seed)]

    def _episode(self, targets: Targets, fold: int, count: int, seed: int) -> Episode:
        solved, scored = (
            balanced_sample(targets.labels, among, count, seed).nonzero()[:, 0]
            for among in (targets.without(fold).final, targets.folds == fold)
        )
        features = [self._models[0].batches(self.usable.take(items.tolist())) for items in (solved, scored)]
        lesson = targets.take(solved)._replace(folds=torch.full_like(solved, -1))
        return Episode(features[0], lesson, features[1], targets.labels[scored], seed)

    @full_precision()
    def forward(self, episode: Episode) -> Tensor:
        """Cross-entropy at the best calibration, so that merely rescaling the scores gains nothing."""
        head, labels = self._with_parameters(self._models[1]), episode.labels
        head.solve(episode.solved, episode.lesson, episode.seed)
        pairs = [(head.evidence(batch), head.amounts(batch)) for batch in episode.scored]
        scores, amounts = map(torch.cat, zip(*pairs, strict=True))
        scores = head.mean_evidence(scores, amounts)
        truth = smoothed(labels, episode.lesson.classes, len(labels)) / labels.bincount()[labels, None]
        logits = Calibration().fit(scores, amounts, truth)(scores, amounts)
        return episode.weight * cross_entropy(logits, truth).sum() / truth.sum()

    @torch.no_grad()
    def adopt(self) -> None:
        """Solve the classifier with these parameters. Only the validation speakers are then fit to calibrate it."""
        classifier = self._models[0]
        held = HeldBack(self._with_parameters(classifier.head), self.corpus, self.targets, self.seed)
        classifier.head.solve(*held.lesson(held.training), self.seed)
        classifier.calibrate(held, [self.validation])
