"""What the single segments of unseen speakers show: accuracy against amount of speech, and which phones tell."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from accent_torch.data.manifest import Row
from accent_torch.extraction.workspace import Extracted
from accent_torch.heads import SegmentHead
from accent_torch.model.classifier import Classifier
from accent_torch.phonetics import phones
from accent_torch.phonetics.phones import FEATURES
from accent_torch.ragged import Batch, Ragged, ranges
from accent_torch.store.features import Batches

ACOUSTIC = FEATURES[: -len(phones.CONTEXTS)]
MIN_TOKENS = 10
# The marks of the paper's Figure 1, with longer stretches for corpora of long recordings.
_STRETCHES = (1, 5, 10, 15, 20, 25, 30, 35, 70, 140, 280, 560)
_JOINS = (1, 2, 4, 6, 8, 10)
_ENOUGH = 0.8  # the share of each class's recordings or speakers that must reach a point of the curve
Array = NDArray[np.float64]


class Utterance(NamedTuple):
    row: Row
    scores: Array
    segments: int
    seconds: float


class Point(NamedTuple):
    """Decisions from one amount of speech. `recordings` is 0 for a stretch within one."""

    recordings: int
    segments: float
    seconds: float
    decisions: int
    recall: list[float]  # NaN for a class that does not occur

    @property
    def uar(self) -> float:
        return float(np.nanmean(self.recall))


class Contrast(NamedTuple):
    """How one phone separates two classes."""

    phone: str
    first: int
    second: int
    tokens: tuple[int, int]
    accuracy: float  # of one token, in a choice between just these two
    effects: dict[str, float]  # Cohen's d of each acoustic feature in use, positive where the first is higher

    @property
    def assured(self) -> float:
        """The accuracy less two standard errors, so that a rare phone does not lead by luck."""
        return self.accuracy - 0.5 * sum(1 / count for count in self.tokens) ** 0.5


@dataclass
class Tally:
    """Sums over segments. Those of separate folds add."""

    utterances: list[Utterance] = field(default_factory=list)
    # By length, (class, 4): stretches, right ones, segments, seconds.
    stretches: dict[int, Array] = field(default_factory=dict)
    # By phone, (true class, other class): the tokens that favour the true one. The diagonal is half of all tokens.
    wins: dict[str, Array] = field(default_factory=dict)
    # By phone, (class, 3, feature): count, sum and sum of squares, where the discriminant uses the feature.
    moments: dict[str, Array] = field(default_factory=dict)

    def add(self, other: "Tally") -> None:
        self.utterances += other.utterances
        for name in ("stretches", "wins", "moments"):
            own = getattr(self, name)
            own.update({key: own.get(key, 0) + sums for key, sums in getattr(other, name).items()})

    def curve(self, classes: Sequence[str]) -> list[Point]:
        """Stretches of one recording, then one speaker's recordings joined, as far as most of the corpus reaches."""
        speakers: dict[tuple[str, str], list[Utterance]] = defaultdict(list)
        lengths: dict[str, list[int]] = defaultdict(list)
        for utterance in self.utterances:
            speakers[utterance.row.label, utterance.row.speaker or utterance.row.id].append(utterance)
            lengths[utterance.row.label].append(utterance.segments)

        def reach(counts: Iterable[Sequence[int]]) -> float:
            return min((np.quantile(part, 1 - _ENOUGH, method="lower") for part in counts), default=0)

        longest = reach(lengths.values())
        most = reach([len(own) for (label, _), own in speakers.items() if label == wanted] for wanted in lengths)
        points = [_point(0, sums) for length, sums in sorted(self.stretches.items()) if length <= longest]
        for count in (count for count in _JOINS if count <= most):
            sums = np.zeros((len(classes), 4))
            for (label, _), own in speakers.items():
                number = classes.index(label)
                for joined in zip(*[iter(own)] * count, strict=False):
                    _, scores, segments, seconds = zip(*joined, strict=True)
                    sums[number] += 1, np.sum(scores, 0).argmax() == number, sum(segments), sum(seconds)
            points.append(_point(count, sums))
        return points

    def contrasts(self) -> Iterator[Contrast]:
        for phone, wins in sorted(self.wins.items()):
            tokens = 2 * wins.diagonal()
            for a, b in combinations(np.flatnonzero(tokens >= MIN_TOKENS).tolist(), 2):
                effects = {}
                if phone in self.moments:
                    count, total, squares = self.moments[phone][[a, b]].swapaxes(0, 1)
                    mean = total / count.clip(1)
                    spread = np.sqrt((squares - total * mean).sum(0).clip(0) / (count.sum(0) - 2).clip(1))
                    used = (count >= tokens[[a, b], None] / 2).all(0) & (spread > 1e-4)
                    effects = {ACOUSTIC[f]: float((mean[0, f] - mean[1, f]) / spread[f]) for f in np.flatnonzero(used)}
                accuracy = float(wins[a, b] / tokens[a] + wins[b, a] / tokens[b]) / 2
                yield Contrast(phone, a, b, (int(tokens[a]), int(tokens[b])), accuracy, effects)


