"""Sampling maps for crops and piecewise affine warps, and sampling without aliasing. Points are (x, y) in pixels.

In memory a map holds all its x before its y, since arithmetic along an axis of two is not vectorised.
"""

import math

import torch
from jaxtyping import Float, Int, Shaped
from torch import Tensor

from accent_torch.transfer import upload


def piecewise_affine_map(
    source: Float[Tensor, "frame point 2"],
    target: Float[Tensor, "frame point 2"],
    triangles: Int[Tensor, "triangle 3"],
    size: tuple[int, int],
) -> Float[Tensor, "frame height width 2"]:
    """For each pixel of the target image, its place in the source image. The target mesh must cover the image.

    Testing every pixel against every triangle would be most of the visual method's work. Instead each triangle is
    written once per row, at the column where it begins, and a running maximum fills the row.
    """
    height, width = size
    x, y = target[:, triangles].double().unbind(-1)  # closed lips make very thin triangles
    x1, y1, x2, y2 = x.roll(-1, -1), y.roll(-1, -1), x.roll(-2, -1), y.roll(-2, -1)
    # A corner's barycentric coordinate at (x, y) is per_x * x + per_y * y + constant.
    area = (x1 * y2 - x2 * y1).sum(-1, keepdim=True)
    solid = area.abs() > 0.1
    barycentric = torch.stack([y1 - y2, x2 - x1, x1 * y2 - x2 * y1], -2) / area.where(solid, 1)[..., None]
    affine = (barycentric @ source[:, triangles].double()).to(source.dtype)  # (frame, triangle, 3, 2)
    side = area.sign() * (y1 - y)  # positive for an edge on a triangle's right, negative on its left
    slope = ((x1 - x) / (y1 - y)).nan_to_num(0, 0, 0)
    x, y, slope = (part.to(source.dtype) for part in (x, y, slope))

    rows = torch.arange(height, device=source.device, dtype=source.dtype)
    columns = torch.arange(width, device=source.device, dtype=source.dtype)
    below = rows - y[..., None]  # (frame, triangle, corner or edge, row)
    left = torch.addcmul(x.where(side < 0, -torch.inf)[..., None], below, slope[..., None]).amax(2)
    right = torch.addcmul(x.where(side > 0, torch.inf)[..., None], below, slope[..., None]).amin(2)
    misses = (below.amin(2) * below.amax(2)).gt_(0).add_(~solid)
    begins = left.sub_(1e-3).ceil_().nan_to_num_(0).clamp_(min=0).add_(misses, alpha=width).clamp_(max=width).long()
    # Of the triangles begun so far the one that ends last wins, which is also right where closed lips fold the mesh.
    slots = 1 << (len(triangles) - 1).bit_length()
    numbers = torch.arange(len(triangles), device=source.device, dtype=torch.int32)[:, None]
    keys = numbers.add(right.nan_to_num_(0).clamp_(-1, width).add_(1).mul_(64).int(), alpha=slots)
    marks = keys.new_zeros(len(source), width + 1, height).scatter_reduce_(1, begins, keys, "amax")[:, :width]
    owner = _running_maximum(marks).bitwise_and_(slots - 1).mT.to(torch.long, memory_format=torch.contiguous_format)
    owner = owner[:, None].expand(-1, 2, -1, -1)

    per_x, per_y, constant = affine.permute(2, 0, 3, 1).contiguous()[:, :, :, None]
    offset = torch.addcmul(constant, per_y, rows[:, None])  # (frame, 2, row, triangle)
    return offset.gather(3, owner).addcmul_(per_x.expand_as(offset).gather(3, owner), columns).permute(0, 2, 3, 1)


def _running_maximum(marks: Int[Tensor, "frame column row"]) -> Int[Tensor, "frame column row"]:
    """Along the columns. On a CPU, `cummax` takes several times as long as Brent and Kung's scan, which is in place."""
    if not marks.is_cpu:
        return marks.cummax(1).values
    reaches = [1 << power for power in range(marks.shape[1].bit_length() - 1)]
    for reach, first in [*((r, 2 * r - 1) for r in reaches), *((r, 3 * r - 1) for r in reversed(reaches))]:
        later = marks[:, first :: 2 * reach]
        later.clamp_(min=marks[:, first - reach :: 2 * reach][:, : later.shape[1]])
    return marks


def box_map(boxes: Float[Tensor, "frame 4"], size: int) -> Float[Tensor, "frame size size 2"]:
    """The sampling map of square boxes, each (centre x, centre y, side, angle in radians)."""
    steps = (torch.arange(size, device=boxes.device, dtype=boxes.dtype) + 0.5) / size - 0.5
    across, down = (box_axes(boxes)[..., None] * steps).unbind(1)
    return ((boxes[:, :2, None] + down)[..., None] + across[:, :, None]).permute(0, 2, 3, 1)


