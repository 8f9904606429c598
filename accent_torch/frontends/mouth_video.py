"""The two front ends behind mouth videos. A steady crop needs the face's later places too, so tracking comes first."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from accent_torch.data.manifest import Row
from accent_torch.errors import ItemError
from accent_torch.frontends.base import FrontEnd
from accent_torch.frontends.mouth import MIN_TRACKED, TROUBLES, ClipState, MouthFeatures
from accent_torch.media.batches import MediaBatch
from accent_torch.media.constant_rate import ConstantRateReader
from accent_torch.ops.precision import full_precision
from accent_torch.ops.steady_crop import AS_68, bridged, crops, steady_boxes
from accent_torch.ragged import Batch, Ragged
from accent_torch.store.digests import Digests
from accent_torch.store.shards import Arrays
from accent_torch.transfer import upload


class FaceTrack(MouthFeatures):
    """68 points for every frame at a constant rate, in the decoder's pixels. NaN marks an unusable mouth."""

    def __init__(self, frame_rate: float = 25.0) -> None:
        super().__init__(frame_rate, trim_silence=False)

    def columns(self, needed: Collection[str]) -> list[str]:
        return ["cut", "points", "scale", "time"]

    def reader(self) -> ConstantRateReader:
        return ConstantRateReader(self.frame_rate)

    @full_precision()
    def forward(
        self, batch: MediaBatch, states: Sequence[ClipState | None], columns: Collection[str]
    ) -> tuple[Batch, Sequence[ClipState | None]]:
        clips, seen = batch.by_recording("times"), self.look(batch, states)
        points = seen.points[:, upload(AS_68, self.device), :2] if seen.points.shape[1] == 468 else seen.points
        points = points.where(upload(seen.usable, self.device)[:, None, None], torch.nan)
        scales = np.repeat([own[0].scale for own in batch.recordings], clips.sizes, 0)
        found = {"points": clips.with_values(points), "scale": clips.with_values(torch.from_numpy(scales))}
        return found | {"cut": batch.by_recording("cuts"), "time": clips}, seen.states

    def check(self, features: Arrays, state: ClipState) -> str:
        lost, frames = int(state.troubles.sum()), len(features["time"])
        if frames - lost < min(MIN_TRACKED * frames, max(self.frame_rate, 4)):  # a few may be the detector's mistakes
            raise ItemError(TROUBLES[state.troubles.argmax()][0], f"{frames - lost} of {frames} frames are usable")
        return f"{lost} of {frames} frames have no usable mouth, so their crop is interpolated" * bool(lost)

    def steadied(self, track: Arrays) -> tuple[Tensor, Tensor]:
        """From one row's columns, the points and the box of every frame."""
        points = bridged(torch.from_numpy(track["points"]))
        return points, steady_boxes(points, torch.from_numpy(track["cut"]), self.frame_rate)


class MouthCrops(FrontEnd):
    """Y, U and V, or Y alone, inside the boxes that `boxes_of` has for a row's frames."""

    def __init__(self, frame_rate: float, size: int, grey: bool, boxes_of: Callable[[Row], Tensor]) -> None:
        super().__init__()
        self.frame_rate, self.size, self.grey, self.boxes_of = frame_rate, size, grey, boxes_of

    def inputs(self, row: Row, digests: Digests) -> object:
        return row.id  # rows with the same content each get their own files

    def columns(self, needed: Collection[str]) -> list[str]:
        return ["planes"]

    def reader(self) -> ConstantRateReader:
        return ConstantRateReader(self.frame_rate, result_bytes=2 * 3 * self.size**2)

    def forward(
        self, batch: MediaBatch, states: Sequence[Tensor | None], columns: Collection[str]
    ) -> tuple[Batch, Sequence[Any]]:
        """A row's state is the boxes that it has not used yet. The last one stays, in case the file has grown."""
        sizes, boxes, left = batch.by_recording("times").sizes, [], []
        for row, state, frames in zip(batch.rows, states, sizes, strict=True):
            own = self.boxes_of(row) if state is None else state
            boxes.append(own[np.arange(frames).clip(max=len(own) - 1)])
            left.append(own[min(frames, len(own) - 1) :])
        chroma = batch["chroma"].values[:, : 0 if self.grey else 2]
        return {"planes": Ragged.of(crops(batch["luma"].values, chroma, torch.cat(boxes), self.size), sizes)}, left
