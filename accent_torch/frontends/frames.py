"""Cepstra every 10 ms, and the features that the HMMs read."""

from collections.abc import Collection, Sequence

import numpy as np
import torch
from torch import Tensor

from accent_torch.data import phones
from accent_torch.data.features import Batch
from accent_torch.data.waveforms import FramesPiece, FramesReader
from accent_torch.estimators.hmm import even_states
from accent_torch.frontends.sound import SoundFrontEnd
from accent_torch.ops.cepstra import Cepstra
from accent_torch.ops.precision import full_precision
from accent_torch.ops.sequences import deltas, quantiles
from accent_torch.ragged import Ragged, ranges

_NATS_PER_DECIBEL = 0.23
# Energy and the first three cepstra, in deviations from the mean of speech. Each line that fits a phone adds.
_ROUGH_MEANS = {
    "vowel": (0.75, 0.5, 0, -1),
    "vowel front": (0, -0.5, 0, 1.5),
    "vowel high": (0, 0, 0.5, 0.5),
    "nasal": (0.5, 0.25, 1, 0),
    "lateral": (0.5, 0.5, 0.5, -0.5),
    "rhotic": (0.5, 0.5, 0.5, -1),
    "glide": (0.5, 0.5, 1, -0.5),
    "stop": (-1.5, -0.5, -0.5, 0),
    "stop voiced": (0.5, 0.5, 0.5, 0),
    "fricative": (-1.5, -1, -1, 0),
    "fricative voiced": (0.5, 0.5, 0.5, 0),
    "affricate": (-1.5, -1, -1, 0),
    "postalveolar": (0.75, -1, 0, 1.5),
    "pause": (-2.5, -0.5, -0.5, 0),
}


class SpeechFrames(SoundFrontEnd):
    """12 MFCCs and log energy from 15 ms windows, with the frames that each phone covers if the phones are known.

    Args:
        low_hz: The bottom of the band that is analysed.
        high_hz: Its top. The default band is one that telephone recordings also have.
        any_rate: Also accept recordings whose sample rate does not reach `high_hz`.
    """

    stored = ("cepstra", "phone", "bounds")
    phones_needed = "to fit"

    def __init__(self, low_hz: float = 300.0, high_hz: float = 3400.0, any_rate: bool = False) -> None:
        super().__init__(low_hz, high_hz)
        self.any_rate = any_rate
        self.cepstra = Cepstra(self.sample_rate, low_hz, high_hz, window_seconds=0.015)

    def reader(self) -> FramesReader:
        return FramesReader(self.sample_rate, 0 if self.any_rate else self.high_hz)

    @full_precision()
    def forward(
        self, items: Sequence[Sequence[FramesPiece]], states: Sequence[None], columns: Collection[str]
    ) -> tuple[Batch, Sequence[None]]:
        pieces = [piece for item in items for piece in item]
        cepstra = self.cepstra(self.ragged([piece.samples for piece in pieces]))
        skips, counts = torch.tensor([piece[1:3] for piece in pieces], device=self.device).unbind(1)
        lengths = counts.new_tensor([sum(piece.count for piece in item) for item in items])
        return {
            "cepstra": Ragged(cepstra.values[ranges(cepstra.starts + skips, counts).values], lengths),
            "phone": self.ragged([np.concatenate([piece.phones for piece in item]) for item in items]),
            "bounds": self.ragged([np.concatenate([piece.bounds for piece in item]) for item in items]),
        }, states


def hmm_features(cepstra: Ragged) -> tuple[Ragged, Tensor]:
    """Cepstra standardised within each recording, with their first and second deltas; and which frames are quiet.

    Only frames well above the noise set the mean and the spread, so the length of the pauses makes no difference.
    """
    energy = cepstra.with_values(cepstra.values[:, -1])
    noise, peak = quantiles(energy, [0.05, 0.999])[cepstra.owners].unbind(1)
    noise = noise.maximum(peak - 65 * _NATS_PER_DECIBEL)  # digital silence says nothing about the noise
    values = torch.cat([cepstra.values[:, :-1], energy.values.maximum(noise - 1)[:, None]], 1)
    level = (energy.values - noise) / (peak - noise).clamp(min=1)
    loud = level >= level.new_tensor(0.2).minimum(energy.with_values(level).mean()[cepstra.owners])
    centred = values - cepstra.with_values(values).select(loud).mean().nan_to_num()[cepstra.owners]
    spread = cepstra.with_values(centred.square()).select(loud).mean().nan_to_num().sqrt().clamp(min=0.1)
    static = cepstra.with_values(centred / spread[cepstra.owners])
    first = deltas(static)
    return cepstra.with_values(torch.cat([static.values, 4 * first.values, 10 * deltas(first).values], 1)), level < 0.08


def has_speech(cepstra: Ragged) -> Tensor:
    """Whether each recording's level rises and falls as speech does. Steady noise and tones do not; music may."""
    low, high = quantiles(cepstra.with_values(cepstra.values[:, -1]), [0.05, 0.99]).unbind(1)
    return high - low > 9 * _NATS_PER_DECIBEL


def phone_families(symbols: Sequence[str], device: torch.device) -> Tensor:
    """Phones of one manner and voicing make a family."""
    manners, voiced = len(phones.BROAD_CLASSES), phones.ATTRIBUTES.index("voiced")
    table = [phones.attributes(symbol) for symbol in symbols]
    return torch.tensor([2 * int(row[:manners].argmax()) + int(row[voiced]) for row in table], device=device)


def rough_means(symbols: Sequence[str], device: torch.device) -> Tensor:
    """A guess at the `hmm_features` of each phone and then of the pause, from its broad attributes.

    From identical phones, training cannot tell how many words a part of a long recording holds, and learns wrong ones.
    """
    kinds = np.array([[name in kind.split() for name in phones.ATTRIBUTES] for kind in _ROUGH_MEANS])
    fits = (np.array([phones.attributes(symbol) for symbol in (*symbols, phones.PAUSE)])[:, None] >= kinds).all(2)
    means = np.zeros((len(symbols) + 1, 39), np.float32)
    means[:, [12, 0, 1, 2]] = fits @ np.array(list(_ROUGH_MEANS.values()))
    return torch.from_numpy(means).to(device)


def phone_units(codes: Tensor, inventory: Tensor) -> Tensor:
    """Each phone's place in a sorted inventory of codes, or -1."""
    place = torch.searchsorted(inventory, codes).clamp(max=len(inventory) - 1)
    return place.where(inventory[place] == codes, -1)


def phone_states(batch: Batch, inventory: Tensor) -> Tensor:
    """The HMM column of each frame, going by the phones that came with the cepstra."""
    units = batch["phone"].with_values(phone_units(batch["phone"].values, inventory))
    return even_states(batch["cepstra"], units, batch["bounds"].values, len(inventory))
