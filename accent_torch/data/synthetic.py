"""A small synthetic corpus: cartoon faces that utter nonsense syllables in two invented accents.

It shows that the pipeline works. Scores on it say nothing about real speech.
"""

from pathlib import Path

import av
import numpy as np
from numpy.typing import NDArray

from accent_torch.formats.alignments import Interval
from accent_torch.formats.files import write_csv
from accent_torch.formats.textgrids import write_textgrid

RATE, FRAME_RATE, SIZE = 16_000, 25, 160
ACCENTS = ("synthetic-round", "synthetic-wide")
# First and second formant in hertz, and how far the lips open and spread.
_PHONES = {
    "AA": (730, 1090, 1.0, 1.0),
    "IY": (290, 2250, 0.3, 1.15),
    "UW": (320, 900, 0.35, 0.75),
    "EH": (550, 1800, 0.65, 1.1),
    "M": (250, 1100, 0.0, 1.0),
    "L": (380, 1300, 0.3, 1.0),
    "S": (2600, 3300, 0.15, 1.1),
    "": (500, 1500, 0.05, 1.0),
}
_SYLLABLES = [(consonant, vowel) for consonant in ("M", "L", "S") for vowel in ("AA", "IY", "UW", "EH")]


def write_corpus(folder: Path, speakers: int = 16, clips: int = 2, seed: int = 0) -> Path:
    """Write videos with sound, TextGrids, landmarks and a manifest, whose path is returned."""
    random, rows = np.random.default_rng(seed), []
    for speaker in range(speakers):
        accent, female = speaker % 2, speaker // 2 % 2
        pitch, tract, skin = random.normal((115, 200)[female], 10), random.normal(1, 0.03), random.uniform(120, 200)
        for clip in range(clips):
            name = f"speaker{speaker:02}-{clip}"
            symbols = [symbol for index in random.permutation(len(_SYLLABLES)) for symbol in _SYLLABLES[index]]
            edges = np.round(0.4 + np.concatenate([[0], random.uniform(0.08, 0.16, len(symbols)).cumsum()]), 2).tolist()
            intervals = [Interval(*span) for span in zip(edges, edges[1:], symbols, strict=False)]
            frames = round((edges[-1] + 0.4) * FRAME_RATE)
            # The round accent lowers the second formant and purses the lips; the wide one does the opposite.
            targets = np.array([_PHONES[symbol] for symbol in ("", *symbols, "")])
            targets *= [tract, tract * (0.92, 1.08)[accent], (1.1, 0.7)[accent], 1]
            targets[1:-1, 3] += np.tile([0, (-0.25, 0.15)[accent]], len(_SYLLABLES))
            sound = _sound(targets, ["", *symbols, ""], [0, *edges, frames / FRAME_RATE], pitch, random)
            centres = [edges[0] - 0.1, *np.convolve(edges, [0.5, 0.5], "valid"), edges[-1] + 0.1]
            lips = np.stack([np.interp(np.arange(frames) / FRAME_RATE, centres, targets[:, k]) for k in (2, 3)], 1)
            pictures, points = _faces(lips, skin, random)
            files = f"{name}.mp4", f"{name}.TextGrid", f"{name}.landmarks.csv"
            write_textgrid(folder / files[1], {"phones": intervals}, frames / FRAME_RATE)
            header = ["frame", *(f"{axis}_{point}" for axis in "xy" for point in range(68))]
            write_csv(
                folder / files[2], header, ([n + 1, *p.T.round(2).ravel().tolist()] for n, p in enumerate(points))
            )
            _write_video(folder / files[0], pictures, sound)
            rows.append([*files, f"speaker{speaker:02}", ACCENTS[accent], ("male", "female")[female]])
    write_csv(folder / "manifest.csv", ["path", "alignment", "landmarks", "speaker", "label", "gender"], rows)
    return folder / "manifest.csv"


