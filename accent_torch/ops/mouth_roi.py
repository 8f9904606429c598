"""From face points to the paper's mouth ROI: remove the head pose, warp, crop, shrink and smooth."""

from functools import lru_cache

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, UInt8
from torch import Tensor, nn

from accent_torch.ops.chunks import in_chunks
from accent_torch.ops.descriptors import ROI_SIZE
from accent_torch.ops.pose import fit_affine, fit_rotation
from accent_torch.ops.warp import piecewise_affine_map, sample
from accent_torch.transfer import upload

BOX = (94, 114)  # rows and columns around the mouth, in a face 200 pixels from ear to ear
MIN_FACE_PIXELS = 40
_BLUR_SIGMA = 0.8

# MediaPipe's index of each point, and the points of the 68-point scheme whose mean stands in for it.
LIPS = {61: [48], 40: [49], 37: [50], 0: [51], 267: [52], 270: [53], 291: [54], 321: [55], 314: [56], 17: [57]}
LIPS |= {84: [58], 91: [59], 78: [60], 13: [62], 308: [64], 14: [66]}
_LOWER_FACE = {234: [1], 454: [15], 132: [2, 3], 361: [13, 14], 172: [4, 5], 397: [11, 12], 150: [6], 379: [10]}
_LOWER_FACE |= {176: [7], 400: [9], 152: [8], 1: [30], 98: [31], 327: [35], 205: [2, 31], 425: [14, 35]}
_LOWER_FACE |= {200: [8, 57], 195: [29]}
_UPPER_FACE = {168: [27], 33: [36], 263: [45], 133: [39], 362: [42], 6: [27, 28], 197: [28], 127: [0], 356: [16]}
POINTS = LIPS | _LOWER_FACE | _UPPER_FACE
MESH = len(LIPS) + len(_LOWER_FACE)
# Where the points that speech does not move lie in MediaPipe's canonical face, in millimetres: right, down, away.
RIGID = {234: (-77, -7, 24), 454: (77, -7, 24), 127: (-77, -24, 20), 356: (77, -24, 20), 33: (-44, -27, -32)}
RIGID |= {263: (44, -27, -32), 133: (-19, -26, -38), 362: (19, -26, -38), 168: (0, -33, -52), 6: (0, -25, -58)}
RIGID |= {197: (0, -17, -63), 195: (0, -11, -68), 1: (0, 11, -75)}
# The mouth box can reach past the jaw, so four corners that move with the face as a whole close the mesh.
_CORNERS = {-1: (-200, -200), -2: (200, -200), -3: (-200, 200), -4: (200, 200)}
_MIRROR = {61: 291, 40: 270, 37: 267, 91: 321, 84: 314, 78: 308, 234: 454, 132: 361, 172: 397, 150: 379, 176: 400}
_MIRROR |= {98: 327, 205: 425, -1: -2, -3: -4}
_LEFT_TRIANGLES = [
    *[(0, 37, 13), (37, 40, 13), (40, 78, 13), (40, 61, 78), (78, 13, 14)],  # upper lip and opening
    *[(17, 84, 14), (84, 91, 14), (91, 78, 14), (91, 61, 78)],  # lower lip
    *[(1, 0, 37), (1, 37, 98), (98, 37, 40), (98, 40, 205), (205, 40, 61), (205, 61, 172), (172, 61, 150)],
    *[(150, 61, 91), (150, 91, 176), (176, 91, 84), (176, 84, 200), (200, 84, 17), (200, 152, 176)],
    *[(195, 1, 98), (195, 98, 205), (195, 205, 234), (234, 205, 132), (132, 205, 172)],
    *[(-1, 195, 234), (-1, 234, 132), (-1, 132, -3), (-3, 132, 172), (-3, 172, 150), (-3, 150, 176), (-3, 176, 152)],
]
_TRIANGLES = [
    *_LEFT_TRIANGLES,
    *(tuple(_MIRROR.get(p, p) for p in t) for t in _LEFT_TRIANGLES),
    (-1, -2, 195),
    (-3, -4, 152),
]


