import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import parselmouth
import pytest
import torch
from parselmouth.praat import call
from praatio import textgrid
from support import evaluate, read_csv, records, run, write_audio, write_records

import accent_torch
from accent_torch.alignment import steps
from accent_torch.alignment.aligner import MISMATCH, Aligner
from accent_torch.alignment.outputs import textgrid_names
from accent_torch.alignment.second_opinion import confirmed
from accent_torch.data.manifest import Row, read_manifest
from accent_torch.errors import Failure
from accent_torch.extraction.resources import Resources
from accent_torch.extraction.workspace import Extracted, Workspace
from accent_torch.formats.alignments import read_intervals
from accent_torch.media.audio import read_audio
from accent_torch.model.checkpoint import read_aligner
from accent_torch.model.classifier import Classifier
from accent_torch.phonetics.lexicon import Lexicon

SPELLING = {"M": "m", "L": "l", "S": "s", "AA": "a", "IY": "i", "UW": "u", "EH": "e"}


def spoken(path):
    return [interval for interval in read_intervals(Path(path)) if interval.label]


@pytest.fixture(scope="module")
def written(corpus, tmp_path_factory):
    """Options for the synthetic corpus as a language of its own: transcripts and a lexicon, but no alignments."""
    folder, rows = tmp_path_factory.mktemp("written"), records(corpus)
    for row in rows:
        letters = "".join(SPELLING[interval.label] for interval in spoken(row["alignment"]))
        row |= {"id": Path(row["path"]).stem, "transcript": " ".join(letters[at : at + 4] for at in range(0, 24, 4))}
    words, phone = {word for row in rows for word in row["transcript"].split()}, {v: k for k, v in SPELLING.items()}
    (folder / "lexicon").write_text("".join(f"{word} {' '.join(map(phone.get, word))}\n" for word in sorted(words)))
    return {
        "data_manifest": write_records(folder / "m.csv", rows, without=["alignment"]),
        "data_store": folder / "store",
        "model_aligner_lexicon": folder / "lexicon",
        "model_aligner_language": "xx",
    }


@pytest.fixture(scope="module")
def aligned(written, tmp_path_factory):
    out = tmp_path_factory.mktemp("aligned")
    assert run("align", out=out, **written) == 0
    return out


def test_align_writes_textgrids_that_praat_opens(corpus, aligned):
    for row, result in zip(records(corpus), read_csv(aligned / "alignments.csv"), strict=True):
        grid = parselmouth.read(str(aligned / result["textgrid"]))
        assert [call(grid, "Get tier name", tier) for tier in (1, 2)] == ["words", "phones"]
        assert call(grid, "Get label of interval", 1, 2) == result["transcript"].split()[0]
        found, truth = spoken(aligned / result["textgrid"]), spoken(row["alignment"])
        assert [interval.label for interval in found] == [interval.label for interval in truth]
        assert np.mean([abs(a.start - b.start) for a, b in zip(found, truth, strict=True)]) < 0.025
        assert float(result["quality"]) > 0.7


def test_a_saved_aligner_with_a_span_an_unknown_word_and_a_wrong_transcript(written, aligned, tmp_path, capsys):
    rows = read_csv(written["data_manifest"])[:4]
    rows[0]["transcript"] = "xqzzy " + rows[0]["transcript"].partition(" ")[2]
    rows[1] |= {"transcript": rows[3]["transcript"]}
    rows[3] |= {"transcript": "[cough] ..."}
    rows[2] |= {"start": "0.2", "id": "../../outside"}
    options = {"ckpt_path": aligned / "aligner.ckpt", "data_manifest": write_records(tmp_path / "m.csv", rows)}
    assert run("align", out=tmp_path / "out", **options) == 0
    assert "xqzzy" in capsys.readouterr().out
    unknown, wrong, span, wordless = read_csv(tmp_path / "out/alignments.csv")
    assert wordless["status"].startswith("transcript does not match")
    assert (unknown["unknown_words"], spoken(tmp_path / "out" / unknown["textgrid"])[0].label) == ("xqzzy", "spn")
    assert (wrong["status"].split(":")[0], wrong["textgrid"]) == ("transcript does not match", "")
    assert spoken(tmp_path / "out/outside.TextGrid")[0].start == pytest.approx(0.4, abs=0.03)

    assert run("align", out=tmp_path / "out", **options) == 0
    edited = tmp_path / "out" / span["textgrid"]
    edited.write_text(edited.read_text().replace('"M"', '"N"'))
    shutil.copytree(tmp_path / "out", tmp_path / "copy", copy_function=shutil.copy)  # which gives new file times
    for folder in ("out", "copy"):
        assert run("align", out=tmp_path / folder, **options) == 1
        assert "edited since" in capsys.readouterr().err
        assert '"N"' in (tmp_path / folder / span["textgrid"]).read_text()


