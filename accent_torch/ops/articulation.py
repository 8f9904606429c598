"""Whether mouth ROIs show speech: a change of shape in their middle that is alike on the left and the right.

Grain is not symmetric, a camera or a head moves the ROI as a whole, and what covers a mouth is smooth or changes most
at its edges. Each frame is measured on the device, and a clip is judged on the host.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from accent_torch.ops.descriptors import ROI_SIZE
from accent_torch.transfer import upload

_SIDE, _BLUR = 16, 2.0  # of the coarse ROI, and in the ROI's pixels
_MIDDLE = slice(5, 11)
_LAG_SECONDS = 0.28  # about a syllable
_WINDOW_SECONDS = 1.0
_SPEAKING_SHARE, _ENOUGH_SECONDS = 0.1, 3.0  # either will do
# The limits rise with the span, since in a single word the lips may hardly move. They were chosen on five of GRID's
# speakers to refuse no speech, and the least symmetry of a word was then lowered for one word of a sixth.
_SPAN_SECONDS = 0.7, 1.0, 2.0
_LEAST_MOVEMENT = 0.03, 0.06, 0.12  # of the mouth's contrast
_LEAST_SYMMETRY = 0.1, 0.35, 0.4  # grain has about 0.25, and speech 0.75
_LEAST_FOCUS = 0.7, 0.8, 0.8  # the middle's energy over the whole ROI's: about 1 for grain, and 2 for speech
_LEAST_DETAIL = 0.022  # the typical vertical change in four pixels, over the brightness; lips have about 0.09

_PLACES = np.linspace(-1, 1, _SIDE, dtype=np.float32)


def _bell(places: np.ndarray, width: float) -> np.ndarray:
    return np.exp(-((places / width) ** 2) / 2)


def _shares(weights: np.ndarray) -> np.ndarray:
    return weights / weights.sum(-1, keepdims=True)


_ROWS, _COLUMNS = _shares(_bell(_PLACES, 0.27)), _shares(_bell(_PLACES, 0.4))
# Pairs of columns that mirror each other, about nine axes: a video that is cropped to the mouth may be off centre.
_SUMS, _GAPS = np.add.outer(range(_SIDE), range(_SIDE)).ravel(), np.subtract.outer(_PLACES, _PLACES).ravel()
_MIRRORS = _shares((np.arange(_SIDE - 5, _SIDE + 4)[:, None] == _SUMS) * _bell(_GAPS / 2, 0.4))
_PAIRS = np.vstack([np.diag(_COLUMNS).ravel(), _MIRRORS]).T


@lru_cache(maxsize=16)
@torch.inference_mode(False)
def _constants(device: torch.device) -> tuple[Tensor, ...]:
    """The rows that blur and then those that differentiate, the places, the middle's weights, rows and pairs."""
    offsets = np.arange(ROI_SIZE) - np.linspace(2 * _BLUR, ROI_SIZE - 1 - 2 * _BLUR, _SIDE)[:, None]
    blur = _shares(_bell(offsets, _BLUR))
    filters = np.vstack([blur, blur * (offsets - (blur * offsets).sum(1, keepdims=True))])
    parts = filters, _PLACES, np.outer(_ROWS, _COLUMNS).ravel(), _ROWS, _PAIRS
    return tuple(upload(part, device, torch.float32) for part in parts)


def coarse(rois: Float[Tensor, "frame 64 64"]) -> Float[Tensor, "frame 32 32"]:
    """Blurred ROIs at the top left, with their gradients across at the top right, and down at the bottom left."""
    filters = _constants(rois.device)[0]
    return filters @ (rois @ filters.T)


def deformations(now: Float[Tensor, "frame 32 32"], before: Float[Tensor, "frame 32 32"]) -> Float[Tensor, "frame 257"]:
    """The change between `coarse` ROIs that no shift, zoom, turn or change of light explains, and then their detail."""
    x, weights = _constants(now.device)[1:3]
    both, y = now.lerp(before, 0.5), x[:, None]
    picture, across, down = both[:, :_SIDE, :_SIDE], both[:, :_SIDE, _SIDE:], both[:, _SIDE:, :_SIDE]
    brightness = (picture.flatten(1) @ weights)[:, None, None]
    shading, change = picture - brightness, now[:, :_SIDE, :_SIDE] - before[:, :_SIDE, :_SIDE]
    zoom, turn = (x * across).addcmul_(y, down), (x * down).addcmul_(y, across, value=-1)
    terms = torch.stack([change, weights.new_ones(()).expand_as(change), shading, across, down, zoom, turn], 1).flatten(
        2
    )
    products = terms[:, 1:] @ terms.mT
    products.diagonal(1, 1, 2).add_(1e-5)  # a smooth ROI has no gradients
    fit = torch.linalg.solve_ex(products[..., 1:], products[..., :1]).result
    rest = terms[:, :1].baddbmm(fit.mT, terms[:, 1:], alpha=-1)[:, 0]
    contrast = (terms[:, 2].square() @ weights).sqrt_().add_(1e-3)
    # The geometric mean, since one edge of a cover would make up for a smooth rest in the arithmetic one.
    detail = down[:, _MIDDLE, _MIDDLE].abs().add_(1e-4).log_().mean((1, 2)).exp_() / (brightness[:, 0, 0] + 0.05)
    return torch.cat([rest / contrast[:, None], detail[:, None]], 1)


