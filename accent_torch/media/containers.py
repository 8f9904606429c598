"""Opening a local media file, and decoding one of its streams on the file's own clock."""

import errno
import io
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import av
from av.container import InputContainer
from av.stream import Disposition

from accent_torch.data.sources import Media
from accent_torch.errors import ItemError, PartlyRead
from accent_torch.formats.truncation import is_truncated

MAX_SECONDS = 24 * 3600
MAX_PIXELS = 8192 * 8192
SEEK_BEYOND_SECONDS = 5.0
_INDEX_BYTES = 128 << 20  # a day of MP3 frames. FFmpeg thins a full index, and a seek then depends on earlier reads.
# Containers that hold their own media. Playlists and scripts (HLS, DASH, concat, SDP) would open other files or URLs.
_FORMATS = (
    "aac,ac3,aiff,amr,ape,asf,au,avi,caf,dv,eac3,flac,flv,ircam,ivf,matroska,mov,mp3,mpeg,mpegts,mxf,nistsphere,nut,"
    "ogg,rm,sox,voc,w64,wav,wv,yuv4mpegpipe"
)
_thread = threading.local()


class _InMemory(io.BytesIO):
    def seek(self, offset: int, whence: int = 0) -> int:
        """FFmpeg tries places that a damaged header gives, and expects a file's error number."""
        return -errno.EINVAL if whence == 0 and offset < 0 else super().seek(offset, whence)


@contextmanager
def collected_notes() -> Iterator[list[str]]:
    """What was lost of the media that this thread decodes meanwhile. Elsewhere that is a warning."""
    _thread.notes = notes = list[str]()
    try:
        yield notes
    finally:
        _thread.notes = None


def open_container(path: Media) -> InputContainer:
    content = b"" if isinstance(path, Path) else path.read()
    if not (size := path.stat().st_size if isinstance(path, Path) else len(content)):
        raise ItemError("empty file", str(path))
    with path.open("rb") if isinstance(path, Path) else io.BytesIO(content) as file:
        is_wav = file.read(12)[8:] == b"WAVE"
        file.seek(0)
        if is_truncated(file, size):
            raise ItemError("truncated file", f"{path} is shorter than its header says")
    options = {"protocol_whitelist": "file", "format_whitelist": _FORMATS, "indexmem": str(_INDEX_BYTES)}
    if is_wav:  # to look through 32 packets for another codec in disguise takes longer than to decode a short file
        options["max_probe_packets"] = "4"
    try:
        opened = _InMemory(content) if content else f"file:{path}"
        return av.open(opened, "r", container_options=options, options={"max_pixels": str(MAX_PIXELS)})
    except av.FFmpegError as error:
        raise ItemError("not a media file", f"{path} is damaged, or is not audio or video ({error.strerror})") from None


@contextmanager
def decoding(path: Media) -> Iterator[None]:
    try:
        yield
    except av.FFmpegError as error:
        raise ItemError("damaged file", f"{path} cannot be decoded ({error.strerror})") from None


@contextmanager
def open_media(path: Media) -> Iterator[InputContainer]:
    with decoding(path), open_container(path) as container:
        yield container


def tracks(container: InputContainer, kind: str) -> list[Any]:
    """The "audio" or "video" streams, without cover art."""
    return [s for s in container.streams if s.type == kind and not s.disposition & Disposition.attached_pic]


def chosen_track(container: InputContainer, kind: str, number: int | None = None) -> Any:
    """The only one of its kind, or else the one with this number, or else the one that the file calls its default."""
    if not (found := tracks(container, kind)):
        raise ItemError(f"no {kind} track")
    if len(found) > 1:
        found, count = (
            [
                s
                for n, s in enumerate(found)
                if (s.disposition & Disposition.default if number is None else n == number)
            ],
            len(found),
        )
        if len(found) != 1:
            raise ItemError(
                "unclear track", f'it has {count} {kind} tracks; choose from 0 to {count - 1} in a "track" column'
            )
    return found[0]


def start_seconds(container: InputContainer) -> float:
    return (container.start_time or 0) / av.time_base


@dataclass
class Clock:
    origin: float | None = None  # the timestamp that counts as 0, once the first frame has been decoded


def timed_frames(
    container: InputContainer,
    stream: Any,
    start: float = 0.0,
    clock: Clock | None = None,
    is_spare: Callable[[float], bool] | None = None,
) -> Iterator[tuple[float, Any]]:
    """Decode from `start` or earlier. Each frame comes with its time in seconds from the start of the file.

    A container can be read again from beyond `SEEK_BEYOND_SECONDS`, given the `clock` of its first reading.
    A picture is left out if `is_spare` says so of its time and no other picture refers to it.
    """
    is_audio = stream.type == "audio"
    if stream.codec_context is None:
        raise ItemError("unknown codec", f"no decoder for the {stream.type} track")
    clock, expected, bad_packets, damaged_tail = clock or Clock(), 0.0, 0, False
    seek_to = start - 1 if start > SEEK_BEYOND_SECONDS else None
    back_off, first = 4.0, True

    def seek() -> Iterator[av.Packet]:
        nonlocal seek_to, back_off
        assert clock.origin is not None and seek_to is not None
        container.seek(int((clock.origin + max(seek_to, 0)) / stream.time_base), stream=stream)
        seek_to, back_off = (seek_to - back_off if seek_to > 0 else None), back_off * 4
        return container.demux(stream)

    packets = container.demux(stream) if clock.origin is None else seek()
    while True:
        try:
            if (packet := next(packets, None)) is None:
                break
            if is_spare and (origin := clock.origin) is not None:
                spare = not first and packet.pts is not None and is_spare(float(packet.pts * stream.time_base) - origin)
                stream.codec_context.skip_frame = "NONREF" if spare else "DEFAULT"
            frames = packet.decode()
        except av.FFmpegError as error:
            if first and not isinstance(error, av.InvalidDataError):
                raise
            bad_packets, damaged_tail = bad_packets + (not first), not first
            continue
        if frames and packet.size:
            if bad_packets > (3 if is_audio else 0):  # tags in the midst of MP3 frames are common
                raise ItemError("damaged file", f"the {stream.type} cannot be decoded near {expected:.1f} s")
            damaged_tail = False
        for frame in frames:
            seconds = frame.time
            if clock.origin is None:
                # Sound alone starts with its first sample, whatever the encoder's delay does to the timestamps.
                clock.origin = start_seconds(container) if tracks(container, "video") else seconds or 0.0
            seconds = expected if seconds is None else seconds - clock.origin
            if first and seek_to is not None and (back_off == 4 or seconds > start):
                packets = seek()  # the first frame has fixed the clock, or a seek has landed too late
                break
            if seconds > MAX_SECONDS:
                raise ItemError("too long", f"the limit is {MAX_SECONDS // 3600} hours")
            first = False
            expected = seconds + (
                frame.samples / frame.sample_rate if is_audio else 1 / float(stream.guessed_rate or 25)
            )
            yield seconds, frame
    declared = float((stream.duration or 0) * stream.time_base)
    if container.format.name == "flac" and not first and expected < declared - 0.01:  # FLAC declares samples, not bytes
        raise ItemError("truncated file", f"{expected:.1f} s of the {declared:.1f} s that its header gives")
    if damaged_tail:
        note = f"the {stream.type} is damaged after {expected:.1f} s, and only that much was used"
        if getattr(_thread, "notes", None) is None:
            warnings.warn(note, PartlyRead, 1)
        else:
            _thread.notes.append(note)
