"""What a recording shows besides pronunciation: its length, the sound of its pauses and its format.

This runs in the decoder processes, so it does without torch. It decodes no video.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import av
import numpy as np
from numpy.typing import NDArray

from accent_torch.data.manifest import MIX, Row
from accent_torch.media.audio import SILENCE, Samples, audible_track, read_audio
from accent_torch.media.containers import open_media, tracks
from accent_torch.media.open_files import open_sound
from accent_torch.media.pieces import Piece

_RATE, _WINDOW = 16_000, 1024
_BAND_EDGES = np.unique(np.geomspace(2, _WINDOW // 2, 36).round().astype(int))  # narrow enough for mains hum
_MARGIN_SECONDS = 2.0  # a span of one word has no pause of its own
_HEARD_SECONDS = 12.0


@dataclass
class Cues(Piece):
    """What is not known is NaN."""

    duration: NDArray[np.float32]  # (1, 1), the logarithm of seconds
    pauses: NDArray[np.float32]  # (1, band), log power
    format: NDArray[np.uint8]  # one property on each line, as UTF-8

    uploaded = ()

    @property
    def nbytes(self) -> int:
        return 1 << 18  # far more than it takes, so that a batch is stored and counted every few hundred rows


def span_seconds(row: Row) -> float:
    """How long the row's span is, going by the file's header or, if that does not say, by its packets."""
    with open_sound(row.media) as file:
        end = (file.container.duration or 0) / av.time_base or row.end
    if not end:
        with open_media(row.media) as container:
            end = max((float(p.pts * p.time_base) for p in container.demux() if p.pts and p.time_base), default=0)
    return max(0, min(end, row.end or math.inf) - row.start)


def samples_of(row: Row, rate: int, start: float, end: float) -> Samples:
    return np.concatenate(
        [
            np.zeros(0, np.float32),
            *read_audio(row.media, rate, start, end, row.track, MIX if row.channel is None else row.channel),
        ]
    )


def read_cues(row: Row) -> Iterator[Cues]:
    with open_sound(row.media) as file:
        container = file.container
        properties, audible = [f"container {container.format.name}"], False
        if (track := audible_track(container, row.track)) and (sound := track.codec_context):
            octave = round(math.log2(sound.bit_rate / 1000)) if sound.bit_rate else None
            properties += [f"audio {sound.name}", f"{sound.sample_rate} Hz", sound.layout.name, f"bit rate {octave}"]
            audible = True
        if (video := next(iter(tracks(container, "video")), None)) and (picture := video.codec_context):
            rate = round(float(video.guessed_rate or 0))
            properties += [f"video {picture.name}", f"{picture.width}x{picture.height}", f"{rate} frames/s"]
    pauses = _pauses(row) if audible else None
    yield Cues(
        np.log([[span_seconds(row) or np.nan]]).astype(np.float32),
        np.full((1, len(_BAND_EDGES) - 1), np.nan if pauses is None else pauses, np.float32),
        np.array(list("\n".join(properties).encode()), np.uint8),
    )


def _pauses(row: Row) -> NDArray[np.float64] | None:
    """The spectrum of the quietest tenth of the start of the recording, digital silence aside."""
    start = max(0, row.start - _MARGIN_SECONDS)
    end = min((row.end or math.inf) + _MARGIN_SECONDS, start + _HEARD_SECONDS)
    samples = samples_of(row, _RATE, start, end)
    frames = samples[: len(samples) // _WINDOW * _WINDOW].reshape(-1, _WINDOW)
    if not len(frames := frames[np.ptp(frames, axis=1) > SILENCE / 100]):
        return None
    quietest = frames[frames.var(1).argsort()[: max(1, len(frames) // 10)]]
    power = (np.abs(np.fft.rfft(quietest * np.hanning(_WINDOW))) ** 2).mean(0)
    return np.log(np.add.reduceat(power, _BAND_EDGES)[:-1] + 1e-8)
