import os
import shutil

import numpy as np
import parselmouth
import pytest
from parselmouth.praat import call
from reporting.pages import MARKUP, Page
from support import read_csv, records, run, write_records

from accent_torch.formats.alignments import Interval, read_intervals
from accent_torch.formats.textgrids import write_textgrid

LIPS = {"model.lips_frontend": "MouthFeatures", "model.lips_head": "VisualWords", "model.lips_head.sizes": "[8]"}


def fit(corpus, folder, **options):
    rows = [row | {"label": MARKUP[number % 2]} for number, row in enumerate(records(corpus)[:16:2])]
    assert run("fit", data_manifest=write_records(folder / "m.csv", rows), out=folder, **options) == 0
    return folder / "model.ckpt"


@pytest.fixture(scope="module")
def fused(corpus, tmp_path_factory):
    return fit(corpus, tmp_path_factory.mktemp("fused"), config="phonetic", **LIPS)


def praat_tiers(path):
    grid = parselmouth.read(str(path))
    return {
        call(grid, "Get tier name", tier): [
            label
            for number in range(call(grid, "Get number of intervals", tier))
            if (label := call(grid, "Get label of interval", tier, number + 1))
        ]
        for tier in range(1, call(grid, "Get number of tiers") + 1)
    }


def test_sound_and_lips_are_explained(corpus, fused, tmp_path, capsys):
    source, video = records(corpus)[-1], tmp_path / "<u>talk.mp4"
    shutil.copy(source["path"], video)
    frames = read_csv(source["landmarks"])
    frames[30:40] = [dict.fromkeys(frame, 0) | {"frame": frame["frame"]} for frame in frames[30:40]]
    write_records(video.with_suffix(".landmarks.csv"), frames)
    phones = [one for one in read_intervals(corpus.parent / source["alignment"]) if one.label]
    words = [
        Interval(a.start, b.end, f'<i>"{a.label}{b.label}') for a, b in zip(phones[::2], phones[1::2], strict=True)
    ]
    write_textgrid(given := video.with_suffix(".TextGrid"), {"words": words, "phones": phones}, phones[-1].end)
    given.write_text(given.read_text().replace(f"xmin = {phones[1].start} ", f"xmin = {phones[1].start - 0.005} "))
    before = given.read_bytes()
    assert run("explain", video, ckpt_path=fused, out=tmp_path) == 0
    assert given.read_bytes() == before

    page, files = Page(tmp_path / "_u_talk.explanation.html"), tmp_path / "_u_talk.explanation-files"
    assert all(text in page.text for text in (f'The model says "{MARKUP[1]}"', "<u>talk", words[0].label))
    assert [tag for tag, _ in page.tags if tag in ("i", "u", "script")] == ["script"]
    sound = [float(row["from the sound alone"]) for row in read_csv(files / "probabilities.csv")]
    assert float(read_csv(files / "running-probabilities.csv")[-1][f"p_{MARKUP[1]}"]) == pytest.approx(sound[0])
    for name in ("words", "tokens", "phones"):
        total = sum(float(row["weight"]) for row in read_csv(files / f"{name}.csv"))
        assert total == pytest.approx(np.log(sound[0] / sound[1]), rel=1e-3)
    tiers = praat_tiers(grid := tmp_path / "_u_talk.explanation.TextGrid")
    assert tiers["words"] == [word.label for word in words]
    assert len(tiers["phone evidence"]) == len(tiers["running decision"]) == 24
    assert tiers["running decision"][-1].startswith(MARKUP[1])

    stages = (files / "stages.svg").read_text(encoding="utf-8")
    assert all(f">({letter}) " in stages for letter in "abcdef")
    lost = [float(row["seconds"]) for row in read_csv(files / "mouth-movement.csv") if row["usable"] == "False"]
    assert lost and 30 / 25 <= min(lost) <= max(lost) < 40 / 25
    assert f"{len(lost)} of " in page.text and "no usable" in (files / "mouth-strip.svg").read_text(encoding="utf-8")

    os.utime(grid, (0, grid.stat().st_mtime + 60))
    assert run("explain", video, ckpt_path=fused, out=tmp_path) == 1
    assert "has been edited since" in capsys.readouterr().err


def test_a_fused_model_is_reported_stream_by_stream(fused, tmp_path):
    assert run("test", ckpt_path=fused, data_manifest=fused.with_name("m.csv"), out=tmp_path, shortcuts=False) == 0
    found = [(row["from"], row["recordings"]) for row in read_csv(tmp_path / "report-files/streams.csv")]
    assert found == [("sound alone", "8"), ("lips alone", "8"), ("both", "8")]


def test_any_head_gets_running_probabilities_and_a_bad_file_its_reason(corpus, tmp_path, capsys):
    model, (row,) = fit(corpus, tmp_path, config="hmm"), records(corpus)[-1:]
    assert run("explain", row["path"], tmp_path / "gone.wav", ckpt_path=model, out=tmp_path) == 0
    assert "1 x missing file" in capsys.readouterr().out
    assert "could not be classified: missing file" in Page(tmp_path / "gone.explanation.html").text
    assert "cannot say which phones" in Page(tmp_path / "speaker11-1.explanation.html").text
    (decisions,) = praat_tiers(tmp_path / "speaker11-1.explanation.TextGrid").values()
    assert len(decisions) > 4 and decisions[-1].startswith(MARKUP[1])
