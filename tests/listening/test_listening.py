"""Every listener here is simulated."""

import json
import shutil
import wave
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
import sklearn.metrics
import torch
from playwright.sync_api import sync_playwright
from support import evaluate, read_csv, records, run, write_records

from accent_torch.errors import InputError
from accent_torch.listening.analysis import alpha, compare, effects, kappa
from accent_torch.listening.answers import Answer, Segment, _listener, read_answers, write_key
from accent_torch.media.audio import read_audio

LABELS = ["</script><b>rönd", '=1+1, "wide"']
STEADY_STORAGE = ["--allow-file-access-from-files"]  # without it, some loads of a local page see an empty storage
FAST = 'addEventListener("play", (event) => { event.target.playbackRate = 16; }, true)'
CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)


@pytest.fixture(scope="module")
def built(corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("listening")
    rows = [row | {"label": LABELS[number // 2 % 2]} for number, row in enumerate(records(corpus))]
    write_records(folder / "m.csv", [*rows, rows[0] | {"path": "gone.wav"}])
    assert run("listen", data_manifest=folder / "m.csv", out=folder / "test", segments=12, seconds=3) == 0
    return folder


def test_the_test_is_balanced_and_blind(built, corpus):
    key = read_csv(built / "test-key.csv")
    assert list(Counter(row["label"] for row in key).values()) == [6, 6]
    assert len({row["speaker"] for row in key}) == 12
    lengths = Counter((row["label"], int(np.ceil(float(row["end"]) - float(row["start"]) - 0.01))) for row in key)
    assert sorted(length for _, length in lengths) == [1, 1, 2, 2, 3, 3] and set(lengths.values()) == {2}
    files = {str(path.relative_to(built / "test")) for path in (built / "test").rglob("*.*")}
    assert files == {"index.html", *(f"audio/{row['segment']}.wav" for row in key)}
    assert "speaker" not in (built / "test/index.html").read_text(encoding="utf-8")
    assert sum(a["label"] != b["label"] for a, b in pairwise(sorted(key, key=lambda row: row["segment"]))) > 1
    for row in key[:3]:
        path = built / f"test/audio/{row['segment']}.wav"
        with wave.open(str(path)) as file:
            samples = np.frombuffer(file.readframes(-1), np.int16)
        assert path.stat().st_size == 44 + samples.nbytes  # no room for metadata
        source = read_audio(corpus.parent / f"{row['recording']}.mp4", 16000, float(row["start"]), float(row["end"]))
        assert np.corrcoef(samples, np.concatenate(list(source)))[0, 1] > 0.99


def test_nothing_is_overwritten_and_a_small_corpus_stays_even(built, tmp_path, capsys):
    assert run("listen", data_manifest=built / "m.csv", out=built / "test") == 1
    assert "under way" in capsys.readouterr().err
    manifest = write_records(tmp_path / "m.csv", [*read_csv(built / "m.csv")[:6], read_csv(built / "m.csv")[-1]])
    assert run("listen", data_manifest=manifest, out=tmp_path / "test") == 0
    assert "2 of each class. That is fewer than 144" in capsys.readouterr().out


@pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")
def test_a_browser_takes_the_test_by_keyboard_and_the_answers_reach_the_report(built, tmp_path):
    truth = {row["segment"]: 1 + row["label"].startswith("'=") for row in read_csv(built / "test-key.csv")}
    orders, errors = [], []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=CHROMIUM, args=STEADY_STORAGE).new_page(offline=True)
        page.on("pageerror", lambda error: errors.append(error))
        page.add_init_script(FAST)
        page.goto((built / "test/index.html").as_uri())
        for name, mistakes in (("simulated <i>1", 0), ("=simulated 2", 6)):
            page.keyboard.type(name)
            page.keyboard.press("Tab")
            page.keyboard.type("none\n")
            assert all(label in page.inner_text("fieldset") for label in LABELS)
            orders.append([])
            for position in range(12):
                if position == 5:
                    page.reload()
                    page.keyboard.press("p")
                assert page.inner_text("#count") == f"{name}: {position + 1} of 12"
                page.wait_for_function("heard")
                orders[-1].append(page.get_attribute("audio", "src").removeprefix("audio/").removesuffix(".wav"))
                right = truth[orders[-1][-1]]
                page.keyboard.type(f"{3 - right if position >= 12 - mistakes else right}4\n")
            with page.expect_download() as download:
                page.keyboard.press("Enter")
            download.value.save_as(tmp_path / "answers" / download.value.suggested_filename)
            page.keyboard.press("Tab")
            page.keyboard.press("Enter")
    assert not errors
    assert orders[0] != orders[1] and sorted(orders[0]) == sorted(orders[1]) == sorted(truth)

    options = {"listening_key": built / "test-key.csv", "answers": tmp_path / "answers", "shortcuts": False}
    metrics = evaluate(tmp_path, config="phonetic", data_manifest=built / "m.csv", folds=3, **options)
    assert metrics["listening"]["listeners"] == pytest.approx(0.75)
    assert metrics["listening"]["model"] > 0.8
    assert [float(row["right"]) for row in read_csv(tmp_path / "report-files/time-into-test.csv")] == [1, 1, 0.5, 0.5]
    assert {row["listener"] for row in read_csv(tmp_path / "report-files/listeners.csv")} == {
        "simulated <i>1",
        "'=simulated 2",
    }
    assert "This is not a human result" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_the_model_is_scored_on_the_segments_that_listeners_heard(built, tmp_path):
    key, rows = read_csv(built / "test-key.csv"), {row["path"]: row for row in read_csv(built / "m.csv")}
    same = {"listener": "simulated", "position": 1, "strength": 1}
    answers = write_records(tmp_path / "a.csv", [same | {"segment": k["segment"], "accent": k["label"]} for k in key])
    spans = [rows[f"{k['recording']}.mp4"] | {"start": k["start"], "end": k["end"]} for k in key]
    data = {"data_store": tmp_path / "store", "out": tmp_path}
    # With the labels of some speakers swapped, the model makes mistakes to compare.
    mixed = [row | {"label": LABELS[number // 2 % 3 % 2]} for number, row in enumerate(rows.values())]
    assert run("fit", config="phonetic-paper", data_manifest=write_records(tmp_path / "mixed.csv", mixed), **data) == 0
    forgetful = torch.load(tmp_path / "model.ckpt")  # so that it may be scored on its own recordings
    forgetful["state_dict"]["learnt"] = torch.empty(0)
    torch.save(forgetful, tmp_path / "model.ckpt")
    data |= {"ckpt_path": tmp_path / "model.ckpt", "shortcuts": False}
    assert run("test", data_manifest=write_records(tmp_path / "spans.csv", spans), **data) == 0
    expected = json.loads((tmp_path / "metrics.json").read_text())["uar"]
    data |= {"listening_key": built / "test-key.csv", "answers": answers}
    assert run("test", data_manifest=built / "m.csv", **data) == 0
    assert json.loads((tmp_path / "metrics.json").read_text())["listening"]["model"] == pytest.approx(expected)
    write_records(answers, [row | {"position": n + 1} for n, row in enumerate(read_csv(answers)[:3])])
    assert run("test", data_manifest=built / "m.csv", **data) == 0
    assert [row["time into test"] for row in read_csv(tmp_path / "report-files/time-into-test.csv")] == [
        "first quarter"
    ]
    assert {row["segment"] for row in read_csv(tmp_path / "report-files/left-out-segments.csv")} >= {
        k["segment"] for k in key[3:]
    }
    assert run("test", data_manifest=tmp_path / "mixed.csv", **data) == 1


@pytest.fixture
def key(tmp_path):
    write_key(tmp_path / "key.csv", [Segment("sa", "r", "p", "01", 0, 1), Segment("sb", "r", "q", "true", 1, 2)])
    (tmp_path / "1.csv").write_text("listener,segment,position,accent,strength\nSimulated,sa,1,01,2\n")
    return tmp_path / "key.csv"


def test_answers_survive_a_spreadsheet_and_a_second_save(key):
    text = "sep=;\r\nListener;Segment;Position;Accent;Strength;\r\n"
    text += "simulated;sa;1;1;2,0;\r\nsimulated;sb;2;TRUE;5;\r\n;;;;;\r\n"
    (key.parent / "2.CSV").write_bytes(text.encode("utf-16"))
    found = [(a.listener, a.segment.id, a.accent, a.strength) for a in read_answers(key.parent, key)]
    assert found == [("Simulated", "sa", "01", 2), ("Simulated", "sb", "true", 5)]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("simulated,sa,1,true,2", "answered this segment differently in .*1.csv, line 2"),
        ("simulated,sx,1,01,2", "another test"),
        ("simulated,sb,1,welsh,2", "not one of the test's"),
        ("simulated,sb,1,01,7", "from 1 to 5"),
        ("simulated,sb,1,,2", '"accent" cell is empty'),
    ],
)
def test_bad_answers_get_one_message(key, row, message):
    (key.parent / "2.csv").write_text(f"listener,segment,position,accent,strength\n{row}\n")
    with pytest.raises(InputError, match=f"2.csv, line 2: .*{message}"):
        read_answers(key.parent, key)


def test_agreement_on_paper_and_against_scikit_learn():
    # Observed disagreement is 2 of 6 values. Expected is 18 unlike ordered pairs of 30.
    assert alpha(["aa", "ab", "bb", "a"], lambda a, b: a != b) == pytest.approx(1 - (2 / 6) / (18 / 30))
    # Observed is 2 of 4 values. The squared differences of the 12 ordered pairs of 1, 2, 4, 4 come to 54.
    assert alpha([[1, 2], [4, 4]], lambda a, b: (a - b) ** 2) == pytest.approx(1 - (2 / 4) / (54 / 12))
    first, second = np.random.default_rng(0).choice(list("abc"), (2, 50))
    assert kappa(list(zip(first, second, strict=True))) == pytest.approx(
        sklearn.metrics.cohen_kappa_score(first, second)
    )


def test_a_planted_effect_of_length_is_found_and_no_other():
    random, answers = np.random.default_rng(0), []
    segments = [Segment(f"s{n}", "", f"p{n % 40}", "ab"[n % 2], 0, 2 + 2 * (n % 3)) for n in range(120)]
    for listener in range(12):
        for position, segment in enumerate(segments[index] for index in random.permutation(120)):
            said = segment.label if random.random() < 0.5 + segment.seconds / 15 else "ba"[segment.label == "b"]
            answers.append(Answer(f"simulated {listener}", "xy"[listener % 2], segment, position + 1, said, 3))
    leads = {name: levels[-1][3] for name, levels in effects(answers, []).items()}
    assert [name for name, lead in leads.items() if not lead.low < 0 < lead.high] == ["segment-length"]
    assert leads["segment-length"].value == pytest.approx(4 / 15, abs=0.06)
    assert compare(answers, []).judges[0].uar.value == pytest.approx(np.mean([a.right for a in answers]))


@pytest.fixture(params=[(1100, 800), (360, 560)], ids=["desktop", "phone"])
def page(request):
    if CHROMIUM is None:
        pytest.skip("no Chromium on the path")
    errors = []
    with sync_playwright() as playwright:
        size = dict(zip(("width", "height"), request.param, strict=True))
        page = playwright.chromium.launch(executable_path=CHROMIUM, args=STEADY_STORAGE).new_page(
            offline=True, viewport=size
        )
        page.set_default_timeout(10_000)
        page.on("pageerror", lambda error: errors.append(error))
        yield page
    assert not errors


def start(page, name):
    page.fill("[name=listener]", name)
    page.fill("[name=language]", "none")
    page.click("#welcome button")


def answer(page):
    page.check("[name=accent][value='1']")
    page.check("[name=strength][value='3']")
    page.click("#next")


@pytest.mark.parametrize(("first", "again"), [("Anna Straße", " anna  STRASSE"), ("007", "7")])
def test_anyone_can_start_or_resume_and_names_have_one_rule(built, page, first, again):
    page.add_init_script(FAST)
    page.goto((built / "test/index.html").as_uri())
    start(page, first)
    page.wait_for_function("heard")
    answer(page)
    page.reload()
    for name, button, count in (
        (again, "#rename", None),
        ("Ben", None, "Ben: 1 of 12"),
        (again, "#resume", f"{first}: 2 of 12"),
    ):
        if page.is_visible("#trial"):
            page.click("#trial .another")
        start(page, name)
        if button:
            assert f'1 answers here as "{first}"' in page.inner_text("#question")
            page.click(button)
        assert page.inner_text("#count") == count if count else page.is_visible("#welcome")
    assert _listener(first) == _listener(again) != _listener("Ben")


def test_a_reload_that_finds_the_storage_empty_loses_nothing(built, page):
    page.add_init_script(FAST)
    page.goto((built / "test/index.html").as_uri())
    start(page, "simulated")
    page.wait_for_function("heard")
    answer(page)
    page.evaluate("localStorage.clear()")
    page.reload()
    assert page.inner_text("#count") == "simulated: 2 of 12"
    assert page.evaluate("recall(entryOf('simulated')).answers.length") == 1


def test_a_clip_is_heard_first_and_the_message_is_in_view(built, page):
    page.goto((built / "test/index.html").as_uri())
    page.evaluate("HTMLMediaElement.prototype.play = () => Promise.reject(); 0")  # as on a phone after a reload
    start(page, "simulated")
    answer(page)
    box = page.locator("#problem").bounding_box()
    assert page.inner_text("#problem").startswith("Listen first")
    assert 0 <= box["y"] <= box["y"] + box["height"] <= page.viewport_size["height"] + 1
    page.reload()
    page.evaluate("audio.defaultPlaybackRate = audio.playbackRate = 0.1")
    page.click("#play")
    page.wait_for_function("plays > 0")
    answer(page)
    assert (page.inner_text("#count"), page.inner_text("#problem")) == (
        "simulated: 1 of 12",
        "Listen to the end first.",
    )


def test_a_key_goes_to_the_open_question_and_a_missing_sound_can_be_skipped(built, page, tmp_path):
    folder = shutil.copytree(built / "test", tmp_path / "test")
    page.add_init_script(FAST)
    page.goto((folder / "index.html").as_uri())
    start(page, "simulated")
    (folder / "audio" / f"{page.evaluate('sitting.order[1]')}.wav").unlink()
    page.wait_for_function("heard")
    page.check("[name=accent][value='2']")
    page.keyboard.type("1\n")
    page.click("#skip")
    assert page.inner_text("#count") == "simulated: 3 of 12"
    with page.expect_download() as download:
        page.click("#trial .save")
    (found,) = read_answers(download.value.path(), built / "test-key.csv")
    assert (found.accent, found.strength) == (LABELS[1], 1)


def test_a_reports_charts_can_be_read_and_the_page_fits(built, page, tmp_path):
    evaluate(tmp_path, config="phonetic", data_manifest=built / "m.csv", folds=2, shortcuts=False)
    page.goto((tmp_path / "report.html").as_uri())
    assert min(page.eval_on_selector_all("img", "all => all.map(one => one.width / one.naturalWidth)")) > 0.65
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