def test_a_word_that_the_lexicon_lacks_gets_its_phones_and_is_listed(corpus, written, aligned, tmp_path):
    row = read_csv(written["data_manifest"])[0]
    words = row["transcript"].split()
    row["transcript"] = " ".join([joined := words[0] + words[1], *words[2:]])
    manifest = write_records(tmp_path / "m.csv", [row])
    assert run("align", data_manifest=manifest, ckpt_path=aligned / "aligner.ckpt", out=tmp_path) == 0
    (result,) = read_csv(tmp_path / "alignments.csv")
    assert result["unknown_words"] == joined
    found, truth = spoken(tmp_path / result["textgrid"]), spoken(records(corpus)[0]["alignment"])
    assert [interval.label for interval in found] == [interval.label for interval in truth]


def test_a_released_aligner_leaves_unknown_words_to_the_garbage_model():
    aligner = read_aligner(Path(__file__).parent / "released/6a5ae0d/phonetic.ckpt")
    assert aligner.dictionary.guesses("washwater")
    assert aligner.pronunciations("washwater") == []


def test_other_languages_are_named_and_a_strong_accent_is_transcribed(real_data, tmp_path):
    foreign = read_manifest(real_data / "elsewhere/other-languages.csv")[-1]
    rows = read_manifest(real_data / "elsewhere/known-accents.csv")
    accented = next(row for row in rows if row.transcript == "THIS IS THE WAY OF LIFE")._replace(transcript="")
    foreign, accented = steps.transcribe(Workspace(tmp_path), Aligner(), [foreign, accented])
    assert str(foreign.failure) == 'other language: the recogniser takes it for "zh", not "en"'
    assert (accented.failure, "this is" in accented.transcript.lower()) == (None, True)


def test_the_recogniser_confirms_only_the_right_transcript(real_data, tmp_path):
    right, other = read_manifest(real_data / "elsewhere/common-voice.csv")[:2]
    refused = Extracted([right._replace(transcript=other.transcript), right], [Failure(MISMATCH)] * 2, None)
    for recogniser, expected in ("openai/whisper-tiny", {1}), (str(tmp_path), set()):  # a folder with no model
        assert (
            confirmed(Workspace(tmp_path / "store", Resources(recogniser=recogniser)), Aligner(), refused) == expected
        )


def test_recognised_or_confirmed_words_are_never_called_a_mismatch(written, aligned, tmp_path, monkeypatch):
    aligner, workspace = read_aligner(aligned / "aligner.ckpt"), Workspace(tmp_path)
    row, other = read_manifest(written["data_manifest"])[:2]
    half = row._replace(transcript=" ".join(row.transcript.split()[:2] + other.transcript.split()[2:]))
    rows = [half, half._replace(recognised=True), row._replace(transcript="", recognised=True)]

    def reasons():
        return [getattr(result, "reason", "ok") for result in steps.align(workspace, aligner, rows).results]

    assert reasons() == [MISMATCH, "ok", "words not found"]
    monkeypatch.setattr(steps, "confirmed", lambda *_: {0})
    assert reasons()[0] == "ok"


def test_ids_stay_inside_the_folder_and_apart():
    names = textgrid_names([Row(name, "") for name in ("/etc/a", "..\\etc\\a", "C:/ETC/a", "..", "etc/A")])
    assert [name.removesuffix(".TextGrid") for name in names] == ["etc/a", "etc/a_2", "C_/ETC/a", "_", "etc/A_3"]


def test_too_little_audio_to_train_on_is_refused(written, tmp_path, capsys):
    few = write_records(tmp_path / "m.csv", read_csv(written["data_manifest"])[:2])
    assert run("align", out=tmp_path, **written | {"data_manifest": few}) == 1
    assert "too little to train an aligner" in capsys.readouterr().err


def test_no_aligner_hears_a_speaker_that_its_folds_score(written, tmp_path, monkeypatch):
    heard, sample = [], steps._training_sample

    def spy(workspace, aligner, rows):
        heard.append({(row.speaker, row.label) for row in rows})
        return sample(workspace, aligner, rows)

    monkeypatch.setattr(steps, "_training_sample", spy)
    monkeypatch.setattr(steps, "MIN_TRAINING_SECONDS", 10)
    used, score = {}, Classifier.score

    def scoring(self, part):
        used[part.rows[0].speaker] = part.rows[0].aligned.split("/")[0]
        return score(self, part)

    monkeypatch.setattr(Classifier, "score", scoring)
    metrics = evaluate(
        tmp_path, config="phonetic", protocol="loso", model_aligner_labels="[synthetic-round]", **written
    )
    assert metrics["uar"] > 0.85
    assert {label for speakers in heard for _, label in speakers} == {"synthetic-round"}
    order = list(dict.fromkeys(used.values()))  # folds meet the aligners in the order in which they were trained
    assert len(order) == len(heard) == 5
    assert all((speaker, "synthetic-round") not in heard[order.index(key)] for speaker, key in used.items())


