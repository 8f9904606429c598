import json
import re
from functools import partial
from unittest.mock import patch
from xml.etree import ElementTree

import numpy as np
import pytest
from reporting.pages import MARKUP, Page
from support import evaluate, read_csv, records, run, write_audio, write_records

from accent_torch.data.manifest import Row, read_manifest
from accent_torch.data.splits import plan
from accent_torch.evaluation.shortcuts import check_shortcuts, extract_cues, sampled
from accent_torch.extraction.frontend_pass import FrontEndPass
from accent_torch.extraction.workspace import Workspace
from accent_torch.media.audio import read_audio
from accent_torch.media.video import VideoReader
from accent_torch.model.predictions import Prediction


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("store")


def rerecorded(corpus, folder, change):
    """The corpus as sound alone, labelled across its accents. `change` gives the samples for each class."""
    rows = records(corpus)[::2]
    for number, row in enumerate(rows):
        label = number // 2 % 2
        samples = np.concatenate(list(read_audio(corpus.parent / row["path"], 16000)))
        row |= {"label": "ab"[label], "path": write_audio(folder / f"{number}.wav", change(samples, label))}
    return write_records(folder / "m.csv", rows)


def test_a_label_planted_in_the_noise_gives_a_warning(corpus, tmp_path, capsys):
    def hum(samples, label):
        return samples + 0.002 * np.sin(np.arange(len(samples)) * (0.04, 0.3)[label])

    metrics = evaluate(tmp_path, config="phonetic", data_manifest=rerecorded(corpus, tmp_path, hum), folds=3)
    assert [name for name, uar in metrics["shortcuts"].items() if uar == 1] == ["pauses"]
    (warning,) = (warning for warning in metrics["warnings"] if "background noise" in warning)
    assert warning in capsys.readouterr().out
    text = Page(tmp_path / "report.html").text
    assert text.index(warning) < text.index("were scored")


@pytest.mark.parametrize(
    ("cue", "change"),
    [
        ("duration", lambda samples, label: np.concatenate([samples, np.zeros(32000 * label)])),
        ("format", lambda samples, label: np.stack([samples] * (1 + label))),
    ],
)
def test_the_other_shortcuts_are_found(corpus, tmp_path, cue, change):
    rows, folds = plan(read_manifest(rerecorded(corpus, tmp_path, change)), "kfold", 3, seed=0)
    perfect = [Prediction(row, {row.label: 1.0}) for row in rows]
    found = check_shortcuts(extract_cues(Workspace(tmp_path), rows), folds, perfect)
    assert [shortcut.cue for shortcut in found if shortcut.near] == [cue]


