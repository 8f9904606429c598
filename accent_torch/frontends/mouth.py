"""The visual paper's front end: descriptors of the difference between successive mouth ROIs."""

from collections.abc import Collection, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accent_torch.data.manifest import Row
from accent_torch.errors import InputError, ItemError
from accent_torch.frontends.base import FrontEnd
from accent_torch.media.batches import MediaBatch
from accent_torch.media.decoder import Reader
from accent_torch.media.video import VideoReader
from accent_torch.networks.face_weights import HASHES, are_genuine, face_weights
from accent_torch.networks.faces import Frames
from accent_torch.networks.tracker import MESH_INTERVALS, FaceTracker, Track
from accent_torch.ops.articulation import Articulation, coarse, deformations, extended
from accent_torch.ops.chunks import joined
from accent_torch.ops.descriptors import DESCRIPTORS, ROI_SIZE
from accent_torch.ops.likeness import Person, face_shading, strangers
from accent_torch.ops.mouth_roi import MIN_FACE_PIXELS, MouthROI, is_blank, shrink
from accent_torch.ops.precision import full_precision
from accent_torch.ragged import Batch, Ragged
from accent_torch.store.digests import Digests
from accent_torch.store.shards import Arrays
from accent_torch.transfer import upload

Output = Literal["dct", "dwt", "lbp", "hog", "difference", "roi", "landmarks", "lips"]
_MIN_DIFFERENCES = 3
MIN_TRACKED = 0.25
TROUBLES = [
    ("no face", "if the video is already cropped to the mouth, pass --data.mouth_only true"),
    ("face too small", f"it needs {MIN_FACE_PIXELS} pixels from ear to ear"),
    ("mouth not in view", "it is at the edge of the picture, turned away or blank"),
    ("another person", 'the video cuts to someone else; give the speaker\'s part as "start" and "end"'),
]
_NO_SPEECH = {
    "still": ("not speaking", 'the lips hardly move; if they do in a small part, give that as "start" and "end"'),
    "hidden": ("mouth hidden", "no moving lips can be seen where the mouth should be"),
}


class ClipState(NamedTuple):
    """What the earlier pieces of a clip leave for the next."""

    track: Track | None
    roi: Tensor  # the last frame's, on the device
    time: float  # the last frame's, or NaN if its ROI is unusable
    person: Person
    troubles: np.ndarray  # the frames with each of the troubles
    articulation: Articulation


class Sighting(NamedTuple):
    """What a batch's frames show."""

    points: Tensor
    rois: Tensor
    previous_rois: Tensor
    usable: np.ndarray
    moving: np.ndarray  # usable, and soon after a frame that is
    states: list[ClipState]


