"""The audio paper's baseline: one phone recogniser and one phone bigram for each accent."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from accent_torch.errors import InputError
from accent_torch.estimators.hmm import state_families
from accent_torch.estimators.mixtures import Mixtures
from accent_torch.estimators.sampling import Reservoir
from accent_torch.estimators.topology import STATES, loop_graphs, self_loops
from accent_torch.heads.base import Head, Scorer, Targets
from accent_torch.ops import trellis
from accent_torch.ops.precision import full_precision
from accent_torch.ops.speech_frames import hmm_features
from accent_torch.phonetics import phones
from accent_torch.phonetics.units import phone_families, phone_states
from accent_torch.ragged import Batch, Ragged, ranges

_SCALE = 0.25
_STRETCH_FRAMES = 500  # recordings are scored in stretches, so that one long one does not hold up the batch


class PhoneRecognisers(Head):
    """The accent whose recogniser gives a recording the highest likelihood wins. That needs no transcript.

    Args:
        components: Gaussians in each state.
        strength: Each accent's means are adapted from those of all accents, which count as this many frames.
        pauses: Score the pauses too, and count them as speech.
    """

    summed, least_amount, least_crop = True, 50, 50
    means: Tensor  # (class, state, component, dim)
    bigrams: Tensor  # (class, phone + 1, phone + 1), the pause last

    def __init__(self, components: int = 8, strength: float = 16.0, pauses: bool = False) -> None:
        super().__init__("means", "bigrams")
        if components < 1 or strength <= 0:
            raise InputError("components and strength must be positive.")
        self.components, self.strength, self.pauses = components, strength, pauses
        self.shared = Mixtures()

    @property
    def columns(self) -> list[str]:
        return ["cepstra", "phone", "bounds", *["speech"] * (not self.pauses)]

    @full_precision()
    def fit(self, batches: Iterable[Batch], targets: Targets, seed: int = 0) -> dict[str, Any]:
        inventory = torch.cat([batch["phone"].values.unique() for batch in batches]).unique()
        inventory = inventory[inventory != phones.encode(phones.UNKNOWN)]
        symbols = [phones.decode(code) for code in inventory.tolist()]
        phones.require_one_set(symbols)
        units, classes = len(symbols), targets.classes

        def labelled(batch: Batch, part: Targets) -> tuple[Tensor, Tensor, Tensor, Tensor]:
            """The usable frames, with their column, slot and class, and item."""
            frames = hmm_features(batch["cepstra"])[0]
            columns = phone_states(batch, inventory)
            usable = (part.final & (batch["phone"].lengths > 0))[frames.owners] & (columns <= STATES * units)
            items = frames.owners[usable]
            return frames.values[usable], columns[usable], ((part.folds + 1) * classes + part.labels)[items], items

        reservoir = Reservoir(64 << 20, seed)
        slots = int(targets.folds.max()) + 2  # everything is counted by fold, the items never held back coming first
        pairs = torch.zeros(slots * classes * (units + 1) ** 2, device=self.device)
        for batch, part in targets.alongside(batches) if units else ():
            frames, columns, labels, items = labelled(batch, part)
            reservoir.add(torch.cat([frames, columns[:, None]], 1))
            opens = (columns[1:] % STATES == 0) & (columns[1:] != columns[:-1]) & (items[1:] == items[:-1])
            cells = (labels[1:] * (units + 1) + columns[:-1] // STATES) * (units + 1) + columns[1:] // STATES
            pairs += cells[opens].bincount(minlength=len(pairs))
        self._pairs = pairs.view(slots, classes, units + 1, -1)
        if not self._pairs.sum((0, 2, 3)).all():
            raise InputError(
                "A class has no recording with phones to train on: no alignment, and no transcript that fits."
            )

        sample, families = reservoir.rows(), state_families(phone_families(symbols, self.device))
        self.shared.fit(sample[:, :-1], sample[:, -1].long(), families, self.components)
        statistics = self.shared.means.new_zeros(slots * classes, *self.shared.weights.shape, sample.shape[1])
        for batch, part in targets.alongside(batches):
            frames, columns, labels, _ = labelled(batch, part)
            for cell in labels.unique().tolist():
                statistics[cell] += self.shared.statistics(frames[labels == cell], columns[labels == cell])
        self._statistics = statistics.unflatten(0, (slots, classes))
        self.means, self.bigrams = self._adapt(self._statistics.sum(0), self._pairs.sum(0))
        return {"phones": units}

    def _adapt(self, statistics: Tensor, pairs: Tensor) -> tuple[Tensor, Tensor]:
        """Each accent's means, and its bigram, which is smoothed with that of all accents."""
        means = Mixtures().adapt(statistics, self.shared.means, self.strength).means
        means[:, -1] = self.shared.means[-1]  # the sound of the pauses tells of the room, not of the accent
        return means, F.normalize(pairs + 20 * F.normalize(pairs.sum(0) + 0.5, 1, -1), 1, -1).log()

    def without_fold(self, fold: int, batches: Iterable[Batch], targets: Targets, seed: int = 0) -> Scorer:
        others = torch.arange(len(self._pairs), device=self.device) != fold + 1
        return partial(self._likelihoods, *self._adapt(self._statistics[others].sum(0), self._pairs[others].sum(0)))

    def _heard(self, batch: Batch) -> Ragged:
        """The cepstra in and near speech. No recording is left with none."""
        cepstra = batch["cepstra"]
        return cepstra if self.pauses else cepstra.select(batch["speech"].values | (cepstra.steps() == 0))

    def amounts(self, batch: Batch) -> Float[Tensor, " item"]:
        return self._heard(batch).lengths

    def forward(self, batch: Batch) -> Float[Tensor, "item class"]:
        return self._likelihoods(self.means, self.bigrams, batch)

    @full_precision()
    def _likelihoods(self, all_means: Tensor, bigrams: Tensor, batch: Batch) -> Float[Tensor, "item class"]:
        frames = hmm_features(self._heard(batch))[0]
        counts = (frames.lengths + _STRETCH_FRAMES - 1) // _STRETCH_FRAMES
        stretches = ranges(torch.zeros_like(counts), counts)
        lengths = (frames.lengths[stretches.owners] - stretches.values * _STRETCH_FRAMES).clamp(max=_STRETCH_FRAMES)
        stay, scores = self_loops(self.bigrams.shape[1] - 1, self.device), []
        for means, bigram in zip(all_means, bigrams, strict=True):  # a class at a time bounds the memory
            emissions = self.shared(frames.values, means).mul_(_SCALE)
            best = emissions.amax(1, keepdim=True)
            graphs = loop_graphs(stay, bigram.expand(len(lengths), -1, -1))
            paths = trellis.forward(graphs, Ragged(emissions - best, lengths))
            scores.append(stretches.with_values(paths.double()).sum() + frames.with_values(best[:, 0].double()).sum())
        return torch.stack(scores, 1)

    def embedding(self, batch: Batch) -> Float[Tensor, "item dim"]:
        """How much the features vary and move in the loud frames, which noise and rooms change."""
        frames, quiet = hmm_features(self._heard(batch))
        return frames.with_values(frames.values.abs().where(~quiet[:, None], torch.nan)).mean().nan_to_num()
