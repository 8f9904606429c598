"""The Lightning module that drives a classifier."""

import os
from collections.abc import Callable
from typing import Any, cast

import torch
from lightning.pytorch import LightningModule
from torch import nn

from accent_torch.classifier import Model
from accent_torch.errors import InputError
from accent_torch.evaluation.results import Prediction, summarise
from accent_torch.evaluation.splits import duplicate_problems, refuse
from accent_torch.frontends import Aligner, FrontEnd
from accent_torch.fusion import assemble
from accent_torch.heads import Head
from accent_torch.training.corpus import Corpus, gather
from accent_torch.training.tuning import FineTuning, fold_trainer, refuse_if_untunable
from accent_torch.workspace import Extracted, Workspace

_MAX_ALIGNERS = 5


def global_seed() -> int:
    return int(os.environ.get("PL_GLOBAL_SEED", 0))


class AccentModule(LightningModule):
    """A recipe. Commands that take a checkpoint use the recipe in it.

    Args:
        frontend: Turns media into features.
        head: Is fitted on the features and gives class scores.
        aligner: Finds the phones of rows that have no alignment.
        lips_frontend: With `lips_head`, a second recipe to fuse with the first.
        lips_head: The second recipe's head.
        learning_rate: Of fine-tuning, which takes place if --trainer.max_epochs is above 0.
    """

    def __init__(
        self,
        frontend: FrontEnd | None = None,
        head: Head | None = None,
        aligner: Aligner | None = None,
        lips_frontend: FrontEnd | None = None,
        lips_head: Head | None = None,
        learning_rate: float = 0.05,
    ) -> None:
        super().__init__()
        self.aligner = aligner or Aligner()
        self.recipe: Model | None = None
        if learning_rate <= 0:
            raise InputError("learning_rate must be positive.")
        if frontend is not None and head is not None:
            self.recipe = assemble(frontend, head, self.aligner, lips_frontend, lips_head)
        self.learning_rate = learning_rate
        self.anchor = nn.Parameter(torch.zeros(()))  # DDP refuses a module that has nothing to train
        # What `setup` runs. Fold k works on its result k, counting round.
        self.prepare: Callable[[Workspace], list[Extracted]] = lambda space: [
            self.classifier.extract(space, self.corpus.rows)
        ]
        self.extracted: list[Extracted] = []
        self.choices: dict[int, dict[str, Any]] = {}  # what the head chose, by fold
        # Is given each fold's training rows, if any, and its scored rows, while the classifier is that fold's.
        self.observe: Callable[[Extracted | None, Extracted], Any] = lambda training, scored: None
        self.observations: dict[int, Any] = {}
        self._predictions: dict[int, Prediction] = {}

    @property
    def classifier(self) -> Model:
        if self.recipe is None:
            raise InputError("Give a recipe, such as --config phonetic. `accent-torch --help` lists them.")
        return self.recipe

    @property
    def corpus(self) -> Corpus:
        return cast(Corpus, cast(Any, self.trainer).datamodule)

    def setup(self, stage: str) -> None:
        """Extract the features and, for `fit`, solve the head. Any epochs come afterwards, in `FineTuning`."""
        self.choices, self.observations, self._predictions = {}, {}, {}
        self.to(self.trainer.strategy.root_device)  # Lightning does so only after setup
        workspace = self.corpus.workspace(self.trainer)
        self.extracted = self.prepare(workspace)
        if stage == "fit":
            with workspace.progress("Fitting", 1) as advance:
                self.choices[0] = self.classifier.fit(self.extracted[0], global_seed())
                advance()
            self.classifier.complete(workspace, self.extracted[0])

    def prepare_to_learn(self, workspace: Workspace) -> list[Extracted]:
        """Features for every fold. Automatic phones come from an aligner that has not heard the scored speakers.

        An aligner for each of many folds would take hours, so folds share one, which learns from the rows that none
        of them scores.
        """
        rows, folds, versions = self.corpus.rows, self.corpus.folds, []
        if folds and self.trainer.max_epochs:
            refuse_if_untunable(self.classifier)
        automatic = self.classifier.streams[0].frontend.phones_needed and not all(row.alignment for row in rows)
        count = min(len(folds), _MAX_ALIGNERS) if automatic and folds else 1
        for first in range(count):
            sharing = range(first, len(folds), count) if automatic else ()
            scored = {index for number in sharing for index in folds[number].scored}
            versions.append(self.classifier.extract(workspace, rows, (i for i in range(len(rows)) if i not in scored)))
        usable = versions[0].take(versions[0].keys())
        if not usable.rows:
            raise InputError(summarise("Read", versions[0].outcomes()))
        refuse(duplicate_problems(usable.rows, usable.contents()))
        return versions

    def fine_tuning(self, corpus: Extracted) -> FineTuning:
        return FineTuning(self.classifier, corpus, global_seed(), self.learning_rate)

    def _step(self, number: int) -> None:
        """Score one fold, after fitting on its training rows if it has any."""
        if number < 0:
            return
        training, scored = self.corpus.folds[number]
        extracted = self.extracted[number % len(self.extracted)]
        learnt, unseen = None if training is None else extracted.take(training), extracted.take(scored)
        if learnt is not None:
            self.choices[number] = self.classifier.fit(learnt, global_seed())
            if self.trainer.max_epochs:
                with torch.enable_grad():
                    self.choices[number] |= self.fine_tuning(learnt).run(fold_trainer(self.trainer))
        self._predictions.update(zip(scored, self.classifier.score(unseen), strict=True))
        self.observations[number] = self.observe(learnt, unseen)

    training_step = validation_step = test_step = predict_step = _step

    def configure_optimizers(self) -> None:
        """Heads are solved, so there is no optimiser."""

    def collect(self) -> list[Prediction]:
        """All ranks' predictions in the order of the rows. It also brings their choices and observations together."""

        def merged(own: dict[int, Any]) -> dict[int, Any]:
            return dict(sorted((pair for share in gather(own) for pair in share.items()), key=lambda pair: pair[0]))

        self.choices, self.observations = merged(self.choices), merged(self.observations)
        return list(merged(self._predictions).values())
