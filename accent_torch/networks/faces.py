"""Face detection and the 468-point face mesh on batches of YUV frames.

A box is (centre x, centre y, side, angle) in pixels and radians; NaN means no face.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int, UInt8
from torch import Tensor, nn

from accent_torch.networks.tflite import TFLiteNetwork
from accent_torch.ops.chunks import joined
from accent_torch.ops.warp import box_axes, box_map, box_reach, halved, sample
from accent_torch.transfer import upload

MAX_FACES = 4
MARGIN = 1.5  # the side of the mesh's crop over that of the face, as the mesh was trained
_BLACK, _NO_COLOUR, _WHITE = 16, 128, 235


class Frames(NamedTuple):
    luma: UInt8[Tensor, "frame height width"]
    chroma: UInt8[Tensor, "frame 2 half_height half_width"]

    def take(self, index: Int[Tensor, " frame"]) -> "Frames":
        return Frames(self.luma.index_select(0, index), self.chroma.index_select(0, index))


def _kernels_for_yuv(layer: nn.Module) -> Float[Tensor, "out 3 height width"]:
    """Those of a first layer that expects RGB from 0 to 1, made to read limited-range BT.601 minus black."""
    assert isinstance(layer, nn.Conv2d)
    to_rgb = torch.tensor([[1, 0, 1.402], [1, -0.344136, -0.714136], [1, 1.772, 0]]) / torch.tensor([219, 224, 224])
    return torch.einsum("ochw,ck->okhw", layer.weight.float(), to_rgb)


def _set_kernels(layer: Any, kernels: Tensor) -> None:
    layer.weight = nn.Parameter(
        kernels.to(layer.weight.dtype, memory_format=torch.channels_last, copy=True), requires_grad=False
    )


class FaceDetector(nn.Module):
    """BlazeFace, short range. It sees 128x128 pixels, so where it finds nothing it looks again in zoomed tiles."""

    anchors: Tensor

    def __init__(self, weights: bytes, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.network = TFLiteNetwork(weights, dtype)
        _set_kernels(first := self.network.layers[0], 2 * _kernels_for_yuv(first))  # it expects RGB from -1 to 1
        grids = [
            torch.cartesian_prod(*[(torch.arange(cells) + 0.5) * 128 / cells] * 2).flip(1).repeat_interleave(each, 0)
            for cells, each in ((16, 2), (8, 6))
        ]
        self.register_buffer("anchors", torch.cat(grids))

    def forward(
        self, frames: Frames, index: Int[Tensor, " frame"], zoom: int, turned: bool = False
    ) -> Float[Tensor, "frame face 5"]:
        """The boxes of the faces in `frames[index]`, each with the frame's best logit. `turned` looks upside down."""
        size, row_bytes = 8 if zoom == 1 else 1, 6 * frames.luma[0].numel() + (2 * zoom - 1) ** 2 * (2 << 20)
        return joined(lambda part: self._boxes(frames.take(part), zoom, turned), index, size=size, row_bytes=row_bytes)

    def _boxes(self, frames: Frames, zoom: int, turned: bool) -> Tensor:
        height, width = frames.luma.shape[1:]
        scale = 128 * zoom / max(height, width)
        size = max(1, round(height * scale)), max(1, round(width * scale))
        images = torch.cat(
            [_resized(frames.luma[:, None], size) - _BLACK, _resized(frames.chroma, size) - _NO_COLOUR], 1
        )
        images = images.flip(2, 3) if turned else images
        down, across = (max(128 - side, -side % 64) for side in size)
        images = F.pad(images, (across // 2, across - across // 2, down // 2, down - down // 2))
        images[:, 0] -= (_WHITE - _BLACK) / 2
        tiles = images.unfold(2, 128, 64).unfold(3, 128, 64).permute(0, 2, 3, 1, 4, 5)
        corners = [
            (64 * x - across // 2, 64 * y - down // 2) for y in range(tiles.shape[1]) for x in range(tiles.shape[2])
        ]
        regressions, logits = self.network(tiles.flatten(0, 2).flip(2, 3))

        logits, best = logits.view(len(images), -1).topk(64)
        centre, extent, right_eye, left_eye = (
            regressions.view(len(images), -1, 16).take_along_dim(best[..., None], 1)[..., :8].split(2, -1)
        )
        centre = centre + (upload(corners, images.device)[:, None] + self.anchors).flatten(0, 1)[best]
        found = _merge(torch.cat([centre, extent.amax(-1, keepdim=True), left_eye - right_eye], -1), logits.sigmoid())
        angle = torch.atan2(found[..., 4:], found[..., 3:4])
        centre = upload(size[::-1], found.device) - found[..., :2] if turned else found[..., :2]
        best = logits[:, :1, None].expand_as(angle)
        return torch.cat([centre / scale - 0.5, found[..., 2:3] * MARGIN / scale, angle + torch.pi * turned, best], -1)


def _resized(planes: UInt8[Tensor, "frame channel height width"], size: tuple[int, int]) -> Tensor:
    height, width = planes.shape[2:]
    times = max(min(height // size[0], width // size[1]).bit_length() - 1, 0)
    small = halved(planes[..., : height >> times << times, : width >> times << times], times)
    return F.interpolate(small.float(), size, mode="bilinear", antialias=True)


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
    """Its first layer takes steps of two pixels, so it can read the planes as they are: four Y, one U and one V."""

    def __init__(self, weights: bytes, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.network = TFLiteNetwork(weights, dtype)
        first: Any = self.network.layers[0]
        luma, *chroma = F.pixel_unshuffle(F.pad(_kernels_for_yuv(first), (1, 0, 1, 0)), 2).split(4, 1)
        _set_kernels(first, torch.cat([luma, *(plane.sum(1, keepdim=True) for plane in chroma)], 1))
        first.stride, first.padding = (1, 1), (0, 0)

    def forward(
        self, frames: Frames, index: Int[Tensor, "box ..."], boxes: Float[Tensor, "box 4"]
    ) -> Float[Tensor, "face 468 3"]:
        """The points of the face in each box of `frames[index]`, with depth in pixels too. NaN if it holds none.

        Frames that share a box are cropped for less than each alone, so a box can have a row of them, padded with -1.
        The index and the boxes are on the host.
        """
        device = frames.luma.device
        if not len(index):
            return torch.empty(0, 468, 3, device=device)
        index = index.view(len(index), -1)
        # A frame in floats, and the network's first pictures.
        chunks = partial(joined, row_bytes=index.shape[1] * (6 * frames.luma[0].numel() + (2 << 20)), device=device)

        def points_in(index: Tensor, boxes: Tensor) -> Tensor:
            middle = chunks(partial(self._stem, frames), index, boxes, size=max(1, 6 // index.shape[1]))
            points, presence = self.network.rest(middle)
            boxes = upload(boxes.repeat_interleave((index >= 0).sum(1), 0), device)
            points = points.view(-1, 468, 3) / 192  # it counts from the centre of the first pixel
            flat = boxes[:, None, :2] + (points[..., :2] - 95.5 / 192) @ box_axes(boxes)
            points = torch.cat([flat, points[..., 2:] * boxes[:, 2, None, None]], -1)
            return points.where(presence.view(-1, 1, 1) > 0, torch.nan)

        size = max(1, 48 // index.shape[1])
        if device.type == "cpu":  # there the first layers take a few frames at a time, within the cache
            return joined(points_in, index, boxes, size=size, row_bytes=index.shape[1] << 19)
        return chunks(points_in, index, boxes, size=size)

    def _stem(self, frames: Frames, index: Tensor, boxes: Tensor) -> Tensor:
        device, step, reach = frames.luma.device, boxes[:, 2] / 192, box_reach(boxes)
        upside_down, wanted = upload(boxes * boxes.new_tensor([1, 1, -1, 1]), device), index.flatten() >= 0
        index = upload(index.clamp(min=0), device)
        luma = sample(frames.luma[:, None], box_map(upside_down, 192), step, index, reach).flatten(0, 1).sub_(_BLACK)
        chroma = sample(frames.chroma, box_map(upside_down, 96).sub_(0.5).div_(2), step, index, reach / 2)
        blocks = luma.new_empty(len(luma), 97, 97, 6, dtype=self.network.dtype)
        blocks[:, 0] = blocks[:, :, 0] = 0  # the layer's padding
        planes = [luma[:, down::2, across::2] for down in (0, 1) for across in (0, 1)]
        for channel, plane in enumerate([*planes, *chroma.sub_(_NO_COLOUR).view(-1, 2, 96, 96).unbind(1)]):
            blocks[:, 1:, 1:, channel] = plane
        if not wanted.all():
            blocks = blocks[upload(wanted.nonzero()[:, 0], device)]
        return self.network.stem(blocks.permute(0, 3, 1, 2))


def box_around(points: Float[Tensor, "face 468 3"]) -> Float[Tensor, "face 4"]:
    """The crop that suits these points, turned so that the eyes are level."""
    low, high = points[..., :2].aminmax(dim=1)
    eyes = points[:, 263] - points[:, 33]
    side = MARGIN * (high - low).amax(1, keepdim=True)
    return torch.cat([(low + high) / 2, side, torch.atan2(eyes[:, 1:2], eyes[:, :1])], 1)
