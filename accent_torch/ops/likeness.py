"""Whether the face after a cut is the one from before it. This compares pictures, and recognises nobody."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, UInt8
from torch import Tensor

_LEAST_CORRELATION = 0.91


def face_shading(
    luma: UInt8[Tensor, "frame height width"], points: Float[Tensor, "frame point dim"]
) -> Float[Tensor, "frame half_the_points"]:
    """The brightness around every second point, which so moves with the head and the lips, as a unit vector."""
    flat, steps = points[:, ::2, :2].nan_to_num(0, 0, 0), torch.linspace(-0.03, 0.03, 3, device=luma.device)
    offsets = (flat.amax(1) - flat.amin(1)).amax(1)[:, None, None] * steps
    x, y = ((flat[..., axis, None] + offsets).round().long().clamp(0, luma.shape[2 - axis] - 1) for axis in (0, 1))
    places = (y[..., None] * luma.shape[2] + x[:, :, None]).flatten(1)
    shading = luma.flatten(1).gather(1, places).view(*flat.shape[:2], -1).float().mean(2)
    return F.normalize(shading - shading.mean(1, keepdim=True), eps=1e-6)


class Person(NamedTuple):
    shading: np.ndarray | None = None  # summed over the frames in which they were seen
    away: bool = False  # there has been a cut since the last of those


def strangers(shading: np.ndarray, seen: np.ndarray, cuts: np.ndarray, person: Person) -> tuple[np.ndarray, Person]:
    """For one clip, the frames with a face that come after a cut, and before any that looks like the person."""
    found = np.zeros(len(seen), bool)
    for shot in np.split(np.arange(len(seen)), np.flatnonzero(cuts[1:]) + 1):
        frames, known = shot[seen[shot]], person.shading
        away = known is not None and bool(person.away or cuts[shot[0]])
        if away and known is not None:
            back = np.maximum.accumulate(shading[frames] @ known >= _LEAST_CORRELATION * np.linalg.norm(known))
            found[frames], frames = ~back, frames[back]
        total = shading[frames].sum(0, dtype=float) + (0 if known is None else known)
        person = Person(total) if len(frames) else person._replace(away=away)
    return found, person
