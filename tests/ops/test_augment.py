import numpy as np
import pytest
import scipy.signal
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import write_audio

from accent_torch.errors import InputError
from accent_torch.frontends.augmentation import Augmentation, Copy
from accent_torch.ops import augment
from accent_torch.ragged import Ragged


def test_a_change_of_speed_scales_a_tone_and_delays_it(device):
    time, speeds = np.arange(8000), np.array([0.85, 1.25])
    tones = torch.tensor(np.sin(0.3 * time), dtype=torch.float32, device=device).expand(2, -1)
    found = augment.change_speed(tones, *torch.tensor(np.array([speeds, [0, 100]]), device=device), 7000).cpu()
    np.testing.assert_allclose(found[0, 3:], np.sin(0.3 * 0.85 * time[3:7000]), atol=1e-3)
    np.testing.assert_allclose(found[1, 103:6400], np.sin(0.3 * 1.25 * time[3:6300]), atol=1e-3)
    assert not found[1, :98].any()
    assert not found[1, 6510:].any()


def test_convolution_matches_scipy(device):
    sound, room = torch.randn(2, 1000), torch.randn(2, 300)
    expected = scipy.signal.fftconvolve(sound.numpy(), room.numpy(), axes=1)[:, 7:1007]
    np.testing.assert_allclose(augment.convolve(sound.to(device), room.to(device), 7).cpu(), expected, atol=1e-3)


def test_the_filter_has_its_gain_and_its_band_and_moves_nothing():
    click = torch.zeros(1, 4000).index_fill_(1, torch.tensor([2000]), 1)
    found = augment.equalise(click, torch.full((1, augment.KNOTS), 6.0), torch.tensor([[300.0, 3400]]), 16_000)[0]
    gains = np.abs(scipy.signal.freqz(found.numpy(), worN=[100, 1000, 3000, 4000], fs=16_000)[1])
    np.testing.assert_allclose(gains, [0, 2, 2, 0], atol=0.02)
    assert found.argmax() == 2000


def test_rooms_and_noise_have_the_levels_that_were_asked_for():
    (room,) = augment.room_responses(torch.randn(1, 32_000), torch.tensor([0.6]), torch.tensor([5.0]), 16_000)
    decay = 10 * room[1:].square().flip(0).cumsum(0).flip(0).log10()  # Schroeder's integral
    assert (room[0], decay[0]) == pytest.approx((1, -5), abs=1e-3)
    assert decay[1600] - decay[6400] == pytest.approx(30, abs=1)
    sound = torch.randn(1, 9000)
    added = augment.add_noise(sound, torch.rand(1, 9000), torch.tensor([12.0])) - sound
    assert 20 * (sound.norm() / added.norm()).log10() == pytest.approx(12, abs=1e-3)


def changed(copy, sounds, timed=False):
    return copy(Ragged.from_arrays(sounds), sounds, 16_000, timed).signals.unbind()


@given(st.lists(st.integers(400, 9000), min_size=1, max_size=6), st.booleans(), st.booleans())
def test_a_copy_depends_on_its_seed_and_not_on_its_batch(sizes, harsh, timed):
    sounds = [np.random.default_rng(size).normal(0, 0.1, size).astype(np.float32) for size in sizes]
    together = changed(copy := Copy(Augmentation(), 0, harsh), sounds, timed)
    torch.testing.assert_close(changed(copy, sounds[-1:], timed)[0], together[-1], atol=1e-4, rtol=0)
    assert not timed or [len(own) for own in together] == sizes
    (other,) = changed(Copy(Augmentation(seed=1), 0, harsh), sounds[:1], timed)
    assert not torch.allclose(other[:300], together[0][:300], atol=1e-7)


def test_a_users_noise_and_rooms_are_heard_and_bad_folders_are_named(tmp_path):
    for name in ("noise", "rooms"):
        (tmp_path / name).mkdir()
        with pytest.raises(InputError, match="no audio files"):
            Augmentation(**{name: str(tmp_path / name)})
    write_audio(tmp_path / "noise/hum.wav", 0.3 * np.sin(np.arange(16_000) * 2 * np.pi / 16))
    write_audio(tmp_path / "rooms/echo.wav", np.bincount([50, 4050], [0.9, 0.8]))
    clicks = [np.bincount([100, 7999], [1 + n / 100, 0]).astype(np.float32) for n in range(40)]
    for name, heard in (
        ("noise", lambda own: torch.fft.rfft(own).abs()[500] > 3 * torch.fft.rfft(own).abs()[480]),
        ("rooms", lambda own: own[4100] > own[100] / 2),
    ):
        copies = Copy(Augmentation(), 0), Copy(Augmentation(**{name: str(tmp_path / name)}), 0)
        without, with_them = (sum(bool(heard(own)) for own in changed(copy, clicks, True)) for copy in copies)
        assert without <= 1 < 5 <= with_them
        assert copies[0].describe() != copies[1].describe()
    (tmp_path / "noise/bad.wav").write_text("not sound")
    with pytest.raises(InputError, match=r"bad\.wav"):
        Augmentation(noise=str(tmp_path / "noise"))
