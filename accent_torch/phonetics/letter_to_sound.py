"""Pronunciations from spelling, by a joint n-gram model that is learnt from a lexicon.

A graphone is a letter with the phones that it stands for: none, one or two. It is coded as its place in a table of
(letter, phone, phone), where letters and phones count from 1. Graphone 0 lies between words.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain, count

import numpy as np
from numpy.typing import NDArray

LONGEST_WORD = 40
_ORDER, _BEAM = 7, 20
_DISCOUNTS = np.array([0, 0.85, 1.4, 1.9])  # by an n-gram's count
_SAMPLE, _PASSES = 4000, 4  # the entries and the passes that settle which letters go with which phones
_GRAPHONE_BITS = 22  # a larger table means a script with thousands of characters, which are not letters
_MULTIPLIER = 0x5851F42D4C957F2D  # of the histories' hash, which wraps at 64 bits
Codes = NDArray[np.int64]


def _numbered(sequences: Sequence[Sequence[str]]) -> tuple[dict[str, int], Codes, Codes]:
    """A number for each symbol, all the sequences as those numbers, and their lengths."""
    numbers: dict[str, int] = defaultdict(count(1).__next__)
    flat = np.fromiter(map(numbers.__getitem__, chain.from_iterable(sequences)), np.int64)
    return dict(numbers), flat, np.fromiter(map(len, sequences), np.int64)


def _paired(letters: Codes, phones: Codes, weights: NDArray[np.float32]) -> Codes:
    """The likeliest graphones for (entry, letter) and (entry, phone), given each graphone's log weight."""
    size, entries = weights.shape[1], np.arange(len(letters))
    padded = np.pad(phones.T, ((2, 0), (0, 0)))
    # What a letter stands for, if it takes none, one or two phones and these end at each place.
    sounds = np.stack([0 * padded[1:], padded[1:] * size, padded[:-1] * size + padded[1:]])
    best = np.full((len(padded) + 1, len(letters)), -np.inf, np.float32)
    best[2], steps, graphones = 0, [], letters * size**2
    for letter in graphones.T:
        none, one, two = weights.take(letter + sounds) + np.stack([best[2:], best[1:-1], best[:-2]])
        best[2:] = np.maximum(np.maximum(none, one), two)
        steps.append((none < best[2:]) * (1 + (one < best[2:]).view(np.int8)))
    place = np.full(len(letters), phones.shape[1])
    for at in reversed(range(len(steps))):
        taken = steps[at][place, entries]
        graphones[:, at] += sounds[taken, place, entries]
        place -= taken
    return graphones


def _graphones(groups: Sequence[tuple[Codes, Codes]], shape: tuple[int, int, int]) -> Codes:
    """All entries in one sequence. Viterbi training starts from letters and phones at the same place in a word."""
    every = 1 + sum(len(letters) for letters, _ in groups) // _SAMPLE
    sample = [(letters[::every], phones[::every]) for letters, phones in groups if len(letters) >= every] or groups
    counts = np.zeros(shape, np.float32)
    for letters, phones in sample:
        places = (np.arange(letters.shape[1]) + 0.5) * phones.shape[1] / letters.shape[1]
        np.add.at(counts, (letters, phones[:, places.astype(int)], 0 * letters), 1)
    counts[:, 0, 0] = 0.1 * counts.sum((1, 2))
    for part in [sample] * _PASSES + [groups]:
        single = counts[:, :, 0] + 0.01
        counts += 0.01 * (single[:, :, None] + single[:, None]) / shape[1]  # a pair may start from either phone
        weights = np.log(counts / counts.sum((1, 2), keepdims=True))
        found = np.concatenate([np.pad(_paired(*group, weights), ((0, 0), (1, 0))).ravel() for group in part])
        counts = np.bincount(found, minlength=counts.size).reshape(shape).astype(np.float32)
    return np.append(found, 0)


def _longer(history: Codes, earlier: Codes) -> Codes:
    """The hash of a history with one more graphone before it."""
    mixed = (history + earlier + 1) * _MULTIPLIER
    return mixed ^ (mixed >> 31)


