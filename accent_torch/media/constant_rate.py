"""Video at a constant frame rate, in step with its sound: frames are repeated or left out, and nothing is trimmed."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

import numpy as np

from accent_torch.data.manifest import Row
from accent_torch.media.video import KEY_INTERVAL, FrameSource, VideoPiece, VideoReader

_EVERY_FRAME = 1000  # a second


@dataclass
class ConstantRatePiece(VideoPiece):
    """Its `times` are those of the source's frames."""

    result_bytes: int  # for each frame

    @property
    def nbytes(self) -> int:
        return super().nbytes + len(self.luma) * self.result_bytes


@dataclass(frozen=True)
class ConstantRateReader:
    """Frame k is the one on show at `start + (k + 0.5) / frame_rate`, which is also the rule of FFmpeg's fps filter."""

    frame_rate: float
    result_bytes: int = 0  # what will be made of each frame
    piece_bytes: int = VideoReader.piece_bytes

    def __call__(self, row: Row) -> Iterator[ConstantRatePiece]:
        frames = self._frames(row)
        for first in frames:
            source = first[0]
            keys = self.piece_bytes // (KEY_INTERVAL * (source.luma[0].nbytes * 3 // 2 + self.result_bytes))
            chosen = [first, *islice(frames, KEY_INTERVAL * min(16, max(1, keys)) - 1)]
            fields: dict[str, Any] = vars(source) | {"cuts": np.array([cut for *_, cut in chosen])}
            for name in ("luma", "chroma", "times", "points"):
                if fields[name] is not None:
                    fields[name] = np.stack([getattr(piece, name)[at] for piece, at, _ in chosen])
            yield ConstantRatePiece(**fields, result_bytes=self.result_bytes)

    def _frames(self, row: Row) -> Iterator[tuple[VideoPiece, int, bool]]:
        """For each new frame: the source's piece, the place in it, and whether there was a cut since the last one."""
        end = 0.0

        class NotingTheEnd(FrameSource):
            """The reader leaves out repeated pictures, so its last frame need not be the video's."""

            def frames(self, start: float) -> Iterator[tuple[float, Any]]:
                nonlocal end
                for seconds, frame in super().frames(start):
                    lasts = float((frame.duration or 0) * (frame.time_base or 0))
                    if lasts < 0.002:  # some muxers write no duration, or one tick
                        lasts = 1 / float(self.stream.guessed_rate or 25)
                    end = max(end, seconds + lasts)
                    yield seconds, frame

        # A frame that begins just at the middle of a new one, as at twice the rate, is too late for it.
        middles = (row.start + (number + 0.5) / self.frame_rate - 1e-6 for number in count())
        due, shown, cut, begun = next(middles), None, False, False
        for piece in VideoReader(_EVERY_FRAME, False, source=NotingTheEnd)(row):
            for at, seconds in enumerate(piece.times):
                while shown and due < seconds:
                    yield *shown, cut
                    due, cut, begun = next(middles), False, True
                shown, cut = (piece, at), cut or bool(piece.cuts[at])
        while shown and (due < min(end, row.end or end) or not begun):
            yield *shown, cut
            due, cut, begun = next(middles), False, True
