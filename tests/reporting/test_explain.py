import shutil
from urllib.parse import unquote, urlsplit

import numpy as np
import parselmouth
import pytest
from parselmouth.praat import call
from reporting.pages import MARKUP, Page
from support import read_csv, records, run, write_records

import accent_torch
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

    grid.write_bytes(grid.read_bytes() + b"\n")
    assert run("explain", video, ckpt_path=fused, out=tmp_path) == 1
    assert "has been edited since" in capsys.readouterr().err


def test_a_fused_model_is_reported_stream_by_stream(corpus, fused, tmp_path):
    rows = [row | {"label": MARKUP[number // 2 % 2]} for number, row in enumerate(records(corpus)[16:])]
    assert (
        run(
            "test",
            ckpt_path=fused,
            data_manifest=write_records(tmp_path / "m.csv", rows),
            out=tmp_path,
            shortcuts=False,
        )
        == 0
    )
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


def test_two_recordings_of_one_name_keep_their_own_pages(corpus, fused, tmp_path):
    for folder, row in zip("aba", [records(corpus)[at] for at in (-1, -3, -1)], strict=True):
        (video := tmp_path / folder / "take #1.mp4").parent.mkdir(exist_ok=True)
        for column, suffix in (("path", ".mp4"), ("alignment", ".TextGrid"), ("landmarks", ".landmarks.csv")):
            shutil.copy(row[column], video.with_suffix(suffix))
        assert run("explain", video, ckpt_path=fused, out=tmp_path / "out") == 0
    first, second = (Page(file) for file in sorted((tmp_path / "out").glob("*.html")))
    assert (str(tmp_path / "a/take #1.mp4") in first.text, str(tmp_path / "b/take #1.mp4") in second.text) == (
        True,
        True,
    )
    links = [urlsplit(given["href"]) for tag, given in first.tags if tag == "a"]
    assert links and all((tmp_path / "out" / unquote(link.path)).is_file() for link in links)


def test_too_short_a_clip_of_a_clear_face_gets_its_real_cause(corpus, tmp_path):
    model = fit(corpus, tmp_path, config="visual-paper", model_head_sizes="[8]")
    short = write_records(tmp_path / "short.csv", [records(corpus)[-1] | {"id": "short", "start": 1, "end": 1.2}])
    assert run("explain", ckpt_path=model, data_manifest=short, out=tmp_path, data_store=tmp_path / "store") == 1
    assert "too few frames: 3 at 15 a second" in Page(tmp_path / "short.explanation.html").text
    assert {row["usable"] for row in read_csv(tmp_path / "short.explanation-files/mouth-strip.csv")} == {"True"}
    assert not len(accent_torch.open_store(tmp_path / "store"))


def test_recognised_words_are_marked_as_such(real_data, tmp_path):
    rows = records(real_data / "saa/three-accents.csv")[::8]
    assert run("fit", config="phonetic", data_manifest=write_records(tmp_path / "m.csv", rows), out=tmp_path) == 0
    bare = write_records(tmp_path / "bare.csv", [{"id": "talk", "path": rows[0]["path"], "end": 6}])
    options = {"ckpt_path": tmp_path / "model.ckpt", "data_manifest": bare, "out": tmp_path}
    for given, marked in (
        ({"data_recogniser": "openai/whisper-tiny"}, True),
        ({"transcript": "Please call Stella. Ask her to bring these things"}, False),
    ):
        assert run("explain", **options, **given) == 0
        assert ("recognised automatically" in Page(tmp_path / "talk.explanation.html").text) == marked
