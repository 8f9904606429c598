"""Writing H.264 in MP4, a few frames at a time."""

from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from numpy.typing import NDArray

_NO_COLOUR = 128


class VideoWriter:
    def __init__(self, path: Path, size: int, frame_rate: float) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self.frames, self._container = 0, av.open(f"file:{path}", "w")
        self._stream = self._container.add_stream(
            "libx264",
            Fraction(frame_rate).limit_denominator(1001),
            {"crf": "15", "preset": "veryfast", "threads": "1", "mbtree": "0"},  # with mbtree, runs can differ
            width=size,
            height=size,
            pix_fmt="yuv444p" if size % 2 else "yuv420p",  # more players open 4:2:0, but its sides must be even
        )

    def write(self, pictures: NDArray[np.uint8]) -> None:
        """Limited-range (frame, plane, size, size), with Y, U and V, or with Y alone."""
        missing = ((0, 0), (0, 3 - pictures.shape[1]), (0, 0), (0, 0))
        for planes in np.pad(pictures, missing, constant_values=_NO_COLOUR):
            frame = av.VideoFrame.from_ndarray(planes, "yuv444p")
            frame.pts, self.frames = self.frames, self.frames + 1
            self._container.mux(self._stream.encode(frame))

    def close(self) -> None:
        with self._container:
            self._container.mux(self._stream.encode(None))
