"""How a head and its jaw have moved between two small crops of it, by Lucas and Kanade's method."""

from functools import lru_cache

import torch
from jaxtyping import Float, Int, UInt8
from torch import Tensor

from accent_torch.ops.chunks import joined
from accent_torch.ops.warp import box_map, box_reach, sample
from accent_torch.transfer import upload

CROP_SIZE = 32
_BLUR = 0.8  # in the crop's pixels
_FARTHEST_DROP, _LIP_HEIGHT = 0.1, 0.03  # in half sides


@lru_cache(maxsize=16)
@torch.inference_mode(False)
def _constants(device: torch.device) -> tuple[Tensor, ...]:
    """The rows that blur and those that differentiate, the head's weights, each motion's flow, the jaw's weights."""
    places = (torch.arange(CROP_SIZE, device="cpu") + 0.5) * 2 / CROP_SIZE - 1
    blur = (-(((places[:, None] - places) * CROP_SIZE / 2 / _BLUR) ** 2) / 2).softmax(1)
    slope = torch.gradient(torch.eye(CROP_SIZE, device="cpu"), spacing=2 / CROP_SIZE, dim=0)[0]
    y, x = (axis.flatten() for axis in torch.meshgrid(places, places, indexing="ij"))
    # The eyes, the nose and the cheeks count. Speech moves what is below them, and the corners are background.
    weights = (1 - (x / 0.75) ** 2 - ((y + 0.2) / 0.55) ** 2).clamp(min=0)
    jaw = (1 - (x / 0.45) ** 2 - ((y - 0.7) / 0.3) ** 2).clamp(min=0)
    one, zero = torch.ones_like(x), torch.zeros_like(x)
    flows = torch.stack([one, zero, zero, one, x, y, -y, x]).view(4, 2, -1)
    return tuple(upload(part, device) for part in (blur, slope, weights / weights.sum(), flows, jaw / jaw.sum()))


def head_crops(
    luma: UInt8[Tensor, "frame height width"], index: Int[Tensor, " box"], boxes: Float[Tensor, "box 4"]
) -> Float[Tensor, "box 32 32"]:
    """Blurred crops of `luma[index]`, in boxes that the face fills (see `box_map`). Index and boxes are on the host."""

    def cropped(index: Tensor, boxes: Tensor) -> Tensor:
        maps, step = box_map(upload(boxes, luma.device), CROP_SIZE), boxes[:, 2] / CROP_SIZE
        return sample(luma[:, None], maps, step, upload(index, luma.device), box_reach(boxes))[:, 0]

    blur = _constants(luma.device)[0]
    return blur @ joined(cropped, index, boxes, size=32, row_bytes=4 * luma[0].numel(), device=luma.device) @ blur.T


def _standardised(crops: Tensor, weights: Tensor) -> Float[Tensor, "crop pixel"]:
    pixels = crops.flatten(1) - (crops.flatten(1) @ weights)[:, None]
    return pixels * (pixels.square() @ weights).add_(0.01).rsqrt_()[:, None]


def head_motion(
    crops: Float[Tensor, "crop 32 32"], templates: Float[Tensor, "crop 32 32"], steps: int = 3
) -> tuple[Float[Tensor, "crop 5"], Float[Tensor, " crop"]]:
    """Where each template lies in its crop, and their correlation there, which is 0 if either is blank.

    With places as complex numbers from the centre, in half sides, the template's z is the crop's z + a + b * z. The
    motion is the real and the imaginary part of a, then of b, and last how much further the jaw has dropped.
    """
    from kornia.geometry.transform import remap  # slow to import, and the sound recipes never need it

    _, slope, weights, flows, jaw = _constants(crops.device)
    wanted = _standardised(templates, weights)
    picture = wanted.view_as(templates)
    across, down = ((picture @ slope.T).flatten(1)[:, None], (slope @ picture).flatten(1)[:, None])
    changes = (across * flows[:, 0]).addcmul_(down, flows[:, 1])
    weighted = changes * weights
    products = weighted @ changes.mT
    products.diagonal(0, 1, 2).add_(1e-3)  # a blank template has no gradients
    inverse, motion, moved = torch.linalg.inv_ex(products).inverse, crops.new_zeros(len(crops), 4), crops
    for _ in range(steps):
        motion += (inverse @ (weighted @ (wanted - _standardised(moved, weights))[..., None]))[..., 0]
        x, y = torch.addmm(flows[2].flatten(), motion, flows.flatten(1)).view(-1, 2, *crops.shape[1:]).unbind(1)
        moved = remap(crops[:, None], x, y, padding_mode="border", align_corners=False, normalized_coordinates=True)
    found, down = _standardised(moved, weights), down[:, 0]
    drop = ((wanted - found) * down) @ jaw / (down.square() @ jaw).add_(1e-3)
    return torch.column_stack([motion, drop.clamp_(-_FARTHEST_DROP, _FARTHEST_DROP)]), (wanted * found) @ weights


def moved_boxes(boxes: Float[Tensor, "crop 4"], motion: Float[Tensor, "crop 4"]) -> Float[Tensor, "crop 4"]:
    """The boxes in which the crops would have looked like their templates."""
    a, b = torch.view_as_complex(motion.reshape(-1, 2, 2).contiguous()).unbind(1)
    centres = boxes[:, :2] + torch.view_as_real(a * torch.polar(boxes[:, 2] / 2, boxes[:, 3]))
    return torch.column_stack([centres, boxes[:, 2] * (1 + b).abs(), boxes[:, 3] + (1 + b).angle()])


def moved_points(
    points: Float[Tensor, "crop 468 3"], boxes: Float[Tensor, "crop 4"], motion: Float[Tensor, "crop 5"]
) -> Float[Tensor, "crop 468 3"]:
    """The face mesh, after the `head_motion` that was found in these boxes. What is below the lips' gap is the jaw."""
    a, b = torch.view_as_complex(motion[:, :4].contiguous().view(-1, 2, 1, 2)).unbind(1)
    half_side = torch.polar(boxes[:, 2:3] / 2, boxes[:, 3:])
    z = torch.view_as_complex(points[..., :2] - boxes[:, None, :2]) / half_side
    drop = motion[:, 4:] * ((z.imag - z.imag[:, 13:15].mean(1, keepdim=True)) / _LIP_HEIGHT).sigmoid_()
    shift = torch.view_as_real(torch.addcmul(a + 1j * drop, b, z) * half_side)
    return points + torch.cat([shift, points[..., 2:] * motion[:, None, 2:3]], 2)
