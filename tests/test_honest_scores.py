"""No score passes for more than it is."""

import json
import re
from itertools import pairwise
from pathlib import Path

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import (
    evaluate,
    predicted,
    read_csv,
    read_pictures,
    records,
    run,
    sound_of,
    write_audio,
    write_records,
    write_video,
)

from accent_torch.cli.main import main
from accent_torch.data.check import check_corpus
from accent_torch.data.fingerprints import Peaks, packed, same_content, unpacked
from accent_torch.data.manifest import Row, read_manifest
from accent_torch.errors import ItemError
from accent_torch.evaluation.metrics import measure
from accent_torch.formats.alignments import Interval, read_intervals
from accent_torch.formats.textgrids import write_textgrid
from accent_torch.media.audio import read_audio
from accent_torch.media.survey import survey
from accent_torch.model.predictions import Prediction


def copied(row, path, cut=slice(None), codec="pcm_s16le"):
    """Its sound in another file, with the part of its alignment that goes with it."""
    start, sound = (cut.start or 0) / 16000, sound_of(row)[cut]
    inside = [
        Interval(a - start, b - start, p)
        for a, b, p in read_intervals(Path(row["alignment"]))
        if start <= a and b <= start + len(sound) / 16000
    ]
    write_textgrid(path.with_suffix(".TextGrid"), {"phones": inside}, len(sound) / 16000)
    return row | {
        "path": write_audio(path, sound / 2, codec=codec),
        "alignment": path.with_suffix(".TextGrid"),
        "landmarks": "",
    }


def retagged(row, path):
    with av.open(row["path"]) as source, av.open(str(path), "w") as target:
        target.metadata["title"] = "another"
        streams = {stream: target.add_stream_from_template(stream) for stream in source.streams}
        for packet in (packet for packet in source.demux() if packet.size):
            packet.stream = streams[packet.stream]
            target.mux(packet)
    return row | {"path": path}


@pytest.mark.parametrize("speaker", [lambda name: "new " + name, str.upper, lambda name: ""])
def test_test_refuses_training_recordings_whatever_they_are_called(corpus, phonetic_model, tmp_path, capsys, speaker):
    rows = [
        retagged(row, tmp_path / f"{n}.mp4") | {"speaker": speaker(row["speaker"])}
        for n, row in enumerate(records(corpus)[:3])
    ]
    assert (
        run("test", ckpt_path=phonetic_model, data_manifest=write_records(tmp_path / "m.csv", rows), out=tmp_path) == 1
    )
    assert re.search("line 2: the model was fitted or tuned on this recording.*2 more", capsys.readouterr().err)
    assert not (tmp_path / "metrics.json").exists()


def test_a_lip_model_knows_its_pictures_and_only_validate_takes_the_validation_split(corpus, tmp_path, capsys):
    rows = [row | {"split": "dev" if n >= 6 else "train"} for n, row in enumerate(records(corpus)[:16:2])]
    data = {"data_manifest": write_records(tmp_path / "m.csv", rows), "data_store": tmp_path / "store"}
    assert run("fit", config="visual-paper", model_head_sizes="[8]", out=tmp_path, **data) == 0
    assert run("validate", ckpt_path=tmp_path / "model.ckpt", **data) == 0
    for row in (rows[0] | {"start": 1.01, "end": 2.5}, rows[-1]):
        write_records(data["data_manifest"], [retagged(row, tmp_path / "a.mp4")], ["split", "speaker"])
        assert run("test", ckpt_path=tmp_path / "model.ckpt", **data) == 1
        assert "fitted or tuned on this recording" in capsys.readouterr().err