def test_a_report_stands_alone_and_text_stays_text(corpus, store, tmp_path):
    rows = [
        row | {"label": MARKUP[number // 2 % 2], "speaker": f"<b>{row['speaker']}", "gender": f"{number // 4 % 2}<i>"}
        for number, row in enumerate(records(corpus))
    ]
    manifest = write_records(tmp_path / "<u>.csv", [*rows, rows[0] | {"path": "<em>gone.wav"}])
    files = tmp_path / "report-files"
    metrics = evaluate(tmp_path, config="phonetic", data_manifest=manifest, data_store=store, folds=3)
    assert (metrics["warnings"], metrics["failed"]) == ([], 1)

    page = Page(tmp_path / "report.html")
    assert all(text in page.text for text in [*MARKUP, "<b>speaker00", "0<i>", "<u>.csv", "<em>gone.wav"])
    assert not {"script", "b", "i", "u", "em", "link"} & {tag for tag, _ in page.tags}
    assert all(own["src"].startswith("data:image/svg+xml;base64,") for tag, own in page.tags if tag == "img")
    assert all((tmp_path / own["href"]).exists() for tag, own in page.tags if tag == "a" and own["href"][0] != "#")
    figures = {path.stem: ElementTree.parse(path) for path in files.glob("*.svg")}
    assert set(figures) == {"confusion", "shortcuts", "amount-of-speech", "phones", "calibration"}
    for name in ("confusion", "amount-of-speech"):
        assert set(MARKUP) <= {node.text for node in figures[name].iter("{http://www.w3.org/2000/svg}text")}
    assert [row["class"] for row in read_csv(files / "classes.csv")] == [MARKUP[0], f"'{MARKUP[1]}", "average"]
    (whole,) = (row for row in read_csv(files / "amount-of-speech.csv") if row["recordings joined"] == "1")
    assert float(whole["UAR"]) == pytest.approx(metrics["uar"])
    assert read_csv(files / "splits.csv")[0]["all"] == "12 / 24"


def test_a_fitted_models_shortcuts_say_what_they_learnt_from(corpus, store, tmp_path):
    rows = [row | {"split": "train" if number < 16 else "test"} for number, row in enumerate(records(corpus))]
    data = {"data_store": store, "out": tmp_path, "data_manifest": write_records(tmp_path / "m.csv", rows)}
    assert run("fit", config="phonetic", **data) == 0
    for without, words in (
        ((), "16 recordings of the train split"),
        (("split",), "cross-validated"),
        (("split", "speaker"), "was not made"),
    ):
        write_records(tmp_path / "m.csv", rows[16:] if without else rows, without)
        assert run("test", ckpt_path=tmp_path / "model.ckpt", **data) == 0
        assert words in Page(tmp_path / "report.html").text


def test_a_check_for_shortcuts_that_can_read_nothing_gives_the_cause(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr("accent_torch.evaluation.shortcuts.read_cues", float)  # raises in the decoder
    evaluate(tmp_path, config="phonetic", data_manifest=corpus, folds=2)
    assert "It could read no recording (unreadable file: TypeError" in Page(tmp_path / "report.html").text


def test_the_visual_paper_reads_each_video_once(corpus, tmp_path, monkeypatch):
    passes, extract = [], FrontEndPass.events

    def spy(self, *arguments):
        passes.append(isinstance(self.frontend.reader(), VideoReader))
        return extract(self, *arguments)

    monkeypatch.setattr(FrontEndPass, "events", spy)
    manifest = write_records(tmp_path / "m.csv", records(corpus)[::2])
    line = ["--data.manifest", manifest, "--out", tmp_path, "--model.head.sizes", "[8,16]", "--model.head.starts", 1]
    assert run("paper", "visual", *line) == 0
    assert sum(passes) == 1
    table = {row["descriptor"]: row for row in read_csv(tmp_path / "report-files/descriptors.csv")}
    assert list(table) == ["PCA", "DCT", "DWT", "LBP", "HOG"]
    assert float(table["DCT"]["UAR"]) == json.loads((tmp_path / "metrics.json").read_text())["uar"]
    assert len(read_csv(tmp_path / "report-files/vocabulary-size.csv")) == 10
    assert [row["all"] for row in read_csv(tmp_path / "report-files/splits.csv")] == [
        "6 / 6",
        "3 / 3",
        "3 / 3",
        "12 / 12",
    ]
    assert re.search(r"have not had MOBIO", Page(tmp_path / "report.html").text)


def test_the_audio_paper_compares_its_systems(corpus, store, tmp_path):
    line = ["--data.manifest", corpus, "--data.store", store, "--out", tmp_path, "--protocol", "kfold", "--folds", 2]
    assert run("paper", "audio", *line) == 0
    systems, sizes = (read_csv(tmp_path / f"report-files/{name}.csv") for name in ("systems", "feature-set-size"))
    assert [row["system"] for row in systems] == ["LDA without F0"] * 3 + ["LDA with F0", "HMM baseline"]
    assert [row["training speakers"] for row in systems] == ["2", "5", "6", "6", "6"]
    uar = json.loads((tmp_path / "metrics.json").read_text())["uar"]
    assert float(systems[3]["average (UAR)"]) == float(sizes[2]["UAR"]) == uar
    features = [float(row["mean features for a phone"]) for row in sizes]
    assert features == sorted(features) and features[0] < features[-1]


def test_a_large_corpus_is_checked_on_a_sample_of_every_class_and_speaker(corpus, tmp_path):
    rows = [Row(f"{n}", "", speaker=f"s{min(n, 9)}", label="common", split="train") for n in range(100)]
    rows += [Row(f"r{n}", "", speaker="r", label="rare", split=("train", "test")[n > 2]) for n in range(8)]
    chosen = [rows[at] for at in sampled(rows, 0, most=13)]
    assert [row.speaker for row in chosen] == [*(f"s{n}" for n in range(10)), *"r" * 8]

    rows, folds = plan(read_manifest(rerecorded(corpus, tmp_path, lambda x, n: np.stack([x] * (1 + n)))), "kfold", 3, 0)
    with patch("accent_torch.evaluation.shortcuts.sampled", partial(sampled, most=len(rows) - 2)):
        found = check_shortcuts(
            extract_cues(Workspace(tmp_path), rows), folds, [Prediction(r, {r.label: 1.0}) for r in rows]
        )
    assert [(own.cue, own.recordings, own.uar.value) for own in found if own.near] == [("format", len(rows) - 2, 1)]
