"""Recordings that are held in memory."""

import io
import subprocess
import sys
import types

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import soundfile
import torch
from support import features, write_audio

from accent_torch.data.inputs import rows_from
from accent_torch.data.manifest import Row
from accent_torch.errors import InputError
from accent_torch.extraction.resources import Corpus
from accent_torch.extraction.workspace import Workspace
from accent_torch.frontends import SpeechFrames
from accent_torch.media.audio import AudioSpan


def sound(seconds=1.0, rate=16_000, seed=0):
    """Multiples of 256, so that every type holds it exactly."""
    noise = np.random.default_rng(seed).normal(size=round(seconds * rate))
    return (noise * 12 * np.sin(np.arange(len(noise)) / rate * 9)).round().astype(np.int16) * 256


def encoded(samples, rate=16_000, kind="FLAC"):
    soundfile.write(file := io.BytesIO(), samples, rate, format=kind)
    return file.getvalue()


def heard(row, rate=16_000):
    return AudioSpan(row, rate).cut(0, 1 << 30)


def outcomes(rows, folder):
    return [getattr(result, "reason", "ok") for result in Workspace(folder).extract(SpeechFrames(), rows).results]


@pytest.fixture
def any_sound(monkeypatch):
    """Noise stands in for speech."""
    monkeypatch.setattr(SpeechFrames, "check", lambda *_: None)


