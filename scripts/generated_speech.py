"""Aligned babble in three invented accents, for rows that need more speech than can be shipped."""

import wave
from pathlib import Path

import av
import numpy as np

from accent_torch.formats.alignments import Interval
from accent_torch.phonetics import phones

ACCENTS, _VOICES, _PHONES_BETWEEN_PAUSES = 3, 64, 30


class Babble:
    """Joins tokens of the 39 phones of CMUdict, each a buzz or a hiss through two resonances."""

    def __init__(self, rate: int) -> None:
        self.rate, self._random = rate, np.random.default_rng(0)
        formants = self._random.uniform((300, 1000), (900, 3000), (len(phones.CMUDICT), 2))
        accents = formants * self._random.normal(1, 0.01, (ACCENTS, *formants.shape))
        self._tokens = [
            [[self._token(symbol, own) for _ in range(_VOICES)] for symbol, own in zip(phones.CMUDICT, a, strict=True)]
            for a in accents
        ]
        self._shares = (shares := 1 / self._random.permutation(np.arange(5, 5 + len(formants)))) / shares.sum()

    def _token(self, symbol: str, formants: np.ndarray) -> np.ndarray:
        random, has = self._random, dict(zip(phones.ATTRIBUTES, phones.attributes(symbol), strict=True))
        count = random.integers(5, 14) * self.rate // 100
        pulses = np.diff((np.arange(count + 1) * random.uniform(100, 220) / self.rate).astype(int))
        source = pulses + random.normal(0, 0.01 if has["voiced"] else 1, count)
        hertz = np.fft.rfftfreq(count, 1 / self.rate)
        response = sum(1 / (1 + 1j * (hertz - formant) / 70) for formant in formants * random.normal(1, 0.05, 2))
        token = np.fft.irfft(np.fft.rfft(source) * response, count)
        level = 0.1 if has["vowel"] else 0.01 if has["stop"] or has["fricative"] or has["affricate"] else 0.05
        return token / token.std() * level * random.uniform(0.7, 1.3)

    def say(self, accent: int, count: int) -> tuple[np.ndarray, list[Interval]]:
        """The 16-bit samples and the times of this many phones."""
        random, parts, intervals, reached = self._random, [], [], 0
        drawn = random.choice(len(self._shares), count, p=self._shares), random.integers(_VOICES, size=count)
        for number, (phone, voice) in enumerate(zip(*drawn, strict=True)):
            pause = np.zeros(self.rate // 4 * (number % _PHONES_BETWEEN_PAUSES == 0))
            parts += [pause, token := self._tokens[accent][phone][voice]]
            start, reached = reached + len(pause), reached + len(pause) + len(token)
            intervals.append(Interval(start / self.rate, reached / self.rate, phones.CMUDICT[phone]))
        sound = np.concatenate([*parts, np.zeros(self.rate // 4)]) * 2**15
        return (sound + random.integers(-20, 21, len(sound))).clip(-(2**15), 2**15 - 1).astype("<i2"), intervals


def write_wav(path: Path, samples: np.ndarray, rate: int) -> None:
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes(samples.tobytes())


def write_mp3(path: Path, samples: np.ndarray, rate: int) -> None:
    with av.open(str(path), "w") as container:
        stream = container.add_stream("mp3", 44_100, layout="mono", bit_rate=64_000)
        for first in range(0, len(samples), 10 * rate):
            frame = av.AudioFrame.from_ndarray(samples[None, first : first + 10 * rate], "s16", "mono")
            frame.sample_rate, frame.pts = rate, first
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
