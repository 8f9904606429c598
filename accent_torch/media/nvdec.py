"""Video decoded by an NVIDIA GPU, in threads beside the decoder processes, with the frames staying on the device.

It is used only on request: it has been tested against an imitation of PyNvVideoCodec, and never on a GPU.
"""

import os
import warnings
from collections.abc import Generator, Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property, partial
from importlib import import_module
from itertools import islice
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch
from av.container import InputContainer
from numpy.typing import NDArray
from torch import Tensor, cuda

from accent_torch.data.manifest import Row
from accent_torch.data.sources import Media
from accent_torch.errors import InputError, ItemError
from accent_torch.media.containers import open_media, start_seconds
from accent_torch.media.decoder import Decoder, Reader, Reading
from accent_torch.media.video import FrameSource, Upright, VideoReader
from accent_torch.transfer import has_streams

THREADS_VARIABLE = "ACCENT_TORCH_NVDEC"
_GROUP = 64  # the frames for which it waits at once
_LATEST_START_SECONDS = 30  # it does not seek, so a later span is quicker on a core


def gpu_decoders(reader: Reader, timeout_seconds: float, device: torch.device) -> list[Decoder]:
    """As many as the environment asks for, if the reader reads video for a GPU."""
    wanted = os.environ.get(THREADS_VARIABLE) or "0"
    if not wanted.isdecimal() or int(wanted) > 256:
        raise InputError(
            f'{THREADS_VARIABLE} is "{wanted}". Set it to a number of decoding threads up to 256, such as 8.'
        )
    if not int(wanted) or not isinstance(reader, VideoReader) or device.type != "cuda":
        return []
    try:
        library = import_module("PyNvVideoCodec")
    except (ImportError, OSError, RuntimeError) as error:
        raise InputError(
            f'{THREADS_VARIABLE} is set, but PyNvVideoCodec does not load ({error}). Install the extra "nvdec".'
        ) from None
    return [GPUDecoder(reader, timeout_seconds, library, device) for _ in range(int(wanted))]


class _Unsuitable(Exception):
    """The file needs something that only the decoder process does."""


class GPUDecoder(Decoder):
    """Passes to its process every file that it cannot start on, and that process then names what is wrong."""

    def __init__(self, reader: VideoReader, timeout_seconds: float, library: Any, device: torch.device) -> None:
        super().__init__(reader, timeout_seconds)
        self.on_device = replace(reader, source=partial(_DeviceFrames, _Engine(library, device)), stack=torch.stack)

    def read(self, row: Row) -> Generator[Any, None, Reading]:
        if row.source:  # its demuxer takes only a file's name
            return (yield from super().read(row))
        started = False
        try:
            first, started = next(pieces := self.on_device(row)), True
            yield first
            return Reading((yield from pieces))
        except Exception as error:
            if started:
                raise ItemError("GPU decoder failed", f"{error}; retry without {THREADS_VARIABLE}") from None
            if not isinstance(error, _Unsuitable | ItemError):
                warnings.warn(f"The GPU's decoder leaves files to the cores: {error}", stacklevel=1)
        return (yield from super().read(row))


class _Engine:
    """One thread's hardware decoder, in torch's context. Making one takes longer than decoding a short clip."""

    def __init__(self, library: Any, device: torch.device) -> None:
        self.library, self.device = library, device
        self._idle: dict[object, Any] = {}

    @cached_property
    def _stream(self) -> cuda.Stream | None:
        if not has_streams(self.device):
            return None
        cuda.set_device(self.device)
        return cuda.Stream()

    def _new_decoder(self, codec: object) -> Any:
        handles = {}
        if self._stream:
            self._stream.synchronize()  # which makes torch's context this thread's
            context = import_module("cuda.bindings.driver").cuCtxGetCurrent()[1]
            handles = {"cudacontext": int(context), "cudastream": self._stream.cuda_stream}
        return self.library.CreateDecoder(gpuid=self.device.index or 0, codec=codec, usedevicememory=True, **handles)

    def frames(self, path: Path, height: int, width: int) -> Iterator[tuple[Tensor, NDArray[np.int16]]]:
        """Each frame as NV12 (the luma's rows, then rows in which U and V alternate), with its thumbnail."""
        demuxer = self.library.CreateDemuxer(filename=str(path))
        kind = demuxer.GetNvCodecId(), height, width
        decoder = self._idle.pop(kind, None) or self._new_decoder(kind[0])
        # The decoder will reuse its memory.
        copies = (torch.from_dlpack(frame).clone() for packet in demuxer for frame in decoder.Decode(packet))
        while True:
            with cuda.stream(self._stream) if self._stream else nullcontext():
                if not (frames := list(islice(copies, _GROUP))):
                    break
                if (group := torch.stack(frames)).shape[1:] != (height * 3 // 2, width):
                    raise ValueError(f"a frame of {width}x{height} came as {tuple(group.shape[1:])}")
                thumbnails = group[:, :height:4, ::4].cpu().numpy().astype(np.int16)  # so the copies have ended
            if self._stream:
                group.record_stream(cuda.current_stream())
            yield from zip(group, thumbnails, strict=True)
        self._idle = {kind: decoder}  # only one that reached the end holds no frames of this file


class _DeviceFrames(FrameSource):
    """Takes upright 8-bit 4:2:0 H.264 and HEVC that needs no scaling. Every correct decoder gives the same pixels."""

    def __init__(self, engine: _Engine, path: Media, container: InputContainer, stream: av.VideoStream) -> None:
        super().__init__(path, container, stream)
        self.engine = engine

    def frames(self, start: float) -> Iterator[tuple[float, Any]]:
        times, codec = self._times(start), self.stream.codec_context
        assert isinstance(self.path, Path)
        return zip(times, self.engine.frames(self.path, codec.height, codec.width), strict=True)

    def _times(self, start: float) -> list[float]:
        """Each frame's time, on the clock that the decoder processes use."""
        codec = self.stream.codec_context
        if codec is None or codec.name not in ("h264", "hevc") or start > _LATEST_START_SECONDS:
            raise _Unsuitable
        if len(self.container.streams.video) > 1:  # its own demuxer would choose among them
            raise _Unsuitable
        _, first = next(super().frames(0))
        upright = Upright(first, float(self.stream.sample_aspect_ratio or 1))
        if upright.must_reformat(first) or upright.transposed or upright.flips != (1, 1) or first.interlaced_frame:
            raise _Unsuitable
        with open_media(self.path) as container:
            packets = container.demux(container.streams[self.stream.index])
            stamps: list[Any] = [None if packet.is_discard else packet.pts for packet in packets if packet.size]
        if None in stamps or min(stamps) != first.pts:  # the packets are not the frames that are shown
            raise _Unsuitable
        return [float(stamp * first.time_base) - start_seconds(self.container) for stamp in sorted(stamps)]

    def planes(self, frame: Any) -> tuple[list[Any], tuple[float, float]]:
        nv12, height = frame[0], self.stream.codec_context.height
        return [nv12[:height], nv12[height:, ::2], nv12[height:, 1::2]], (1.0, 1.0)

    def thumbnail(self, frame: Any, luma: Any) -> NDArray[np.int16]:
        return frame[1]