class MouthROI(nn.Module):
    """The target mesh is each frame's own points without the head pose. One mean shape would erase the lip movement."""

    from_468: Tensor
    from_68: Tensor
    rigid: Tensor
    template: Tensor
    corners: Tensor
    triangles: Tensor

    def __init__(self) -> None:
        super().__init__()
        names, vertices = list(POINTS), [*list(POINTS)[:MESH], *_CORNERS]
        constants = {
            "from_468": torch.tensor(names),
            "from_68": torch.stack([F.one_hot(torch.tensor(group), 68).float().mean(0) for group in POINTS.values()]),
            "rigid": torch.tensor([names.index(point) for point in RIGID]),
            "template": torch.tensor(list(RIGID.values())).float(),
            "corners": torch.tensor(list(_CORNERS.values())).float(),
            "triangles": torch.tensor([[vertices.index(point) for point in triangle] for triangle in _TRIANGLES]),
        }
        for name, value in constants.items():
            self.register_buffer(name, value, persistent=False)

    def meshes(self, points: Float[Tensor, "frame point dim"]) -> tuple[Tensor, Tensor, Float[Tensor, " frame"]]:
        """From 468 3-D or 68 2-D points: the 34 as tracked, the 34 pose-free around the mouth, and the face's width.

        Flat points show only the roll of the head, so that is all that is removed from them.
        """
        points = points[:, self.from_468] if points.shape[1] == 468 else self.from_68 @ points
        frontal = points @ fit_rotation(points[:, self.rigid], self.template[:, : points.shape[2]])
        width = (frontal[:, len(LIPS)] - frontal[:, len(LIPS) + 1]).norm(dim=1)
        frontal = frontal[:, :MESH, :2] - frontal[:, : len(LIPS), :2].mean(1, keepdim=True)
        return points[:, :MESH, :2], frontal * (200 / width.clamp(min=1))[:, None, None], width

    def lips(self, points: Float[Tensor, "frame point dim"]) -> Float[Tensor, "frame 32"]:
        """The 16 pose-free lip points around the mouth's centre, in a face 200 wide."""
        return self.meshes(points.nan_to_num(0, 0, 0))[1][:, : len(LIPS)].flatten(1)

    def forward(
        self, luma: UInt8[Tensor, "frame height width"], points: Float[Tensor, "frame point dim"]
    ) -> tuple[Float[Tensor, "frame 64 64"], Bool[Tensor, "frame 3"]]:
        """ROIs, and whether each frame has no face, too small a face, or a mouth that is not wholly in view."""
        missing = ~points.isfinite().all((1, 2))
        tracked, frontal, width = self.meshes(points.masked_fill(missing[:, None, None], 0))
        to_image = fit_affine(frontal, tracked).nan_to_num(0, 0, 0)
        source = torch.cat([tracked, self.corners @ to_image[:, :2] + to_image[:, 2:]], 1)
        box_size, picture_size = upload([BOX[::-1], luma.shape[:0:-1]], luma.device, points.dtype)
        target = torch.cat([frontal, self.corners.expand(len(luma), -1, -1)], 1) + box_size / 2 - 0.5

        def warped(luma: Tensor, source: Tensor, target: Tensor, width: Tensor) -> tuple[Tensor, Tensor]:
            maps = piecewise_affine_map(source, target, self.triangles, BOX)
            corners = maps[:, :: BOX[0] - 1, :: BOX[1] - 1].flatten(1, 2)
            return shrink(sample(luma[:, None], maps, width / 200)[:, 0]), corners

        parts = in_chunks(warped, luma, source, target, width, size=24, row_bytes=4 * luma[0].numel() + (600 << 10))
        rois, box = map(torch.cat, zip(*parts, strict=True))
        # The box's own corners, and the area it covers in the picture: little, if the head is turned far away.
        inside = ((box >= -0.5) & (box <= picture_size - 0.5)).all((1, 2))
        facing = torch.linalg.det(to_image[:, :2]) > 0.4 * (width / 200).square()
        missing |= width < 1
        small = ~missing & (width < MIN_FACE_PIXELS)
        return rois, torch.stack([missing, small, ~missing & ~small & (~inside | ~facing | is_blank(rois))], 1)


def shrink(luma: Float[Tensor, "frame height width"]) -> Float[Tensor, "frame 64 64"]:
    """Limited-range luma to a smoothed 64x64 ROI from 0 (black) to 1 (white)."""
    down, across = (_shrinking(size, luma.device) for size in luma.shape[1:])
    return (down @ (luma @ across.T)).sub_(16).div_(219)


@lru_cache(maxsize=16)
@torch.inference_mode(False)
def _shrinking(size: int, device: torch.device) -> Float[Tensor, "64 size"]:
    """Resizing and a 3x3 Gaussian blur are linear and separable, so each axis is one small matrix."""
    from kornia.filters import gaussian_blur2d  # slow to import, and the sound recipes never need it

    identity = torch.eye(size, device="cpu")[None, None]
    resized = F.interpolate(identity, (ROI_SIZE, size), mode="bilinear", antialias=True)
    with torch.device("cpu"):
        return upload(gaussian_blur2d(resized, (3, 1), (_BLUR_SIGMA, _BLUR_SIGMA))[0, 0], device)


def is_blank(rois: Float[Tensor, "frame 64 64"]) -> Bool[Tensor, " frame"]:
    pixels = rois.flatten(1)
    return (pixels - pixels.mean(1, keepdim=True)).norm(dim=1) < ROI_SIZE / 255
