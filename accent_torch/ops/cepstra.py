"""Mel-frequency cepstral coefficients and log energy."""

import torch
from torch import Tensor, nn
from torchaudio.functional import create_dct, melscale_fbanks

from accent_torch.ops.chunks import joined
from accent_torch.ops.precision import full_precision
from accent_torch.ops.sequences import windows
from accent_torch.ragged import Ragged

FRAMES_PER_SECOND = 100
_FLOOR = 1e-10  # about the power of 16-bit rounding noise, so digital silence is no outlier


def power_spectrum(frames: Tensor, size: int) -> Tensor:
    squares = torch.view_as_real(torch.fft.rfft(frames, size)).square()
    return squares[..., 0] + squares[..., 1]


class Cepstra(nn.Module):
    """Coefficients 1 to `count`, then log energy, from Hamming windows: (sample,) -> (frame, count + 1).

    Both see only the band from `low_hz` to `high_hz`, so what a recording holds outside it makes no difference.
    """

    window: Tensor
    filters: Tensor
    transform: Tensor

    def __init__(
        self,
        sample_rate: int = 8000,
        low_hz: float = 300,
        high_hz: float = 3400,
        count: int = 12,
        bands: int = 24,
        window_seconds: float = 0.025,
    ) -> None:
        super().__init__()
        self.hop = sample_rate // FRAMES_PER_SECOND
        size = round(sample_rate * window_seconds)
        self.fft_size = 1 << (max(size, sample_rate // 40) - 1).bit_length()
        filters = melscale_fbanks(self.fft_size // 2 + 1, low_hz, high_hz, bands, sample_rate)
        # Pre-emphasis, 1 - 0.97/z, as a weight on each frequency. The last column sums the band without it.
        emphasis = 1 + 0.97**2 - 2 * 0.97 * torch.cos(torch.linspace(0, torch.pi, len(filters)))
        filters = torch.cat([filters * emphasis[:, None], filters.sum(1, keepdim=True)], 1)
        transform = torch.block_diag(create_dct(count + 1, bands, "ortho")[:, 1:], torch.ones(1, 1))
        self.register_buffer("window", torch.hamming_window(size, periodic=False), persistent=False)
        self.register_buffer("filters", filters, persistent=False)
        self.register_buffer("transform", transform, persistent=False)

    @full_precision()
    def forward(self, signals: Ragged) -> Ragged:
        frames = windows(signals, len(self.window), self.hop)
        return frames.with_values(joined(self._coefficients, frames.values, size=1024, row_bytes=20 * self.fft_size))

    def _coefficients(self, frames: Tensor) -> Tensor:
        return (power_spectrum(frames * self.window, self.fft_size) @ self.filters + _FLOOR).log() @ self.transform
