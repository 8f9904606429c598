"""How much better a transcript fits its recording than wrong transcripts of the same length do.

An accent, a microphone or a poorly trained model lowers the score of every transcript, so it cancels out.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch.nn.utils.rnn import pad_sequence

from accent_torch.estimators.hmm import Path, UnitHMM, Utterance, batches_that_fit
from accent_torch.estimators.topology import STATES
from accent_torch.ops.precision import full_precision
from accent_torch.ops.trellis import chain_scores
from accent_torch.ragged import Ragged
from accent_torch.transfer import upload

_DECOYS = 24
_MIN_LEAD = 2.6
_OPENING_WORDS, _MIN_OPENING_LEAD = 20, 3.0  # higher, since the transcript itself chose where its opening ends
_OWN_SHARE = 0.3  # of a decoy's words, so that decoys have common words in them as real sentences do
_FEWEST_WORDS = 20  # of each length; random phones make up for what a small lexicon lacks
_SCALE = 0.25
_WORST_FRAME = -4.0  # in nats, so that a cough or one odd vowel cannot decide
_PAUSE_BONUS = 0.25  # in nats a frame, so that phones do not spread over breaths and room noise
_STEPS_PER_STATE = 2


class Decoys:
    """`words` are pronunciations from the lexicon, as the HMM's units."""

    def __init__(self, words: Iterable[Sequence[int]], units: int) -> None:
        self.units = units
        self._given: dict[int, list[Sequence[int]]] = defaultdict(list)
        self._pools: dict[int, NDArray[np.int64]] = {}
        for word in words:
            self._given[len(word)].append(word)

    def _pool(self, length: int) -> NDArray[np.int64]:
        if length not in self._pools:
            filler = np.random.default_rng(0).integers(self.units, size=(_FEWEST_WORDS, length))
            self._pools[length] = np.array([*self._given[length], *filler[len(self._given[length]) :]])
        return self._pools[length]

    def chains(self, utterance: Utterance) -> NDArray[np.int64]:
        """The columns of the transcript and then of each decoy, with a pause around every word: (chain, state)."""
        random, pause, words = np.random.default_rng(0), STATES * self.units, []
        for variants in utterance.words:
            columns = np.full((1 + _DECOYS, 2 * STATES), pause + 1)
            if variants:
                pool = self._pool(len(variants[0]))
                units = pool[random.integers(len(pool), size=1 + _DECOYS)]
                own = random.random(1 + _DECOYS) < _OWN_SHARE * (1 - 1 / len(utterance.words))
                units[0] = units[own] = variants[0]
                columns = (STATES * units[:, :, None] + np.arange(STATES)).reshape(1 + _DECOYS, -1)
            words.append(np.column_stack([columns, np.full(1 + _DECOYS, pause)]))
        places = random.random((1 + _DECOYS, len(words)))
        places[0].sort()
        order = places.repeat([word.shape[1] for word in words], 1).argsort(1, kind="stable")
        return np.column_stack([np.full(1 + _DECOYS, pause), np.take_along_axis(np.hstack(words), order, 1)])

    def unbeaten(self, hmm: UnitHMM, cases: Mapping[int, tuple[Utterance, Path]]) -> list[int]:
        """The cases whose transcript does not lead its decoys. A long one's opening mostly settles it, and sooner."""

        def leads(cuts: Mapping[int, tuple[int | None, int | None]]) -> dict[int, float]:
            parts, spoken = [], []
            for index, (frames, words) in cuts.items():
                whole, path = cases[index]
                parts.append(Utterance(whole.frames[:frames], whole.quiet[:frames], whole.words[:words]))
                spoken.append(int((path.columns[:frames] != hmm.pause).sum()))
            return dict(zip(cuts, self.leads(hmm, parts, spoken), strict=True))

        openings = {
            index: (end, _OPENING_WORDS)
            for index, (utterance, path) in cases.items()
            if len(utterance.words) > 2 * _OPENING_WORDS and (end := int((path.words >= _OPENING_WORDS).int().argmax()))
        }
        settled = {index for index, lead in leads(openings).items() if lead >= _MIN_OPENING_LEAD}
        rest = leads({index: (None, None) for index in cases if index not in settled})
        return [index for index, lead in rest.items() if lead < _MIN_LEAD]

    @full_precision()
    def leads(self, hmm: UnitHMM, utterances: Sequence[Utterance], spoken: Sequence[int]) -> list[float]:
        """In standard deviations of the decoys' scores, given the number of frames of speech in each utterance.

        Frames are summed into steps as long as the rate of speech allows. That is quicker, and keeps a wrong
        transcript from hurrying through the phones that do not fit.
        """
        result = [0.0] * len(utterances)
        for batch in batches_that_fit(utterances, 2):
            chains = [torch.from_numpy(self.chains(utterances[index])).T for index in batch]
            frames = hmm.emissions([utterances[index] for index in batch], _SCALE, emphasised=False)
            scores = F.softplus(frames.values - _WORST_FRAME)
            scores[:, hmm.pause] += _PAUSE_BONUS
            strides = [spoken[i] / (_STEPS_PER_STATE * len(own)) for i, own in zip(batch, chains, strict=True)]
            steps = [
                (np.arange(n) / max(1, stride)).astype(int) for n, stride in zip(frames.sizes, strides, strict=True)
            ]
            sizes = [int(own[-1]) + 1 for own in steps]
            rows = np.concatenate([own + first for own, first in zip(steps, np.cumsum([0, *sizes]), strict=False)])
            summed = scores.new_zeros(sum(sizes), scores.shape[1]).index_add_(0, upload(rows, scores.device), scores)
            padded = upload(pad_sequence(chains, True, -1), scores.device).mT
            own, others = chain_scores(padded, Ragged.of(summed, sizes), hmm.pause).split([1, _DECOYS], 1)
            lead = ((own[:, 0] - others.mean(1)) / (others.std(1) + 1e-3)).nan_to_num(0)  # 0 if the words cannot fit
            for index, value in zip(batch, lead.tolist(), strict=True):
                result[index] = value
        return result
