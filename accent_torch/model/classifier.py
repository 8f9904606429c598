"""A front end and a head together: fit on extracted rows, and score them."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from accent_torch.alignment import steps
from accent_torch.alignment.aligner import Aligner
from accent_torch.data.manifest import Row
from accent_torch.data.splits import tuning_folds
from accent_torch.errors import Failure, InputError
from accent_torch.estimators.calibration import Calibration, smoothed
from accent_torch.extraction.workspace import Extracted, Workspace
from accent_torch.frontends import FrontEnd
from accent_torch.heads import Head, Targets
from accent_torch.model.base import Model, Outcome
from accent_torch.model.out_of_fold import score_out_of_fold
from accent_torch.ops.memory import within_memory
from accent_torch.store.features import Batches
from accent_torch.store.shards import digest_of
from accent_torch.transfer import upload

_CALIBRATION_ITEMS = 1000
_NOT_A_NUMBER = Failure("no score", "its features are out of range; is the recording damaged?")


class Classifier(Model):
    shortest: Tensor  # the amount of speech that all but a twentieth of the training recordings reach
    learnt: Tensor  # the packed fingerprints of the training recordings
    tuned_on: Tensor  # and those of the validation split

    def __init__(self, frontend: FrontEnd, head: Head, aligner: Aligner | None = None) -> None:
        super().__init__("shortest", "learnt", "tuned_on")
        frontend.columns(head.fitting_columns)  # refuses a pair that does not go together
        self.frontend, self.head, self.aligner = frontend, head, aligner or Aligner()
        self.calibration = Calibration()
        self.out_of_fold: dict[int, Tensor] = {}  # training rows' log probabilities from heads solved without them

    @property
    def streams(self) -> list["Classifier"]:
        return [self]

    def extract(self, workspace: Workspace, rows: Sequence[Row], training: Iterable[int] | None = None) -> Extracted:
        needed = self.frontend.phones_needed
        bare = not all(row.alignment for row in rows)
        if bare and (needed == "always" or (needed and training is not None)):
            if self.aligner.fitted or training is not None:
                rows = steps.transcribe(workspace, self.aligner, rows)
            if training is not None:
                self.train_aligner(workspace, [rows[index] for index in training])
            rows = steps.with_phones(workspace, self.aligner, rows, required=needed == "always")
        columns = self.head.columns if training is None else self.head.fitting_columns
        return workspace.extract(self.frontend, rows, columns)

    def train_aligner(self, workspace: Workspace, rows: Sequence[Row]) -> None:
        steps.train_aligner(workspace, self.aligner, [row for row in rows if row.split != "validation"])

    def batches(self, corpus: Extracted, fitting: bool = False) -> Batches:
        columns = self.head.fitting_columns if fitting else self.head.columns
        return Batches(corpus.store, list(corpus.keys().values()), columns, self.head.device)

    def targets(self, corpus: Extracted, seed: int) -> Targets:
        """Of the rows that have not failed."""
        rows, numbers = corpus.take(corpus.keys()).rows, {label: number for number, label in enumerate(self.classes)}
        columns = (
            [numbers[row.label] for row in rows],
            tuning_folds(rows, seed),
            [row.split != "validation" for row in rows],
        )
        labels, folds, final = (upload(column, self.head.device) for column in columns)
        return Targets(labels, folds, final, len(self.classes))

    @within_memory
    @torch.no_grad()
    def fit(self, corpus: Extracted, seed: int = 0) -> dict[str, Any]:
        self.classes = sorted({row.label for row in corpus.rows})
        rows = corpus.take(corpus.keys()).rows
        if missing := set(self.classes) - {row.label for row in rows if row.split != "validation"}:
            label = min(missing)
            failures = [r for row, r in corpus.outcomes() if row.label == label and isinstance(r, Failure)]
            cause = f" The first failed with: {failures[0]}" if failures else ""
            raise InputError(f'No training recording of the class "{label}" could be used.{cause}')
        self.speakers = sorted({digest_of(speaker.casefold()) for speaker in {row.speaker for row in rows}})
        targets, batches = self.targets(corpus, seed), self.batches(corpus, fitting=True)
        chosen = self.head.fit(batches, targets, seed)
        self.shortest = (
            torch.cat([self.head.amounts(batch) for batch in self.batches(corpus)]).double().quantile(0.05)[None]
        )
        self.calibrate(corpus, targets, targets.spare_folds(), seed)
        return chosen

    @torch.no_grad()
    def calibrate(self, corpus: Extracted, targets: Targets, folds: Sequence[int], seed: int) -> None:
        """Fit the probabilities on these folds, each scored by the head as solved without it."""
        batches, indices, folds_of = self.batches(corpus), list(corpus.keys()), targets.folds.tolist()
        scorers = {fold: self.head.without_fold(fold, batches, targets, seed) for fold in folds}
        # Going by a hash of the id, the streams of a fused model take the same rows.
        held = [item for item, fold in enumerate(folds_of) if fold in scorers]
        held.sort(key=lambda item: digest_of(corpus.rows[indices[item]].id))
        # The classes take turns, so that a small one is not left out.
        turns: dict[str, Iterator[int]] = defaultdict(itertools.count)
        turn = {item: next(turns[corpus.rows[indices[item]].label]) for item in held}
        held = sorted(sorted(held, key=turn.__getitem__)[:_CALIBRATION_ITEMS])
        own, rows = targets.take(targets.labels.new_tensor(held)), [indices[item] for item in held]
        cases = score_out_of_fold(self.head, scorers, self.batches(corpus.take(rows)), own, seed)
        if self.head.summed and held:
            voices: dict[tuple[str, str], int] = {}
            groups = [voices.setdefault((row.speaker, row.label), len(voices)) for row in corpus.take(rows).rows]
            cases = cases.with_joined(own.labels.new_tensor(groups))
        items, whole, scores, amounts = cases
        # Whole recordings count for half, and the classes count alike, as they do in the priors.
        cells = 2 * own.labels[items] + whole
        weights = 1 / cells.bincount()[cells]
        # Real errors rule out certainty by themselves, so the imagined one fades as they appear.
        errors = int((scores[whole].argmax(1) != own.labels[items[whole]]).sum())
        truth = smoothed(own.labels[items], targets.classes, len(held) * (1 + errors))
        # A class with no speaker to hold back counts as guessed, or the others alone would make it look sure.
        unchecked = 1 - len(turns) / targets.classes
        truth = ((1 - unchecked) * truth + unchecked / targets.classes) * weights[:, None]
        self.calibration.fit(self.head.mean_evidence(scores, amounts), amounts, truth)
        found = self.log_probabilities(scores, amounts)[whole]
        if self.head.summed and held:
            # These heads' scores are noisy in inverse proportion to their training speakers, at least in part, and
            # the head itself has more of them than its copies without a fold.
            fewer = sum(targets.without(fold).final.sum() for fold in folds) / len(folds)
            self.calibration.curve[0] *= (targets.final.sum() / fewer) ** 0.7
        self.out_of_fold = {rows[item]: row for item, row in zip(items[whole].tolist(), found, strict=True)}

    def log_probabilities(self, scores: Float[Tensor, "item class"], amounts: Float[Tensor, " item"]) -> Tensor:
        """From the head's evidence, and the amount of speech behind it."""
        if not len(self.calibration.curve):  # as in a checkpoint of format 1
            return scores.log_softmax(1)
        # An encoder's frames tell less in a short recording than in the excerpts of long ones that were calibrated on.
        context = (amounts / self.shortest.clamp(max=self.head.context)).clamp(max=1) ** 0.2
        return self.calibration(self.head.mean_evidence(scores, amounts) * context[:, None], amounts)

    def probabilities(self, scores: Float[Tensor, "item class"], amounts: Float[Tensor, " item"]) -> Tensor:
        return self.log_probabilities(scores, amounts).exp()

    def outcomes(self, corpus: Extracted) -> Iterator[tuple[Outcome, str]]:
        scored = self._scored(corpus)
        return ((result if isinstance(result, Failure) else next(scored), "") for result in corpus.results)

    def _scored(self, corpus: Extracted) -> Iterator[Outcome]:
        for batch in self.batches(corpus):
            amounts, least = self.head.amounts(batch), min(float(self.shortest.sum()) / 2, self.head.least_amount)
            refusals = {
                item: Failure("too little speech", f"{amount:.3g} {self.head.unit}, and it takes {least:.3g}")
                for item, amount in enumerate(amounts.tolist())
                if amount < least
            } | self.head.refusals(batch)
            scores = self.head.evidence(batch) if len(self.calibration.curve) else self.head(batch)
            found = self.log_probabilities(scores, amounts).cpu()
            refusals = dict.fromkeys(found.isnan().any(1).nonzero()[:, 0].tolist(), _NOT_A_NUMBER) | refusals
            yield from (refusals.get(item, row) for item, row in enumerate(found))
