"""Seeded copies of training recordings, as other speakers, rooms and microphones might have given them."""

import hashlib
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import batched, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from accent_torch.data.manifest import MIX, media_files
from accent_torch.errors import InputError, ItemError
from accent_torch.media.audio import SILENCE, Samples, read_audio
from accent_torch.ops import augment
from accent_torch.ops.precision import full_precision
from accent_torch.ragged import Ragged
from accent_torch.transfer import upload

_RATE = 16_000
_ROOM_SECONDS, _NOISE_SECONDS, _MOST_FILES = 2, 10, 200


@dataclass
class Augmentation:
    """The changed copies of the training recordings that the encoder recipes learn from, and that calibrate all.

    Args:
        copies: How many times each recording is cut into short crops. Those of two copies in three are changed.
        noise: A folder of recordings without speech. They take the place of half of the generated noise.
        rooms: A folder of impulse responses. They take the place of half of the generated rooms.
        seed: Of the crops and the changes.
    """

    copies: int = 3
    noise: str | None = None
    rooms: str | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        if not 0 <= self.copies <= 100 or self.seed < 0:
            raise InputError("The augmentation's copies lie between 0 and 100, and its seed is not negative.")
        self.sounds  # noqa: B018 (a bad folder is refused before any work)

    @cached_property
    def sounds(self) -> tuple[list[Samples], list[Samples]]:
        """The user's noises, and their rooms from the direct sound on."""
        rooms = (room[np.abs(room).argmax() :] for room in _read_folder(self.rooms, _ROOM_SECONDS))
        return _read_folder(self.noise, _NOISE_SECONDS), list(rooms)


