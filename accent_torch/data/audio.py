"""Mono samples at a chosen rate, streamed in blocks."""

import math
from collections.abc import Iterator
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer
from numpy.typing import NDArray

from accent_torch.data.media import open_media, timed_frames
from accent_torch.errors import ItemError

Samples = NDArray[np.float32]
SILENCE = 1e-4  # a peak of three steps in 16 bits
_BLOCK = 1 << 15


def audio_stream(container: InputContainer) -> av.AudioStream:
    if not container.streams.audio:
        raise ItemError("no audio track")
    return container.streams.audio[0]


def read_audio(path: Path, rate: int, start: float = 0.0, end: float | None = None) -> Iterator[Samples]:
    """Blocks that join up to the span's samples. Where the track starts late or skips, they hold zeros."""
    position, stop = round(start * rate), math.inf if end is None else round(end * rate)
    with open_media(path) as container:
        for first, block in _resampled(container, rate, start, math.inf if end is None else end + 0.1):
            if not np.isfinite(block).all():
                raise ItemError("damaged file", "some samples are not numbers")
            while position < min(first, stop):
                count = int(min(first, stop, position + _BLOCK)) - position
                yield np.zeros(count, np.float32)
                position += count
            block = block[position - first : int(max(0, min(stop - first, len(block))))]
            if len(block):
                yield block
                position += len(block)


def _resampled(container: InputContainer, rate: int, start: float, end: float) -> Iterator[tuple[int, Samples]]:
    """Blocks with the index of their first sample. A jump in time or a change of format starts a new resampler."""
    resampler, shape, position, expected = None, None, 0, 0.0

    def drain(frame: av.AudioFrame | None) -> Iterator[tuple[int, Samples]]:
        nonlocal position
        blocks: list[av.AudioFrame] = resampler.resample(frame) if resampler else []
        for block in blocks:
            yield position, block.to_ndarray().mean(0, dtype=np.float32)
            position += block.samples

    for seconds, frame in timed_frames(container, audio_stream(container), start):
        if seconds > end:
            break
        if shape != (now := (frame.sample_rate, frame.format.name, frame.layout.name)) or seconds > expected + 0.05:
            yield from drain(None)
            resampler, shape = av.AudioResampler("fltp", rate=rate, frame_size=_BLOCK), now
            position, expected = round(seconds * rate), seconds
        expected += frame.samples / frame.sample_rate
        frame.pts = None
        yield from drain(frame)
    yield from drain(None)


def speech_span(path: Path, start: float, end: float | None, margin: float = 0.2) -> tuple[float, float | None]:
    """The span without its leading and trailing silence. With no audio, or nothing louder than the rest, all of it.

    This runs in the decoder because it decides which video frames are worth decoding.
    """
    with open_media(path) as container:
        if not container.streams.audio or container.streams.audio[0].codec_context is None:
            return start, end
    rate, hop = 8000, 80
    rest, powers = np.zeros(0, np.float32), []
    for block in read_audio(path, rate, start, end):
        whole, rest = np.split(joined := np.concatenate([rest, block]), [len(joined) // hop * hop])
        powers.append(whole.reshape(-1, hop).var(1))
    power = np.concatenate([np.zeros(0), *powers])
    heard = power[power > (SILENCE / 10) ** 2]
    if len(heard) < 10:
        return start, end
    quiet, loud = np.percentile(heard, [5, 98])
    # Speech is 10 dB over the noise and within 25 dB of the loud parts, and outlasts a click.
    active = power > max(10 * quiet if loud > 30 * quiet else 0, loud / 300)
    sustained = np.flatnonzero(np.convolve(active, np.ones(10), "same") >= 6)
    if not len(sustained):
        return start, end
    first, last = (sustained[0] * hop / rate - margin), (sustained[-1] + 1) * hop / rate + margin
    return start + max(first, 0), start + last if last < len(power) * hop / rate else end
