"""Scores of held-back speakers under each change that a model will meet, from heads that were solved without them."""

import itertools
from collections.abc import Iterable, Sequence
from copy import deepcopy
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from accent_torch.data.splits import in_turns
from accent_torch.estimators.novelty import Distance
from accent_torch.estimators.sampling import balanced_sample
from accent_torch.extraction.workspace import Extracted
from accent_torch.heads.base import Head, Scorer, Targets
from accent_torch.model.examples import HARSH, Example, Examples, long_enough, whole, windows
from accent_torch.ragged import Ragged
from accent_torch.transfer import upload

WHOLE, PART, CHANGED, OTHER_TEXT = range(4)  # the kinds of case
_SHARES = (1 / 3, 1 / 9, 1 / 27, 1 / 81)
_MOST_ROWS, _MOST_PARTS, _MOST_EMBEDDINGS = 1000, 2500, 10_000


class Cases(NamedTuple):
    rows: Int[Tensor, " case"]
    kinds: Int[Tensor, " case"]
    scores: Float[Tensor, "case class"]
    amounts: Float[Tensor, " case"]
    novelty: Float[Tensor, "case measure"]

    def take(self, chosen: Bool[Tensor, " case"]) -> "Cases":
        return Cases(*(part[chosen] for part in self))


class Embedded(NamedTuple):
    vectors: Float[Tensor, "item dim"]
    harsh: Bool[Tensor, " item"]
    targets: Targets

    def distance(self, without: int | None = None) -> Distance:
        final = (self.targets if without is None else self.targets.without(without)).final
        return Distance().fit(self.vectors[final], self.harsh[final])