def _point(recordings: int, sums: Array) -> Point:
    decisions, _, segments, seconds = sums.sum(0).tolist()
    recall = [right / count if count else np.nan for count, right in sums[:, :2].tolist()]
    return Point(recordings, segments / decisions, seconds / decisions, round(decisions), recall)


def merged(tallies: Iterable[Tally | None]) -> Tally | None:
    total = Tally()
    for tally in filter(None, tallies):
        total.add(tally)
    return total if total.utterances else None


def segment_batches(head: SegmentHead, scored: Extracted) -> Batches:
    """What a segment head reads, with each segment's phone and time."""
    return Batches(scored.store, list(scored.keys().values()), head.segment_columns, head.device)


@torch.no_grad()
def tally_segments(classifier: Classifier, scored: Extracted) -> Tally | None:
    """None, unless the head scores segments."""
    if not isinstance(classifier.head, SegmentHead):
        return None
    rows = iter(scored.take(scored.keys()).rows)
    return merged(
        _tally(
            classifier.head,
            batch,
            [next(rows) for _ in range(len(batch[classifier.head.columns[0]]))],
            classifier.classes,
        )
        for batch in segment_batches(classifier.head, scored)
    )


def _tally(head: SegmentHead, batch: Batch, rows: Sequence[Row], classes: Sequence[str]) -> Tally:
    scores, found, size = head.segment_scores(batch), head.segments(batch), len(classes)
    votes = scores.values.any(1) & ~torch.isin(scores.owners, scores.lengths.new_tensor(list(head.refusals(batch))))
    # Each segment's scores, and then its length.
    segments = scores.with_values(torch.cat([scores.values.double(), found["time"].values.diff()], 1)).select(votes)
    labels = segments.lengths.new_tensor([classes.index(row.label) for row in rows])
    totals = zip(rows, segments.sum().cpu().numpy(), segments.lengths.tolist(), strict=True)
    tally = Tally([Utterance(row, total[:-1], count, float(total[-1])) for row, total, count in totals if count])
    tally.stretches = dict(_stretches(segments, labels, size))

    codes, phone = found["phone"].values[votes].unique(return_inverse=True)
    label = labels[segments.owners]

    def by_phone(values: Tensor) -> dict[str, Array]:
        sums = values.new_zeros(len(codes) * size, *values.shape[1:]).index_add_(0, phone * size + label, values)
        return dict(zip(map(phones.decode, codes.tolist()), sums.unflatten(0, (-1, size)).cpu().numpy(), strict=True))

    if len(codes):
        own = segments.values[:, :-1]
        tally.wins = by_phone(((own.gather(1, label[:, None]) - own).sign() + 1) / 2)
        if acoustics := head.acoustics(batch):
            seen, used = acoustics[0][votes].double(), acoustics[1][votes]
            tally.moments = by_phone(torch.stack([used, used * seen, used * seen.square()], 1))
    return tally


def _stretches(segments: Ragged, labels: Tensor, classes: int) -> Iterator[tuple[int, Array]]:
    """Every recording is cut into successive stretches, so the result does not hang on how the text begins."""
    running = F.pad(segments.values.cumsum(0), (0, 0, 1, 0))
    for length in _STRETCHES:
        numbers = ranges(torch.zeros_like(segments.lengths), segments.lengths // length)
        if len(numbers.values):
            first, label = segments.starts[numbers.owners] + length * numbers.values, labels[numbers.owners]
            totals = running[first + length] - running[first]
            ones, right = torch.ones_like(totals[:, 0]), totals[:, :-1].argmax(1) == label
            sums = torch.stack([ones, right, length * ones, totals[:, -1]], 1)
            yield length, sums.new_zeros(classes, 4).index_add_(0, label, sums).cpu().numpy()
