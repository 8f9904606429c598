"""Whether given phones are those of a recording: vowels are loud, and stops, fricatives and pauses are quiet."""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from accent_torch.data.fingerprints import BLOCKS_PER_SECOND
from accent_torch.formats.alignments import Interval
from accent_torch.phonetics import phones

_LAGS = np.array([-6, -3, 0, 3, 6])  # in blocks: a codec's delay can shift a whole alignment by 50 ms
_LEAST_CORRELATION, _STANDARD_ERRORS = 0.45, 1.5
_LEAST_SEGMENTS = 10
_LEAST_SPREAD_DECIBELS = 0.8


@cache
def _usual_loudness(symbol: str) -> float:
    """In steps of about 10 dB. NaN if it is not known."""
    has = {name for name, present in zip(phones.ATTRIBUTES, phones.attributes(symbol), strict=True) if present}
    if has & {"stop", "fricative", "affricate"}:
        return 1.3 if "voiced" in has else 1
    return 0 if "pause" in has else 2.5 if "vowel" in has else 2 if has else math.nan


def fits(intervals: Sequence[Interval], start: float, heights: NDArray[np.float32]) -> bool:
    """From the `Peaks` of the sound from `start`. Few segments get the benefit of the doubt."""
    expected = np.array([_usual_loudness(interval.label) for interval in intervals])
    times = np.array([interval[:2] for interval in intervals]).reshape(-1, 2) - start
    known = ~np.isnan(expected) & (times[:, 1] * BLOCKS_PER_SECOND <= len(heights) + 1)
    if (count := known.sum()) < _LEAST_SEGMENTS or np.ptp(expected := expected[known]) < 1:
        return True
    first, stop = np.rint(times[known] * BLOCKS_PER_SECOND).astype(int).T[:, None] + _LAGS[:, None]
    first = first.clip(0, len(heights) - 1)
    stop = stop.clip(first + 1, len(heights))
    totals = np.concatenate([[0], 20 * np.log10(heights + max(float(heights.max()) / 1000, 1e-9)).cumsum(dtype=float)])
    loudness = (totals[stop] - totals[first]) / (stop - first)
    if (spread := loudness.std(1)).min() < _LEAST_SPREAD_DECIBELS:
        return False
    correlation = (loudness @ (expected - expected.mean()) / count / spread / expected.std()).max()
    return bool(correlation >= math.tanh(math.atanh(_LEAST_CORRELATION) - _STANDARD_ERRORS / math.sqrt(count - 3)))
