from importlib.metadata import distribution

import numpy as np
import torch
import torch.nn.functional as F
from onnxruntime import InferenceSession
from support import features, records, sound_of, write_audio
from torchaudio.functional import resample

from accent_torch.data.manifest import Row, read_manifest
from accent_torch.frontends import SpeechEncoder, SpeechFrames
from accent_torch.frontends.activity import detect
from accent_torch.frontends.encoder import band_limited
from accent_torch.ragged import Ragged

TIME = np.arange(80_000) / 16_000
OTHER_SOUNDS = {
    "noise": np.random.default_rng(0).normal(0, 0.1, len(TIME)),
    "bursts": np.random.default_rng(0).normal(0, 0.1, len(TIME)) * np.sin(8 * TIME) ** 2,
    "tone": 0.3 * np.sin(2 * np.pi * 440 * TIME),
    "beeps": 0.3 * np.sin(2 * np.pi * 1000 * TIME) * (3 * TIME % 1 < 0.5),
    "tune": 0.3 * np.sin(2 * np.pi * 220 * 2 ** (4 * TIME // 1 % 7 / 6) * TIME) ** 3 * (1 - 4 * TIME % 1),
}


def test_the_detector_matches_sileros_own_program(corpus, device):
    sound = band_limited(torch.from_numpy(sound_of(records(corpus)[0]))[None, : 96 * 512], 3800)[0]
    ((found, power),) = detect(Ragged.from_list([sound.to(device)]), 16_000)
    level = (power.square().sum() / power.sum()).sqrt()
    reference = InferenceSession(distribution("silero-vad").locate_file("silero_vad/data/silero_vad.onnx"))
    state, expected = np.zeros((2, 1, 128), np.float32), torch.empty(96)
    for number, chunk in enumerate(F.pad(sound * 0.08 / level, (64, 0)).unfold(0, 64 + 512, 512)):
        given = {"input": chunk[None].numpy(), "state": state, "sr": np.array(16_000)}
        probability, state = reference.run(None, given)
        expected[number] = probability.item()
    assert expected.min() < 0.1 < 0.9 < expected.max()
    assert (found - expected).abs().mean() < 0.03  # its LSTM starts from nothing, and ours after a lead-in
    narrow = detect(Ragged.from_list([resample(sound, 16_000, 8000).to(device)]), 8000)[0]
    assert (narrow[0] - found).abs().mean() < 0.03


def test_the_detector_ignores_the_batch_and_the_level(corpus):
    sound = torch.from_numpy(sound_of(records(corpus)[0]))
    signals = [sound, sound[:5000], sound.repeat(3), sound[:1], sound / 100]
    together = detect(Ragged.from_list(signals), 16_000)
    for signal, found in zip(signals, together, strict=True):
        torch.testing.assert_close(detect(Ragged.from_list([signal]), 16_000)[0], found, atol=1e-4, rtol=0)
    torch.testing.assert_close(together[-1][0], together[0][0], atol=1e-4, rtol=0)


def reasons(encoder, rows):
    """Every sound recipe reads bare audio through one of these first."""
    found = features(SpeechFrames(), rows) + features(SpeechEncoder(encoder, segments=False), rows, ["frames:1"])
    return {getattr(result, "reason", "ok") for result in found}


def test_noise_tones_and_beeps_are_not_speech(encoder, tmp_path):
    rows = [Row(name, str(write_audio(tmp_path / f"{name}.wav", sound))) for name, sound in OTHER_SOUNDS.items()]
    assert reasons(encoder, rows) == {"no speech"}


def test_real_noise_and_music_are_not_speech_and_real_speech_is(encoder, real_data):
    files = [file for folder in ("noise", "music") for file in (real_data / "elsewhere" / folder).iterdir()]
    assert len(files) >= 9
    assert reasons(encoder, [Row("", str(file)) for file in files]) == {"no speech"}
    assert reasons(encoder, read_manifest(real_data / "elsewhere/known-accents.csv")[::5]) == {"ok"}


def test_pauses_are_left_out_and_the_frames_keep_their_times(encoder, corpus, tmp_path):
    sound, tone = sound_of(records(corpus)[0]), np.random.default_rng(0).normal(0, 3e-4, 45 * 16_000)
    sounds = sound, np.r_[sound, tone], np.r_[tone[: 48 * 2560], sound]
    rows = [
        Row(f"{n}", str(write_audio(tmp_path / f"{n}.wav", own, codec="pcm_f32le"))) for n, own in enumerate(sounds)
    ]
    plain, after, before = features(SpeechEncoder(encoder, segments=False), rows, ["frames:2", "stretches:2"])
    assert 0.1 < plain["frame"][0, 0] < 1  # the synthetic speech starts at 0.4 s, and takes a while to convince
    for found, delay in ((after, 0), (before, 7.68)):
        np.testing.assert_allclose(found["frame"][[0, -1]], plain["frame"][[0, -1]] + delay, atol=0.17)
        np.testing.assert_allclose(found["stretches:2"].mean(0), plain["stretches:2"].mean(0), atol=0.1)
