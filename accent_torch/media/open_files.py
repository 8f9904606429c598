"""Keeping the latest file open, since many rows may be spans of it.

Opening a file costs more than decoding seconds of it, and an MP3 has no index: the first seek reads all before it.
"""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from accent_torch.data.sources import Media
from accent_torch.media.containers import SEEK_BEYOND_SECONDS, Clock, decoding, open_container, timed_frames, tracks
from accent_torch.store.digests import stamp_of

# After a seek, these give the same samples whatever was read before. AAC, for one, carries on its noise generator.
_SEEKABLE_FORMATS = ("wav", "w64", "aiff", "au", "nistsphere", "flac", "mp3")
_SEEKABLE_CODECS = ("pcm_", "flac", "mp3")
_kept: ContextVar[list["OpenFile"] | None] = ContextVar("kept", default=None)  # at most one


class OpenFile:
    def __init__(self, path: Media, identity: object) -> None:
        self.container, self.identity = open_container(path), identity
        self._clock, self._decoded, self._header = Clock(), False, self._settings()

    def _settings(self) -> list[tuple[str, int, str, int | None]]:
        """Decoding changes them if the file changes its format on the way."""
        codecs = (stream.codec_context for stream in self.container.streams.audio)
        return [(codec.name, codec.sample_rate, codec.layout.name, codec.bit_rate) for codec in codecs if codec]

    def serves(self, start: float | None) -> bool:
        """Whether it gives what the file would if it were opened anew: its header, or its sound from `start`."""
        return not self._decoded or (
            (start is None or start > SEEK_BEYOND_SECONDS)
            and self._clock.origin is not None
            and self.container.format.name in _SEEKABLE_FORMATS
            and self._settings() == self._header
            and self._header[0][0].startswith(_SEEKABLE_CODECS)
            and not tracks(self.container, "video")
        )

    def frames(self, stream: Any, start: float) -> Iterator[tuple[float, Any]]:
        self._decoded = True
        return timed_frames(self.container, stream, start, self._clock)

    def close(self) -> None:
        self.container.close()


@contextmanager
def keeping_open() -> Iterator[None]:
    """Meanwhile, `open_sound` in this thread leaves its file open for the next call."""
    kept: list[OpenFile] = []
    token = _kept.set(kept)
    try:
        yield
    finally:
        _kept.reset(token)
        for file in kept:
            file.close()


@contextmanager
def open_sound(path: Media, start: float | None = None) -> Iterator[OpenFile]:
    """To decode its sound from `start` or, without one, only to look at its header."""
    kept = _kept.get()
    if kept is None or not isinstance(path, Path):
        with decoding(path), closing(OpenFile(path, None)) as file:
            yield file
        return
    identity = path, stamp_of(path.stat())
    if kept and not (kept[0].identity == identity and kept[0].serves(start)):
        kept.pop().close()
    file = kept.pop() if kept else OpenFile(path, identity)
    try:
        with decoding(path):
            yield file
    except BaseException:
        file.close()
        raise
    if kept:
        kept.pop().close()
    kept.append(file)
