"""Mono samples at a chosen rate, streamed in blocks."""

import math
from collections.abc import Iterator
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer
from numpy.typing import NDArray

from accent_torch.data.manifest import Row
from accent_torch.errors import ItemError
from accent_torch.media.containers import open_media, timed_frames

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
    waiting = av.AudioFifo()  # a call of the resampler costs more than its work on one small frame

    def drain(to_the_end: bool) -> Iterator[tuple[int, Samples]]:
        nonlocal position
        blocks: list[av.AudioFrame] = []
        if resampler and (frame := waiting.read()):
            frame.pts = None
            blocks += resampler.resample(frame)
        if resampler and to_the_end:
            blocks += resampler.resample(None)
        for block in blocks:
            yield position, block.to_ndarray().mean(0, dtype=np.float32)
            position += block.samples

    for seconds, frame in timed_frames(container, audio_stream(container), start):
        if seconds > end:
            break
        if shape != (now := (frame.sample_rate, frame.format.name, frame.layout.name)) or seconds > expected + 0.05:
            yield from drain(to_the_end=True)
            resampler, waiting, shape = av.AudioResampler("fltp", rate=rate, frame_size=_BLOCK), av.AudioFifo(), now
            position, expected = round(seconds * rate), seconds
        expected += frame.samples / frame.sample_rate
        frame.pts = None
        waiting.write(frame)
        if waiting.samples >= _BLOCK:
            yield from drain(to_the_end=False)
    yield from drain(to_the_end=True)


class AudioSpan:
    """Cuts stretches out of a row's span, front to back, holding no more of it than the latest stretch."""

    def __init__(self, row: Row, rate: int, high_hz: float = 0.0) -> None:
        """The recording's own sample rate must reach `high_hz`."""
        path = row.locate(row.path)
        with open_media(path) as container:
            codec = audio_stream(container).codec_context
            self.own_rate = codec.sample_rate if codec else 0
            self.declared_seconds = (container.duration or 0) / av.time_base
        if 0 < self.own_rate < 2 * high_hz:
            raise ItemError(
                "sample rate too low", f"{self.own_rate} Hz does not reach the {high_hz:g} Hz that is analysed"
            )
        self._start, self._rate, self._blocks = row.start, rate, read_audio(path, rate, row.start, row.end)
        self._held, self._reached = np.zeros(0, np.float32), 0
        self._peak: float | None = None

    def cut(self, first: int, stop: int) -> Samples:
        """These samples of the span, or as many of them as it has."""
        parts = [self._held]
        while self._reached < stop and (block := next(self._blocks, None)) is not None:
            parts = [*parts, block] if self._reached > first else [block]
            self._reached += len(block)
        held = np.concatenate(parts)
        self._held = held[len(held) - max(self._reached - first, 0) :]
        if len(samples := self._held[: stop - first]):
            self._peak = max(self._peak or 0, float(np.ptp(samples)) / 2)
        return samples

    def finish(self) -> float:
        """The time at which the audio ends. Raises ItemError if there was none, or if what was cut is silent."""
        self._reached += sum(map(len, self._blocks))
        if self._reached < self._rate // 50:
            raise ItemError("no audio", "the span lies outside the recording" if self._start else "")
        if self._peak is not None and self._peak < SILENCE:
            raise ItemError("silent audio")
        return self._start + self._reached / self._rate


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
