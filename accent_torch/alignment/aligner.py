"""Phones from transcripts: a phone HMM that is trained on the corpus itself."""

from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from accent_torch.alignment.decoys import Decoys
from accent_torch.errors import Failure, InputError
from accent_torch.estimators import hmm
from accent_torch.estimators.configurable import Configurable
from accent_torch.estimators.topology import STATES
from accent_torch.formats.lexicons import read_lexicon
from accent_torch.frontends.frames import SpeechFrames
from accent_torch.ops.cepstra import FRAMES_PER_SECOND
from accent_torch.ops.memory import within_memory
from accent_torch.ops.speech_frames import hmm_features
from accent_torch.phonetics import phones
from accent_torch.phonetics.lexicon import Lexicon, Pronunciation
from accent_torch.phonetics.units import phone_families, phone_states, rough_means
from accent_torch.ragged import Batch, Ragged
from accent_torch.store.shards import Arrays
from accent_torch.transfer import upload

COLUMNS = ("phone", "time", "word", "opens_word", "quality")
MISMATCH = "transcript does not match"
_GOOD_QUALITY = 0.45  # enough to train on, and for a recording that is too long for decoys
_MIN_QUALITY, _MIN_TRUSTED_QUALITY = 0.3, 0.1
_DECOY_FRAMES = 45 * FRAMES_PER_SECOND  # their cost grows with the square of the length
MIN_TRAINING_SECONDS = 60
_FLAT_START_FRAMES = 8 * 60 * FRAMES_PER_SECOND
_FRAMES_PER_COMPONENT = 40_000
_SHORTEST_GARBAGE_SECONDS = 0.1  # anything shorter is a click or a transition, and counts as pause
_ENERGY_EMPHASIS = 3.0  # phone boundaries are mostly changes of energy


