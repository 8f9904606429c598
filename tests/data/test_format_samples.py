"""Files from other projects' test suites, against what their `SOURCES.csv` says of them."""

import re

import numpy as np
import pytest
from support import features, read_csv

from accent_torch.data.corpora import write_manifest
from accent_torch.data.manifest import read_manifest, rows_from_paths
from accent_torch.errors import InputError
from accent_torch.formats.alignments import as_phones, read_intervals
from accent_torch.formats.landmarks import read_landmarks
from accent_torch.frontends import MouthFeatures
from accent_torch.media.audio import read_audio
from accent_torch.media.video import read_frames


@pytest.fixture
def formats(real_data):
    return real_data / "formats"


def described(formats, folder):
    found = [
        (formats / r["file"], r["what"]) for r in read_csv(formats / "SOURCES.csv") if r["file"].startswith(folder)
    ]
    assert found
    return found


def test_audio(formats):
    for path, what in described(formats, "audio/"):
        seconds = sum(map(len, read_audio(path, 8000))) / 8000
        if path.name == "bbb_1ch_8kHz_aac_lc.m4a":  # its iTunSMPB tag counts the samples without delay and padding
            assert seconds == 0x5DC0 / 8000
        else:  # less the codec's delay
            assert seconds == pytest.approx(float(re.search(r"duration ([\d.]+) s", what)[1]), abs=0.26), path


def test_video(formats):
    for path, what in described(formats, "video/"):
        width, height = map(int, re.search(r"(\d+)x(\d+) coded", what).groups())
        first, last = map(float, re.search(r"at (-?[\d.]+)-([\d.]+) s", what).groups())
        frames = list(read_frames(path, 10, 0, None))
        assert frames[0].planes[0].shape == ((width, height) if re.search("rotation -?90", what) else (height, width))
        assert frames[0].seconds < 0.1, path
        assert frames[-1].seconds == pytest.approx(last - first, abs=0.25), path


def test_only_the_videos_with_a_face_give_features(formats):
    rows = rows_from_paths([formats / "video"])
    for row, result in zip(rows, features(MouthFeatures(5), rows, ["dct"]), strict=True):
        silent = row.id.endswith(("sample", "sample_fragmented", "sample_portrait"))
        if row.id.endswith("single_face"):
            assert len(result["dct"]) > 3
        else:
            assert result.reason == ("not speaking" if silent else "no face"), row.id


@pytest.mark.parametrize(
    ("name", "tier", "count", "end", "first"),
    [
        ("mary.TextGrid", "", 16, 1.87, "m ə r i"),
        ("mary_longfile.TextGrid", "", 16, 1.87, "m ə r i"),
        ("H_short_UTF16.TextGrid", "", 49, 3.608, "j aː c i"),
        ("bobby_phones_elan.TextGrid", "", 15, 1.195, "B AA B IY"),
        ("mfa_michael.TextGrid", "", 18, 1.359, "m ɑ n tʲ"),
        ("cold_corpus.TextGrid", "", 246, 25.718, "AH S OW DH"),
        ("fave_test.TextGrid", "Gary Salvi - phone", 21, 5, "AE S P ER"),
        ("maus_test.TextGrid", "", 21, 5, "AE S P ER"),
        ("short_format.TextGrid", "", 104, 1422.553, "R AY T DH"),
        ("p225_001.lab", "", 15, 2.04, "P L IY Z"),
        ("arctic_a0009_phone.lab", "", 40, 3.075, "HH IY T ER"),
        ("test.phones", "", 25, 4.501, "EH S"),
    ],
)
def test_alignments(formats, name, tier, count, end, first):
    intervals = read_intervals(path := formats / "alignments" / name, tier)
    assert (len(intervals), intervals[-1].end) == pytest.approx((count, end), abs=0.01)
    assert " ".join(interval.label for interval in as_phones(path, intervals) if interval.label).startswith(first)


@pytest.mark.parametrize(
    ("name", "tier", "cause"),
    [
        ("fave_test.TextGrid", "", "cannot tell which tier.*Interviewer - phone"),
        ("bobby_words_with_newlines.TextGrid", "", "cannot tell which tier.*phrase"),
        ("supervision.ctm", "", '"transcript".* are not .* phones'),
        ("recout.mlf", "test1", '"THATS".* are not .* phones'),
        ("aligned.mlf", "s1", "line 3: .* has no times"),
        ("key.lab", "", "are not .* phones"),
    ],
)
def test_alignments_that_are_refused(formats, name, tier, cause):
    with pytest.raises(InputError, match=cause):
        as_phones(path := formats / "alignments" / name, read_intervals(path, tier))


def test_landmarks(formats):
    openface = read_landmarks(formats / "landmarks/OpenFace_Test.csv").points
    assert openface.shape == (100, 68, 2)
    assert openface[0, 0, 0] == pytest.approx(277.276)
    np.testing.assert_allclose(
        read_landmarks(formats / "landmarks/einstein.pts").points[0, 0], [356.417253, 307.455774]
    )
    with pytest.raises(InputError, match="has 19 points"):
        read_landmarks(formats / "landmarks/tongue.pts")


@pytest.mark.parametrize(
    ("kind", "source", "rows", "speakers", "note"),
    [
        ("kaldi", "kaldi_plain", 5, 3, "no label"),
        ("common-voice", "common_voice_8col/train.tsv", 4, 3, "1 x cells are shifted"),
        ("common-voice", "common_voice_6.1_ab/other.tsv", 2, 1, "no label"),
        ("common-voice", "common_voice_10.0_kk/dev.tsv", 51, 1, "328 x no label"),
        ("common-voice", "common_voice_13col/train.tsv", 1, 1, "no label"),
        ("timit", "../../timit", 80, 8, "80 rows"),
    ],
)
def test_corpora(formats, tmp_path, kind, source, rows, speakers, note):
    assert note in write_manifest(kind, formats / "corpora" / source, tmp_path / "m.csv")
    found = read_manifest(tmp_path / "m.csv")
    assert (len(found), len({row.speaker for row in found})) == (rows, speakers)


def test_kaldi_pipes(formats, tmp_path):
    with pytest.raises(InputError, match="38 x a shell command"):
        write_manifest("kaldi", formats / "corpora/kaldi_pipes", tmp_path / "m.csv")
