"""One recording's segment vectors from Praat and librosa. Worker processes import this, so it leaves torch alone."""

import re
from functools import cache
from pathlib import Path

import librosa
import numpy as np
import parselmouth
import scipy.fft
from praatio import textgrid

from accent_torch.phonetics import phones

RATE = 8000


@cache
def filters() -> np.ndarray:
    """The mel bands with pre-emphasis, then their sum without it."""
    bands = librosa.filters.mel(sr=RATE, n_fft=256, n_mels=24, fmin=300, fmax=3400, htk=True, norm=None)
    emphasis = 1 + 0.97**2 - 2 * 0.97 * np.cos(np.linspace(0, np.pi, 129, dtype=np.float32))
    return np.vstack([bands * emphasis, bands.sum(0)])


def describe(audio: Path, alignment: Path, out: Path) -> None:
    samples = librosa.load(audio, sr=RATE)[0]
    power = np.abs(librosa.stft(samples, n_fft=256, hop_length=80, window=np.hamming(200), win_length=200)) ** 2
    bands = np.log(filters() @ power + 1e-10)
    cepstra = np.vstack([scipy.fft.dct(bands[:-1], axis=0, norm="ortho")[1:13], bands[-1]]).T
    pitch = parselmouth.Sound(samples.astype(float), RATE).to_pitch_ac(0.01, 75, pitch_ceiling=500)

    grid = textgrid.openTextgrid(str(alignment), includeEmptyIntervals=True, reportingMode="silence")
    entries = grid.getTier(next(name for name in grid.tierNames if re.search("phon", name, re.IGNORECASE))).entries
    symbols = phones.normalise([entry.label for entry in entries])
    spoken = np.array([symbol not in (phones.PAUSE, phones.UNKNOWN) for symbol in symbols])
    times = np.array([entry[:2] for entry in entries])[spoken]
    first, stop = np.ceil(times * 100 - 1e-3).astype(int).clip(max=len(cepstra) - 1).T
    count = np.maximum(stop - first, 1)
    totals = np.vstack([np.zeros(13), cepstra.cumsum(0, dtype=float)])
    centres = np.round((first + count // 2) - pitch.x1 * 100).astype(int)[:, None] + [-1, 0, 1]
    hertz = pitch.selected_array["frequency"].take(centres, mode="clip")
    semitones = np.ma.log2(hertz / 100) * 12
    level = np.where(hertz[:, 1] > 0, semitones.mean(1).filled(np.nan), np.nan)
    slope = ((semitones[:, 2] - semitones[:, 0]) / 2).filled(np.nan).clip(-1, 1)
    columns = (totals[first + count] - totals[first]) / count[:, None], np.log(np.diff(times)), level, slope
    np.savez(out, vector=np.column_stack([*columns, phones.contexts(symbols)[spoken]]).astype(np.float32), time=times)
