"""Mono samples at a chosen rate, streamed in blocks."""

import math
from collections.abc import Iterator
from contextlib import suppress

import av
import numpy as np
from av.container import InputContainer
from numpy.typing import NDArray

from accent_torch.data.fingerprints import Peaks
from accent_torch.data.manifest import MIX, Row
from accent_torch.data.sources import Media
from accent_torch.errors import ItemError
from accent_torch.media.channels import Mixer
from accent_torch.media.containers import chosen_track
from accent_torch.media.open_files import OpenFile, open_sound

Samples = NDArray[np.float32]
SILENCE = 1e-4  # a peak of three steps in 16 bits
_BLOCK = 1 << 15


def read_audio(
    path: Media,
    rate: int,
    start: float = 0.0,
    end: float | None = None,
    track: int | None = None,
    channel: int | None = None,
) -> Iterator[Samples]:
    """Blocks that join up to the span's samples. Where the track starts late or skips, they hold zeros."""
    position, stop, mixer = round(start * rate), math.inf if end is None else round(end * rate), Mixer(channel, rate)
    with open_sound(path, start) as file:
        stream = chosen_track(file.container, "audio", track)
        for first, channels in _resampled(file, stream, rate, start, math.inf if end is None else end + 0.1):
            block = mixer(channels[:, max(0, position - first) : int(max(0, min(stop - first, channels.shape[1])))])
            _check_samples(block)
            while position < min(first, stop):
                count = int(min(first, stop, position + _BLOCK)) - position
                yield np.zeros(count, np.float32)
                position += count
            if len(block):
                yield block
                position += len(block)
    mixer.check()


def _check_samples(block: Samples) -> None:
    """Floats may be on the scale of integers, but not a few of them alone."""
    if not (peak := np.abs(block).max(initial=0)) < 1 << 33:
        raise ItemError("damaged file", "some samples are not numbers, or far beyond full scale")
    if peak > 100 and (np.abs(block) > peak / 100).sum() < min(100, len(block) / 100):
        raise ItemError("damaged file", f"a few samples are {peak:.2g} times full scale")


def _check_in_step(samples: NDArray[np.generic]) -> None:
    """After a lost byte, speech is white noise at full scale. A loud tone is not white, and clipping is at the ends."""
    runs = samples[: len(samples) // 32 * 32].reshape(-1, 32)[:, :3].astype(np.float32) / 256**samples.itemsize * 2
    if len(runs) < 128 or (power := np.square(runs).mean()) < 0.12 or (np.abs(runs) > 0.99).mean() > 0.03:
        return
    if np.abs((runs[:, :1] * runs[:, 1:]).mean(0)).max() < 0.2 * power:
        raise ItemError("damaged file", "it turns to noise at full scale, as it does when a byte is lost")


def _resampled(
    file: OpenFile, stream: av.AudioStream, rate: int, start: float, end: float
) -> Iterator[tuple[int, Samples]]:
    """(channel, sample) blocks with their first sample's index. A jump or a new format starts a new resampler."""
    resampler, shape, position, expected = None, None, 0, 0.0
    waiting = av.AudioFifo()  # a call of the resampler costs more than its work on one small frame

    def drain(to_the_end: bool) -> Iterator[tuple[int, Samples]]:
        nonlocal position
        blocks: list[av.AudioFrame] = []
        if resampler and (frame := waiting.read()):
            frame.pts = None
            if stream.codec_context.name.startswith("pcm_s") and frame.format.name in ("s16", "s32"):
                _check_in_step(frame.to_ndarray().reshape(frame.samples, -1)[:, 0])
            blocks += resampler.resample(frame)
        if resampler and to_the_end:
            blocks += resampler.resample(None)
        for block in blocks:
            yield position, block.to_ndarray().astype(np.float32, copy=False)
            position += block.samples

    for seconds, frame in file.frames(stream, start):
        if seconds > end:
            break
        if shape != (now := (frame.sample_rate, frame.format.name, frame.layout.name)) or seconds > expected + 0.05:
            yield from drain(to_the_end=True)
            # By default it would start and join a thread for each core, and give them nothing to do.
            resampler, waiting = av.AudioResampler("fltp", rate=rate, frame_size=_BLOCK, threads=1), av.AudioFifo()
            shape, position, expected = now, round(seconds * rate), seconds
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
        path = row.media
        with open_sound(path) as file:
            codec = chosen_track(file.container, "audio", row.track).codec_context
            self.own_rate = codec.sample_rate if codec else 0
            self.declared_seconds = (file.container.duration or 0) / av.time_base
        if 0 < self.own_rate < 2 * high_hz:
            raise ItemError(
                "sample rate too low", f"{self.own_rate} Hz does not reach the {high_hz:g} Hz that is analysed"
            )
        self._start, self._rate, self.peaks = row.start, rate, Peaks(rate)
        self._blocks = self._noted(read_audio(path, rate, row.start, row.end, row.track, row.channel))
        self._held, self.reached = np.zeros(0, np.float32), 0
        self._peak: float | None = None

    def _noted(self, blocks: Iterator[Samples]) -> Iterator[Samples]:
        for block in blocks:
            self.peaks.add(block)
            yield block

    def cut(self, first: int, stop: int) -> Samples:
        """These samples of the span, or as many of them as it has."""
        parts = [self._held]
        while self.reached < stop and (block := next(self._blocks, None)) is not None:
            parts = [*parts, block] if self.reached > first else [block]
            self.reached += len(block)
        held = np.concatenate(parts)
        self._held = held[len(held) - max(self.reached - first, 0) :]
        if len(samples := self._held[: stop - first]):
            self._peak = max(self._peak or 0, float(np.ptp(samples)) / 2)
        return samples

    def finish(self) -> float:
        """The time at which the audio ends. Raises ItemError if there was none, or if what was cut is silent."""
        self.reached += sum(map(len, self._blocks))
        if self.reached < self._rate // 50:
            raise ItemError("no audio", "the span lies outside the recording" if self._start else "")
        if self._peak is not None and self._peak < SILENCE:
            raise ItemError("silent audio")
        return self._start + self.reached / self._rate


def audible_track(container: InputContainer, track: int | None) -> av.AudioStream | None:
    """For those that can do without sound."""
    with suppress(ItemError):
        if (stream := chosen_track(container, "audio", track)).codec_context:
            return stream
    return None


def speech_span(
    path: Media,
    start: float,
    end: float | None,
    margin: float = 0.2,
    track: int | None = None,
    channel: int | None = None,
) -> tuple[float, float | None]:
    """The span without its leading and trailing silence. With no audio, or nothing louder than the rest, all of it.

    This runs in the decoder because it decides which video frames are worth decoding.
    """
    with open_sound(path) as file:
        if audible_track(file.container, track) is None:
            return start, end
    rate, hop = 8000, 80
    rest, powers = np.zeros(0, np.float32), []
    for block in read_audio(path, rate, start, end, track, MIX if channel is None else channel):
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
