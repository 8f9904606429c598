"""A batched autocorrelation pitch tracker that decides voicing, after Boersma (1993), with Praat's default costs."""

import math

import torch
from jaxtyping import Float
from torch import Tensor, nn

from accent_torch.ops.cepstra import FRAMES_PER_SECOND, power_spectrum
from accent_torch.ops.chunks import in_chunks
from accent_torch.ops.precision import full_precision
from accent_torch.ops.sequences import windows
from accent_torch.ragged import Ragged

_VOICING_THRESHOLD = 0.45
_SILENCE_THRESHOLD = 0.03
_OCTAVE_COST = 0.01
_OCTAVE_JUMP_COST = 0.35
_VOICING_CHANGE_COST = 0.14
_CANDIDATES = 4
_PATH_RADIUS = 8
_LOUDNESS_RADIUS = 100
REACH_FRAMES = _PATH_RADIUS + _LOUDNESS_RADIUS + 3


class Pitch(nn.Module):
    """F0 in hertz every 10 ms, NaN where unvoiced: (sample,) -> (frame,).

    A frame's result depends only on the `REACH_FRAMES` frames on either side. So there is no loop over the length of
    the recording, and a long one can be tracked in overlapping pieces with the same result.
    """

    window: Tensor
    cosines: Tensor
    window_correlation: Tensor

    def __init__(self, sample_rate: int = 8000, floor_hz: float = 75, ceiling_hz: float = 500) -> None:
        super().__init__()
        self.sample_rate, self.floor_hz = sample_rate, floor_hz
        self.shortest, self.longest = int(sample_rate / ceiling_hz), math.ceil(sample_rate / floor_hz)
        size = 2 * round(1.5 * sample_rate / floor_hz)  # three of the longest periods
        self.fft_size = 1 << (size + self.longest).bit_length()
        self.register_buffer("window", torch.hann_window(size + 2, periodic=False)[1:-1], persistent=False)
        # The inverse transform of a power spectrum, for lag 0 and the lags in question only.
        lags = torch.tensor([0, *range(self.shortest - 1, self.longest + 2)])
        cosines = (torch.arange(self.fft_size // 2 + 1).double()[:, None] * lags * 2 * math.pi / self.fft_size).cos()
        cosines[1:-1] *= 2
        self.register_buffer("cosines", cosines.float() / self.fft_size, persistent=False)
        self.register_buffer("window_correlation", self._correlate(self.window[None])[0], persistent=False)

    @full_precision()
    def forward(self, signals: Ragged) -> Ragged:
        frames = windows(signals, len(self.window), self.sample_rate // FRAMES_PER_SECOND)
        parts = in_chunks(self._analyse, frames.values, size=512, row_bytes=20 * self.fft_size)
        hertz, voiced, peak = map(torch.cat, zip(*parts, strict=True))
        hertz, voiced = hertz.T, voiced.T
        loudness = peak / _largest_near(frames.with_values(peak), _LOUDNESS_RADIUS).clamp(min=1e-9)
        unvoiced = _VOICING_THRESHOLD + (2 - loudness * (1 + _VOICING_THRESHOLD) / _SILENCE_THRESHOLD).clamp(min=0)
        hertz = torch.cat([torch.full_like(hertz[:1], torch.nan), hertz])
        choice = _best_path(frames, hertz.log2(), torch.cat([unvoiced[None], voiced]))
        return frames.with_values(hertz.gather(0, choice[None])[0])

    def _analyse(self, frames: Float[Tensor, "frame size"]) -> tuple[Tensor, Tensor, Float[Tensor, " frame"]]:
        """The candidates, and the peak of the middle period: that of the whole window would let voicing spread."""
        windowed = (frames - frames.mean(1, keepdim=True)).mul_(self.window)
        margin = (len(self.window) - self.longest) // 2
        return *self._candidates(windowed), windowed[:, margin:-margin].abs().amax(1)

    def _correlate(self, frames: Float[Tensor, "frame size"]) -> Float[Tensor, "frame lag"]:
        """Normalised autocorrelation from one lag before the shortest period to one after the longest."""
        correlation = power_spectrum(frames, self.fft_size) @ self.cosines
        return correlation[:, 1:] / correlation[:, :1].clamp(min=1e-20)

    def _candidates(self, frames: Tensor) -> tuple[Float[Tensor, "frame candidate"], Float[Tensor, "frame candidate"]]:
        """The frequency and strength of the best peaks, each placed by a parabola."""
        correlation = self._correlate(frames) / self.window_correlation
        before, at, after = correlation[:, :-2], correlation[:, 1:-1], correlation[:, 2:]
        slope = (after - before) / 2
        shift = (slope / (2 * at - before - after).clamp(min=1e-9)).clamp(-0.5, 0.5)
        height = at + slope * shift / 2
        hertz = self.sample_rate / (torch.arange(self.shortest, self.longest + 1, device=frames.device) + shift)
        strength = torch.minimum(height, 2 - height) + _OCTAVE_COST * (hertz / self.floor_hz).log2()
        strength, index = strength.where((at > before) & (at >= after), -10).topk(_CANDIDATES)
        return hertz.gather(1, index), strength


def _largest_near(values: Ragged, radius: int) -> Float[Tensor, " frame"]:
    """The maximum within `radius` frames in the same sequence. Each pass triples the reach."""
    (first, last), places, largest, reach = values.bounds(), values.positions(), values.values, 0
    while step := min(2 * reach + 1, radius - reach):
        before, after = largest[(places - step).maximum(first)], largest[(places + step).minimum(last)]
        largest, reach = largest.maximum(before).maximum(after), reach + step
    return largest


def _best_path(frames: Ragged, octaves: Float[Tensor, "state frame"], strength: Float[Tensor, "state frame"]) -> Tensor:
    """Each frame's state on the best path through its neighbourhood. State 0 is unvoiced and has NaN octaves."""
    jump = (octaves[:, None, :-1] - octaves[None, :, 1:]).abs() * _OCTAVE_JUMP_COST
    cost = jump.nan_to_num(_VOICING_CHANGE_COST)
    cost[0, 0] = 0
    joined = frames.owners[1:] == frames.owners[:-1]
    past, future = torch.zeros_like(strength), torch.zeros_like(strength)
    for _ in range(_PATH_RADIUS):
        past[:, 1:] = ((strength + past)[:, None, :-1] - cost).amax(0) * joined
        future[:, :-1] = ((strength + future)[None, :, 1:] - cost).amax(1) * joined
    return (past + strength + future).T.contiguous().argmax(1)
