import numpy as np
import pytest
from support import write_audio

from accent_torch.data.manifest import Row, in_reading_order
from accent_torch.formats import alignments
from accent_torch.media import open_files
from accent_torch.media.audio import AudioSpan
from accent_torch.media.open_files import keeping_open
from accent_torch.media.prefetch import dealt

# They overlap, go back, run past the end, lie beyond it, and go on after that.
SPANS = [(0, 1), (5.5, 6.7), (6.21, 7), (12.003, 13), (8, 8.5), (14.5, None), (99, 100), (9, 10)]


def noise(seed=0):
    return np.random.default_rng(seed).normal(0, 0.1, 16 * 22050)


def cut(path, start, end):
    return AudioSpan(Row("", str(path), start=start, end=end), 8000).cut(0, 10**6)


@pytest.mark.parametrize(
    ("name", "codec", "openings"),
    [("a.wav", "pcm_s16le", 1), ("a.flac", "flac", 1), ("a.mp3", "libmp3lame", 1), ("a.m4a", "aac", len(SPANS))],
)
def test_a_file_that_is_kept_open_gives_the_samples_of_one_opened_anew(tmp_path, monkeypatch, name, codec, openings):
    path = write_audio(tmp_path / name, noise(), 22050, codec)
    spans = [span for span in SPANS if span[0] < 16 or codec != "flac"]  # which refuses such a seek
    expected, opened, open_container = [cut(path, *span) for span in spans], [], open_files.open_container
    monkeypatch.setattr(open_files, "open_container", lambda path: opened.append(path) or open_container(path))
    with keeping_open():
        for span, samples in zip(spans, expected, strict=True):
            np.testing.assert_array_equal(cut(path, *span), samples)
    assert len(opened) == openings


def test_a_file_that_is_replaced_is_opened_again(tmp_path):
    path, other = (write_audio(tmp_path / f"{seed}.wav", noise(seed)[seed:], 22050) for seed in (0, 1))
    expected = cut(other, 8, 9)
    with keeping_open():
        cut(path, 6, 7)
        other.replace(path)
        np.testing.assert_array_equal(cut(path, 8, 9), expected)


def test_a_long_textgrid_is_looked_through_once(tmp_path, monkeypatch):
    (path := tmp_path / "a.TextGrid").write_text('"IntervalTier" "phones"')
    read, read_text = [], alignments.read_text
    monkeypatch.setattr(alignments, "read_text", lambda path: read.append(path) or read_text(path))
    assert alignments.has_one_choice(path) and alignments.has_one_choice(path) and len(read) == 1
    path.write_text('"IntervalTier" "a - phones" "IntervalTier" "b - phones"')
    assert not alignments.has_one_choice(path)


def test_the_spans_of_a_file_are_read_in_order_and_by_few_decoders():
    rows = [Row("", path, start=start) for path, start in zip("bababc", (9, 5, 1, 2, 4, 0), strict=True)]
    assert (order := in_reading_order(rows, range(6))) == [2, 4, 0, 3, 1, 5]
    assert dealt(order, 2, lambda at: rows[at].path) == [[2, 4, 0], [3, 1, 5]]
    assert dealt(range(5), 2, lambda at: "one file") == [[0, 1, 2], [3, 4]]
    assert dealt(range(5), 2, lambda at: at) == [[0, 2, 4], [1, 3]]
    assert dealt(range(1), 2, lambda at: at) == [[0]]