class Aligner(Configurable):
    """Finds the phones of recordings that come without an alignment.

    Args:
        lexicon: A pronunciation dictionary, for another language or dialect. English needs none.
        language: The code of the language, for the recogniser. CMUdict and the spelling of numbers serve only "en".
        speakers: Train on these speakers only.
        labels: Train on the speakers of these classes only, as the paper does with its native speakers.
        minutes: Train on at most this much audio, spread over the speakers.
        wideband: Listen up to 7.6 kHz, for finer boundaries. Otherwise only to the telephone band, so that the
            boundaries cannot reveal a recording's bandwidth to a classifier.
    """

    revision = 3
    inventory: Tensor  # the sorted codes of the phones
    entries: Tensor  # the user's lexicon, as UTF-8
    fitted_by: Tensor  # its revision, from 3 on

    def __init__(
        self,
        lexicon: str | None = None,
        language: str = "en",
        speakers: Sequence[str] = (),
        labels: Sequence[str] = (),
        minutes: float = 20.0,
        wideband: bool = False,
    ) -> None:
        super().__init__("inventory", "entries", "fitted_by")
        if minutes < 1:
            raise InputError("The aligner needs at least one minute to train on.")
        self.lexicon, self.language, self.minutes, self.wideband = lexicon, language, minutes, wideband
        self.speakers, self.labels = list(speakers), list(labels)
        if lexicon is not None:
            self.entries = torch.tensor(np.frombuffer(read_lexicon(Path(lexicon)).encode(), np.uint8))
        self.frames = SpeechFrames(60, 7600, any_rate=True) if wideband else SpeechFrames()
        self.hmm = hmm.UnitHMM(torch.tensor([*[1.0] * 12, _ENERGY_EMPHASIS] * 3))

    def describe(self) -> dict[str, Any]:
        """Without the lexicon's path, since its entries are in the state, and without the names of speakers."""
        return super().describe() | {"lexicon": None, "speakers": []}

    @cached_property
    def dictionary(self) -> Lexicon:
        return Lexicon(self.entries.cpu().numpy().tobytes().decode(), self.language)

    @property
    def fitted(self) -> bool:
        return bool(len(self.inventory))

    @property
    def _current(self) -> bool:
        """An older one guesses no words and accepts any good quality, so that it gives the answers that it gave."""
        return bool(len(self.fitted_by))

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any, **kwargs: Any) -> None:
        state_dict.setdefault(prefix + "fitted_by", torch.empty(0))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def pronunciations(self, word: str) -> list[Pronunciation]:
        """The lexicon's, or else guesses. A word with neither is left to the garbage model."""
        return self.dictionary.pronunciations(word) or (self.dictionary.guesses(word) if self._current else [])

    def _utterances(
        self, cepstra: Ragged, transcripts: Sequence[Sequence[str]], symbols: Sequence[str]
    ) -> list[hmm.Utterance]:
        features, quiet = hmm_features(cepstra)
        unit = {symbol: number for number, symbol in enumerate(symbols)}
        spelt = {
            word: [[unit[symbol] for symbol in variant] for variant in self.pronunciations(word)]
            for word in {word for words in transcripts for word in words}
        }
        parts = zip(features.unbind(), features.with_values(quiet).unbind(), transcripts, strict=True)
        return [hmm.Utterance(frames, silent, [spelt[word] for word in words]) for frames, silent, words in parts]

    @within_memory
    def fit(self, batch: Batch, transcripts: Sequence[Sequence[str]]) -> None:
        """Learn from each item's given phones or, if it has none, from its words.

        It stays unfitted if the given phones are not in the lexicon's phone set, since it could never use them.
        """
        given = {phones.decode(code) for code in batch["phone"].values.unique().tolist()} - {phones.UNKNOWN}
        symbols = sorted(given | self.dictionary.symbols, key=phones.encode)
        if not self.dictionary.symbols or len(set(map(phones.phone_set, symbols))) > 1:
            return
        self.inventory = torch.tensor([phones.encode(symbol) for symbol in symbols], device=self.device)
        self.fitted_by = torch.full((1,), self.revision, device=self.device)
        families, limit = phone_families(symbols, self.device), round(self.minutes * 60 * FRAMES_PER_SECOND)
        cepstra, has_phones = batch["cepstra"], batch["phone"].sizes
        columns = phone_states(batch, self.inventory)
        labelled: list[tuple[Tensor, Tensor]] = []
        spoken: list[hmm.Utterance] = []
        utterances = self._utterances(cepstra, transcripts, symbols)
        for utterance, states, known in zip(utterances, cepstra.with_values(columns).unbind(), has_phones, strict=True):
            if known:
                labelled.append((utterance.frames[:limit], states[:limit]))
            elif any(utterance.words):
                spoken += _first([utterance], limit)

        def estimate(pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
            frames, states = map(torch.cat, zip(*pairs, strict=True))
            self.hmm.fit(frames, states, families, components=min(4, len(frames) // _FRAMES_PER_COMPONENT))

        if not labelled and not spoken:
            self.inventory = self.inventory[:0]
            return
        if not spoken or sum(len(frames) for frames, _ in labelled) >= _FLAT_START_FRAMES // 2:
            estimate(labelled)
            return
        self.hmm.flat_start(list(_first(spoken, _FLAT_START_FRAMES)), families, rough_means(symbols, self.device))
        if sum(len(utterance.frames) for utterance in spoken) >= 2 * _FRAMES_PER_COMPONENT:
            # More voices and more components. Recordings whose transcript does not fit are left out.
            paths = zip(spoken, self.hmm.align(spoken), strict=True)
            found = [
                (u.frames, upload(p.columns, self.device)) for u, p in paths if self._quality(u, p) >= _GOOD_QUALITY
            ]
            if found:
                estimate(labelled + found)

    def _quality(self, utterance: hmm.Utterance, path: hmm.Path) -> float:
        """From 0 to 1: the share of the words found, times how much better than garbage they fit the speech."""
        found = path.words[path.words >= 0]
        expected = len(utterance.words) if utterance.complete or not len(found) else int(found.max()) + 1
        # Unknown words say nothing either way.
        judged = (path.columns < self.hmm.pause) | ((path.columns > self.hmm.pause) & (path.words < 0))
        own, garbage = path.shortfall[judged].sum(0).tolist()
        return len(found.unique()) / max(expected, 1) * max(0, 1 - own / garbage if garbage else 0)

    def _judged(
        self, utterances: Sequence[hmm.Utterance], paths: Sequence[hmm.Path], trusted: Sequence[bool], names: list[str]
    ) -> list[float | Failure]:
        """The quality of each transcript that matches. Where quality leaves that in doubt, decoys decide."""
        results: list[float | Failure] = []
        doubtful = {}
        for index, (utterance, path, trust) in enumerate(zip(utterances, paths, trusted, strict=True)):
            results.append(quality := self._quality(utterance, path))
            short = len(utterance.frames) <= _DECOY_FRAMES
            if trust:
                if quality < _MIN_TRUSTED_QUALITY:
                    results[-1] = Failure("words not found", "hardly any of those that the recogniser heard fit")
            elif quality < (least := _MIN_QUALITY if short else _GOOD_QUALITY):
                results[-1] = Failure(MISMATCH, f"quality {quality:.2f}, below {least}")
            elif short and quality < (_beyond_chance(len(utterance.words)) if self._current else _GOOD_QUALITY):
                doubtful[index] = Failure(MISMATCH, f"quality {quality:.2f}, and random words fit nearly as well")
        if doubtful:
            cases = {index: (utterances[index], paths[index]) for index in doubtful}
            for index in _decoys(self.dictionary, tuple(names)).unbeaten(self.hmm, cases):
                results[index] = doubtful[index]
        return results

    def forward(
        self, cepstra: Ragged, transcripts: Sequence[Sequence[str]], trusted: Sequence[bool] = ()
    ) -> list[Arrays | Failure]:
        """Segments with their phone, their times from the start of the frames, and the number of their word or -1.

        A `trusted` transcript is one that a recogniser heard. It is refused only if hardly any of it is found.
        """
        inventory = self.inventory.cpu().numpy()
        names = list(map(phones.decode, inventory.tolist()))
        paths = self.hmm.align(utterances := self._utterances(cepstra, transcripts, names))
        extra = [phones.encode(phones.PAUSE), phones.encode(phones.UNKNOWN)]
        codes = np.concatenate([inventory.repeat(STATES), extra])
        results: list[Arrays | Failure] = []
        qualities = self._judged(utterances, paths, trusted or [False] * len(paths), names)
        for path, quality in zip(paths, qualities, strict=True):
            if isinstance(quality, Failure):
                results.append(quality)
                continue
            columns, words, opens, opens_word = (column.numpy() for column in path[:4])
            # A pause or garbage that runs across windows, or across skipped words, is one segment.
            continues = (words < 0) & (np.roll(words, 1) < 0) & (columns == np.roll(columns, 1))
            first = np.union1d([0], np.flatnonzero(opens & ~continues))
            edges = np.concatenate([[0], first[1:] - 0.5, [len(columns)]]) / FRAMES_PER_SECOND
            times = np.stack([edges[:-1], edges[1:]], 1)
            symbols = codes[columns[first]]
            symbols[(words[first] < 0) & (np.diff(edges) < _SHORTEST_GARBAGE_SECONDS)] = extra[0]
            found = symbols, times, words[first], opens_word[first], np.array([quality])
            results.append(dict(zip(COLUMNS, found, strict=True)))
        return results


def _beyond_chance(words: int) -> float:
    """The quality that hardly any wrong transcript of so many words reaches."""
    return float(np.clip(0.35 + 0.8 / words**0.5, 0.52, 0.7))


@lru_cache(1)
def _decoys(lexicon: Lexicon, symbols: tuple[str, ...]) -> Decoys:
    return Decoys(([symbols.index(symbol) for symbol in word] for word in lexicon.examples()), len(symbols))


def _first(utterances: Sequence[hmm.Utterance], total: int) -> Iterator[hmm.Utterance]:
    """The first utterances, up to a total of frames."""
    for frames, quiet, words, complete in utterances:
        yield hmm.Utterance(frames[:total], quiet[:total], words, complete and len(frames) <= total)
        if (total := total - len(frames)) < 5 * FRAMES_PER_SECOND:
            return
