"""Read 16-bit PCM that has lost a byte.

A copy made in text mode turns each carriage return and line feed into one byte. Every sample after that pairs the wrong
two bytes, and sounds as full-scale noise until the next loss. Copies of the public TIMIT sample are damaged this way.
"""

import numpy as np
from numpy.typing import NDArray

_BLOCK = 64
_NOISE_STEP = 12_000  # the mean step between samples; random 16-bit values have 21,845, and loud speech a few thousand


class SlipRepair:
    """Takes one channel's samples in order. They pass unchanged until a slip is beyond doubt."""

    def __init__(self) -> None:
        self._damaged, self._last_byte = False, b"\0"

    def __call__(self, samples: NDArray[np.int16]) -> NDArray[np.int16]:
        content = self._last_byte + samples.astype("<i2").tobytes()
        self._last_byte = content[-1:]
        if len(samples) < _BLOCK:
            return samples
        own = _roughness(samples)
        if not self._damaged and own.max() < _NOISE_STEP:
            return samples
        shifted = np.frombuffer(content[:-1], "<i2")
        other = _roughness(shifted)
        # 8-bit sound stored in 16 bits is also smoother when shifted, but its low bytes are all alike.
        self._damaged |= bool(((own > _NOISE_STEP) & (own > 10 * other)).any() and np.ptp(samples & 255))
        if not self._damaged:
            return samples
        block = np.minimum(np.arange(len(samples)) // _BLOCK, len(own) - 1)
        return np.where((other < own)[block], shifted, samples)


def _roughness(samples: NDArray[np.int16]) -> NDArray[np.float32]:
    blocks = samples[: len(samples) // _BLOCK * _BLOCK].reshape(-1, _BLOCK).astype(np.float32)
    return np.abs(np.diff(blocks)).mean(1)
