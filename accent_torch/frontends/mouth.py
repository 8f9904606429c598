"""The visual paper's front end: descriptors of the difference between successive mouth ROIs."""

from collections.abc import Collection, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from accent_torch.data.digests import Digests
from accent_torch.data.features import Batch
from accent_torch.data.manifest import Row
from accent_torch.data.store import Arrays
from accent_torch.data.video import VideoPiece, VideoReader
from accent_torch.errors import InputError, ItemError
from accent_torch.frontends.base import FrontEnd
from accent_torch.frontends.face_weights import HASHES, are_genuine, face_weights
from accent_torch.frontends.faces import MAX_FACES, Frames
from accent_torch.frontends.mouth_roi import MIN_FACE_PIXELS, MouthROI, is_blank, shrink
from accent_torch.frontends.tracker import FaceTracker
from accent_torch.ops.descriptors import DESCRIPTORS, ROI_SIZE
from accent_torch.ops.precision import full_precision
from accent_torch.ragged import Ragged

Output = Literal["dct", "dwt", "lbp", "hog", "difference", "roi", "landmarks", "lips"]
_MIN_DIFFERENCES = 3
_MIN_TRACKED = 0.25
_TROUBLES = [
    ("no face", "if the video is already cropped to the mouth, pass --data.mouth_only true"),
    ("face too small", f"it needs {MIN_FACE_PIXELS} pixels from ear to ear"),
    ("mouth not in view", "it is at the edge of the picture, turned away or blank"),
]


class ClipState(NamedTuple):
    """What the earlier pieces of a clip leave for the next."""

    memory: Tensor  # the tracker's
    roi: Tensor  # the last frame's
    time: Tensor  # the last frame's, or NaN if its ROI is unusable
    troubles: Tensor  # the frames with each of the troubles