@pytest.mark.parametrize(
    "again",
    [
        lambda row, folder: retagged(row, folder / "a.mp4"),
        lambda row, folder: row | {"end": 999},
        lambda row, folder: row | {"start": 0.5},
        lambda row, folder: copied(row, folder / "a.flac", slice(4000, None), "flac"),
    ],
    ids=["another tag", "a late end", "an overlapping span", "a quieter cut in another format"],
)
def test_one_recording_under_two_speakers_is_refused(corpus, store, tmp_path, capsys, again):
    rows = records(corpus)
    manifest = write_records(tmp_path / "m.csv", [*rows, again(rows[0], tmp_path) | {"speaker": "speaker02"}])
    assert run("evaluate", config="phonetic", data_manifest=manifest, data_store=store, out=tmp_path) == 1
    assert "line 26: the same recording as line 2" in capsys.readouterr().err
    assert run("check", manifest) == 1
    assert re.search("line 26: .* is a duplicate of .*line 2", capsys.readouterr().out)


def test_neighbouring_spans_and_the_two_tiers_of_a_conversation_are_not_the_same(corpus, tmp_path, capsys):
    rows = records(corpus)
    phones = [one for one in read_intervals(Path(rows[0]["alignment"])) if one.label]
    tiers = {"speaker00 - phones": phones[:12], "speaker02 - phones": phones[12:]}
    write_textgrid(grid := tmp_path / "both.TextGrid", tiers, phones[-1].end)
    rows[:2] = [rows[0] | {"alignment": grid, "speaker": name} for name in ("speaker00", "speaker02")] + [
        rows[1] | span for span in ({"end": 1.9}, {"start": 1.8, "speaker": "speaker02"})
    ]
    manifest = write_records(tmp_path / "m.csv", rows)
    assert (run("check", manifest), run("fit", config="phonetic", data_manifest=manifest, out=tmp_path)) == (0, 0)


def noise_fingerprint(samples, block=1 << 30):
    peaks = Peaks(8000)
    for first in range(0, len(samples), block):
        peaks.add(samples[first : first + block])
    return peaks.fingerprint()


@given(st.integers(0, 9999), st.integers(0, 39_999), st.integers(100, 9999))
def test_a_cut_is_found_and_a_shared_jingle_or_tone_is_not(seed, first, block):
    whole, other, jingle = np.random.default_rng(seed).normal(size=(3, 160_000)).astype("f4")
    tone = np.tile(jingle[:1000], 160)
    sounds = [
        whole,
        np.r_[jingle[:20_000], other],
        whole[first : first + 48_000] / 3,
        np.r_[jingle[:20_000], -whole[::-1]],
        np.r_[tone, other[::-1]],
        np.r_[tone, jingle[::-1]],
    ]
    assert same_content([noise_fingerprint(sound, block) for sound in sounds]) == [(2, 0)]
    assert [list(own) for own in unpacked(packed([noise_fingerprint(whole, block)]))] == [
        list(noise_fingerprint(whole))
    ]


def test_failures_of_every_split_are_counted_and_listed(corpus, store, tmp_path, capsys):
    rows = [row | {"split": "train" if n < 16 else "test"} for n, row in enumerate(records(corpus))]
    rows[:2] = [row | {"path": f"gone{n}.wav"} for n, row in enumerate(rows[:2])]
    metrics = evaluate(
        tmp_path, config="phonetic", data_manifest=write_records(tmp_path / "m.csv", rows), data_store=store
    )
    assert (metrics["failed"], metrics["failures"], list(metrics["failed_rows"])) == (
        2,
        {"missing file": 2},
        ["gone0", "gone1"],
    )
    assert "Fitted and tuned on 14 of 16 recordings; 2 failed" in capsys.readouterr().out
    assert [(row["id"], row["split"]) for row in read_csv(tmp_path / "report-files/failures.csv")] == [
        ("gone0", "train"),
        ("gone1", "train"),
    ]
    assert read_csv(tmp_path / "report-files/splits.csv")[0]["synthetic-round"] == "3 / 6"
    assert "The recipe is phonetic. " in (tmp_path / "report.html").read_text()


