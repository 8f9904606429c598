from dataclasses import replace

import numpy as np
import pytest
import scipy.signal
from support import assert_same, features, write_audio

from accent_torch.data.manifest import Row, read_manifest
from accent_torch.frontends import SegmentFeatures
from accent_torch.media.audio import read_audio
from accent_torch.phonetics import phones
from accent_torch.phonetics.phones import FEATURES


def recording(tmp_path, sound, labels, name="a", rate=16000, suffix="lab"):
    (tmp_path / f"{name}.{suffix}").write_text(labels)
    return Row(
        name, str(write_audio(tmp_path / f"{name}.wav", sound, rate)), alignment=str(tmp_path / f"{name}.{suffix}")
    )


def test_one_vector_per_segment(tmp_path, device):
    hertz = 200 * 2 ** (np.arange(-4000, 4000) / 16000)  # an octave a second, through 200 Hz
    sound = np.r_[np.sin(2 * np.pi * hertz.cumsum() / 16000), np.random.default_rng(0).normal(size=8000)] / 5
    (result,) = features(
        SegmentFeatures().to(device), [recording(tmp_path, sound, "0.1 0.4 AA1\n0.4 0.6 sp\n0.6 0.8 S")]
    )
    assert list(map(phones.decode, result["phone"].tolist())) == ["AA", "S"]
    vowel, fricative = (dict(zip(FEATURES, vector, strict=True)) for vector in result["vector"])
    assert len(FEATURES) == 65 + 2
    assert (vowel["F0"], vowel["F0 slope"], vowel["log duration"]) == pytest.approx((12, 0.12, np.log(0.3)), abs=0.03)
    assert np.isnan(fricative["F0"])
    assert (fricative["after pause"], fricative["after vowel"]) == (1, 0)


def test_batched_equals_one_at_a_time_and_in_pieces(corpus, monkeypatch):
    rows, frontend = read_manifest(corpus)[:3], SegmentFeatures()
    together, reader = features(frontend, rows), replace(frontend.reader(), piece_seconds=0.5)
    monkeypatch.setattr(frontend, "reader", lambda: reader)
    for row, expected in zip(rows, together, strict=True):
        assert len(list(reader(row))) > 4
        assert_same(features(frontend, [row], batch_mb=1)[0], expected)


def test_a_span_keeps_the_segments_inside_it(corpus):
    row = read_manifest(corpus)[0]
    whole, span = features(SegmentFeatures(), [row, row._replace(start=1.0, end=2.0)])
    inside = (whole["time"][:, 0] >= 1) & (whole["time"][:, 1] <= 2)
    np.testing.assert_array_equal(span["time"], whole["time"][inside])
    np.testing.assert_allclose(span["vector"][1:-1, :14], whole["vector"][inside][1:-1, :14], atol=1e-3)


def test_bandwidth_leaves_no_trace(corpus, tmp_path):
    row = read_manifest(corpus)[0]
    wide = np.concatenate(list(read_audio(row.locate(row.path), 48000)))
    wide += np.random.default_rng(0).normal(0, 0.02, len(wide))
    band = scipy.signal.firwin(1001, [250, 3500], pass_zero=False, fs=48000)
    versions = {48000: wide, 16000: scipy.signal.resample_poly(wide, 1, 3), 8000: np.convolve(wide, band, "same")[::6]}
    rows = [row._replace(path=str(write_audio(tmp_path / f"{rate}.wav", v, rate))) for rate, v in versions.items()]
    full, *narrow = (result["vector"][:, :13] for result in features(SegmentFeatures(), rows))
    for other in narrow:
        assert (np.abs(other - full).mean(0) < 0.06 * full.std(0)).all()
    assert features(SegmentFeatures(high_hz=7000), rows[2:])[0].reason == "sample rate too low"


def test_phn_counts_timits_samples_or_the_recordings(tmp_path):
    sound = np.random.default_rng(0).normal(0, 0.1, 8000)
    rows = [recording(tmp_path, sound, f"0 {n} aa\n{n} {2 * n} h#", str(n), 8000, "phn") for n in (8000, 4000)]
    assert [result["time"].tolist() for result in features(SegmentFeatures(), rows)] == [[[0, 0.5]]] * 2


def test_reasons(tmp_path):
    noise = np.random.default_rng(0).normal(0, 0.1, 16000)
    cases = {
        "alignment longer than audio": (noise, "0.0 0.5 AA\n0.5 3.0 IY"),
        "silent audio": (noise * 0, "0.0 0.5 AA"),
        "no phones": (noise, "0.0 1.0 sil"),
        "bad alignment": (noise, "some words"),
    }
    rows = [recording(tmp_path, *case, name=reason) for reason, case in cases.items()]
    assert [result.reason for result in features(SegmentFeatures(), rows)] == list(cases)
