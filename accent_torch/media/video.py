"""Video frames chosen by timestamp, upright, as 8-bit limited-range YUV planes with square pixels."""

import math
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import ColorRange, VideoReformatter
from numpy.typing import NDArray

from accent_torch.data.fingerprints import Fingerprint, picture_fingerprint, picture_token
from accent_torch.data.manifest import Row
from accent_torch.data.sources import Media
from accent_torch.errors import InputError, ItemError
from accent_torch.formats.landmarks import read_landmarks
from accent_torch.media.audio import speech_span
from accent_torch.media.containers import MAX_PIXELS, chosen_track, open_media, timed_frames
from accent_torch.media.pieces import Piece

KEY_INTERVAL = 8  # the tracker searches every eighth frame, so every piece but the last is a multiple of it
MAX_SIDE = 1920  # larger pictures are scaled down to this
_REPEAT_LEVELS = 2  # how much encoding one picture twice changes a pixel
_CUT_LEVELS = 2.5
Plane = NDArray[np.uint8]


class Frame(NamedTuple):
    number: int
    seconds: float
    planes: list[Plane]
    scale: tuple[float, float]  # from pixels of the upright picture, as stored, to those of `planes`
    token: int  # of its fingerprint
    cut: bool  # it differs from the one before far more than that did from its own


@dataclass
class VideoPiece(Piece):
    luma: Plane  # (frame, height, width)
    chroma: Plane  # (frame, 2, height / 2, width / 2), or without channels if nothing needs colour
    times: NDArray[np.float64]
    points: NDArray[np.float32] | None  # (frame, 68, 2), if given
    scale: tuple[float, float]
    mouth_only: bool
    cuts: NDArray[np.bool_]

    uploaded = ("luma", "chroma")

    @property
    def nbytes(self) -> int:
        """Its planes, those of the next batch, and the ROIs."""
        return 2 * (self.luma.nbytes + self.chroma.nbytes) + len(self.luma) * (1 << 16)

    @property
    def kind(self) -> object:
        return self.luma.shape[1:], type(self.luma), self.points is None, self.mouth_only


class FrameSource:
    """Decodes one stream with FFmpeg. A subclass may keep its planes on a GPU instead."""

    def __init__(self, path: Media, container: InputContainer, stream: av.VideoStream) -> None:
        self.path, self.container, self.stream = path, container, stream
        self.upright: Upright | None = None
        self.is_spare: Callable[[float], bool] | None = None

    def frames(self, start: float) -> Iterator[tuple[float, Any]]:
        return timed_frames(self.container, self.stream, start, is_spare=self.is_spare)

    def can_skip(self, frame: Any) -> bool:
        """Whether FFmpeg gives the other frames unchanged when it leaves some out."""
        return (
            isinstance(frame, av.VideoFrame) and self.stream.codec_context.name == "h264" and not frame.interlaced_frame
        )

    def planes(self, frame: Any) -> tuple[list[Plane], tuple[float, float]]:
        """The Y, U and V planes, and their scale."""
        self.upright = self.upright or Upright(frame, float(self.stream.sample_aspect_ratio or 1))
        return self.upright(frame), self.upright.scale

    def thumbnail(self, frame: Any, luma: Plane) -> NDArray[np.int16]:
        return luma[::4, ::4].astype(np.int16)


Source = Callable[[Media, InputContainer, av.VideoStream], FrameSource]


