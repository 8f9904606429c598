"""The dense products that the networks and the solvers spend their time in, by the faster call for the device."""

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor

_FEW_ROWS, _LARGE = 32, 600_000  # rows, and entries of a matrix


def pointwise(
    pictures: Float[Tensor, "item dim height width"], kernels: Float[Tensor, "out dim 1 1"], bias: Tensor | None
) -> Float[Tensor, "item out height width"]:
    """A convolution of one pixel. Dilating that changes nothing, but keeps a single core on oneDNN."""
    return F.conv2d(pictures, kernels, bias, dilation=2 if pictures.is_cpu else 1)


def linear(
    rows: Float[Tensor, "... dim"], weight: Float[Tensor, "out dim"], bias: Float[Tensor, " out"] | None = None
) -> Float[Tensor, "... out"]:
    """As `F.linear`, which on a CPU goes to MKL, and can then take twice as long in float32 as it needs."""
    if torch.compiler.is_compiling() or not rows.is_cpu or rows.dtype != torch.float32:
        return F.linear(rows, weight, bias)
    if 1 < (count := rows.shape[:-1].numel()) <= _FEW_ROWS and weight.numel() >= _LARGE:
        # MKL would spend most of its time on copying the weights. As a picture, they are read once and in place.
        kernels = F.pad(rows.flatten(0, -2), (0, 0, 0, -count % 8))[..., None, None]
        found = pointwise(weight[None, None].permute(0, 3, 1, 2), kernels, None)[0, :count, 0]
        found = found.contiguous().unflatten(0, rows.shape[:-1])
        return found if bias is None else found + bias
    # A convolution goes to oneDNN, which uses AVX-512 on any CPU that has it, but is the slower without.
    if rows.numel() < 1 << 15 or torch.backends.cpu.get_cpu_capability() != "AVX512":
        return F.linear(rows, weight, bias)
    picture = rows.reshape(1, 1, -1, rows.shape[-1]).permute(0, 3, 1, 2)
    return pointwise(picture, weight[..., None, None], bias).permute(0, 2, 3, 1).reshape(*rows.shape[:-1], -1)


def symmetric_product(
    rows: Float[Tensor, "item row dim"], matrices: Float[Tensor, "item dim dim"]
) -> Float[Tensor, "item row dim"]:
    """As `rows @ matrices`."""
    if torch.compiler.is_compiling() or not rows.is_cpu or matrices[0].numel() < _LARGE:
        return rows @ matrices
    return torch.stack([linear(*own) for own in zip(rows, matrices, strict=True)])


def attention(
    queries: Float[Tensor, "item head query dim"],
    keys: Float[Tensor, "item head key dim"],
    values: Float[Tensor, "item head key dim"],
    mask: Bool[Tensor, "item 1 1 key"] | None = None,
    causal: bool = False,
) -> Float[Tensor, "item head query dim"]:
    """As `F.scaled_dot_product_attention`, which on a CPU takes twice as long in bfloat16 as plain products do."""
    plain = queries.is_cpu and queries.dtype == torch.bfloat16 and not (causal or torch.compiler.is_compiling())
    if not plain or queries.shape[2] == 1:
        return F.scaled_dot_product_attention(queries, keys, values, mask, is_causal=causal)
    mixed, heads = [], max(1, (1 << 21) // (len(keys) * queries.shape[2] * keys.shape[2]))  # as stay in the cache
    for query, key, value in zip(*(part.split(heads, 1) for part in (queries, keys, values)), strict=True):
        scores = (query * query.shape[-1] ** -0.5) @ key.mT
        mixed.append((scores if mask is None else scores.add_(mask.to(scores.dtype).log())).softmax(-1) @ value)
    return torch.cat(mixed, 1)
