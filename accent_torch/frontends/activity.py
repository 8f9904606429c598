"""The one step that decides, for every sound recipe, whether a recording has speech and where."""

from itertools import groupby

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor

from accent_torch.networks.speech_detector import BLOCK_CHUNKS, CHUNK_SECONDS, speech_detector
from accent_torch.ops.precision import full_precision
from accent_torch.ragged import Ragged
from accent_torch.transfer import upload

FRAME_SECONDS = 0.04
_LEAST_PROBABILITY, _MARGIN_CHUNKS = 0.3, 5
# Speech in noise or a hall is seldom sure, but is most of the sound. Speech between long noises is the other way round.
_LEAST_SHARE, _SURE, _SURE_CHUNKS = 0.35, 0.9, 30
Activity = Float[Tensor, "2 chunk"]  # the probability of speech, and the power
Totals = Float[Tensor, "piece 3"]


def speech_totals(activity: Float[Tensor, "piece 2 chunk"]) -> Totals:
    """The energy of the speech, that of all sound, and the highest mean probability over about a second."""
    probability, power = activity.double().unbind(1)
    surest = F.pad(probability, (_SURE_CHUNKS, 0)).unfold(1, _SURE_CHUNKS, 1).mean(2).amax(1)
    return torch.stack([(probability * power).sum(1), power.sum(1), surest], 1)


def has_speech(totals: Float[Tensor, "*recording piece 3"]) -> Bool[Tensor, "*recording"]:
    speech, sound, surest = totals.unbind(-1)
    return (surest.amax(-1) >= _SURE) | (speech.sum(-1) > _LEAST_SHARE * sound.sum(-1))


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


def near_speech(
    probabilities: Float[Tensor, "item chunk"], frames: int, seconds: float = FRAME_SECONDS
) -> Bool[Tensor, "item frame"]:
    """Which of the first frames, of this length, lie in speech, or within 0.16 s of it."""
    near = F.pad(probabilities > _LEAST_PROBABILITY, (_MARGIN_CHUNKS,) * 2).unfold(1, 2 * _MARGIN_CHUNKS + 1, 1).any(2)
    centres = (torch.arange(frames, device=near.device) + 0.5) * (seconds / CHUNK_SECONDS)
    return near[:, centres.long().clamp(max=near.shape[1] - 1)]
