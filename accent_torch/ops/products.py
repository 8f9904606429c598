"""The dense matrix product that the encoders and the solvers spend their time in."""

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor


def linear(
    rows: Float[Tensor, "... dim"], weight: Float[Tensor, "out dim"], bias: Float[Tensor, " out"] | None = None
) -> Float[Tensor, "... out"]:
    """As `F.linear`. On a CPU, a 1x1 convolution goes to oneDNN, which is up to half as fast again as MKL."""
    if rows.device.type != "cpu" or rows.dtype != torch.float32 or rows.numel() < 1 << 15:
        return F.linear(rows, weight, bias)
    picture = rows.reshape(1, 1, -1, rows.shape[-1]).permute(0, 3, 1, 2)
    return F.conv2d(picture, weight[..., None, None], bias).permute(0, 2, 3, 1).reshape(*rows.shape[:-1], -1)