def test_no_headline_hides_a_missing_class(unseen, phonetic_model, tmp_path, capsys):
    def scores(rows):
        assert (
            run("test", ckpt_path=phonetic_model, data_manifest=write_records(tmp_path / "m.csv", rows), out=tmp_path)
            == 0
        )
        return json.loads((tmp_path / "metrics.json").read_text(), parse_constant=pytest.fail)

    rows = records(unseen)
    lost = scores([*rows[:2], *(row | {"path": "gone.wav"} for row in rows[2:])])
    assert (lost["uar"], lost["mean_f1"], lost["accuracy"], lost["recall"]["synthetic-round"]) == (None, None, None, 1)
    assert re.search("UAR n/a.*Every recording of synthetic-wide failed", capsys.readouterr().out, re.DOTALL)
    alone = scores(rows[:2])
    assert (alone["uar"], alone["mean_f1"]) == (1, 1)
    assert "only 1 of the model's 2 classes" in alone["warnings"][0]


def test_a_class_that_is_predicted_but_absent_has_no_f1():
    predictions = [Prediction(Row(str(n), "", label="a"), {said: 1.0}) for n, said in enumerate("aaab")]
    assert measure(predictions, "abc")["mean_f1"] == pytest.approx(6 / 7)


@pytest.mark.parametrize(
    ("count", "gone", "message"),
    [(8, 0, "has 2 speakers. It takes 3"), (12, 2, "has 1 speaker, since every recording of 2 more")],
)
def test_too_few_speakers_to_fit_are_refused(corpus, store, tmp_path, capsys, count, gone, message):
    lost = [f"speaker0{2 * n}" for n in range(gone)]
    rows = [row | {"path": "gone.wav"} if row["speaker"] in lost else row for row in records(corpus)[:count]]
    assert (
        run(
            "fit",
            config="phonetic",
            data_manifest=write_records(tmp_path / "m.csv", rows),
            data_store=store,
            out=tmp_path,
        )
        == 1
    )
    assert message in capsys.readouterr().err


def test_a_small_class_is_not_missed_with_certainty(real_data, tmp_path):
    rows = records(real_data / "saa/three-accents.csv")
    few, many = ([row for row in rows if (row["label"] == "arabic") == small] for small in (True, False))
    learnt = write_records(tmp_path / "m.csv", few[:3] + [row | {"label": "other"} for row in many])
    assert run("fit", config="phonetic", data_manifest=learnt, out=tmp_path) == 0
    assert np.median([float(row["p_other"]) for row in predicted(tmp_path / "model.ckpt", few[3:], tmp_path)]) < 0.9
    two = write_records(tmp_path / "two.csv", few[:2] + [row | {"label": "other"} for row in many[::3]])
    assert run("evaluate", config="phonetic", data_manifest=two, folds=2, shortcuts=False, out=tmp_path / "two") == 0
    assert max(float(row["p_other"]) for row in read_csv(tmp_path / "two/predictions.csv")[:2]) < 0.9


@pytest.mark.parametrize("spike", [1e30, 1e6, np.inf])
def test_a_sample_out_of_all_range_gets_a_reason(corpus, tmp_path, spike):
    sound = sound_of(records(corpus)[0])
    loud = write_audio(tmp_path / "loud.wav", sound * 32768, codec="pcm_f32le")
    sound[9000] = spike
    rows = [{"path": write_audio(tmp_path / "a.wav", sound, codec="pcm_f32le")}, {"path": loud}]
    found = predicted(Path(__file__).parent / "released/6a5ae0d/hmm.ckpt", rows, tmp_path)
    assert [row["status"].partition(":")[0] for row in found] == ["damaged file", "ok"]