class Articulation(NamedTuple):
    """What a clip's deformations have shown so far."""

    recent: tuple[Tensor, ...] = ()  # those that later sums will need, on the device
    times: np.ndarray = np.zeros(0)  # theirs
    measures: tuple[np.ndarray, ...] = ()  # for each frame: detail, and the energy in all, in the middle, and by axis

    def verdict(self, times: Float[np.ndarray, " frame"]) -> Literal["speaking", "still", "hidden"]:
        """From the times of the clip's usable frames. Each second is judged by itself."""
        step, measures = np.median(np.diff(times)), np.concatenate(self.measures)
        movement, symmetry, focus = (
            np.interp(times[-1] - times[0], _SPAN_SECONDS, limits)
            for limits in (_LEAST_MOVEMENT, _LEAST_SYMMETRY, _LEAST_FOCUS)
        )
        # The first changes are over too little of the lag to count.
        measures = measures[min(int(_LAG_SECONDS / step / 2), len(measures) // 2) :]
        width = min(max(round(_WINDOW_SECONDS / step), 1), len(measures))
        totals = np.vstack([0 * measures[0], measures]).cumsum(0, dtype=float)
        detail, whole, middle, *mirrored = (totals[width:] - totals[:-width]).T / width
        symmetric = np.max(mirrored, 0)
        moves = (symmetric >= movement**2) & (symmetric >= symmetry * middle)
        hidden = (detail < _LEAST_DETAIL) | (middle < focus * whole)
        if (moves & ~hidden).sum() >= min(_SPEAKING_SHARE * len(moves), _ENOUGH_SECONDS / step):
            return "speaking"
        return "hidden" if ((detail < _LEAST_DETAIL) | moves).mean() > 0.5 else "still"


def extended(
    clips: Sequence[Articulation], found: Float[Tensor, "frame 257"], times: Sequence[Float[np.ndarray, " own"]]
) -> list[Articulation]:
    """With each clip's next `deformations`, which follow each other in `found`. It waits for a GPU once."""
    if not len(found):
        return list(clips)
    sizes, (rows, pairs) = [len(own) for own in times], _constants(found.device)[3:]
    steps = torch.cat(
        [part for clip, own in zip(clips, found.split(sizes), strict=True) for part in (*clip.recent, own)]
    )
    known = [np.concatenate([clip.times, own]) for clip, own in zip(clips, times, strict=True)]
    firsts = [past.searchsorted(own - _LAG_SECONDS + 0.005) for past, own in zip(known, times, strict=True)]
    lengths = np.array([len(past) for past in known])
    ends = lengths.cumsum()
    since = np.concatenate(firsts) + np.repeat(ends - lengths, sizes)
    until = np.arange(1, len(found) + 1) + np.repeat(ends - np.cumsum(sizes), sizes)
    # Each lag's sum is a difference of running totals, which in float64 does not depend on the rest of the batch.
    totals = (
        F.pad(steps[:, :-1].T, (1, 0)).cumsum(1, dtype=torch.float64).T[upload(np.stack([since, until]), found.device)]
    )
    pictures = (totals[1] - totals[0]).float().reshape(-1, _SIDE, _SIDE)
    energies = (pictures.mT @ (pictures * rows[:, None])).flatten(1) @ pairs
    measures = torch.column_stack([found[:, -1], pictures.square().mean((1, 2)), energies]).cpu().numpy()
    return [
        Articulation((steps[end - len(past) + first[-1] : end],), past[first[-1] :], (*clip.measures, own))
        if len(own)
        else clip
        for clip, past, first, end, own in zip(
            clips, known, firsts, ends.tolist(), np.split(measures, np.cumsum(sizes)[:-1]), strict=True
        )
    ]
