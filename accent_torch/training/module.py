"""The Lightning module that drives a classifier."""

import os
from typing import Any, cast

import torch
from lightning.pytorch import LightningModule
from torch import nn

from accent_torch.classifier import Classifier, Extracted
from accent_torch.errors import InputError
from accent_torch.evaluation.results import Prediction, summarise
from accent_torch.evaluation.splits import duplicate_problems, refuse
from accent_torch.frontends import FrontEnd
from accent_torch.heads import Head
from accent_torch.training.corpus import Corpus, gather
from accent_torch.training.progress import progress


def global_seed() -> int:
    return int(os.environ.get("PL_GLOBAL_SEED", 0))


class AccentModule(LightningModule):
    """A recipe. Commands that take a checkpoint use the recipe in it.

    Args:
        frontend: Turns media into features.
        head: Is fitted on the features and gives class scores.
    """

    extracted: Extracted

    def __init__(self, frontend: FrontEnd | None = None, head: Head | None = None) -> None:
        super().__init__()
        self.recipe = None if frontend is None or head is None else Classifier(frontend, head)
        self.anchor = nn.Parameter(torch.zeros(()))  # DDP refuses a module that has nothing to train
        self.choices: dict[int, dict[str, Any]] = {}  # what the head chose, by fold
        self._predictions: dict[int, Prediction] = {}

    @property
    def classifier(self) -> Classifier:
        if self.recipe is None:
            raise InputError("Give a recipe, such as --config phonetic. `accent-torch --help` lists them.")
        return self.recipe

    @property
    def corpus(self) -> Corpus:
        return cast(Corpus, cast(Any, self.trainer).datamodule)

    def setup(self, stage: str) -> None:
        """Extract the features and, for `fit`, solve the head: the papers' methods have no epochs."""
        self.choices, self._predictions = {}, {}
        classifier = self.classifier.to(self.trainer.strategy.root_device)  # Lightning moves it only after setup
        learns = stage == "fit" or bool(self.corpus.folds and self.corpus.folds[0].training)
        if stage == "fit":
            classifier.frontend.prepare(self.corpus.rows)
        self.extracted = self.corpus.extract(classifier, self.trainer)
        if learns:
            usable = self.extracted.take(self.extracted.succeeded())
            if not usable.rows:
                raise InputError(summarise("Read", zip(*self.extracted[:2], strict=True)))
            refuse(duplicate_problems(usable.rows, usable.results))
        if stage == "fit":
            with progress(self.trainer, "Fitting", 1) as advance:
                self.choices[0] = classifier.fit(self.extracted, global_seed())
                advance()

    def _step(self, number: int) -> None:
        """Score one fold, after fitting on its training rows if it has any."""
        if number < 0:
            return
        training, scored = self.corpus.folds[number]
        if training is not None:
            self.choices[number] = self.classifier.fit(self.extracted.take(training), global_seed())
        self._predictions.update(zip(scored, self.classifier.score(self.extracted.take(scored)), strict=True))

    training_step = validation_step = test_step = predict_step = _step

    def configure_optimizers(self) -> None:
        """Heads are solved, so there is no optimiser."""

    def collect(self) -> list[Prediction]:
        """All ranks' predictions in the order of the rows. It also brings their `choices` together."""
        shares = gather((self._predictions, self.choices))
        self.choices = dict(sorted(choice for _, choices in shares for choice in choices.items()))
        return [prediction for _, prediction in sorted(pair for share, _ in shares for pair in share.items())]