def _sound(
    targets: NDArray, symbols: list[str], edges: list[float], pitch: float, random: np.random.Generator
) -> NDArray:
    """A pulse train, or noise for S, through two resonances for each phone."""
    bounds = (np.array(edges) * RATE).round().astype(int)
    cycles = (pitch * np.linspace(1.1, 0.9, bounds[-1]) / RATE).cumsum()
    pulses, sound = np.diff(cycles.astype(int), prepend=0), random.normal(0, 3e-4, bounds[-1])
    for symbol, target, start, end in zip(symbols, targets, bounds, bounds[1:], strict=False):
        if symbol:
            source = random.normal(size=end - start) if symbol == "S" else pulses[start:end]
            hertz = np.fft.rfftfreq(end - start, 1 / RATE)
            response = sum(1 / (1 + 1j * (hertz - formant) / 70) for formant in target[:2] * random.normal(1, 0.04, 2))
            phone = np.fft.irfft(np.fft.rfft(source) * response, end - start)
            sound[start:end] += phone / phone.std() * (0.1 if len(symbol) == 2 else 0.04)
    return sound


def _faces(lips: NDArray, skin: float, random: np.random.Generator) -> tuple[NDArray[np.uint8], NDArray]:
    """Pictures of a swaying head and their 68 points. Faces are drawn with complex numbers, ear to ear being 2."""
    sway = np.sin(np.arange(len(lips))[:, None] / FRAME_RATE * random.uniform(1, 3, 3) + random.uniform(0, 6, 3))
    turn = (random.uniform(46, 54) * np.exp(0.1j * sway[:, 0]))[:, None]
    centre = (SIZE / 2 * (1 + 0.9j) + 4 * (sway[:, 1] + 1j * sway[:, 2]))[:, None]
    width, gap = 0.36 * lips[:, 1:], 0.005 + 0.13 * lips[:, :1]

    def ring(count: int, middle: complex, half_width: NDArray | float, half_height: NDArray | float) -> NDArray:
        angles = np.arange(count) * 2 * np.pi / count
        return middle - half_width * np.cos(angles) - 1j * half_height * np.sin(angles)

    features = [
        ring(32, -0.25j, 1, -1.5)[:17],
        np.array([*np.linspace(-0.75, -0.2, 5), *np.linspace(0.2, 0.75, 5)]) - 0.6j,
        1j * np.linspace(-0.4, 0.15, 4),
        np.linspace(-0.2, 0.2, 5) + 0.28j,
        ring(6, -0.42 - 0.35j, 0.17, 0.07),
        ring(6, 0.42 - 0.35j, 0.17, 0.07),
        ring(12, 0.65j, width, gap + 0.1),
        ring(8, 0.65j, 0.85 * width, gap),
    ]
    points = np.hstack([np.broadcast_to(part, (len(lips), part.shape[-1])) for part in features]) * turn + centre
    pixels = (np.arange(SIZE) + 1j * np.arange(SIZE)[:, None]).ravel()
    plane = ((pixels - centre) / turn).astype(np.complex64)
    x, y = plane.real.copy(), plane.imag.copy()
    pictures = np.full(plane.shape, 60, np.uint8)
    ellipses = [(0, -0.15, 1, 1.4, skin), (-0.42, -0.35, 0.17, 0.07, 40), (0.42, -0.35, 0.17, 0.07, 40)]
    ellipses += [(0, 0.25, 0.2, 0.06, skin * 0.8)]
    for left, top, across, down, grey in [
        *ellipses,
        (0, 0.65, width, gap + 0.1, skin * 0.6),
        (0, 0.65, 0.85 * width, gap, 25),
    ]:
        pictures[((x - left) / np.float32(across)) ** 2 + ((y - top) / np.float32(down)) ** 2 < 1] = grey
    return pictures.reshape(-1, SIZE, SIZE), np.stack([points.real, points.imag], -1)


def _write_video(path: Path, pictures: NDArray[np.uint8], sound: NDArray) -> None:
    with av.open(f"file:{path}", "w") as container:
        video = container.add_stream("mpeg4", FRAME_RATE, width=SIZE, height=SIZE, bit_rate=400_000)
        audio = container.add_stream("aac", RATE, layout="mono")
        for picture in pictures:
            container.mux(video.encode(av.VideoFrame.from_ndarray(picture, "gray")))
        samples = av.AudioFrame.from_ndarray(sound[None].astype(np.float32), "fltp", "mono")
        samples.sample_rate, samples.pts = RATE, 0
        container.mux([*video.encode(None), *audio.encode(samples), *audio.encode(None)])