def _key(history: Codes) -> Codes:
    """An n-gram's key is this plus the rank of its last graphone, so those with one history are neighbours."""
    return history >> _GRAPHONE_BITS << _GRAPHONE_BITS


class LetterToSound:
    """Reads a word from its end, with modified Kneser-Ney smoothing and a beam search."""

    def __init__(self, words: Sequence[str], pronunciations: Sequence[Sequence[str]]) -> None:
        (self._letters, letters, written), (symbols, phones, spoken) = _numbered(words), _numbered(pronunciations)
        self._symbols = ["", *symbols]
        self._tables: list[tuple[Codes, Codes, NDArray[np.float64]]] = []  # keys, and running counts and discounts
        shape = len(self._letters) + 1, len(self._symbols), len(self._symbols)
        usable = (spoken > 0) & (spoken <= 2 * written) & (written <= LONGEST_WORD)
        usable &= np.prod(shape) < 1 << _GRAPHONE_BITS
        kinds, ends = (written * (2 * LONGEST_WORD + 1) + spoken) * usable, (written.cumsum(), spoken.cumsum())
        groups = []
        for kind in np.unique(kinds[usable]):
            own = np.flatnonzero(kinds == kind)
            at = [end[own, None] - 1 - np.arange(n[own[0]]) for end, n in zip(ends, (written, spoken), strict=True)]
            groups.append((letters[at[0]], phones[at[1]]))
        sequence = _graphones(groups, shape) if groups else np.zeros(1, np.int64)
        seen = np.bincount(sequence) > 0
        self._graphones, sequence = np.flatnonzero(seen), (seen.cumsum() - 1)[sequence]
        histories = [0 * sequence]
        for back in range(1, _ORDER):
            histories.append(_longer(histories[-1], np.roll(sequence, back)))
        places = np.arange(len(sequence))
        for history in reversed(histories):  # an n-gram counts once for each longer one that ends in it
            keys = (_key(history) + sequence)[places]
            keys = keys[order := keys.argsort()]
            first = np.flatnonzero(np.append(True, keys[1:] != keys[:-1]))
            totals = np.append(first, len(keys))
            discounts = np.append(0, _DISCOUNTS.take(np.diff(totals), mode="clip").cumsum())
            self._tables.insert(0, (keys[first], totals, discounts))
            places = places[order[first]]

    def _probabilities(self, before: Codes, following: Codes) -> NDArray[np.float64]:
        """Of each following graphone, after each row of those before."""
        history, result = 0 * before[:, :1], np.full((len(before), len(following)), 1 / len(self._graphones))
        edges = np.concatenate([[0, len(self._graphones)], following, following + 1])
        for back, (keys, totals, discounts) in enumerate(self._tables[: before.shape[1] + 1]):
            history = _longer(history, before[:, -back, None]) if back else history
            first, stop, own, after = np.split(keys.searchsorted(_key(history) + edges), [1, 2, 2 + len(following)], 1)
            mixed = totals[after] - totals[own] - (discounts[after] - discounts[own])
            mixed += (discounts[stop] - discounts[first]) * result
            result = np.where(stop > first, mixed / (totals[stop] - totals[first]).clip(1), result)
        return result

    def __call__(self, word: str) -> list[tuple[str, ...]]:
        """The likeliest pronunciations, best first. There are none if the lexicon never uses one of the letters."""
        size, paths, scores = len(self._symbols), np.zeros((1, 1), np.int64), np.zeros(1)
        for letter in [*(self._letters.get(letter, -1) for letter in word[::-1]), 0]:
            if not len(following := np.flatnonzero(self._graphones // size**2 == letter)):
                return []
            totals = scores[:, None] + np.log(self._probabilities(paths, following))
            kept, chosen = np.divmod(np.argsort(-totals, None, kind="stable")[:_BEAM], len(following))
            paths, scores = np.column_stack([paths[kept], following[chosen]]), totals[kept, chosen]
        codes = self._graphones[paths]
        phones = np.stack([codes // size % size, codes % size], 2).reshape(len(paths), -1)[:, ::-1]
        found = dict.fromkeys(tuple(self._symbols[phone] for phone in row if phone) for row in phones.tolist())
        return [pronunciation for pronunciation in found if pronunciation]
