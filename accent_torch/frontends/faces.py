"""Face detection and the 468-point face mesh on batches of YUV frames.

A box is (centre x, centre y, side, angle) in pixels and radians; NaN means no face.
"""

import math
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int, UInt8
from torch import Tensor, nn

from accent_torch.frontends.tflite import TFLiteNetwork
from accent_torch.ops.chunks import joined
from accent_torch.ops.warp import box_axes, box_map, sample

MAX_FACES = 4
_MARGIN = 1.5  # the side of the mesh's crop over that of the face, as the mesh was trained


class Frames(NamedTuple):
    luma: UInt8[Tensor, "frame height width"]
    chroma: UInt8[Tensor, "frame 2 half_height half_width"]

    def take(self, index: Int[Tensor, " frame"]) -> "Frames":
        return Frames(self.luma.index_select(0, index), self.chroma.index_select(0, index))


def _rgb(luma: Float[Tensor, "frame 1 h w"], chroma: Float[Tensor, "frame 2 _ _"]) -> Float[Tensor, "frame 3 h w"]:
    """Limited-range BT.601 to RGB between 0 and 1. The chroma has the luma's resolution, or half of it.

    Matrix products on runs of a few pixels also interleave the channels, which a copy would take longer to do.
    """
    run, repeat = math.gcd(luma.shape[3], 8), luma.shape[3] // chroma.shape[3]
    weights = luma.new_tensor([[0, -0.344136, 1.772] * repeat, [1.402, -0.714136, 0] * repeat]) / 224
    offset = (-128 * weights.sum(0) - 16 / 219).repeat(run // repeat)
    blue, red = (torch.block_diag(*[row] * (run // repeat)) for row in weights)
    colour = torch.addmm(offset, chroma[:, 0].reshape(-1, len(blue)), blue).addmm_(
        chroma[:, 1].reshape(-1, len(red)), red
    )
    grey = luma.reshape(-1, run) @ torch.block_diag(*[luma.new_full((3,), 1 / 219)] * run)
    rows = grey.view(-1, repeat, 3 * luma.shape[3]).add_(colour.view(-1, 1, 3 * luma.shape[3]))
    return rows.clamp_(0, 1).view(len(luma), *luma.shape[2:], 3).permute(0, 3, 1, 2)


class FaceDetector(nn.Module):
    """BlazeFace, short range. It sees 128x128 pixels, so where it finds nothing it looks again in zoomed tiles."""

    anchors: Tensor

    def __init__(self, weights: bytes) -> None:
        super().__init__()
        self.network = TFLiteNetwork(weights)
        grids = [
            torch.cartesian_prod(*[(torch.arange(cells) + 0.5) * 128 / cells] * 2).flip(1).repeat_interleave(each, 0)
            for cells, each in ((16, 2), (8, 6))
        ]
        self.register_buffer("anchors", torch.cat(grids))

    def forward(self, frames: Frames, index: Int[Tensor, " frame"], zoom: int) -> Float[Tensor, "frame face 4"]:
        """The boxes of the faces in `frames[index]`."""
        return joined(lambda part: self._boxes(frames.take(part), zoom), index, size=8 if zoom == 1 else 1)

    def _boxes(self, frames: Frames, zoom: int) -> Tensor:
        height, width = frames.luma.shape[1:]
        scale = 128 * zoom / max(height, width)
        size = max(1, round(height * scale)), max(1, round(width * scale))
        images = _rgb(
            *(F.adaptive_avg_pool2d(planes.float(), size) for planes in (frames.luma[:, None], frames.chroma))
        )
        down, across = (max(128 - side, -side % 64) for side in size)
        images = F.pad(images, (across // 2, across - across // 2, down // 2, down - down // 2))
        tiles = images.unfold(2, 128, 64).unfold(3, 128, 64).permute(0, 2, 3, 1, 4, 5)
        corners = torch.cartesian_prod(*(torch.arange(n, device=images.device) * 64 for n in tiles.shape[1:3])).flip(1)
        regressions, logits = self.network(tiles.flatten(0, 2).flip(2, 3) * 2 - 1)

        logits, best = logits.view(len(images), -1).topk(64)
        centre, extent, right_eye, left_eye = (
            regressions.view(len(images), -1, 16).take_along_dim(best[..., None], 1)[..., :8].split(2, -1)
        )
        centre = (
            centre + (corners[:, None] + self.anchors).flatten(0, 1)[best] - images.new_tensor([across // 2, down // 2])
        )
        found = _merge(torch.cat([centre, extent.amax(-1, keepdim=True), left_eye - right_eye], -1), logits.sigmoid())
        angle = torch.atan2(found[..., 4:], found[..., 3:4])
        return torch.cat([found[..., :2] / scale - 0.5, found[..., 2:3] * _MARGIN / scale, angle], -1)


def _merge(found: Float[Tensor, "frame anchor value"], scores: Tensor) -> Float[Tensor, "frame face value"]:
    """Average the detections that overlap the best one, weighted by score, and repeat with the rest."""
    scores, faces = scores.where(scores > 0.5, 0), []
    for _ in range(MAX_FACES):
        best = found.take_along_dim(scores.argmax(1)[:, None, None], 1)
        same = (found[..., :2] - best[..., :2]).norm(dim=-1) < found[..., 2].maximum(best[..., 2]) / 2
        weights = (scores * same)[..., None]
        faces.append((found * weights).sum(1) / weights.sum(1))
        scores = scores * ~same
    return torch.stack(faces, 1)


class FaceMesh(nn.Module):
    def __init__(self, weights: bytes) -> None:
        super().__init__()
        self.network = TFLiteNetwork(weights)

    def forward(
        self, frames: Frames, index: Int[Tensor, " box"], boxes: Float[Tensor, "box 4"]
    ) -> Float[Tensor, "box 468 3"]:
        """The points of the face in each box of `frames[index]`, with depth in pixels too. NaN if it holds none."""
        return (
            joined(partial(self._points, frames), index, boxes, size=16) if len(index) else boxes.new_empty(0, 468, 3)
        )

    def _points(self, frames: Frames, index: Tensor, boxes: Tensor) -> Tensor:
        step, upside_down = boxes[:, 2] / 192, boxes * boxes.new_tensor([1, 1, -1, 1])
        luma = sample(frames.luma[:, None], box_map(upside_down, 192), step, index)
        # Colour has half the resolution to begin with.
        chroma = sample(frames.chroma, box_map(upside_down, 96).sub_(0.5).div_(2), step, index)
        points, presence = self.network(_rgb(luma, chroma))
        points = points.view(-1, 468, 3) / 192  # it counts from the centre of the first pixel
        flat = boxes[:, None, :2] + (points[..., :2] - 95.5 / 192) @ box_axes(boxes)
        points = torch.cat([flat, points[..., 2:] * boxes[:, 2, None, None]], -1)
        return points.where(presence.view(-1, 1, 1) > 0, torch.nan)


def box_around(points: Float[Tensor, "face 468 3"]) -> Float[Tensor, "face 4"]:
    """The crop that suits these points, turned so that the eyes are level."""
    low, high = points[..., :2].aminmax(dim=1)
    eyes = points[:, 263] - points[:, 33]
    side = _MARGIN * (high - low).amax(1, keepdim=True)
    return torch.cat([(low + high) / 2, side, torch.atan2(eyes[:, 1:2], eyes[:, :1])], 1)