class HeldBack:
    """A head as it was last solved on a corpus, whose `targets` are those of the rows that have not failed."""

    def __init__(self, head: Head, corpus: Extracted, targets: Targets, seed: int) -> None:
        self.head, self.corpus, self.targets, self.seed = head, corpus, targets, seed
        self.language = Distance()  # once there are cases of another text: the head's own, comparable with theirs
        self.places = {row: place for place, row in enumerate(corpus.keys())}
        self.fold_of = dict(zip(self.places, targets.folds.tolist(), strict=True))
        self.copies = range(1, 1 + len(corpus.copies) * bool(head.window_rows))
        self.training = [example for copy in (0, *self.copies) for example in windows(corpus, head, copy)]

    def lesson(self, examples: Sequence[Example], fitting: bool = False) -> tuple[Examples, Targets]:
        """Batches and targets to solve on or, with every column that `fit` reads, to fit on."""
        columns = self.head.fitting_columns if fitting else self.head.columns
        places = [self.places[example.row] for example in examples]
        batches = Examples(self.corpus, self.head, examples, columns, fitting and self.head.finds_phones)
        return batches, self.targets.take(upload(places, self.head.device, torch.long))

    def _thinned(self, examples: Sequence[Example], most: int) -> list[Example]:
        kept = np.random.default_rng(self.seed).permutation(len(examples))[:most]
        return [examples[at] for at in sorted(kept)]

    @cached_property
    def familiar(self) -> list[Example]:
        """What distances are measured from. Noise and halls must not pass for another language, so they are part."""
        return self.training + (windows(self.corpus, self.head, HARSH) if self.corpus.harsh else [])

    def embedded(self, head: Head, examples: Sequence[Example]) -> Embedded:
        batches, targets = self.lesson(examples := self._thinned(examples, _MOST_EMBEDDINGS))
        harsh = upload([example.copy == HARSH for example in examples], head.device)
        return Embedded(torch.cat([head.embedding(batch) for batch in batches]).nan_to_num(), harsh, targets)

    def _rows(self, folds: Sequence[int]) -> set[int]:
        held = (row for row, fold in self.fold_of.items() if fold in folds)
        return set(in_turns(self.corpus.rows, held)[:_MOST_ROWS])

    def _excerpts(self, entries: Sequence[Example]) -> list[Example]:
        random, found = np.random.default_rng(self.seed), []
        for entry, share in itertools.product(entries, _SHARES):
            first = int(random.integers(entry.steps - (size := round(entry.steps * share)) + 1))
            found.append(entry._replace(first=first, stop=first + size))
        return long_enough(found, self.head)

    def _examples(self, rows: set[int]) -> dict[int, list[Example]]:
        """An encoder's frames tell more in an excerpt of a long recording than in a short one, so it gets crops."""

        def of_rows(examples: Iterable[Example]) -> list[Example]:
            return [example for example in examples if example.row in rows]

        entries = of_rows(whole(self.corpus, self.head))
        harsh = of_rows(whole(self.corpus, self.head, HARSH)) if self.corpus.harsh else []
        if not self.copies:
            return {WHOLE: entries, PART: self._excerpts(entries), CHANGED: sorted(harsh + self._excerpts(harsh))}
        crops = self._thinned(of_rows(example for example in self.training if example.copy), _MOST_PARTS)
        harsh_crops = of_rows(windows(self.corpus, self.head, HARSH)) if harsh else []
        return {WHOLE: entries, PART: crops, CHANGED: sorted({*harsh, *harsh_crops})}

    def _score(self, head: Head, scorer: Scorer, distance: Distance, kinds: dict[int, list[Example]]) -> list[Cases]:
        examples = sorted((example, kind) for kind, own in kinds.items() for example in own)
        found = [
            (
                scorer(batch).double(),
                head.amounts(batch).double(),
                torch.cat([distance(head.embedding(batch)), head.novelty(batch)], 1).double(),
            )
            for batch in self.lesson([example for example, _ in examples])[0]
        ]
        names = upload([(example.row, kind) for example, kind in examples], head.device, torch.long)
        return [Cases(*names.unbind(1), *map(torch.cat, zip(*found, strict=True)))] if found else []

    def cases(self, folds: Sequence[int], embedded: Embedded) -> Cases:
        """There must be a fold."""
        kinds, found, (batches, targets) = self._examples(self._rows(folds)), [], self.lesson(self.training)
        for fold in folds:
            own = {kind: [e for e in examples if self.fold_of[e.row] == fold] for kind, examples in kinds.items()}
            with torch.enable_grad():
                scorer = self.head.without_fold(fold, batches, targets, self.seed)
            found += self._score(self.head, scorer, embedded.distance(without=fold), own)
        found += self._on_other_text(folds[: max(1, 2 * len(folds) // 5)], embedded) if self.head.learns_text else []
        cases = Cases(*map(torch.cat, zip(*found, strict=True)))
        cases = cases.take((cases.amounts > 0) & (cases.scores.sum(1) + cases.novelty.sum(1)).isfinite())
        return self._with_speakers(cases) if self.head.summed else cases

    def _on_other_text(self, folds: Sequence[int], embedded: Embedded) -> list[Cases]:
        """A head that has heard only the first half of the others' recordings scores the second half of these."""

        def heard(examples: Iterable[Example]) -> list[Example]:
            return long_enough((e.half(False) for e in examples if self.fold_of[e.row] not in folds), self.head)

        kinds = self._examples(self._rows(folds))
        unheard = long_enough((e.half(True) for e in kinds[WHOLE] + kinds[PART]), self.head)
        batches, targets = self.lesson(heard(self.training), fitting=self.head.finds_phones)
        if not unheard or len(targets.labels[targets.final].unique()) < targets.classes:
            return []
        self.head.forget()
        with torch.enable_grad():
            (other := deepcopy(self.head)).refit(batches, targets, self.seed)
        halves = self.embedded(other, heard(self.familiar))
        # Distances shrink as a sample grows, so those that are compared come from the same speakers and as many items.
        alike = embedded.targets.final & ~torch.isin(embedded.targets.folds, upload(list(folds), self.head.device))
        alike = balanced_sample(0 * alike, alike, int(halves.targets.final.sum()), self.seed)
        self.language = Distance().fit(embedded.vectors[alike], embedded.harsh[alike])
        return self._score(other, other.evidence, halves.distance(), {OTHER_TEXT: unheard})

    def _with_speakers(self, cases: Cases) -> Cases:
        """Add a case for each speaker of several recordings, as if they were one. The scores are sums."""
        own = cases.take(cases.kinds == WHOLE)
        voices: dict[tuple[str, str], int] = {}
        rows = (self.corpus.rows[row] for row in own.rows.tolist())
        groups = own.rows.new_tensor([voices.setdefault((row.speaker, row.label), len(voices)) for row in rows])
        counts, order = groups.bincount(), groups.argsort(stable=True)
        names, scores, amounts = (Ragged(part[order], counts) for part in (own.rows, own.scores, own.amounts))
        # Their novelty is that of short recordings, and is not to be taken for that of a long one.
        unmeasured = own.novelty.new_full((len(counts), own.novelty.shape[1]), torch.nan)
        joined = Cases(names.values[names.starts], PART + 0 * counts, scores.sum(), amounts.sum(), unmeasured)
        return Cases(*map(torch.cat, zip(cases, joined.take(counts > 1), strict=True)))
