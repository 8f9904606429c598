"""A front end and a head together: fit on extracted rows, and score them."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from accent_torch.alignment import steps
from accent_torch.alignment.aligner import Aligner
from accent_torch.data.manifest import Row
from accent_torch.data.splits import in_turns, tuning_folds
from accent_torch.errors import Failure, InputError
from accent_torch.estimators.calibration import Calibration, smoothed
from accent_torch.estimators.novelty import Distance, Trend
from accent_torch.extraction.workspace import Extracted, Workspace
from accent_torch.frontends import FrontEnd
from accent_torch.frontends.augmentation import Augmentation, Copy
from accent_torch.frontends.sound import SoundFrontEnd
from accent_torch.heads import Head, Targets
from accent_torch.model.base import Model, Outcome
from accent_torch.model.out_of_fold import OTHER_TEXT, PART, WHOLE, HeldBack
from accent_torch.ops.memory import within_memory
from accent_torch.ragged import Batch, Ragged
from accent_torch.store.features import Batches
from accent_torch.store.shards import digest_of
from accent_torch.transfer import upload

_HARSH_ROWS = 150
_LEFT_OUT = Failure("not needed")
_WEIGHTS = (0.35, 0.35, 0.15, 0.15)  # of each kind of case in the calibration
_OTHER_LANGUAGE = 3.1  # standard deviations above the distance of another text in the same language
_LEAST_CASES = 50  # to know that distance from
_NOT_ITS_LANGUAGE = Failure(
    "other language", "it does not sound like the model's language, or is too distorted to tell"
)
_NOT_A_NUMBER = Failure("no score", "its features are out of range; is the recording damaged?")


class Evidence(NamedTuple):
    """What the probabilities of some items are computed from."""

    scores: Float[Tensor, "item class"]
    amounts: Float[Tensor, " item"]
    departures: Float[Tensor, "item measure"]
    foreign: Bool[Tensor, " item"]


class Classifier(Model):
    shortest: Tensor  # the amount of speech that all but a twentieth of the training recordings reach
    learnt: Tensor  # the packed fingerprints of the training recordings
    tuned_on: Tensor  # and those of the validation split

    def __init__(
        self, frontend: FrontEnd, head: Head, aligner: Aligner | None = None, augmentation: Augmentation | None = None
    ) -> None:
        super().__init__("shortest", "learnt", "tuned_on")
        frontend.columns(head.fitting_columns)  # refuses a pair that does not go together
        self.frontend, self.head, self.aligner = frontend, head, aligner or Aligner()
        self.augmentation, self.calibration, self.distance = augmentation or Augmentation(), Calibration(), Distance()
        self.language, self.usual, self.on_other_text = (
            Distance(),
            Trend(),
            Trend(),
        )  # the novelty of held-back speakers
        self.out_of_fold: dict[int, Tensor] = {}  # training rows' log probabilities from heads solved without them

    @property
    def streams(self) -> list["Classifier"]:
        return [self]

    @property
    def reads_phones(self) -> bool:
        return bool(self.frontend.phones_needed) or self.head.finds_phones

    @property
    def least_amount(self) -> float:
        """Of speech, to get an answer."""
        return min(float(self.shortest.sum()) / 2, self.head.least_amount)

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

    def for_fitting(self, workspace: Workspace, corpus: Extracted, training: Iterable[int]) -> Extracted:
        if self.head.finds_phones and corpus.keys():
            rows = corpus.rows_with_failures()
            known = steps.some_phones(workspace, self.aligner, [rows[index] for index in training])
            corpus = corpus._replace(rows=[row._replace(phones=known.get(row.id, ())) for row in corpus.rows])
        return self.with_copies(workspace, corpus)

    def with_copies(self, workspace: Workspace, corpus: Extracted) -> Extracted:
        if not (isinstance(frontend := self.frontend, SoundFrontEnd) and corpus.keys()):
            return corpus
        rows, columns = corpus.rows_with_failures(), self.head.fitting_columns
        count, copy = self.augmentation.copies * bool(self.head.window_rows), partial(Copy, self.augmentation)
        copies = [
            workspace.extract(frontend.changed(copy(n)), rows, columns, f"Copy {n + 1} of {count}")
            for n in range(count)
        ]
        few = in_turns(rows, corpus.keys())[:_HARSH_ROWS]
        harsh = workspace.extract(
            frontend.changed(copy(0, True)), [rows[i] for i in few], columns, "In noise and halls"
        )
        results = dict(zip(few, harsh.results, strict=True))
        harsh = Extracted(rows, [results.get(index, _LEFT_OUT) for index in range(len(rows))], harsh.store)
        return corpus._replace(copies=copies, harsh=[harsh])

    def train_aligner(self, workspace: Workspace, rows: Sequence[Row]) -> None:
        steps.train_aligner(workspace, self.aligner, [row for row in rows if row.split != "validation"])

    def batches(self, corpus: Extracted) -> Batches:
        return Batches(corpus.store, list(corpus.keys().values()), self.head.columns, self.head.device)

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
    def fit(self, corpus: Extracted, seed: int = 0, folds: Sequence[int] | None = None) -> dict[str, Any]:
        """Calibration takes these `folds`, or else all that can be spared."""
        self.classes = sorted({row.label for row in corpus.rows})
        rows = corpus.take(corpus.keys()).rows
        if missing := set(self.classes) - {row.label for row in rows if row.split != "validation"}:
            label = min(missing)
            failures = [r for row, r in corpus.outcomes() if row.label == label and isinstance(r, Failure)]
            cause = f" The first failed with: {failures[0]}" if failures else ""
            raise InputError(f'No training recording of the class "{label}" could be used.{cause}')
        self.speakers = sorted({digest_of(speaker.casefold()) for speaker in {row.speaker for row in rows}})
        held = HeldBack(self.head, corpus, self.targets(corpus, seed), seed)
        with torch.enable_grad():  # for a head that learns by gradient
            chosen = self.head.fit(*held.lesson(held.training, fitting=True), seed)
        amounts = torch.cat([self.head.amounts(batch) for batch in self.batches(corpus)])
        self.shortest = amounts.double().quantile(0.05)[None]
        self.calibrate(held, held.targets.spare_folds() if folds is None else folds)
        return chosen

    @torch.no_grad()
    def calibrate(self, held: HeldBack, folds: Sequence[int]) -> None:
        """Fit the probabilities on these folds, each scored by the head as solved without it."""
        self.distance = (embedded := held.embedded(self.head, held.familiar)).distance()
        self.calibration, self.usual, self.on_other_text, self.out_of_fold = Calibration(), Trend(), Trend(), {}
        cases = held.cases(folds, embedded) if folds else None
        self.head.forget()
        if not cases or not (whole := cases.kinds == WHOLE).any():
            self.calibration.curve = embedded.vectors.new_ones(3, dtype=torch.float64)
            return
        rows, classes = held.corpus.rows, len(self.classes)
        labels = cases.rows.new_tensor([self.classes.index(rows[row].label) for row in cases.rows.tolist()])
        # The classes count alike, as they do in the priors.
        cells = len(_WEIGHTS) * labels + cases.kinds
        weights = cases.scores.new_tensor(_WEIGHTS)[cases.kinds] / cells.bincount()[cells]
        # Real errors rule out certainty by themselves, so the imagined one fades as they appear.
        count, errors = int(whole.sum()), int((cases.scores.argmax(1) != labels)[whole].sum())
        # A class with no speaker to hold back counts as guessed, or the others alone would make it look sure.
        unchecked = 1 - len(labels.unique()) / classes
        truth = (1 - unchecked) * smoothed(labels, classes, count * (1 + errors)) + unchecked / classes
        truth, means = truth * weights[:, None], self.head.mean_evidence(cases.scores, cases.amounts)

        usual, other = cases.kinds <= PART, cases.take(cases.kinds == OTHER_TEXT)
        measured = cases.take(usual & ~cases.novelty.isnan().any(1))
        self.usual.fit(measured.novelty, measured.amounts)
        if self.head.knows_language and len(other.rows) >= _LEAST_CASES:
            self.language = held.language
            self.on_other_text.fit(other.novelty[:, :1], other.amounts)
        departures = self._departures(cases.novelty, cases.amounts).nan_to_num()
        self.calibration.fit(means[usual], cases.amounts[usual], truth[usual])
        self.calibration.refine(means, cases.amounts, departures, truth, count)
        found = self.calibration(means, cases.amounts, departures)[whole]
        self.out_of_fold = dict(zip(cases.rows[whole].tolist(), found, strict=True))

    def _departures(self, novelty: Float[Tensor, "item measure"], amounts: Float[Tensor, " item"]) -> Tensor:
        """It levels off, so that a measure which hardly varied in training cannot wipe out all evidence."""
        return self.usual(novelty, amounts).clamp(min=0).asinh()

    def evidence(self, batch: Batch) -> Evidence:
        amounts = self.head.amounts(batch)
        scores = self.head.evidence(batch) if self.calibration.curve.numel() else self.head(batch)
        departures, foreign = scores[:, :0].double(), amounts < 0
        if self.usual.fitted:
            vectors = self.head.embedding(batch)
            departures = self._departures(torch.cat([self.distance(vectors), self.head.novelty(batch)], 1), amounts)
            if self.on_other_text.fitted:
                foreign = self.on_other_text(self.language(vectors)[:, :1], amounts)[:, 0] > _OTHER_LANGUAGE
        return Evidence(scores, amounts, departures, foreign)

    def log_probabilities(
        self, scores: Float[Tensor, "item class"], amounts: Float[Tensor, " item"], departures: Tensor | None = None
    ) -> Tensor:
        """From the head's evidence, the amount of speech behind it, and how far it departs from the training speech."""
        if not self.calibration.curve.numel():  # as in a checkpoint of format 1
            return scores.log_softmax(1)
        return self.calibration(self.head.mean_evidence(scores, amounts), amounts, departures)

    def probabilities(self, scores: Float[Tensor, "item class"], amounts: Float[Tensor, " item"]) -> Tensor:
        return self.log_probabilities(scores, amounts).exp()

    def outcomes(
        self, corpus: Extracted, groups: Sequence[Sequence[int]] | None = None
    ) -> Iterator[tuple[Outcome, str]]:
        failures = {index: result for index, result in enumerate(corpus.results) if isinstance(result, Failure)}
        indices, parts = iter(corpus.keys()), []
        for batch in self.batches(corpus):
            parts.append(own := Evidence(*(part.cpu() for part in self.evidence(batch))))
            refusals = dict.fromkeys(own.foreign.nonzero()[:, 0].tolist(), _NOT_ITS_LANGUAGE)
            refusals |= dict.fromkeys(own.scores.isnan().any(1).nonzero()[:, 0].tolist(), _NOT_A_NUMBER)
            refusals |= self.head.refusals(batch)
            rows = list(islice(indices, len(own.scores)))
            failures |= {rows[item]: failure for item, failure in refusals.items()}
        groups = [[index] for index in range(len(corpus.rows))] if groups is None else groups
        places, usable = (
            {row: at for at, row in enumerate(corpus.keys())},
            [[i for i in g if i not in failures] for g in groups],
        )
        members = [[places[index] for index in own] for own in usable if own]
        scored = self._joined(Evidence(*map(torch.cat, zip(*parts, strict=True))), members) if members else iter(())
        for group, own_rows in zip(groups, usable, strict=True):
            lost = [failures[index] for index in group if index in failures]
            note = f"{len(lost)} of {len(group)} recordings were left out ({lost[0].reason})" if lost else ""
            yield (next(scored), note) if own_rows else (lost[0], "")

    def _joined(self, found: Evidence, members: Sequence[Sequence[int]]) -> Iterator[Outcome]:
        """Each group's recordings count by their amounts of speech."""
        order, sizes = [at for own in members for at in own], [len(own) for own in members]
        shares = found.amounts.double()[order, None]
        weighted = found.scores[order].double() * (1 if self.head.summed else shares), found.departures[order] * shares
        totals = Ragged.of(torch.cat([shares, *weighted], 1), sizes).sum().to(self.head.device, non_blocking=True)
        amounts, scores, departures = totals.split([1, weighted[0].shape[1], weighted[1].shape[1]], 1)
        divisor, least = amounts.clamp(min=1e-9), self.least_amount
        rows = self.log_probabilities(
            scores if self.head.summed else scores / divisor, amounts[:, 0], departures / divisor
        )
        for amount, row in zip(amounts[:, 0].tolist(), rows.cpu(), strict=True):
            if amount < least or not amount:
                yield Failure("too little speech", f"{amount:.3g} {self.head.unit}, and it takes {least:.3g}")
            else:
                yield _NOT_A_NUMBER if row.isnan().any() else row
