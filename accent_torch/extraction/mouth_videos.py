"""The pass that writes a mouth video and a landmark file for each tracked row."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch

from accent_torch.errors import Failure, ItemError
from accent_torch.extraction.frontend_pass import FrontEndPass
from accent_torch.extraction.passes import Output
from accent_torch.extraction.workspace import Extracted, Workspace
from accent_torch.formats.landmarks import write_landmarks
from accent_torch.formats.videos import VideoWriter
from accent_torch.frontends.mouth_video import FaceTrack, MouthCrops
from accent_torch.ops.steady_crop import crop_to_picture
from accent_torch.store.shards import Arrays, Store

VIDEO, LANDMARKS = ".mp4", ".landmarks.csv"


class MouthVideoPass(FrontEndPass):
    """Pictures go to the encoder as they come. The store, which must be a new one, gets only their number."""

    def __init__(
        self, workspace: Workspace, tracker: FaceTrack, tracks: Extracted, stems: Sequence[Path], size: int, grey: bool
    ) -> None:
        self.tracker, self.tracks, self.stems, self.size = tracker, tracks, stems, size
        self._keys = {tracks.rows[index].id: key for index, key in tracks.keys().items()}
        self._writers: dict[int, VideoWriter] = {}
        crops = MouthCrops(tracker.frame_rate, size, grey, lambda row: tracker.steadied(self._track(row.id))[1])
        rows = [row._replace(landmarks="") for row in tracks.rows_with_failures()]  # with them it reads no colour
        store = Store.create(workspace.spare or workspace.root, {"name": type(crops).__name__})
        crops.to(tracker.device, non_blocking=True)
        super().__init__(crops, ["frames"], rows, store, workspace.resources, lambda row: row)

    def _track(self, name: str) -> Arrays:
        return self.tracks.store.entry(self._keys[name])

    def write(self, outputs: Sequence[Output]) -> None:
        for output in outputs:
            if not isinstance(output.result, Failure):
                output = output._replace(result=self._encode(output.row_index, output.result["planes"]))
            super().write([output])
        for index in self._writers.keys() & self.results.keys():  # rows that failed part of the way through
            self._writers.pop(index).close()

    def _encode(self, index: int, pictures: np.ndarray) -> Arrays:
        """The frames written, and those that the track has."""
        if index not in self._writers:
            self._writers[index] = VideoWriter(Path(f"{self.stems[index]}{VIDEO}"), self.size, self.tracker.frame_rate)
        writer, tracked = self._writers[index], self.tracks.store.entries[self._keys[self.rows[index].id]]["time"].rows
        writer.write(pictures)
        if writer.frames == tracked:
            with closing(self._writers.pop(index)):
                self._write_landmarks(index)
        return {"frames": np.array([[len(pictures), tracked]])}

    def _write_landmarks(self, index: int) -> None:
        points, boxes = self.tracker.steadied(track := self._track(self.rows[index].id))
        to_picture = crop_to_picture(boxes, self.size)
        in_crop = (points - to_picture[:, 2:]) @ torch.linalg.inv(to_picture[:, :2])
        half = np.array([[0], [0], [0.5]])  # the decoder's scaling is about the corner of the first pixel
        to_source = (to_picture.numpy() + half) / track["scale"][:, None] - half
        more = {"source_time": track["time"]} | {
            f"source_{axis}_{term}": to_source[:, row, column]
            for column, axis in enumerate("xy")
            for row, term in enumerate(("per_x", "per_y", "offset"))
        }
        seen = np.isfinite(track["points"][:, 0, 0])
        write_landmarks(Path(f"{self.stems[index]}{LANDMARKS}"), in_crop.numpy(), seen, self.tracker.frame_rate, more)

    def check(self, features: Arrays, state: Any) -> None:
        if features["frames"][:, 0].sum() != features["frames"][0, 1]:
            raise ItemError("changed while it was read")

    def close(self) -> None:
        while self._writers:
            self._writers.popitem()[1].close()