FORMS = {
    "int16": lambda s: s,
    "big-endian": lambda s: s.astype(">i2"),
    "int8": lambda s: (s // 256).astype(np.int8),
    "uint8": lambda s: (s // 256 + 128).astype(np.uint8),
    "int32": lambda s: s.astype(np.int32) << 16,
    "int64": lambda s: s.astype(np.int64),
    "float64": lambda s: s / 32768,
    "list": lambda s: (s / 32768).tolist(),
    "strided": lambda s: np.repeat(s, 2)[::2],
    "bfloat16": lambda s: torch.tensor(s / 32768, dtype=torch.bfloat16),
    "with gradient": lambda s: torch.tensor(s / 32768, requires_grad=True)[None],
    "channels first": lambda s: np.stack([s, s]),
    "channels last": lambda s: np.stack([s, s], 1),
    "dict": lambda s: {"audio": {"array": np.stack([s] * 4)}},
}


@pytest.mark.parametrize("form", FORMS)
def test_a_waveform_gives_the_samples_of_its_file(form, tmp_path):
    soundfile.write(tmp_path / "a.wav", samples := sound(rate=22_050), 22_050)
    (row,), file = rows_from(FORMS[form](samples), 22_050), Row("", str(tmp_path / "a.wav"))
    np.testing.assert_array_equal(heard(row, 22_050), samples / 32768)
    np.testing.assert_array_equal(heard(row), heard(file))


def test_every_kind_of_input_is_one_row_in_its_order(tmp_path):
    samples = sound(8)
    (path := tmp_path / "a.flac").write_bytes(content := encoded(samples))
    decoder = types.SimpleNamespace(get_all_samples=lambda: types.SimpleNamespace(data=samples, sample_rate=16_000))
    inputs = [
        *(content, io.BytesIO(content), (samples, 16_000), (16_000, samples), decoder),
        {"array": samples, "sampling_rate": 16_000, "Speaker": 7, "text": "hello", "id": "own"},
        {"audio": {"bytes": content, "path": "b.flac"}},
        {"audio": {"bytes": None, "path": str(path)}},
        *(path, Row("row", str(path)), tmp_path),
    ]
    rows, stem = rows_from(inputs), str(tmp_path / "a")
    assert [row.id for row in rows] == [*"01234", "own", "b", stem, f"{stem}_2", "row", f"{stem}_3"]
    assert (rows[5].speaker, rows[5].transcript) == ("7", "hello")
    for row in rows:
        np.testing.assert_array_equal(heard(row), samples / 32768)
        np.testing.assert_array_equal(heard(row._replace(start=6.5, end=7.0)), samples[104_000:112_000] / 32768)
    assert len(rows_from(torch.ones(5, 1, 800), 8000)) == 5


@pytest.mark.parametrize(
    ("inputs", "rate", "message"),
    [
        (np.ones(99), None, "row 0: a waveform needs its rate"),
        (np.ones(99), 16, "the sample rate is 16"),
        (np.ones((4, 99)), 8000, "may be a batch"),
        (np.ones((1, 1, 1, 99)), 8000, "not a waveform"),
        (np.ones(99, complex), 8000, "not a waveform"),
        ({"array": np.ones(99), "sampling_rate": 44_100}, 8000, "its own rate is 44100"),
        ([b"x", {"sound": b"x"}], None, "row 1: .* among sound"),
        ([b"x", None], None, "row 1: NoneType is not a path"),
        ({"bytes": b"x", "label": ["a"]}, None, '"label" must be text'),
        ([{"bytes": b"x", "id": 1}] * 2, None, 'the id "1" is also on row 0'),
        (io.StringIO("x"), None, "open as text"),
        (b"x", 8000, "no effect"),
        ([], None, "no recordings"),
    ],
)
def test_what_is_unclear_is_refused(inputs, rate, message):
    with pytest.raises(InputError, match=message):
        rows_from(inputs, rate)


@pytest.mark.usefixtures("any_sound")
def test_memory_starts_no_process_and_has_the_checks_of_files(tmp_path, monkeypatch):
    monkeypatch.setattr(subprocess, "Popen", None)
    samples, turn = sound(4) / 32768, np.arange(64_000) < 32_000
    cases = [
        ("ok", (samples, 16_000)),
        ("ok", encoded(samples)),
        ("damaged file", (np.where(turn, samples, np.nan), 16_000)),
        ("silent audio", (0 * samples, 16_000)),
        ("no audio", (samples[:0], 16_000)),
        ("sample rate too low", (samples, 4000)),
        ("unclear channel", (np.stack([samples * turn, samples * ~turn]), 16_000)),
        ("truncated file", encoded(samples, kind="WAV")[:9000]),
        ("empty file", b""),
        ("not a media file", f"ffconcat version 1.0\nfile '{write_audio(tmp_path / 'a.wav', samples)}'\n".encode()),
        ("no audio", {"audio": None}),
    ]
    assert outcomes(rows_from([case for _, case in cases]), tmp_path) == [reason for reason, _ in cases]


@pytest.mark.usefixtures("any_sound")
def test_the_store_knows_memory_by_its_content(tmp_path):
    (tmp_path / "a.flac").write_bytes(content := encoded(sound()))
    waveforms = [(sound(), 16_000), (sound(), 16_000), (sound(), 32_000), (sound(seed=1), 16_000)]
    rows = rows_from([tmp_path / "a.flac", content, *waveforms])
    keys = Workspace(tmp_path).extract(SpeechFrames(), rows).results
    assert keys[0] == keys[1] and keys[2] == keys[3] and len(set(keys)) == 4
    from_file, from_memory = features(SpeechFrames(), [rows[0], rows[2]])
    assert from_file and all(np.array_equal(from_file[name], from_memory[name]) for name in from_file)


def test_a_data_frame_with_gaps_and_its_own_names():
    frame = pd.DataFrame(
        {"wave": [sound(), sound(seed=1), sound()], "who": [1, 2, None], "accent": ["Scots", "scots", pd.NA]}
    )
    corpus = Corpus(columns={"path": "wave", "speaker": "who", "label": "accent"}, labels={"SCOTS": "uk"})
    rows = corpus.read(frame, 16_000)
    assert [(row.speaker, row.label) for row in rows] == [("1", "uk"), ("2", "uk")]
    np.testing.assert_array_equal(heard(rows[1]), sound(seed=1) / 32768)


def test_a_dataset_keeps_its_order_and_class_names_and_stays_on_disk(tmp_path):
    sounds = [sound(2, seed=seed) for seed in range(12)]
    table = {"speech": [encoded(own, kind="WAV") for own in sounds], "id": range(12), "label": [0, 1, -1] * 4}
    whole = datasets.Dataset.from_dict(table).cast_column("speech", datasets.Audio())
    whole.cast_column("label", datasets.ClassLabel(names=["uk", "us"])).save_to_disk(tmp_path / "saved")
    chosen = datasets.load_from_disk(tmp_path / "saved").shuffle(0).filter(lambda n: n != 3, input_columns="id")
    chosen, before = chosen.select(range(1, 10)).with_format("torch"), pa.total_allocated_bytes()
    rows = rows_from(chosen)
    assert pa.total_allocated_bytes() - before < sounds[0].nbytes
    assert [int(row.id) for row in rows] == list(chosen.with_format(None)["id"]) != sorted(int(r.id) for r in rows)
    for row in rows:
        assert row.label == ["uk", "us", ""][int(row.id) % 3]
        np.testing.assert_array_equal(heard(row), sounds[int(row.id)] / 32768)


def test_datasets_of_waveforms_and_of_paths_as_splits(tmp_path):
    soundfile.write(tmp_path / "a.wav", samples := sound(), 16_000)
    arrays = datasets.Dataset.from_list([{"audio": {"array": samples / 32768, "sampling_rate": 16_000}}])
    paths = datasets.Dataset.from_dict({"audio": [str(tmp_path / "a.wav")]}).cast_column("audio", datasets.Audio())
    rows = rows_from(datasets.DatasetDict(train=arrays, dev=paths))
    assert [(row.split, row.source is None) for row in rows] == [("train", False), ("validation", True)]
    assert all(np.array_equal(heard(row), samples / 32768) for row in rows)


def test_reading_inputs_imports_no_large_library():
    script = "import sys; from accent_torch.data.inputs import rows_from; rows_from([b'x', 'a.wav']); "
    script += "assert not {'torch', 'pandas', 'datasets', 'pyarrow'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", script], check=True)