class MouthFeatures(FrontEnd):
    """Tracks the face, cuts out the pose-free mouth, and describes how it changes from frame to frame.

    Args:
        frame_rate: Frames a second, chosen by timestamp.
        trim_silence: Leave out the leading and trailing silence of the audio track, where there is one.
        outputs: What to store besides what the head needs. All of it comes from one pass over the video.
    """

    detector_weights: Tensor
    mesh_weights: Tensor

    def __init__(self, frame_rate: float = 15.0, trim_silence: bool = True, outputs: Sequence[Output] = ()) -> None:
        super().__init__("detector_weights", "mesh_weights")
        if not 0 < frame_rate <= 1000:
            raise InputError("frame_rate must be above 0 and at most 1000.")
        self.frame_rate, self.trim_silence, self.outputs = float(frame_rate), trim_silence, list(outputs)
        self.roi = MouthROI()
        # Built on first use, and kept out of the state dict: the checkpoint holds the tracker's files instead.
        self._built: dict[tuple[str, torch.device], nn.Module] = {}

    def fingerprint(self) -> dict[str, Any]:
        settings = super().fingerprint() | {"weights": list(HASHES.values())}
        del settings["outputs"]
        return settings

    def inputs(self, row: Row, digests: Digests) -> object:
        if row.landmarks and not row.mouth_only:
            return digests.of(row.locate(row.landmarks), folder_allowed=True)
        return row.mouth_only or {"tracker": FaceTracker.revision}

    def columns(self, needed: Collection[str]) -> list[str]:
        columns = {*needed, *self.outputs}
        if missing := columns - {*DESCRIPTORS, "difference", "roi", "landmarks", "lips", "time", "frame_time"}:
            raise InputError(f"MouthFeatures cannot give the head what it needs: {', '.join(sorted(missing))}.")
        return sorted({*columns, "time", "frame_time"})

    def prepare(self, rows: Sequence[Row]) -> None:
        if not len(self.mesh_weights) and any(not row.landmarks and not row.mouth_only for row in rows):
            self._fetch()

    def _fetch(self) -> None:
        files = [torch.frombuffer(bytearray(content), dtype=torch.uint8) for content in face_weights()]
        self.detector_weights, self.mesh_weights = (file.to(self.device) for file in files)

    def _part(self, name: str) -> nn.Module:
        if (name, self.device) not in self._built:
            if name == "tracker":
                if not len(self.mesh_weights):
                    self._fetch()
                files = [file.cpu().numpy().tobytes() for file in (self.detector_weights, self.mesh_weights)]
                if not are_genuine(files):
                    raise InputError("The face tracker's weights in this checkpoint are damaged.")
            with torch.device("cpu"):
                part = FaceTracker(*files) if name == "tracker" else DESCRIPTORS[name]()
            self._built[name, self.device] = part.to(self.device)
        return self._built[name, self.device]

    def reader(self) -> VideoReader:
        return VideoReader(self.frame_rate, self.trim_silence)

    @full_precision()
    def forward(
        self, items: Sequence[Sequence[VideoPiece]], states: Sequence[ClipState | None], columns: Collection[str]
    ) -> tuple[Batch, list[ClipState]]:
        pieces = [piece for item in items for piece in item]
        lengths = torch.tensor([sum(len(piece.times) for piece in item) for item in items], device=self.device)
        times = Ragged(self.upload([piece.times for piece in pieces]), lengths)
        luma = self._planes([piece.luma for piece in pieces])
        memory, last_roi, last_time, troubles = map(
            torch.stack, zip(*(state or self._fresh() for state in states), strict=True)
        )

        if pieces[0].mouth_only:
            rois = shrink(luma.float())
            points = rois.new_empty(len(rois), 0, 3)
            trouble = is_blank(rois)[:, None] & torch.tensor([False, False, True], device=self.device)
        else:
            if pieces[0].points is None:
                frames = Frames(luma, self._planes([piece.chroma for piece in pieces]))
                points, memory = self._part("tracker")(frames, lengths, memory)
            else:
                points = self.upload([piece.points for piece in pieces if piece.points is not None])
            rois, trouble = self.roi(luma, points)

        usable = ~trouble.any(1)
        usable_times = times.values.where(usable, torch.nan)
        previous_roi, previous_time = rois.roll(1, 0), usable_times.roll(1, 0)
        previous_roi[times.starts], previous_time[times.starts] = last_roi, last_time
        # Only frames that follow each other closely are subtracted, so a gap never turns into a difference image.
        moving = usable_times - previous_time <= max(2.5 / self.frame_rate, 0.15)
        differences = times.with_values(rois - previous_roi).select(moving)

        batch = {"time": times.select(moving), "frame_time": times.select(usable)}
        for name in DESCRIPTORS.keys() & columns:
            rows = differences.values if len(differences.values) else rois[:1]  # convolutions want a frame at least
            batch[name] = differences.with_values(self._part(name)(rows)[: len(differences.values)])
        if "difference" in columns:
            batch["difference"] = differences.with_values(differences.values.half())
        if "lips" in columns:  # a video that is cropped to the mouth has no points
            shapes = rois.new_zeros(len(rois), 32) if pieces[0].mouth_only else self.roi.lips(points)
            batch["lips"] = times.with_values(shapes).select(moving)
        if "roi" in columns:
            batch["roi"] = times.with_values((rois * 255).round().clamp(0, 255).byte()).select(usable)
        if "landmarks" in columns:
            scale = rois.new_tensor([[*item[0].scale, item[0].scale[0]] for item in items])[times.owners, None]
            batch["landmarks"] = times.with_values(_in_source_pixels(points, scale)).select(usable)

        last = times.starts + lengths - 1
        troubles = troubles + times.with_values(trouble.float()).sum()
        return batch, [
            ClipState(*state) for state in zip(memory, rois[last], usable_times[last], troubles, strict=True)
        ]

    def _planes(self, planes: Sequence[Any]) -> Tensor:
        """As `upload`, but those from the GPU's decoder are on the device already."""
        parts = [torch.as_tensor(part, device=self.device) for part in planes]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _fresh(self) -> ClipState:
        nothing = self._here.new_full((1 + MAX_FACES, 4), torch.nan)
        return ClipState(nothing, nothing.new_zeros(ROI_SIZE, ROI_SIZE), nothing[0, 0].double(), nothing.new_zeros(3))

    def check(self, features: Arrays, state: ClipState) -> None:
        troubles, usable = state.troubles.tolist(), len(features["frame_time"])
        frames, too_few = usable + int(sum(troubles)), len(features["time"]) < _MIN_DIFFERENCES
        if usable < _MIN_TRACKED * frames or (too_few and sum(troubles) > usable):
            reason, advice = _TROUBLES[troubles.index(max(troubles))]
            raise ItemError(reason, f"{usable} of {frames} frames are usable; {advice}")
        if too_few:
            raise ItemError("too few frames", f"it needs {_MIN_DIFFERENCES + 1} successive frames that differ")


def _in_source_pixels(points: Tensor, scale: Tensor) -> Tensor:
    """Undo the decoder's scaling."""
    centre = points.new_tensor([0.5, 0.5, 0])[: points.shape[2]]
    return (points + centre) / scale[..., : points.shape[2]] - centre
