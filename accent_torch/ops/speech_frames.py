"""From cepstra to the features that the HMMs read."""

import torch
from torch import Tensor

from accent_torch.ops.sequences import deltas, quantiles
from accent_torch.ragged import Ragged

_NATS_PER_DECIBEL = 0.23


def hmm_features(cepstra: Ragged) -> tuple[Ragged, Tensor]:
    """Cepstra standardised within each recording, with their first and second deltas; and which frames are quiet.

    Only frames well above the noise set the mean and the spread, so the length of the pauses makes no difference.
    """
    energy = cepstra.with_values(cepstra.values[:, -1])
    noise, peak = quantiles(energy, [0.05, 0.999])[cepstra.owners].unbind(1)
    noise = noise.maximum(peak - 65 * _NATS_PER_DECIBEL)  # digital silence says nothing about the noise
    values = torch.cat([cepstra.values[:, :-1], energy.values.maximum(noise - 1)[:, None]], 1)
    level = (energy.values - noise) / (peak - noise).clamp(min=1)
    loud = level >= energy.with_values(level).mean().clamp(max=0.2)[cepstra.owners]

    def mean_of_the_loud(rows: Tensor) -> Tensor:
        return cepstra.with_values(rows.where(loud[:, None], torch.nan)).mean().nan_to_num()

    centred = values - mean_of_the_loud(values)[cepstra.owners]
    spread = mean_of_the_loud(centred.square()).sqrt().clamp(min=0.1)
    static = cepstra.with_values(centred / spread[cepstra.owners])
    first = deltas(static)
    return cepstra.with_values(torch.cat([static.values, 4 * first.values, 10 * deltas(first).values], 1)), level < 0.08
