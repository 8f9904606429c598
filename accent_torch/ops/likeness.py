"""Whether the face after a cut is the one from before it. This compares pictures, and recognises nobody."""

from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, UInt8
from torch import Tensor

_ALIKE_LEVELS, _ALIKE_DEVIATIONS = 3.7, 0.17


def face_shading(
    luma: UInt8[Tensor, "frame height width"], points: Float[Tensor, "frame point dim"]
) -> Float[Tensor, "frame half_the_points"]:
    """The brightness around every second point, which so moves with the head and the lips."""
    flat, steps = points[:, ::2, :2].nan_to_num(0, 0, 0), torch.linspace(-0.03, 0.03, 3, device=luma.device)
    offsets = (flat.amax(1) - flat.amin(1)).amax(1)[:, None, None] * steps
    x, y = ((flat[..., axis, None] + offsets).round().long().clamp(0, luma.shape[2 - axis] - 1) for axis in (0, 1))
    places = (y[..., None] * luma.shape[2] + x[:, :, None]).flatten(1)
    return luma.flatten(1).gather(1, places).view(*flat.shape[:2], -1).float().mean(2)


class Person(NamedTuple):
    shading: np.ndarray | None = None  # when they were last seen
    away: bool = False  # there has been a cut since then


def strangers(shading: np.ndarray, seen: np.ndarray, cuts: np.ndarray, person: Person) -> tuple[np.ndarray, Person]:
    """For one clip, the frames with a face that come after a cut, and before any that looks like the person."""
    found = np.zeros(len(seen), bool)
    for shot in np.split(np.arange(len(seen)), np.flatnonzero(cuts[1:]) + 1):
        frames, away = shot[seen[shot]], person.shading is not None and bool(person.away or cuts[shot[0]])
        if away and len(frames):
            pair = shading[frames], np.array(person.shading)[None]
            standard = [(own - own.mean(1, keepdims=True)) / own.std(1, keepdims=True).clip(1e-6) for own in pair]
            levels, deviations = (np.median(np.abs(own - theirs), 1) for own, theirs in (pair, standard))
            back = np.maximum.accumulate((levels < _ALIKE_LEVELS) | (deviations < _ALIKE_DEVIATIONS))
            found[frames], frames = ~back, frames[back]
        person = Person(shading[frames[-1]].copy()) if len(frames) else person._replace(away=away)
    return found, person
