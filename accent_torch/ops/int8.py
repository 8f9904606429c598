"""Linear layers with 8-bit products, which an x86 CPU computes twice as fast as those in float32.

A few channels of a transformer are far larger than the rest, and would take up the 8 bits. So rows and weights are both
rotated by a Hadamard matrix first, which leaves their product as it is and spreads those channels over their neighbours
(QuaRot; Ashkboos and others, 2024). That cuts the error to a third, and needs no calibration data.
"""

from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float, UInt8
from torch import Tensor

BLOCK = 32  # channels that are rotated together
_LEVELS, _ZERO = 127, 128
_ONE_PIXEL = [1, 1], [0, 0], [1, 1], 1  # strides, padding, dilation and groups
_CACHED = 1 << 16  # weights that stay in a core's cache while they are rounded


def has_int8_products(device: torch.device) -> bool:
    return (
        device.type == "cpu" and torch.backends.mkldnn.is_available() and bool(torch.cpu.get_capabilities().get("avx2"))
    )


@cache
def _hadamard() -> Float[Tensor, "block block"]:
    """Its square is `BLOCK` times the identity."""
    matrix = pair = torch.tensor([[1, 1], [1, -1]], dtype=torch.float32, device="cpu")
    while len(matrix) < BLOCK:
        matrix = torch.kron(matrix, pair)
    return matrix


def _rotated(rows: Float[Tensor, "... dim"]) -> Float[Tensor, "... dim"]:
    return F.linear(rows.reshape(-1, BLOCK).float(), _hadamard()).view(rows.shape)


def _step(*parts: Float[Tensor, "... dim"]) -> Float[Tensor, "... 1"]:
    """The smallest with which the levels reach every value of a row."""
    ends = [end for part in parts for end in (part.amax(-1, keepdim=True), part.amin(-1, keepdim=True))]
    return torch.cat(ends, -1).abs().amax(-1, keepdim=True).clamp(min=1e-20) / _LEVELS


class Int8Rows(NamedTuple):
    """Each row has a step of its own, so it does not depend on the rest of its batch."""

    levels: UInt8[Tensor, "... dim"]
    steps: Float[Tensor, "... 1"]

    @classmethod
    def of(cls, rows: Float[Tensor, "... dim"]) -> "Int8Rows":
        steps = _step(rotated := _rotated(rows))
        # By way of int16, since torch's own conversion to uint8 is not vectorised.
        return cls(rotated.mul_(1 / steps).add_(_ZERO + 0.5).short().byte(), steps)


class Int8Linear:
    """On a CPU, and with no gradient. `dim` is a multiple of `BLOCK`."""

    def __init__(self, weight: Float[Tensor, "out dim"], bias: Float[Tensor, " out"] | None = None) -> None:
        levels, steps, sums = [], [], []
        for part in map(_rotated, weight.split(_CACHED // weight.shape[1] + 1)):
            # Without VNNI, a CPU adds neighbouring products in 16 bits, so the sum of their weights must fit too.
            steps.append(_step(part, part[:, ::2] + part[:, 1::2]))
            levels.append(part.mul_(1 / steps[-1]).round_().char())
            sums.append(part.sum(1))
        weights, scales = torch.cat(levels), torch.cat(steps)[:, 0] / BLOCK
        # As a convolution of one pixel, with the rows' zero taken out by its bias, which is oneDNN's fastest way.
        packed = torch.ops.onednn.qconv_prepack(weights[..., None, None], scales, 1.0, 0, *_ONE_PIXEL, None)
        self._weight = packed, scales, torch.zeros_like(scales).long(), torch.cat(sums) * scales * -_ZERO
        self._bias = None if bias is None else bias.float()

    def __call__(self, rows: Int8Rows) -> Float[Tensor, "... out"]:
        as_float32: tuple[object, ...] = 1.0, 0, torch.float32, "none", [], ""
        picture = rows.levels.view(1, 1, -1, rows.levels.shape[-1]).permute(0, 3, 1, 2)
        found: Tensor = torch.ops.onednn.qconv_pointwise(picture, 1.0, 0, *self._weight, *_ONE_PIXEL, *as_float32)
        found = found.permute(0, 2, 3, 1).reshape(*rows.levels.shape[:-1], -1)
        return found.mul_(rows.steps) if self._bias is None else torch.addcmul(self._bias, found, rows.steps, out=found)
