"""Changes to batches of waveforms. Each item has its own settings, and its result does not depend on the others."""

import math

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

Waveforms = Float[Tensor, "item sample"]
Setting = Float[Tensor, " item"]
KNOTS = 12  # of a spectral shape, evenly spaced in mels up to 8 kHz


def change_speed(waveforms: Waveforms, speeds: Setting, delays: Setting, samples: int) -> Waveforms:
    """Play each that many times as fast, which scales pitch and formants too, after `delays` samples of silence."""
    places = (torch.arange(samples, device=waveforms.device) - delays.double()[:, None]) * speeds.double()[:, None]
    before, padded = places.floor(), F.pad(waveforms, (4, 4))
    first, t = (before.long() + 3).clamp(0, padded.shape[1] - 4), (places - before).float()
    a, b, c, d = (padded.gather(1, first + tap) for tap in range(4))
    # The cubic through four samples. Speech below 4 kHz is smooth enough for it at 16 kHz.
    return b + t * (c - a / 3 - b / 2 - d / 6 + t * ((a + c) / 2 - b + t * ((d - a) / 6 + (b - c) / 2)))


def convolve(waveforms: Waveforms, responses: Float[Tensor, "item tap"], delay: int = 0) -> Waveforms:
    """As long as the waveforms, and `delay` samples earlier."""
    size = 1 << (waveforms.shape[1] + responses.shape[1]).bit_length()
    product = torch.fft.rfft(waveforms, size) * torch.fft.rfft(responses, size)
    return torch.fft.irfft(product, size)[:, delay : delay + waveforms.shape[1]]


def equalise(
    waveforms: Waveforms, decibels: Float[Tensor, "item knot"], band: Float[Tensor, "item 2"], sample_rate: int
) -> Waveforms:
    """A linear-phase filter with a smooth spectral shape, which passes only a band, as a line or a codec does."""
    taps = sample_rate // 16
    hertz = torch.fft.rfftfreq(taps, 1 / sample_rate, device=waveforms.device)
    place = (hertz / 700).log1p() / math.log1p(8000 / 700) * (KNOTS - 1)
    shape = decibels @ (1 - (place - torch.arange(KNOTS, device=hertz.device)[:, None]).abs()).clamp(min=0)
    passed = ((hertz - band[:, :1]) / 60).clamp(0, 1) * ((band[:, 1:] - hertz) / 200).clamp(0, 1)
    responses = torch.fft.irfft(10 ** (shape / 20) * passed, taps).roll(taps // 2, 1)
    return convolve(waveforms, responses * torch.hann_window(taps, device=hertz.device), taps // 2)


def room_responses(noise: Float[Tensor, "item tap"], seconds: Setting, direct: Setting, sample_rate: int) -> Tensor:
    """The direct sound, `direct` decibels above a tail of noise that falls by 60 dB in `seconds`."""
    time = torch.arange(noise.shape[1], device=noise.device) / sample_rate
    tail = F.normalize(noise * 10 ** (-3 * time / seconds[:, None]) * (time > 0.003), dim=1)
    return tail * 10 ** (-direct[:, None] / 20) + (time == 0)


def add_noise(waveforms: Waveforms, noise: Waveforms, decibels: Setting) -> Waveforms:
    """At this signal-to-noise ratio. Both are zero beyond each item's end."""
    return waveforms + F.normalize(noise, dim=1) * (waveforms.norm(dim=1) * 10 ** (-decibels / 20))[:, None]