def test_an_alignment_that_does_not_fit_its_sound_is_reported(corpus, phonetic_model, tmp_path):
    row = records(corpus)[0]
    content = write_audio(tmp_path / "slipped.wav", sound := sound_of(row)).read_bytes()
    (tmp_path / "slipped.wav").write_bytes(content[:201] + content[202:] + b"\0")  # a lost byte turns the rest to noise
    sounds = np.random.default_rng(0).normal(0, 0.1, len(sound)), np.roll(sound, len(sound) // 2)
    paths = [write_audio(tmp_path / f"{n}.wav", own) for n, own in enumerate(sounds)]
    found = predicted(
        phonetic_model, [row | {"path": path} for path in [*paths, tmp_path / "slipped.wav", row["path"]]], tmp_path
    )
    assert [row["status"].partition(":")[0] for row in found] == ["alignment does not fit"] * 2 + ["damaged file", "ok"]


def test_another_readers_alignment_of_the_same_text_is_reported(real_data, phonetic_model, tmp_path):
    rows = sorted(records(real_data / "saa/three-accents.csv")[:12], key=lambda row: -len(sound_of(row, 8000)))
    swapped = [row | {"alignment": shorter["alignment"]} for row, shorter in pairwise(rows)]
    assert {row["status"].partition(":")[0] for row in predicted(phonetic_model, swapped, tmp_path)} == {
        "alignment does not fit"
    }


def test_the_output_says_which_streams_decided(corpus, tmp_path, capsys):
    row = records(corpus)[0]
    rows = [
        row,
        row | {"path": write_audio(tmp_path / "a.wav", sound_of(row))},
        row | {"path": write_video(tmp_path / "a.mp4", read_pictures(row["path"]))},
    ]
    found = predicted(Path(__file__).parent / "released/6a5ae0d/audiovisual.ckpt", rows, tmp_path)
    assert [row["note"].partition(";")[0] for row in found] == [
        "",
        "decided by the sound alone",
        "decided by the lips alone",
    ]
    assert "2 of them only in part" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("predict {model} --model.aligner.lexicon {0}/words.dict", "cannot change the aligner"),
        ("align {model} --model.aligner.language de", "cannot change the aligner"),
        ("test {model} --config hmm", "has another frontend"),
        ("predict {model} --config phonetic --model.head.shrinkage 0.9", "has another head"),
        ("extract --config phonetic --trainer.max_epochs 3", "`extract` fine-tunes nothing"),
        ("fit --config phonetic --model.learning_rate 0.1", "that of fine-tuning"),
        ("fit --config visual --model.aligner.minutes 3", "reads no phones"),
        ("evaluate --config phonetic --protocol loso --folds 3", "not kfold"),
        ("paper visual --baseline false", "only the audio paper"),
        ("extract --config phonetic --trainer.precision 64", "do not run in"),
        ("extract --config phonetic --trainer.accelerator mps", "no CUDA GPU"),
    ],
)
def test_an_option_that_cannot_act_is_refused(corpus, phonetic_model, tmp_path, capsys, line, message):
    (tmp_path / "words.dict").write_text("stella S T EH1 L AH0")
    words = line.format(tmp_path, model=f"--ckpt_path {phonetic_model}").split()
    assert main([*words, "--data.manifest", str(corpus), "--out", str(tmp_path / "out")]) == 1
    assert message in capsys.readouterr().err


def test_a_runs_own_config_serves_its_checkpoint(unseen, phonetic_model):
    assert (
        run("test", config=phonetic_model.with_name("config.yaml"), ckpt_path=phonetic_model, data_manifest=unseen) == 0
    )


@pytest.mark.parametrize(
    "name", ["saa/nine-accents.csv", "grid/last-word.csv", "elsewhere/known-accents.csv", "elsewhere/common-voice.csv"]
)
def test_clean_corpora_raise_no_alarm(real_data, name):
    rows = read_manifest(real_data / name)
    problems = check_corpus(rows, dict(survey(rows, 1, 60))).problems
    assert not problems.keys() & {"Files", "Duplicate recordings", "Alignments"}


def test_real_speech_fails_after_a_lost_byte_but_not_when_it_clips(real_data, tmp_path):
    for row in records(real_data / "saa/three-accents.csv")[:4]:
        sound = sound_of(row)
        for gain in (1, 3, 10, 30, 1000):
            loud = write_audio(tmp_path / "loud.wav", (gain * sound / np.abs(sound).max()).clip(-0.9999, 0.9999))
            assert sum(map(len, read_audio(loud, 16000))) == len(sound)
        content = write_audio(tmp_path / "slipped.wav", sound).read_bytes()
        (tmp_path / "slipped.wav").write_bytes(content[:20001] + content[20002:] + b"\0")
        with pytest.raises(ItemError, match="a byte is lost"):
            list(read_audio(tmp_path / "slipped.wav", 16000))
