"""Divide rows by speaker, balanced by class and gender. No speaker is ever on two sides."""

import itertools
import random
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from accent_torch.data.manifest import Row, near_duplicates
from accent_torch.errors import InputError

Protocol = Literal["holdout", "kfold", "loso"]
_TUNING_FOLDS = 5


class Fold(NamedTuple):
    """Indices of rows. `training` takes in the validation split, and is None where the model is already fitted."""

    training: Sequence[int] | None
    scored: Sequence[int]


def missing_cells(rows: Sequence[Row], *columns: str) -> Iterator[str]:
    for column in columns:
        empty = [row for row in rows if not getattr(row, column)]
        if len(empty) == len(rows):
            yield (
                f'{rows[0].manifest or rows[0].path}: no "{column}" column, or an empty one. This command needs it. '
                f"If it has another name, give --data.columns.{column} NAME."
            )
        else:
            yield from (f'{row.place}: the "{column}" cell is empty. Fill it in, or remove the row.' for row in empty)


def split_problems(rows: Sequence[Row]) -> Iterator[str]:
    if not any(row.split for row in rows):
        return
    yield from missing_cells(rows, "split")
    sides: dict[str, str] = {}
    told: set[str] = set()
    for row in rows:
        if (
            row.speaker
            and row.split
            and sides.setdefault(row.speaker, row.split) != row.split
            and row.speaker not in told
        ):
            told.add(row.speaker)
            yield (
                f'{row.place}: speaker "{row.speaker}" is in both {sides[row.speaker]} and {row.split}, so the score '
                "would measure voices, not accents.\n"
                'Move all of that speaker\'s rows to one split, or drop the "split" column to have one made.'
            )


def training_problems(rows: Sequence[Row]) -> Iterator[str]:
    """Everything in a manifest's text that stands in the way of fitting on it."""
    yield from missing_cells(rows, "speaker", "label")
    yield from near_duplicates(rows, "label")
    yield from near_duplicates(rows, "speaker")
    yield from split_problems(rows)
    speakers: dict[str, dict[str, Row]] = defaultdict(dict)
    for row in rows:
        if row.label and row.speaker:
            speakers[row.label].setdefault(row.speaker, row)
    if len(speakers) == 1:
        yield f'{rows[0].manifest}: every row has the label "{next(iter(speakers))}". A classifier needs two or more.'
    for label, (first, *others) in ((label, group.values()) for label, group in speakers.items()):
        if not others:
            yield (
                f'{first.place}: the class "{label}" has one speaker, so its accent cannot be told from that voice. '
                "Add speakers, or remove the class."
            )


def duplicate_problems(pairs: Iterable[tuple[Row, Row]]) -> Iterator[str]:
    """From rows with the same content. Under two speakers or splits, it would be on both sides of a split."""
    for row, other in pairs:
        for column in [column for column in ("speaker", "split") if getattr(row, column) != getattr(other, column)][:1]:
            yield (
                f"{row.place}: the same recording as {other.place_beside(row)}, in whole or in part, but under the "
                f'{column} "{getattr(row, column)}" and not "{getattr(other, column)}". Remove one of the rows, or '
                "give them spans or channels that do not overlap."
            )


def too_few_speakers(listed: Sequence[Row], usable: Sequence[Row], least: int) -> Iterator[str]:
    """Classes that have too few speakers once the failed rows are left out."""
    before, after = (Counter(label for label, _ in {(r.label, r.speaker) for r in rows}) for rows in (listed, usable))
    for label in (label for label in sorted(before) if after[label] < least):
        lost = f", since every recording of {before[label] - after[label]} more failed" * (before[label] > after[label])
        yield (
            f'{listed[0].manifest}: the class "{label}" has {after[label]} speaker{"s" * (after[label] != 1)}{lost}. '
            f"It takes {least} to tell an accent from a voice with known certainty. Add some, or remove the class."
        )


def refuse(problems: Iterator[str]) -> None:
    if problem := next(problems, None):
        raise InputError(problem)


def deal(rows: Sequence[Row], hands: int, seed: int) -> list[int]:
    """Deal shuffled speakers out in turn, class by class and gender by gender. Returns each row's hand."""
    strata: dict[str, Counter[tuple[str, str]]] = defaultdict(Counter)
    for row in rows:
        strata[row.speaker][row.label, row.gender[:1]] += 1  # "f" and "female" are one gender
    speakers = sorted(strata)
    random.Random(seed).shuffle(speakers)
    speakers.sort(key=lambda speaker: max(sorted(strata[speaker]), key=strata[speaker].__getitem__))
    hand = {speaker: turn % hands for turn, speaker in enumerate(speakers)}
    return [hand[row.speaker] for row in rows]


def tuning_folds(rows: Sequence[Row], seed: int) -> list[int]:
    """Which training rows are held back together: the validation split if there is one, else each fifth in turn."""
    if any(row.split == "validation" for row in rows):
        return [0 if row.split == "validation" else -1 for row in rows]
    if len({row.speaker for row in rows}) < 2:
        raise InputError("Only one speaker is left to train on, so none can be held back for tuning. Add speakers.")
    return deal(rows, _TUNING_FOLDS, seed)


def in_splits(rows: Sequence[Row], *splits: str) -> list[int]:
    """The rows of these splits, of which the first must have some. Without a split column, every row."""
    if not any(row.split for row in rows):
        return list(range(len(rows)))
    if not any(row.split == splits[0] for row in rows):
        raise InputError(
            f'{rows[0].manifest}: no row has the split "{splits[0]}". Add some, or drop the "split" column.'
        )
    return [index for index, row in enumerate(rows) if row.split in splits]


class CrossValidation(Sequence[Fold]):
    """Folds are made on demand: all of them at once would take speakers times rows of memory."""

    def __init__(self, hands: Sequence[int]) -> None:
        self.hands = hands

    def __len__(self) -> int:
        return max(self.hands) + 1

    def __getitem__(self, hand: int) -> Fold:  # type: ignore[override]
        if not 0 <= hand < len(self):
            raise IndexError(hand)
        training = [index for index, own in enumerate(self.hands) if own != hand]
        return Fold(training, [index for index, own in enumerate(self.hands) if own == hand])


def plan(rows: Sequence[Row], protocol: Protocol, folds: int, seed: int) -> tuple[list[Row], Sequence[Fold]]:
    """The rows with the splits that the protocol gives them, and its folds. Only `holdout` follows a split column."""
    if protocol == "holdout":
        if not any(row.split for row in rows):
            splits = ("train", "test", "train", "validation")
            rows = [row._replace(split=splits[hand]) for row, hand in zip(rows, deal(rows, 4, seed), strict=True)]
        return list(rows), [Fold(in_splits(rows, "train", "validation"), in_splits(rows, "test"))]
    if folds < 2:
        raise InputError("--folds must be 2 or more.")
    hands = deal(rows, folds if protocol == "kfold" else len(rows), seed)
    return [row._replace(split="") for row in rows], CrossValidation(hands)


def in_turns(rows: Sequence[Row], indices: Iterable[int]) -> list[int]:
    """An order in which the classes take turns, and within them the speakers. File names have no part in it."""
    order = sorted(indices, key=lambda index: zlib.crc32(rows[index].speaker.encode(errors="replace")))
    for column in ("speaker", "label"):
        turns: dict[str, Iterator[int]] = defaultdict(itertools.count)
        order.sort(key={index: next(turns[getattr(rows[index], column)]) for index in order}.__getitem__)
    return order