def box_axes(boxes: Float[Tensor, "frame 4"]) -> Float[Tensor, "frame 2 2"]:
    """The vectors along a box's top edge and down its left edge."""
    cos, sin = boxes[:, 2] * boxes[:, 3].cos(), boxes[:, 2] * boxes[:, 3].sin()
    return torch.stack([cos, sin, -sin, cos], 1).view(-1, 2, 2)


def box_reach(boxes: Float[Tensor, "frame 4"]) -> Float[Tensor, "frame 4"]:
    """The least x and y of each box's map, then the greatest."""
    half = box_axes(boxes).abs().sum(1) / 2
    return torch.cat([boxes[:, :2] - half, boxes[:, :2] + half], 1)


def sample(
    images: Shaped[Tensor, "frame channel rows columns"],
    maps: Float[Tensor, "frame height width 2"],
    step: Float[Tensor, " frame"],
    index: Int[Tensor, "frame ..."] | None = None,
    reach: Float[Tensor, "frame 4"] | None = None,
) -> Float[Tensor, "frame channel height width"]:
    """Sample bilinearly, repeating the border. `step` is the distance between samples, in source pixels.

    Where it is two or more, the image is first averaged over blocks of a power of two, so fine texture cannot alias.
    With `index`, map `k` reads `images[index[k]]`. Where that is several images, their channels follow each other.
    With `step` and the maps' `reach` (see `box_reach`) on the host, it does not wait for a GPU.
    """
    planes = maps.permute(0, 3, 1, 2).nan_to_num(0)
    reach = torch.cat([planes.amin((2, 3)), planes.amax((2, 3))], 1) if reach is None else reach
    step, reach = torch.cat([step[:, None], reach], 1).cpu().split([1, 4], 1)
    levels = step[:, 0].log2().floor().nan_to_num(0).clamp(0, max(min(images.shape[2:]).bit_length() - 2, 0)).long()
    present = levels.unique().tolist()
    if len(present) == 1:
        return _sample_at(present[0], images, planes, reach, index)
    result = maps.new_empty(len(maps), _channels(images, index), *maps.shape[1:3])
    for level in present:
        chosen = upload(own := (levels == level).nonzero()[:, 0], maps.device)
        result[chosen] = _sample_at(
            level, images, planes[chosen], reach[own], chosen if index is None else index[chosen]
        )
    return result


def _channels(images: Tensor, index: Tensor | None) -> int:
    return images.shape[1] * (1 if index is None else math.prod(index.shape[1:]))


def _sample_at(level: int, images: Tensor, planes: Tensor, reach: Tensor, index: Tensor | None) -> Tensor:
    """Only the part of the images that the maps reach is converted and averaged. The maps' `planes` are overwritten.

    It keeps its place in a picture of the full size, so that the rounding does not depend on the rest of the batch.
    """
    from kornia.geometry.transform import remap  # slow to import, and the sound recipes never need it

    block = 1 << level
    height, width = (side // block for side in images.shape[2:])
    reached = source = planes.new_empty(len(planes), _channels(images, index), height, width)
    lows, highs = (reach[:, :2].amin(0) / block).tolist(), (reach[:, 2:].amax(0) / block).tolist()
    for dim, low, high in zip((3, 2), lows, highs, strict=True):
        first = int(max(min(low - 2, source.shape[dim] - 2), 0))
        count = int(min(max(high + 3, 2), source.shape[dim])) - first
        images, reached = images.narrow(dim, first * block, count * block), reached.narrow(dim, first, count)
    if index is not None:
        images = images.index_select(0, index.flatten()).view(*reached.shape[:2], *images.shape[2:])
    reached.copy_(halved(images, level))
    x, y = (
        planes[:, axis].mul_(2 / (side * block)).add_(1 / (side * block) - 1)
        for axis, side in enumerate((width, height))
    )
    return remap(source, x, y, padding_mode="border", align_corners=False, normalized_coordinates=True)


def halved(images: Shaped[Tensor, "... rows columns"], times: int) -> Tensor:
    """Average over blocks of `2 ** times` pixels a side, which must divide the sides. `avg_pool2d` is slower."""
    if not times:
        return images
    if not images.is_floating_point():
        images = images.short() if images.dtype == torch.uint8 and times < 4 else images.float()
    for _ in range(times):  # rows first: they are contiguous, and so cheap
        images = images[..., ::2, :] + images[..., 1::2, :]
    for _ in range(times):
        images = images[..., ::2] + images[..., 1::2]
    return images / 4**times
