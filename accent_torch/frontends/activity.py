"""The one step that decides, for every sound recipe, whether a recording has speech and where."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor

from accent_torch.errors import ItemError
from accent_torch.networks.speech_detector import BLOCK_CHUNKS, CHUNK_SECONDS, speech_detector
from accent_torch.ops.precision import full_precision
from accent_torch.ragged import Ragged
from accent_torch.transfer import upload

FRAME_SECONDS = 0.04
_LEAST_PROBABILITY, _MARGIN_CHUNKS = 0.3, 5
# Speech in noise or a hall is seldom sure, but is most of the sound. Speech between long noises is the other way round.
_LEAST_SHARE, _SURE, _SURE_CHUNKS = 0.35, 0.9, 30
Activity = Float[Tensor, "2 chunk"]  # the probability of speech, and the power


class Heard(NamedTuple):
    """What the pieces of a recording have shown so far."""

    speech_energy: float = 0.0
    energy: float = 0.0
    surest: float = 0.0  # the highest mean probability over about a second

    def and_then(self, pieces: Sequence[Activity]) -> "Heard":
        probability, power = np.hstack([piece.numpy() for piece in pieces]).astype(float)
        surest = np.convolve(probability, np.ones(_SURE_CHUNKS)).max() / _SURE_CHUNKS
        return Heard(self.speech_energy + probability @ power, self.energy + power.sum(), max(self.surest, surest))

    def require_speech(self) -> None:
        if self.surest < _SURE and self.speech_energy <= _LEAST_SHARE * self.energy:
            raise ItemError("no speech", "it sounds like noise, music or a tone")


@full_precision()
def detect(signals: Ragged, sample_rate: int) -> list[Activity]:
    """For each signal, on the host. Those within a factor of two in length are taken together."""
    detector = speech_detector(sample_rate, signals.device)
    counts = [-(-size // detector.hop) for size in signals.sizes]
    order, found = sorted(range(len(counts)), key=counts.__getitem__), []
    for _, alike in groupby(order, lambda index: (counts[index] // BLOCK_CHUNKS).bit_length()):
        own = list(alike)
        rows = detector(signals.rows(upload(own, signals.device), signals.sizes[own[-1]]))
        found.append((own, rows.transpose(0, 1).flatten(1)))
    joined = torch.cat([rows for _, rows in found], 1).cpu()
    parts = joined.split([rows.shape[1] // len(own) for own, rows in found for _ in own], 1)
    by_index = dict(zip(order, parts, strict=True))
    return [by_index[index][:, :count] for index, count in enumerate(counts)]


def near_speech(probabilities: Float[Tensor, "item chunk"], frames: int) -> Bool[Tensor, "item frame"]:
    """Which of the first 40 ms frames lie in speech, or within 0.16 s of it."""
    near = F.max_pool1d(probabilities[:, None], 2 * _MARGIN_CHUNKS + 1, 1, _MARGIN_CHUNKS)[:, 0] > _LEAST_PROBABILITY
    centres = (torch.arange(frames, device=near.device) + 0.5) * (FRAME_SECONDS / CHUNK_SECONDS)
    return near[:, centres.long().clamp(max=near.shape[1] - 1)]
