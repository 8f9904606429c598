import os
import socket
import time
from fractions import Fraction

import av
import numpy as np
import pytest
from support import write_audio, write_video

from accent_torch.data.manifest import Row
from accent_torch.errors import ItemError
from accent_torch.media import video
from accent_torch.media.audio import read_audio, speech_span
from accent_torch.media.containers import MAX_SECONDS
from accent_torch.media.decoder import Decoder
from accent_torch.media.video import read_frames


def chirp(rate, seconds=2):
    t = np.arange(seconds * rate) / rate
    return 0.4 * np.sin(2 * np.pi * (200 * t + 300 * t**2 / seconds))


def samples(path, *span):
    return np.concatenate(list(read_audio(path, 8000, *span)))


@pytest.mark.parametrize(("name", "codec"), [("a.wav", "pcm_s16le"), ("a.flac", "flac"), ("a.mka", "flac")])
def test_tags_that_are_not_utf_8_change_nothing(tmp_path, name, codec):
    clean = write_audio(tmp_path / name, chirp(16000), codec=codec)
    content = clean.read_bytes()
    assert b"Lavf" in content  # the encoder's tag
    (tagged := tmp_path / f"tagged-{name}").write_bytes(content.replace(b"Lavf", "José".encode("cp1252")))
    np.testing.assert_array_equal(samples(tagged), samples(clean))


def counting(count, size=(48, 64)):
    """Pictures whose brightness tells their number."""
    return [np.full(size, 5 * (index % 50), np.uint8) for index in range(count)]


ENCODINGS = [
    ("a.wav", "pcm_mulaw", 8000),
    ("a.wav", "pcm_s24le", 44100),
    ("a.wav", "pcm_f32le", 22050),
    ("a.flac", "flac", 96000),
    ("a.mp3", "libmp3lame", 44100),
    ("a.m4a", "aac", 32000),
    ("a.opus", "libopus", 48000),
    ("a.aiff", "pcm_s16be", 16000),
]


@pytest.mark.parametrize(("name", "codec", "rate"), ENCODINGS)
@pytest.mark.parametrize("channels", [1, 2])
def test_every_encoding_gives_the_same_samples(tmp_path, name, codec, rate, channels):
    path = write_audio(tmp_path / name, np.tile(chirp(rate, 9), (channels, 1)), rate, codec)
    expected = chirp(8000, 9)
    assert abs(len(samples(path)) - len(expected)) < 300
    assert np.std(samples(path)[:71_000] - expected[:71_000]) < 0.02
    assert np.std(samples(path, 7.25, 8) - expected[58_000:64_000]) < 0.1  # after a seek, to half a sample


def test_sphere_named_wav(tmp_path):
    header = "NIST_1A\n   1024\nsample_count -i 16000\nsample_rate -i 8000\nchannel_count -i 1\nsample_n_bytes -i 2\n"
    header += "sample_byte_format -s2 10\nend_head\n"
    content = header.ljust(1024).encode() + (chirp(8000) * 32768).astype(">i2").tobytes()
    (tmp_path / "a.wav").write_bytes(content)
    np.testing.assert_allclose(samples(tmp_path / "a.wav"), chirp(8000), atol=1e-4)
    (tmp_path / "a.wav").write_bytes(content[:20_000])
    with pytest.raises(ItemError, match="truncated"):
        samples(tmp_path / "a.wav")


@pytest.mark.parametrize(("name", "codec", "rate"), [*ENCODINGS, ("a.mka", "flac", 16000)])
def test_a_truncated_file_fails(tmp_path, name, codec, rate):
    path = write_audio(tmp_path / name, chirp(rate, 5), rate, codec)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 5])
    with pytest.raises(ItemError, match="truncated"):
        samples(path)