@dataclass(frozen=True)
class VideoReader:
    frame_rate: float
    trim_silence: bool
    piece_bytes: int = 12 << 20
    source: Source = FrameSource
    stack: Callable[[list[Any]], Any] = np.stack

    def __call__(self, row: Row) -> Generator[VideoPiece, None, Fingerprint]:
        path = row.media
        try:
            landmarks = read_landmarks(row.locate(row.landmarks)) if row.landmarks and not row.mouth_only else None
        except InputError as error:
            raise ItemError("bad landmarks", str(error)) from None
        start, end = (
            speech_span(path, row.start, row.end, track=row.track, channel=row.channel)
            if self.trim_silence
            else (row.start, row.end)
        )
        numbered = landmarks is not None and not landmarks.by_time
        frames = read_frames(path, self.frame_rate, start, end, numbered, self.source, row.track)
        tokens: list[int] = []
        for first in frames:
            count = KEY_INTERVAL * min(16, max(1, self.piece_bytes // (KEY_INTERVAL * first.planes[0].nbytes * 3 // 2)))
            piece = [first, *islice(frames, count - 1)]
            tokens += [frame.token for frame in piece]
            luma = self.stack([frame.planes[0] for frame in piece])
            chroma = luma[:, None, :0, :0]
            if landmarks is None and not row.mouth_only:
                chroma = self.stack([plane for frame in piece for plane in frame.planes[1:]])
                chroma = chroma.reshape(len(piece), 2, *chroma.shape[1:])
            points = None
            if landmarks is not None:
                given = np.stack([landmarks.at(frame.number, frame.seconds) for frame in piece])
                points = ((given + 0.5) * first.scale - 0.5).astype(np.float32)
            times, cuts = np.array([frame.seconds for frame in piece]), np.array([frame.cut for frame in piece])
            yield VideoPiece(luma, chroma, times, points, first.scale, row.mouth_only, cuts)
        return picture_fingerprint(tokens)


class _Ticks:
    """The clock by which frames are chosen. Only the first frame of a tick is needed, unless it is a repeat."""

    def __init__(self, rate: float, start: float) -> None:
        self.rate, self.start = rate, start - 1e-6
        self.anchor: float | None = None  # the time of the span's first frame
        self.skipping, self.last_spare = False, -1
        self._packets = deque[float](maxlen=16)

    def at(self, seconds: float) -> int:
        """A frame stands for a tick even if it comes a little early, so jitter in the timestamps drops none."""
        self.anchor = seconds if self.anchor is None else self.anchor
        return math.floor((seconds - self.anchor) * self.rate + 0.3)

    def is_spare(self, seconds: float) -> bool:
        """Asked of each packet in turn. Only one that comes out of order is sure to carry its picture's own time."""
        self._packets.append(seconds)
        if not self.skipping or seconds == max(self._packets):
            return False
        if seconds < self.start or self.anchor is None:
            return seconds < self.start
        earlier = [other for other in self._packets if self.anchor <= other < seconds]
        if spare := bool(earlier) and self.at(max(earlier)) == self.at(seconds):
            self.last_spare = max(self.last_spare, self.at(seconds))
        return spare


@contextmanager
def _opened(path: Media, source: Source, track: int | None) -> Iterator[FrameSource]:
    with open_media(path) as container:
        stream = chosen_track(container, "video", track)
        if (codec := stream.codec_context) is not None:
            if codec.width * codec.height > MAX_PIXELS:
                raise ItemError("frame too large", f"{codec.width}x{codec.height}; the limit is 8192x8192")
            codec.options = {"max_pixels": str(MAX_PIXELS)}
            codec.thread_count = 1  # there is a decoder process for each core
        yield source(path, container, stream)


def read_frames(
    path: Media,
    rate: float,
    start: float,
    end: float | None,
    numbered: bool = False,
    source: Source = FrameSource,
    track: int | None = None,
) -> Iterator[Frame]:
    """At most `rate` frames a second, none repeating the one before. `numbered` counts frames, so it cannot seek."""
    ticks, last_tick, last_picture, last_change, upright = _Ticks(rate, start), -1, None, 0.0, None
    for may_skip in (not numbered, False):
        with _opened(path, source, track) as decoded:
            decoded.upright, decoded.is_spare = upright, ticks.is_spare if may_skip else None
            for number, (seconds, frame) in enumerate(decoded.frames(0 if numbered else start)):
                if end is not None and seconds >= end - 1e-6:
                    break
                ticks.skipping = decoded.can_skip(frame)
                if seconds < start - 1e-6 or (tick := ticks.at(seconds)) <= last_tick:
                    continue
                planes, scale = decoded.planes(frame)
                picture = decoded.thumbnail(frame, planes[0])
                change = np.abs(picture - (picture if last_picture is None else last_picture))
                if last_picture is None or change.max() > _REPEAT_LEVELS:
                    cut = (mean := float(change.mean())) > max(3 * last_change, _CUT_LEVELS)
                    last_tick, last_picture, last_change = tick, picture, mean
                    yield Frame(number, seconds, planes, scale, picture_token(picture[::2, ::2]), cut)
                elif may_skip and ticks.last_spare >= tick:  # a spare frame is needed after all
                    start, upright = seconds, decoded.upright
                    break
        if ticks.anchor is None:
            raise ItemError("no frames", "the span lies outside the video" if start else "")
        if upright is None:
            return


def _full_range(frame: av.VideoFrame) -> bool:
    return frame.color_range == ColorRange.JPEG or frame.format.name.startswith("yuvj")


class Upright:
    """Converts every frame of a stream to the size and orientation that its first one is displayed in."""

    def __init__(self, first: av.VideoFrame, pixel_aspect: float) -> None:
        self.reformatter = VideoReformatter()
        width, height = first.width * max(pixel_aspect, 1), first.height / min(pixel_aspect, 1)
        shrink = min(1, MAX_SIDE / max(width, height))
        self.width, self.height = max(2, round(width * shrink)), max(2, round(height * shrink))
        side_data: Any = first.side_data.get("DISPLAYMATRIX")
        a, b, _, c, d = np.frombuffer(bytes(side_data), np.int32)[:5].tolist() if side_data else (1, 0, 0, 0, 1)
        self.transposed = abs(b) > abs(a)
        self.flips = tuple(-1 if value < 0 else 1 for value in ((b, c) if self.transposed else (d, a)))
        scale = self.width / first.width, self.height / first.height
        self.scale = (scale[1], scale[0]) if self.transposed else scale

    def must_reformat(self, frame: av.VideoFrame) -> bool:
        return _full_range(frame) or (frame.format.name, frame.width, frame.height) != (
            "yuv420p",
            self.width,
            self.height,
        )

    def __call__(self, frame: av.VideoFrame) -> list[Plane]:
        if self.must_reformat(frame):
            frame = self.reformatter.reformat(
                frame,
                self.width,
                self.height,
                "yuv420p",
                interpolation="BICUBIC",
                src_color_range=ColorRange.JPEG if _full_range(frame) else ColorRange.MPEG,
                dst_color_range=ColorRange.MPEG,
                threads=1,
            )
        planes = [
            np.ndarray((p.height, p.width), np.uint8, memoryview(p), strides=(p.line_size, 1)) for p in frame.planes
        ]
        return [(plane.T if self.transposed else plane)[:: self.flips[0], :: self.flips[1]] for plane in planes]
