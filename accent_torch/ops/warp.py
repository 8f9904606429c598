"""Sampling maps for crops and piecewise affine warps, and sampling without aliasing. Points are (x, y) in pixels."""

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int, Shaped
from torch import Tensor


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
    x, y, x1, y1 = (corner.to(source.dtype) for corner in (x, y, x1, y1))

    rows = torch.arange(height, device=source.device, dtype=source.dtype)
    columns = torch.arange(width, device=source.device, dtype=source.dtype)
    along = (rows - y[..., None]) / (y1 - y)[..., None]  # (frame, triangle, edge, row)
    crosses = (along >= 0) & (along <= 1) & solid[..., None]
    crossing = x[..., None] + along * (x1 - x)[..., None]
    begins = (crossing.where(crosses, torch.inf).amin(2) - 1e-3).ceil().clamp(0, width).long()
    ends = crossing.where(crosses, -1).amax(2).clamp(-1, width)
    # Of the triangles begun so far the one that ends last wins, which is also right where closed lips fold the mesh.
    count = len(triangles)
    keys = ((ends + 1) * 64).long() * count + torch.arange(count, device=source.device)[:, None]
    marks = keys.new_zeros(len(source), height, width + 1).scatter_reduce_(2, begins.mT, keys.mT, "amax")
    owner = marks[..., :width].cummax(2).values % count

    per_x, per_y, constant = affine.unbind(2)
    offset = constant[:, None] + per_y[:, None] * rows[:, None, None]  # (frame, row, triangle, 2)
    index = owner[..., None].expand(-1, -1, -1, 2)
    return torch.addcmul(offset.gather(2, index), per_x[:, None].expand_as(offset).gather(2, index), columns[:, None])


def box_map(boxes: Float[Tensor, "frame 4"], size: int) -> Float[Tensor, "frame size size 2"]:
    """The sampling map of square boxes, each (centre x, centre y, side, angle in radians)."""
    steps = (torch.arange(size, device=boxes.device, dtype=boxes.dtype) + 0.5) / size - 0.5
    across, down = box_axes(boxes).unbind(1)
    return (boxes[:, None, :2] + steps[:, None] * down[:, None])[:, :, None] + (steps[:, None] * across[:, None])[
        :, None
    ]


def box_axes(boxes: Float[Tensor, "frame 4"]) -> Float[Tensor, "frame 2 2"]:
    """The vectors along a box's top edge and down its left edge."""
    cos, sin = boxes[:, 2] * boxes[:, 3].cos(), boxes[:, 2] * boxes[:, 3].sin()
    return torch.stack([cos, sin, -sin, cos], 1).view(-1, 2, 2)


def sample(
    images: Shaped[Tensor, "frame channel rows columns"],
    maps: Float[Tensor, "frame height width 2"],
    step: Float[Tensor, " frame"],
) -> Float[Tensor, "frame channel height width"]:
    """Sample bilinearly, repeating the border. `step` is the distance between samples, in source pixels.

    Where it is two or more, the image is first averaged over blocks of a power of two, so fine texture cannot alias.
    """
    from kornia.geometry.transform import remap  # slow to import, and the sound recipes never need it

    levels = step.log2().floor().nan_to_num(0).clamp(0, max(min(images.shape[2:]).bit_length() - 2, 0)).long()
    result = maps.new_empty(len(images), images.shape[1], *maps.shape[1:3])
    present = levels.unique().tolist()
    for level in present:
        chosen = slice(None) if len(present) == 1 else levels == level
        source, places = images[chosen].to(maps.dtype), maps[chosen]
        if level:
            source, places = F.avg_pool2d(source, 2**level), (places + 0.5) / 2**level - 0.5
        result[chosen] = remap(source, places[..., 0], places[..., 1], padding_mode="border", align_corners=True)
    return result
