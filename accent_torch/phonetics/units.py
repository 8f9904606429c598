"""Phones as the units of an HMM, or as the groups of a head."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from accent_torch.estimators.hmm import even_states
from accent_torch.phonetics import phones
from accent_torch.ragged import Batch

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
