import librosa
import numpy as np
import parselmouth
import pytest
import scipy.fft
import scipy.signal
import torch

from accent_torch.media.audio import read_audio
from accent_torch.ops.cepstra import Cepstra
from accent_torch.ops.pitch import Pitch
from accent_torch.ragged import Ragged


@pytest.mark.parametrize("rate", [8000, 16000])
def test_cepstra_match_librosa_and_scipy(rate, device):
    signal, size = torch.randn(rate) / 10, rate * 32 // 1000
    window = scipy.signal.get_window("hamming", rate // 40, fftbins=False)
    power = (
        abs(librosa.stft(signal.numpy(), n_fft=size, hop_length=rate // 100, win_length=len(window), window=window))
        ** 2
    )
    filters = librosa.filters.mel(sr=rate, n_fft=size, n_mels=24, fmin=300, fmax=3400, htk=True, norm=None)
    emphasis = abs(scipy.signal.freqz([1, -0.97], worN=len(power), include_nyquist=True)[1]) ** 2
    mfcc = scipy.fft.dct(np.log(filters @ (emphasis[:, None] * power)), axis=0, norm="ortho")[1:13]
    result = Cepstra(rate).to(device)(Ragged.from_list([signal.to(device)])).values.cpu()
    np.testing.assert_allclose(result, np.vstack([mfcc, np.log((filters @ power).sum(0))]).T, atol=1e-3)


def against_praat(signals):
    """The share of frames with the same voicing, and each shared voiced frame's distance in semitones."""
    tracks = Pitch()(Ragged.from_list([torch.tensor(signal).float() for signal in signals])).unbind()
    ours, praat = torch.cat(tracks).numpy(), []
    for signal, track in zip(signals, tracks, strict=True):
        pitch = parselmouth.Sound(signal.astype(float), 8000).to_pitch_ac(0.01, 75, pitch_ceiling=500)
        praat += [pitch.get_value_at_time(frame / 100) for frame in range(len(track))]
    errors = abs(12 * np.log2(ours / praat))
    return np.mean(np.isnan(ours) == np.isnan(praat)), errors[~np.isnan(errors)]


def test_pitch_matches_praat_on_glides():
    phases = [2 * np.pi * np.linspace(low, 1.4 * low, 8000).cumsum() / 8000 for low in (85, 160, 330)]
    noise = np.random.default_rng(0).normal(0, 0.05, 4000)
    agreement, errors = against_praat(
        [np.r_[noise, sum(np.sin(k * p) / k for k in range(1, 7)), noise] for p in phases]
    )
    assert agreement > 0.97
    assert np.percentile(errors, 95) < 0.1


def test_pitch_matches_praat_on_speech(real_data):
    files = sorted(real_data.glob("timit/*/si*.wav"))
    agreement, errors = against_praat([np.concatenate(list(read_audio(file, 8000))) for file in files])
    assert agreement > 0.95
    assert np.median(errors) < 0.05
    assert np.mean(errors > 3) < 0.02


def test_silence_and_noise_are_unvoiced(device):
    signals = Ragged.from_list([torch.zeros(4000), torch.randn(4000), torch.ones(4000)]).to(device)
    assert Pitch().to(device)(signals).values.isnan().float().mean() > 0.97


@pytest.mark.parametrize("op", [Cepstra, Pitch])
def test_batched_equals_one_at_a_time(op):
    signals = [torch.sin(torch.arange(n) * step) + torch.randn(n) / 20 for n, step in ((3000, 0.1), (7, 1), (900, 0.2))]
    alone = torch.cat([op()(Ragged.from_list([signal])).values for signal in signals])
    torch.testing.assert_close(op()(Ragged.from_list(signals)).values, alone, equal_nan=True, atol=1e-3, rtol=0)
