"""The crop that lip-reading models are trained on: level, of one scale, and centred on the mouth."""

import torch
from jaxtyping import Bool, Float, Int, UInt8
from torch import Tensor

from accent_torch.ops.chunks import joined
from accent_torch.ops.warp import box_axes, box_map, box_reach, sample
from accent_torch.transfer import upload

# MediaPipe's point for each of the 68: jaw, brows, nose, eyes, outer lips and inner lips.
AS_68 = [127, 234, 93, 132, 58, 172, 150, 176, 152, 400, 379, 397, 288, 361, 323, 454, 356]
AS_68 += [70, 63, 105, 66, 107, 336, 296, 334, 293, 300, 168, 197, 5, 1, 98, 97, 2, 326, 327]
AS_68 += [33, 160, 158, 133, 153, 144, 362, 385, 387, 263, 373, 380]
AS_68 += [61, 40, 37, 0, 267, 270, 291, 321, 314, 17, 84, 91, 78, 82, 13, 312, 308, 317, 14, 87]
# The centres of the eyes, the nostrils and the mouth in the mean face of AV-HuBERT and Auto-AVSR, of which they cut 96.
_PARTS = slice(36, 42), slice(42, 48), slice(31, 36), slice(48, 68)
_MEAN_FACE, _SIDE = (-27.1 + 0j, 27.1 + 0j, 42.0j, 63.9j), 96
_RIGID = [*range(27, 37), 39, 42, 45]  # the nose and the corners of the eyes
_SMOOTHING_SECONDS = 0.24  # on either side: Auto-AVSR's 13 frames


def bridged(points: Float[Tensor, "frame 68 2"]) -> Float[Tensor, "frame 68 2"]:
    """Frames of NaN are interpolated between their neighbours. At either end the nearest points are held."""
    seen, frames = points.isfinite().all((1, 2)).nonzero()[:, 0], torch.arange(len(points), device=points.device)
    following = torch.searchsorted(seen, frames)
    before, after = seen[(following - 1).clamp(min=0)], seen[following.clamp(max=len(seen) - 1)]
    return points[before].lerp_(points[after], ((frames - before) / (after - before).clamp(min=1))[:, None, None])


def steady_boxes(
    points: Float[Tensor, "frame 68 2"], cuts: Bool[Tensor, " frame"], frame_rate: float
) -> Float[Tensor, "frame 4"]:
    """One clip's boxes (see `box_map`), from the similarity that takes the mean face to each frame's.

    A box follows the head at once. Its size, its angle and the mouth's place in the face are averaged within a shot,
    so that speech moves the lips and not the box.
    """
    face = torch.view_as_complex(points.contiguous())
    parts = torch.stack([face[:, part].mean(1) for part in _PARTS], 1).to(torch.complex128)
    template = (template := parts.new_tensor(_MEAN_FACE)) - template.mean()
    head, similarity = face[:, _RIGID].mean(1), parts @ template.conj() / template.abs().square().sum()
    pose = torch.stack([similarity, parts[:, -1] - head], 1)
    similarity, to_mouth = _averaged(pose, cuts.cumsum(0), round(_SMOOTHING_SECONDS * frame_rate)).unbind(1)
    centre = head + to_mouth
    return torch.stack([centre.real, centre.imag, _SIDE * similarity.abs(), similarity.angle()], 1).float()


def _averaged(values: Tensor, shots: Int[Tensor, " frame"], radius: int) -> Tensor:
    frames = torch.arange(len(values), device=values.device)
    first = (frames - radius).maximum(torch.searchsorted(shots, shots))
    stop = (frames + radius + 1).minimum(torch.searchsorted(shots, shots, right=True))
    totals = torch.cat([torch.zeros_like(values[:1]), values.cumsum(0)])
    return (totals[stop] - totals[first]) / (stop - first)[:, None]


def crop_to_picture(boxes: Float[Tensor, "frame 4"], size: int) -> Float[Tensor, "frame 3 2"]:
    """The matrix A for which `[x, y, 1] @ A` is the place in the picture of a crop's pixel."""
    axes = box_axes(boxes) / size
    return torch.cat([axes, boxes[:, None, :2] - (size - 1) / 2 * axes.sum(1, keepdim=True)], 1)


def crops(
    luma: UInt8[Tensor, "frame height width"],
    chroma: UInt8[Tensor, "frame channel half_height half_width"],
    boxes: Float[Tensor, "frame 4"],
    size: int,
) -> UInt8[Tensor, "frame 1+channel size size"]:
    """All planes at the full size. The boxes are on the host, so that it does not wait for a GPU."""

    def cropped(luma: Tensor, chroma: Tensor, boxes: Tensor) -> Tensor:
        maps, step, reach = box_map(upload(boxes, luma.device), size), boxes[:, 2] / size, box_reach(boxes)
        planes = [sample(luma[:, None], maps, step, reach=reach)]
        if chroma.shape[1]:
            planes.append(sample(chroma, (maps - 0.5) / 2, step / 2, reach=reach / 2))
        return torch.cat(planes, 1).round_().byte()

    return joined(cropped, luma, chroma, boxes, size=24, row_bytes=6 * luma[0].numel() + 64 * size**2)