class MouthFeatures(FrontEnd):
    """Tracks the face, cuts out the pose-free mouth, and describes how it changes from frame to frame.

    Args:
        frame_rate: Frames a second, chosen by timestamp.
        trim_silence: Leave out the leading and trailing silence of the audio track, where there is one.
        outputs: What to store besides what the head needs. All of it comes from one pass over the video.
        mesh_interval: The face mesh runs on one frame in this many: 1, 2, 4 or 8. In between, the points follow the
            head and the jaw, and the rest of the lips' shape is interpolated.
    """

    half_types = (torch.float16, torch.bfloat16)
    detector_weights: Tensor
    mesh_weights: Tensor

    def __init__(
        self,
        frame_rate: float = 15.0,
        trim_silence: bool = True,
        outputs: Sequence[Output] = (),
        mesh_interval: int = 1,
    ) -> None:
        super().__init__("detector_weights", "mesh_weights")
        if not 0 < frame_rate <= 1000:
            raise InputError("frame_rate must be above 0 and at most 1000.")
        if mesh_interval not in MESH_INTERVALS:
            raise InputError("mesh_interval must be 1, 2, 4 or 8.")
        self.frame_rate, self.trim_silence, self.outputs = float(frame_rate), trim_silence, list(outputs)
        self.mesh_interval, self.roi = mesh_interval, MouthROI()
        # Built on first use, and kept out of the state dict: the checkpoint holds the tracker's files instead.
        self._built: dict[object, nn.Module] = {}

    def fingerprint(self) -> dict[str, Any]:
        settings = super().fingerprint() | {"weights": list(HASHES.values())}
        settings.pop("outputs", None)
        settings.pop("mesh_interval", None)  # like the tracker's revision, it matters only to tracked rows
        return settings

    def inputs(self, row: Row, digests: Digests) -> object:
        if row.landmarks and not row.mouth_only:
            return digests.of(row.locate(row.landmarks), folder_allowed=True)
        sparse = {"mesh_interval": self.mesh_interval} if self.mesh_interval > 1 else {}
        return row.mouth_only or {"tracker": FaceTracker.revision} | sparse

    def columns(self, needed: Collection[str]) -> list[str]:
        columns = {*needed, *self.outputs}
        if missing := columns - {*DESCRIPTORS, "difference", "roi", "landmarks", "lips", "time", "frame_time"}:
            raise InputError(f"MouthFeatures cannot give the head what it needs: {', '.join(sorted(missing))}.")
        return sorted({*columns, "time", "frame_time"})

    def prepare(self, rows: Sequence[Row]) -> None:
        if not len(self.mesh_weights) and any(not row.landmarks and not row.mouth_only for row in rows):
            self._fetch()

    def _fetch(self) -> None:
        self.detector_weights, self.mesh_weights = (
            torch.frombuffer(bytearray(file), dtype=torch.uint8) for file in face_weights()
        )

    def _part(self, name: str) -> nn.Module:
        if (kind := (name, self.device, self.dtype)) not in self._built:
            if name == "tracker":
                if not len(self.mesh_weights):
                    self._fetch()
                files = [file.numpy().tobytes() for file in (self.detector_weights, self.mesh_weights)]
                if not are_genuine(files):
                    raise InputError("The face tracker's weights in this checkpoint are damaged.")
            with torch.device("cpu"):
                part = FaceTracker(files[0], files[1], self.dtype) if name == "tracker" else DESCRIPTORS[name]()
            self._built[kind] = part.to(self.device, non_blocking=True)
        return self._built[kind]

    def reader(self) -> Reader:
        return VideoReader(self.frame_rate, self.trim_silence)

    def look(self, batch: MediaBatch, states: Sequence[ClipState | None]) -> Sighting:
        first, luma, device = batch.pieces[0], batch["luma"].values, self.device
        clips = batch.by_recording("times")
        black = self._here.new_zeros(ROI_SIZE, ROI_SIZE)
        fresh = ClipState(None, black, np.nan, Person(), np.zeros(len(TROUBLES)), Articulation())
        tracks, last_rois, last_times, persons, troubles, so_far = zip(*(own or fresh for own in states), strict=True)

        if first.mouth_only:
            rois = joined(lambda part: shrink(part.float()), luma, size=64, row_bytes=5 * luma[0].numel())
            points, trouble = rois.new_empty(len(rois), 0, 3), F.pad(is_blank(rois)[:, None], (2, 0))
        else:
            if first.points is None:
                frames = Frames(luma, batch["chroma"].values)
                points, tracks = self._part("tracker")(frames, batch.by_recording("cuts"), tracks, self.mesh_interval)
            else:
                points = upload(batch.by_recording("points").values, device)
            rois, trouble = self.roi(luma, points)

        starts = clips.starts.numpy()
        firsts, before = upload(starts, device), torch.stack(last_rois)
        now = coarse(rois)
        changes = deformations(now, now.roll(1, 0).index_copy_(0, firsts, coarse(before)))

        # Which frames are kept is worked out on the host, after waiting for the device.
        tracked = first.points is None and not first.mouth_only
        seen = torch.cat([trouble, face_shading(luma, points)], 1) if tracked else trouble
        flags, shading = np.split(seen.cpu().numpy(), [trouble.shape[1]], 1)
        flags = np.pad(flags > 0, ((0, 0), (0, 1)))
        if tracked:
            columns_of_clips = shading, ~flags.any(1), batch.by_recording("cuts").values.numpy()
            others, persons = zip(
                *map(strangers, *(np.split(part, starts[1:]) for part in columns_of_clips), persons), strict=True
            )
            flags[:, -1] = np.concatenate(others)
        usable, last = flags.sum(1) == 0, starts + clips.sizes - 1
        times = np.where(usable, clips.values.numpy(), np.nan)
        previous_times, previous_rois = np.roll(times, 1), rois.roll(1, 0)
        previous_times[starts], previous_rois[firsts] = last_times, before
        # Only frames that follow each other closely are subtracted, so a gap never turns into a difference image.
        moving = times - previous_times <= max(2.5 / self.frame_rate, 0.15)

        counts = troubles + np.add.reduceat(flags, starts, dtype=int)
        own_times = [own[~np.isnan(own)] for own in np.split(np.where(moving, times, np.nan), starts[1:])]
        articulations = extended(so_far, changes.index_select(0, upload(np.flatnonzero(moving), device)), own_times)
        kept = zip(tracks, rois[upload(last, device)], times[last], persons, counts, articulations, strict=True)
        return Sighting(points, rois, previous_rois, usable, moving, [ClipState(*state) for state in kept])

    @full_precision()
    def forward(
        self, batch: MediaBatch, states: Sequence[ClipState | None], columns: Collection[str]
    ) -> tuple[Batch, Sequence[ClipState | None]]:
        points, rois, previous_rois, usable, moving, after = self.look(batch, states)
        first, clips, device = batch.pieces[0], batch.by_recording("times"), self.device
        starts = clips.starts.numpy()

        def only(kept: Any, values: Tensor) -> Ragged:
            rows = values.index_select(0, upload(np.flatnonzero(kept), values.device))
            return Ragged.of(rows, np.add.reduceat(kept, starts, dtype=int).tolist())

        differences = only(moving, rois - previous_rois)
        found = {"time": only(moving, clips.values), "frame_time": only(usable, clips.values)}
        for name in DESCRIPTORS.keys() & columns:
            rows = differences.values if len(differences.values) else rois[:1]  # convolutions want a frame at least
            found[name] = differences.with_values(self._part(name)(rows)[: len(differences.values)])
        if "difference" in columns:
            found["difference"] = differences.with_values(differences.values.half())
        if "lips" in columns:  # a video that is cropped to the mouth has no points
            found["lips"] = only(moving, rois.new_zeros(len(rois), 32) if first.mouth_only else self.roi.lips(points))
        if "roi" in columns:
            found["roi"] = only(usable, (rois * 255).round().clamp(0, 255).byte())
        if "landmarks" in columns:  # in the source's pixels, so the decoder's scaling is undone
            scales = np.repeat([[*own[0].scale, own[0].scale[0]] for own in batch.recordings], clips.sizes, 0)
            scale, centre = (
                upload(part, device, points.dtype)[..., : points.shape[2]] for part in (scales, [0.5, 0.5, 0])
            )
            found["landmarks"] = only(usable, (points + centre) / scale[:, None] - centre)
        return found, after

    def check(self, features: Arrays, state: ClipState) -> str:
        troubles, usable = state.troubles.tolist(), len(features["frame_time"])
        frames, too_few = usable + int(sum(troubles)), len(features["time"]) < _MIN_DIFFERENCES
        if usable < MIN_TRACKED * frames or (too_few and sum(troubles) > usable):
            reason, advice = TROUBLES[troubles.index(max(troubles))]
            raise ItemError(reason, f"{usable} of {frames} frames are usable; {advice}")
        if too_few:
            detail = f"{usable} at {self.frame_rate:g} a second, and it takes {_MIN_DIFFERENCES + 1} in a row"
            raise ItemError("too few frames", f"{detail}; repeats of a still picture do not count")
        if (verdict := state.articulation.verdict(features["frame_time"])) in _NO_SPEECH:
            raise ItemError(*_NO_SPEECH[verdict])
        return f"{troubles[-1]:.0f} of {frames} frames were left out, as another person's" * bool(troubles[-1])