def _read_folder(folder: str | None, seconds: float) -> list[Samples]:
    """The start of each file, or of as many as bounds the memory, spread over the folder."""
    if folder is None:
        return []
    if not (files := media_files(Path(folder))):
        raise InputError(f"{folder}: no audio files in this folder, which was given for augmentation.")
    sounds = []
    for file in islice(files, 0, None, -(-len(files) // _MOST_FILES)):
        try:
            sounds.append(np.concatenate([np.zeros(1, np.float32), *read_audio(file, _RATE, 0, seconds, None, MIX)]))
        except ItemError as error:
            raise InputError(f"{file}: {error}. Take it out of the folder for augmentation.") from None
        if np.ptp(sounds[-1]) < SILENCE:
            raise InputError(f"{file}: its first {seconds} s are silent. Take it out of the folder for augmentation.")
    return sounds


class Draw(NamedTuple):
    """The changes to one piece."""

    speed: float
    delay: int  # samples
    length: int
    settings: np.ndarray  # the room's seconds and direct sound, the noise's level, the band, and two spectral shapes
    room: Samples  # white noise, or a user's response if its seconds are 0
    noise: Samples


class Changed(NamedTuple):
    signals: Ragged
    speeds: Sequence[float]
    delays: Sequence[float]  # seconds


@dataclass(frozen=True)
class Copy:
    """One of the copies. A `harsh` one has heavy noise or a hall, and only calibrates."""

    augmentation: Augmentation
    number: int
    harsh: bool = False

    def describe(self) -> dict[str, Any]:
        sounds = [hashlib.sha256(b"".join(map(bytes, own))).hexdigest()[:16] for own in self.augmentation.sounds]
        return {"seed": self.augmentation.seed, "copy": self.number, "harsh": self.harsh, "sounds": sounds}

    @property
    def seed(self) -> tuple[int, ...]:
        return self.augmentation.seed, self.number, self.harsh

    @property
    def only_cropped(self) -> bool:
        return self.number % 3 == 2

    def draw(self, samples: Samples, rate: int, timed: bool) -> Draw:
        """From the samples, so that it does not depend on the batch, the rank or the file's name."""
        random = np.random.default_rng([*self.seed, zlib.crc32(np.ascontiguousarray(samples).data)])
        uniform, (noises, rooms) = random.uniform, self.augmentation.sounds
        speed, margins = np.exp(uniform(np.log(0.85), np.log(1.25))), uniform(-0.1, 0.3, 2).clip(0)
        speed, (delay, after) = (1.0, (0, 0)) if timed else (speed, (margins * rate).astype(int))
        length = delay + round(len(samples) / speed) + after
        seconds, direct = uniform(0.1, 0.8), uniform(0, 18) if uniform() < 0.6 else 80
        ratio = uniform(8, 35) if uniform() < 0.7 else 60
        if self.harsh and uniform() < 0.5:
            seconds, direct = uniform(0.8, 2), uniform(-12, 0)
        elif self.harsh:
            ratio = uniform(-4, 6)
        band = uniform(-200, 300), min(uniform(3200, 6000), rate / 2)
        shape = random.normal(0, 4, augment.KNOTS)
        colour = random.normal(0, 4, augment.KNOTS) + np.arange(augment.KNOTS) * uniform(-3, 0.5)
        room, noise = (random.standard_normal(size, np.float32) for size in (_ROOM_SECONDS * rate, length))
        noise *= np.interp(np.arange(length) * 4 / rate, np.arange(300), random.lognormal(0, uniform(0, 0.6), 300))
        step = _RATE // rate  # aliased noise is still noise
        if rooms and direct < 80 and not self.harsh and uniform() < 0.5:
            given = rooms[random.integers(len(rooms))]
            given = np.add.reduceat(given, np.arange(0, len(given), step))[: len(room)]
            room, seconds = np.pad(given, (0, len(room) - len(given))), 0
        if noises and uniform() < 0.5:
            given = noises[random.integers(len(noises))][::step]
            noise, colour = np.resize(np.roll(given, random.integers(len(given))), length), 0 * colour
        return Draw(speed, delay, length, np.r_[seconds, direct, ratio, band, shape, colour], room, noise)

    def __call__(self, signals: Ragged, on_host: Sequence[Samples], rate: int, timed: bool) -> Changed:
        """If the signals are `timed` by an alignment, they keep their speed and their ends."""
        return apply_draws(signals, [self.draw(samples, rate, timed) for samples in on_host], rate)


@full_precision()
def apply_draws(signals: Ragged, draws: Sequence[Draw], rate: int) -> Changed:
    order, device = sorted(range(len(draws)), key=lambda index: draws[index].length), signals.device
    parts: dict[int, Tensor] = {}
    count = 4 if device.type == "cpu" else 64  # of similar length, so that little is padding
    for group in batched(order, count):
        own = [draws[index] for index in group]
        waveforms = signals.rows(upload(group, device), max(signals.sizes[index] for index in group))
        changed = zip(_change(waveforms, own, rate), own, strict=True)
        parts |= dict(zip(group, (row[: draw.length] for row, draw in changed), strict=True))
    joined = Ragged.from_list([parts[index] for index in range(len(draws))])
    return Changed(joined, [draw.speed for draw in draws], [draw.delay / rate for draw in draws])


def _change(waveforms: Tensor, draws: Sequence[Draw], rate: int) -> Tensor:
    device, longest = waveforms.device, max(draw.length for draw in draws)
    speeds, delays, lengths = upload([draw[:3] for draw in draws], device, torch.float64).unbind(1)
    settings = upload(np.stack([draw.settings for draw in draws]), device, torch.float32)
    (seconds, direct, ratios), (band, shape, colour) = (
        settings.T[:3],
        settings[:, 3:].split([2, *[augment.KNOTS] * 2], 1),
    )
    inside = torch.arange(longest, device=device) < lengths[:, None]
    rooms = upload(np.stack([draw.room for draw in draws]), device)
    rooms = augment.room_responses(rooms, seconds.clamp(min=0.01), direct, rate).where(seconds[:, None] > 0, rooms)
    noise = Ragged.from_arrays([draw.noise for draw in draws], device).padded()
    noise = augment.equalise(noise, colour, F.pad(0 * band[:, :1], (0, 1), value=rate), rate) * inside
    waveforms = augment.convolve(augment.change_speed(waveforms, speeds, delays, longest), rooms) * inside
    return augment.equalise(augment.add_noise(waveforms, noise, ratios), shape, band, rate)