@pytest.mark.parametrize("size", [b"\xff\xff\xff\xff", b"\x24\xf0\xff\x7f"])
def test_a_wav_written_to_a_pipe_is_not_truncated(tmp_path, size):
    content = write_audio(tmp_path / "a.wav", chirp(8000), 8000).read_bytes()
    at = content.index(b"data") + 4
    (tmp_path / "a.wav").write_bytes(content[:4] + size + content[8:at] + size + content[at + 4 :])
    assert len(samples(tmp_path / "a.wav")) == 16000


@pytest.mark.parametrize(("content", "reason"), [(b"", "empty file"), (b"just text\n" * 99, "not a media file")])
def test_files_that_are_no_media(tmp_path, content, reason):
    (tmp_path / "a.wav").write_bytes(content)
    with pytest.raises(ItemError, match=reason):
        samples(tmp_path / "a.wav")


def test_neither_a_path_nor_a_playlist_opens_anything_else(tmp_path):
    write_audio(tmp_path / "other.wav", chirp(8000))
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/a.ts"
        (tmp_path / "a.m3u8").write_text(f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{url}\n#EXT-X-ENDLIST\n")
        (tmp_path / "b.wav").write_text("ffconcat version 1.0\nfile other.wav\n")
        for name in ("a.m3u8", "b.wav"):
            with pytest.raises(ItemError, match="not a media file"):
                samples(tmp_path / name)
        with pytest.raises(FileNotFoundError):
            samples(Row("", url).locate(url))
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def times(path, rate=100, start=0, end=None):
    return [round(frame.seconds, 3) for frame in read_frames(path, rate, start, end)]


def test_frames_are_chosen_by_timestamp(tmp_path):
    assert times(write_video(tmp_path / "a.mp4", counting(11)), 15) == [0, 0.08, 0.12, 0.2, 0.28, 0.32, 0.4]
    stamps = [0, 0.06, 0.14, 0.195, 0.7, 0.77]
    assert times(write_video(tmp_path / "b.mkv", counting(6), stamps), 15) == stamps


def test_a_late_span_is_sought_and_has_the_right_pictures(tmp_path):
    frames = list(read_frames(write_video(tmp_path / "a.mp4", counting(300)), 25, 9.0, 9.1))
    assert [round(frame.seconds, 2) for frame in frames] == [9, 9.04, 9.08]
    assert [round((frame.planes[0].mean() - 16) / 219 * 255 / 5) for frame in frames] == [25, 26, 27]
    assert frames[0].number < 100


@pytest.mark.parametrize(("start", "repeats"), [(0, []), (0.31, []), (0, range(30, 41)), (5.5, range(300, 306))])
def test_leaving_spare_frames_undecoded_changes_nothing(tmp_path, monkeypatch, start, repeats):
    wide, place = np.tile(np.arange(0, 256, 8, np.uint8), (32, 20)), 0
    with av.open(str(path := tmp_path / "a.mp4"), "w") as container:
        stream = container.add_stream("libx264", 50, {"x264-params": "b-adapt=0:scenecut=0:crf=1"}, width=32, height=32)
        for number in range(round(50 * start) + 60):
            place += number not in repeats
            container.mux(stream.encode(av.VideoFrame.from_ndarray(wide[:, place : place + 32].copy(), "gray")))
        container.mux(stream.encode(None))
    found = list(read_frames(path, 15, start, None))
    monkeypatch.setattr(video.FrameSource, "can_skip", lambda *_: False)
    expected = list(read_frames(path, 15, start, None))
    assert [(f.seconds, f.token, f.cut) for f in found] == [(f.seconds, f.token, f.cut) for f in expected]
    assert repeats or found[-1].number < 0.8 * expected[-1].number


def test_repeated_frames_are_dropped(tmp_path):
    assert times(write_video(tmp_path / "a.mp4", [p for p in counting(3) for _ in range(2)])) == [0, 0.08, 0.16]


def test_headers_without_a_duration_or_with_a_wrong_one(tmp_path):
    assert times(write_video(tmp_path / "a.mkv", counting(3), options={"live": "1"})) == [0, 0.04, 0.08]
    content = write_video(tmp_path / "b.mkv", counting(3)).read_bytes()
    at = content.index(b"\x44\x89\x88") + 3
    (tmp_path / "b.mkv").write_bytes(content[:at] + np.array(9e9, ">f8").tobytes() + content[at + 8 :])
    assert times(tmp_path / "b.mkv") == [0, 0.04, 0.08]


def test_late_timestamps_and_late_audio_stay_in_step(tmp_path):
    sound = np.random.default_rng(0).normal(0, 1e-3, 32000)
    sound[8000:16000] += chirp(16000)[:8000]
    path = write_video(tmp_path / "a.mkv", counting(75), 100 + np.arange(75) / 25, sound=sound, sound_start=100.5)
    assert times(path)[:2] == [0, 0.04]
    assert np.argmax(samples(path) > 0.1) / 8000 == pytest.approx(1, abs=0.003)
    assert speech_span(path, 0, None) == pytest.approx((0.8, 1.7), abs=0.02)


@pytest.mark.parametrize("sound", [None, np.zeros(16000)])
def test_no_audio_or_silent_audio_means_no_trimming(tmp_path, sound):
    assert speech_span(write_video(tmp_path / "a.mkv", counting(25), sound=sound), 0.1, None) == (0.1, None)


@pytest.mark.parametrize(
    ("change", "options"),
    [
        (lambda p: np.rot90(p, -1), {"rotation": 90}),
        (lambda p: np.rot90(p, 1), {"rotation": -90}),
        (lambda p: np.rot90(p, 2), {"rotation": 180}),
        (lambda p: p, {"codec": "libx265", "pix_fmt": "yuv420p10le"}),
        (lambda p: p, {"full_range": True}),
        (lambda p: p[:, ::2], {"aspect": Fraction(2)}),
    ],
)
def test_pictures_come_out_as_displayed(tmp_path, change, options):
    picture = np.add.outer(np.arange(64) * 2, np.arange(96)).astype(np.uint8)
    (frame,) = read_frames(write_video(tmp_path / "a.mp4", [change(picture)], **options), 25, 0, None)
    assert np.abs(frame.planes[0] - (16 + picture / 255 * 219)).mean() < 1


def test_limits_on_size_and_duration(tmp_path, monkeypatch):
    path = write_video(tmp_path / "a.mkv", counting(2), [0, MAX_SECONDS + 1])
    with pytest.raises(ItemError, match="too long"):
        times(path)
    monkeypatch.setattr(video, "MAX_PIXELS", 1000)
    with pytest.raises(ItemError, match="frame too large"):
        times(path)


class Misbehaving:
    """Unpickles, in the decoder's process, as a reader that stalls, dies or echoes, as the row's id says."""

    def __reduce__(self):
        source = "lambda row: {'hang': lambda: sleep(60), 'crash': lambda: exit(11)}.get(row.id, lambda: [row.id])()"
        return eval, (source, {"sleep": time.sleep, "exit": os._exit})


@pytest.mark.parametrize(("name", "reason"), [("hang", "decoder hung"), ("crash", "decoder crashed")])
def test_a_decoder_that_hangs_or_crashes_costs_one_row(name, reason):
    decoder = Decoder(Misbehaving(), timeout_seconds=60)
    assert list(decoder.read(Row("first", ""))) == ["first"]
    decoder.timeout_seconds = 0.3 if name == "hang" else 60
    with pytest.raises(ItemError, match=reason):
        list(decoder.read(Row(name, "")))
    decoder.timeout_seconds = 60
    assert list(decoder.read(Row("next", ""))) == ["next"]
    decoder.close()


@pytest.mark.parametrize("hertz", [1000, 2000, 4000, 7000])
def test_a_loud_tone_is_not_taken_for_damage(tmp_path, hertz):
    path = write_audio(tmp_path / "a.wav", 0.9 * np.sin(np.arange(16000) * 2 * np.pi * hertz / 16000 + 1))
    assert sum(map(len, read_audio(path, 16000))) == 16000