@pytest.mark.parametrize("given", [True, False])
def test_a_checkpoint_aligns_new_transcripts_by_itself(corpus, written, tmp_path, given):
    spelt = read_csv(written["data_manifest"])
    learnt = write_records(tmp_path / "learnt.csv", (records(corpus) if given else spelt)[:20])
    assert run("fit", config="phonetic", out=tmp_path, **written | {"data_manifest": learnt}) == 0
    assert str(written["model_aligner_lexicon"]) not in str(torch.load(tmp_path / "model.ckpt")["aligner"])
    assert (
        run(
            "test",
            ckpt_path=tmp_path / "model.ckpt",
            data_manifest=write_records(tmp_path / "m.csv", spelt[20:]),
            out=tmp_path,
        )
        == 0
    )
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert (metrics["uar"], metrics["failed"]) == (1, 0)


def test_the_hmm_baseline_predicts_from_audio_alone(corpus, tmp_path):
    rows = records(corpus)
    assert run("fit", config="hmm", data_manifest=write_records(tmp_path / "m.csv", rows[:16]), out=tmp_path) == 0
    noise = write_audio(tmp_path / "noise.wav", np.random.default_rng(0).normal(0, 0.1, 32000))
    *found, last = accent_torch.load(tmp_path / "model.ckpt").predict([*(Row("", r["path"]) for r in rows[16:]), noise])
    assert [prediction.predicted for prediction in found] == [row["label"] for row in rows[16:]]
    assert last.failure.reason == "no speech"


def test_timit_boundaries(real_data, tmp_path):
    assert run("manifest", "timit", real_data / "timit", out=tmp_path / "m.csv") == 0
    assert run("align", data_manifest=tmp_path / "m.csv", out=tmp_path) == 0
    script = Path(__file__).parents[1] / "scripts/boundary_error.py"
    report = subprocess.check_output([sys.executable, script, tmp_path / "m.csv", tmp_path], text=True)
    assert float(report.split()[1]) <= 16
    assert "; 0 of 80 sentences failed" in report


def test_one_long_recording_trains_its_own_aligner(real_data, tmp_path):
    def words(path, offset=0):
        tiers = textgrid.openTextgrid(str(path), includeEmptyIntervals=False).tiers
        return [(w.label, w.start + offset) for w in next(t for t in tiers if "words" in t.name).entries]

    rows, sound, expected = records(real_data / "saa/three-accents.csv")[::45], [], []
    for row in rows:
        expected += words(row["alignment"], sum(map(len, sound)) / 16000)
        sound += read_audio(Path(row["path"]), 16000)
    path = write_audio(tmp_path / "talk.wav", np.concatenate(sound))
    joined = {"id": "talk", "path": path, "transcript": " ".join(row["transcript"] for row in rows)}
    assert run("align", data_manifest=write_records(tmp_path / "m.csv", [joined]), out=tmp_path) == 0
    found = words(tmp_path / "talk.TextGrid")
    assert np.mean([any(w == word and abs(s - start) < 0.1 for w, s in found) for word, start in expected]) > 0.75


@pytest.mark.parametrize("recogniser", ["openai/whisper-tiny", "facebook/wav2vec2-base-960h"])
def test_plain_audio_is_transcribed_and_other_sounds_get_a_reason(real_data, tmp_path, recogniser):
    rows = records(real_data / "saa/three-accents.csv")
    english, arabic = ([row for row in rows if row["label"] == label] for label in ("english", "arabic"))
    manifest = write_records(tmp_path / "m.csv", english[:4] + arabic[:4])
    assert run("fit", config="phonetic", data_manifest=manifest, out=tmp_path) == 0
    time, random = np.arange(64000) / 16000, np.random.default_rng(0)
    tune = np.sin(2 * np.pi * np.repeat(220 * 2 ** (random.integers(12, size=8) / 12), 8000) * time) * np.exp(
        -6 * (time % 0.5)
    )
    sounds = {"silence": 0 * time, "noise": random.normal(0, 0.1, len(time)), "music": tune / 3}
    speech = np.concatenate(list(read_audio(Path(english[-1]["path"]), 16000, 0, 8)))
    files = [write_audio(tmp_path / "talk.mp3", speech, codec="libmp3lame")]
    files += [write_audio(tmp_path / f"{name}.wav", sound) for name, sound in sounds.items()]
    assert (
        run("predict", *files, ckpt_path=tmp_path / "model.ckpt", data_recogniser=recogniser, out=tmp_path / "p.csv")
        == 0
    )
    talk, *others = read_csv(tmp_path / "p.csv")
    assert talk["status"] == "ok"
    assert float(talk["p_english"]) + float(talk["p_arabic"]) == pytest.approx(1)
    options = {"ckpt_path": tmp_path / "model.ckpt", "data_recogniser": recogniser}
    assert run("align", files[0], out=tmp_path, **options) == 0
    heard = Lexicon().words(read_csv(tmp_path / "alignments.csv")[0]["transcript"])
    assert len(set(heard) & set(Lexicon().words(english[-1]["transcript"]))) >= 8
    assert [row["status"].split(":")[0] for row in others] == ["silent audio", "no speech", "no speech"]
