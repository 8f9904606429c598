"""Confidence intervals from resampling speakers. One speaker's recordings are not independent evidence."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from accent_torch.data.manifest import Row

DRAWS = 1000
_DRAWS_AT_ONCE = 50  # bounds the memory on a large corpus


class Estimate(NamedTuple):
    """A value and its 95% interval. What is undefined is None."""

    value: float | None
    low: float | None = None
    high: float | None = None

    @classmethod
    def of(cls, value: float, draws: NDArray[np.float64]) -> "Estimate":
        if np.isnan(value):
            return cls(None)
        if not len(draws := draws[~np.isnan(draws)]):
            return cls(float(value))
        return cls(float(value), *np.percentile(draws, [2.5, 97.5]).tolist())


def speaker_of(row: Row) -> str:
    """A row that names no speaker counts as one of its own."""
    return row.speaker or row.id


def resample(units: Sequence[Hashable], strata: Sequence[Hashable], seed: int = 0) -> Iterator[NDArray[np.float64]]:
    """Blocks of (draw, item) weights: how often each item's unit was drawn, with replacement.

    Units are drawn within their stratum, unless some unit is in several. A stratum of one unit shows nothing of how
    units vary, so then there are no draws.
    """
    numbers = {unit: number for number, unit in enumerate(dict.fromkeys(units))}
    pairs = dict.fromkeys(zip(units, strata, strict=True))
    members: dict[Hashable, list[int]] = defaultdict(list)
    for unit, stratum in pairs if len(pairs) == len(numbers) else ((unit, None) for unit in numbers):
        members[stratum].append(numbers[unit])
    if min(map(len, members.values()), default=0) < 2:
        return
    random, owners = np.random.default_rng(seed), np.array([numbers[unit] for unit in units])
    for _ in range(DRAWS // _DRAWS_AT_ONCE):
        weights = np.zeros((_DRAWS_AT_ONCE, len(numbers)))
        for group in members.values():
            weights[:, group] = random.multinomial(len(group), np.full(len(group), 1 / len(group)), _DRAWS_AT_ONCE)
        yield weights[:, owners]
