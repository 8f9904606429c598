"""The loss that fine-tuning follows: solve a head on some speakers, and score others."""

from copy import deepcopy

import torch
from torch import Tensor, nn
from torch.distributions import constraints, transform_to

from accent_torch.classifier import Classifier
from accent_torch.data.store import digest_of
from accent_torch.errors import InputError
from accent_torch.estimators.calibration import Calibration, cross_entropy, smoothed
from accent_torch.estimators.sampling import balanced_sample
from accent_torch.evaluation.splits import deal
from accent_torch.heads import Head, Targets
from accent_torch.workspace import Extracted

_ITEMS = 500  # the most that an episode solves on, and the most that it scores
_VALIDATION_ITEMS = 2000


class Episodes(nn.Module):
    """A solved classifier's knobs as parameters. The validation speakers take no part in any training episode."""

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
        for name, limits in head.knobs.items():
            value = getattr(head, name)
            inside = value.clamp(1e-3, 1 - 1e-3) if limits is constraints.unit_interval else value
            self.free[name] = transform_to(limits).inv(inside).clone()

    def identity(self) -> str:
        return digest_of([self._models[1].describe(), self.usable.results, self.targets.labels.tolist(), self.seed])

    def _turn(self, head: Head) -> Head:
        for name, limits in head.knobs.items():
            setattr(head, name, transform_to(limits)(self.free[name]).clone())
        return head

    def _dealt(self, step: int, hands: int) -> Targets:
        """The training speakers in new folds."""
        training = self.targets.without(self.validation)
        folds = training.folds.new_tensor(deal(self.usable.rows, hands, self.seed + 1 + step))
        return training._replace(folds=folds.where(training.final, -1))

    def training_loss(self, step: int, episode: int, episodes: int) -> Tensor:
        targets = self._dealt(step, episodes)
        spare = targets.spare_folds()
        if episode not in spare:
            return self.targets.labels.new_zeros((), dtype=torch.float64)
        return self._loss(targets, episode, _ITEMS, step) / len(spare)

    @torch.no_grad()
    def validation_loss(self) -> Tensor:
        return self._loss(self.targets, self.validation, _VALIDATION_ITEMS, self.seed)

    def _loss(self, targets: Targets, fold: int, count: int, seed: int) -> Tensor:
        """Cross-entropy at the best calibration, so that merely rescaling the scores gains nothing."""
        classifier, head = self._models[0], self._turn(self._models[1])
        solved, scored = (
            balanced_sample(targets.labels, among, count, seed).nonzero()[:, 0]
            for among in (targets.without(fold).final, targets.folds == fold)
        )
        lesson = targets.take(solved)._replace(folds=torch.full_like(solved, -1))
        head.solve(classifier.batches(self.usable.take(solved.tolist())), lesson, seed)
        pairs = [(head.evidence(b), head.amounts(b)) for b in classifier.batches(self.usable.take(scored.tolist()))]
        scores, amounts = map(torch.cat, zip(*pairs, strict=True))
        scores, labels = head.mean_evidence(scores, amounts), targets.labels[scored]
        truth = smoothed(labels, targets.classes, len(labels)) / labels.bincount()[labels, None]
        return cross_entropy(Calibration().fit(scores, amounts, truth)(scores, amounts), truth).sum() / truth.sum()

    @torch.no_grad()
    def adopt(self) -> None:
        """Solve the classifier with these knobs. Only the validation speakers are then fit to calibrate it."""
        classifier = self._models[0]
        self._turn(classifier.head).solve(classifier.batches(self.corpus), self.targets, self.seed)
        classifier.calibrate(self.corpus, self.targets, [self.validation], self.seed)
