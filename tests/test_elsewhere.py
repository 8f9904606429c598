"""Recordings unlike the training ones, speakers' recordings joined, and the model as a module of waveforms."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import predicted, read_csv, records, run, sound_of, with_transcripts, write_audio, write_records

import accent_torch
from accent_torch.alignment import steps
from accent_torch.data.manifest import read_manifest
from accent_torch.errors import InputError
from accent_torch.evaluation.segments import segment_batches
from accent_torch.extraction.workspace import Workspace
from accent_torch.store.features import Batches


@pytest.fixture(scope="module")
def fitted(corpus, encoder, store):
    # A change of speed would hide the synthetic accents, which are shifts of a formant, from a random encoder.
    settings = {"frontend": {"model": encoder}, "augmentation": {"copies": 0}, "store": store, "precision": 32}
    return {name: accent_torch.fit(name, corpus, **settings) for name in ("phonetic-deep", "pooled")}


def probabilities(predictions):
    return torch.tensor([list(prediction.probabilities.values()) for prediction in predictions])


def test_predicting_needs_only_the_encoder_and_says_which_sounds_decided(fitted, corpus, tmp_path, monkeypatch):
    fitted["phonetic-deep"].save(model := tmp_path / "model.ckpt")
    for step in ("transcribe", "align"):
        monkeypatch.delattr(f"accent_torch.alignment.steps.{step}")
    own = records(corpus)[:4]
    rows = [{"path": row["path"], "transcript": "wrong words" * (n % 2)} for n, row in enumerate(own)]
    assert [row["predicted"] for row in predicted(model, rows, tmp_path)] == [row["label"] for row in own]
    bare = write_records(tmp_path / "bare.csv", [rows[0] | {"id": "a"}])
    assert run("explain", ckpt_path=model, data_manifest=bare, out=tmp_path) == 0
    assert '"phone evidence"' in (tmp_path / "a.explanation.TextGrid").read_text()


def test_the_segments_are_the_spoken_phones_and_their_scores_add_up(fitted, unseen, tmp_path):
    model, rows = fitted["phonetic-deep"], read_manifest(unseen)
    (batch,) = segment_batches(model.head, model.extract(Workspace(tmp_path), rows))
    scores, found = model.head.segment_scores(batch), model.head.segments(batch)
    torch.testing.assert_close(scores.sum(), model.head(batch))
    assert scores.sizes == found["phone"].sizes == model.head.amounts(batch).tolist()
    given = Workspace(tmp_path).extract(accent_torch.frontends.SegmentFeatures(), rows)
    (truth,) = Batches(given.store, given.results, ["phone", "time"], torch.device("cpu"))
    hits = []
    for codes, times, true_codes, true_times in zip(
        *(own[c].unbind() for own in (found, truth) for c in own), strict=True
    ):
        place = torch.searchsorted(true_times[:, 1].contiguous(), times.mean(1)).clamp(max=len(true_codes) - 1)
        hits += (true_codes[place] == codes).tolist()
    assert np.mean(hits) > 0.5  # of seven phones, with a random encoder


def test_it_fits_from_transcripts_without_hearing_the_scored_speakers(corpus, encoder, store, tmp_path, monkeypatch):
    sampled, train = [], steps.train_aligner
    monkeypatch.setattr(steps, "train_aligner", lambda *a: (sampled.extend(row.speaker for row in a[2]), train(*a)))
    rows, lexicon = with_transcripts(corpus, tmp_path)
    rows = [row | {"split": "test" if row["speaker"] >= "speaker10" else "train"} for row in rows]
    settings = {"frontend": {"model": encoder}, "aligner": {"lexicon": lexicon}, "store": store, "shortcuts": False}
    assert accent_torch.evaluate("phonetic-deep", rows, augmentation={"copies": 0}, **settings).uar >= 0.75
    assert sampled
    assert max(sampled) < "speaker10"


@pytest.mark.parametrize(
    ("recipe", "setting"), [("visual", "seed"), ("phonetic", "copies"), ("hmm", "rooms"), ("pooled", "nothing")]
)
def test_augmentation_that_cannot_act_is_refused(corpus, tmp_path, recipe, setting, capsys):
    value = write_audio(tmp_path / "room.wav", np.ones(99) / 2).parent if setting == "rooms" else 1
    assert run("fit", config=recipe, data_manifest=corpus, out=tmp_path, **{f"model.augmentation.{setting}": value})
    assert setting in capsys.readouterr().err


def test_a_speakers_recordings_are_joined(phonetic_model, unseen, tmp_path, capsys):
    rows = [*records(unseen), {"path": "gone.wav", "speaker": "speaker00"}, {"path": "gone.wav", "speaker": "=x"}]
    first, second, lost = predicted(phonetic_model, rows, tmp_path, by="speaker")
    assert "2 of 3 speakers" in capsys.readouterr().out
    assert (first["speaker"], first["recordings"], first["predicted"]) == ("speaker00", "3", rows[0]["label"])
    assert "1 of 3 recordings were left out" in first["note"]
    assert (second["predicted"], lost["predicted"], lost["status"] == "ok") == (rows[2]["label"], "", False)
    model = accent_torch.load(phonetic_model)
    (batch,) = model.batches(model.extract(Workspace(tmp_path), read_manifest(unseen)[2:]))
    scores, amounts, departures, _ = model.evidence(batch)  # both have 24 phones
    expected = model.log_probabilities(scores.sum(0)[None], amounts.sum()[None], departures.mean(0)[None]).exp()
    assert [float(second[f"p_{label}"]) for label in model.classes] == pytest.approx(expected[0].tolist(), abs=1e-4)
    assert [p.id for p in model.predict(unseen, by="speaker")] == ["speaker00", "speaker01"]
    with pytest.raises(InputError, match="speaker"):
        model.predict(rows[0]["path"], by="speaker")


@pytest.mark.parametrize("others", [2, 4])
def test_labels_that_the_model_lacks_are_counted_apart(phonetic_model, unseen, tmp_path, others, capsys):
    rows = [row | {"label": "<other>"} if n < others else row for n, row in enumerate(records(unseen))]
    options = {"ckpt_path": phonetic_model, "out": tmp_path / "out"}
    assert run("test", data_manifest=write_records(tmp_path / "m.csv", rows), **options) == 0
    metrics, found = json.loads((tmp_path / "out/metrics.json").read_text()), read_csv(tmp_path / "out/predictions.csv")
    sure = sum(float(row[f"p_{row['predicted']}"]) >= 0.9 for row in found[:others])
    assert (metrics["scored"], len(found), metrics["sure_about_other_labels"]) == (4 - others, 4, sure / others)
    assert metrics["other_labels"]["<other>"]["answered"] == others
    assert f"{others} recordings are in no score" in capsys.readouterr().out
    assert "<other>" not in (tmp_path / "out/report.html").read_text()
    rows[0]["label"] = "Synthetic round"
    assert run("test", data_manifest=write_records(tmp_path / "m.csv", rows), **options) == 1
    assert "Spell them alike" in capsys.readouterr().err


@pytest.mark.parametrize("recipe", ["phonetic-deep", "pooled"])
def test_the_model_is_a_module_of_waveforms(fitted, unseen, recipe):
    model, sounds = fitted[recipe], [torch.from_numpy(sound_of(row)) for row in records(unseen)]
    expected = probabilities(model.predict(sounds, precision=32, sample_rate=16_000))
    batch = torch.nn.utils.rnn.pad_sequence([*sounds, torch.randn(30_000), torch.zeros(1)], batch_first=True)
    found = model.as_module(32)(batch).exp()
    torch.testing.assert_close(found, torch.cat([expected, torch.full((2, 2), 0.5)]), atol=0.01, rtol=0)
    window = F.pad(sounds[0], (0, 320_000 - len(sounds[0])))
    twice = model.as_module(32)(window.repeat(2)).exp()  # longer than a window
    assert (twice.argmax(), twice.max() > 0.5) == (expected[0].argmax(), True)


def test_an_exported_model_runs_where_there_is_only_torch(fitted, unseen, tmp_path):
    model, sound = fitted["phonetic-deep"], torch.from_numpy(sound_of(records(unseen)[0]))
    free = dict.fromkeys([0, 1], torch.export.Dim.AUTO)
    torch.export.save(torch.export.export(model, (torch.randn(2, 48_000),), dynamic_shapes=[free]), tmp_path / "m.pt2")
    inputs = [sound[None], sound[None, :32_000].expand(3, -1), sound[None, :49_152], sound.repeat(6)[None, :320_000]]
    torch.save([(own, model(own)) for own in inputs], tmp_path / "cases.pt")
    program = """
import sys, torch
sys.modules["accent_torch"] = sys.modules["torchaudio"] = None
module = torch.export.load("m.pt2").module()
for waveforms, expected in torch.load("cases.pt"):
    assert expected.exp().max() > 0.52
    torch.testing.assert_close(module(waveforms).exp(), expected.exp(), atol=0.02, rtol=0)
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_other_models_say_that_they_are_not_modules(phonetic_model):
    with pytest.raises(InputError, match="phonetic-deep or pooled"):
        accent_torch.load(phonetic_model)(torch.zeros(16_000))


def test_a_real_model_doubts_noise_and_refuses_other_languages(real_data):
    rows = read_manifest(real_data / "saa/three-accents.csv")
    model = accent_torch.fit(
        "phonetic-deep", rows[::6], frontend={"model": "openai/whisper-base"}, augmentation={"copies": 1}
    )
    foreign = model.predict(real_data / "elsewhere/other-languages.csv")
    assert sum(p.status.startswith("other language") for p in foreign) >= len(foreign) / 2
    known = model.predict(read_manifest(real_data / "elsewhere/known-accents.csv")[::4])
    assert np.mean([p.predicted == p.row.label for p in known]) > 0.55
    assert np.mean([p.status == "ok" for p in known]) > 0.94
    clean = [sound_of({"path": row.media})[:128_000] for row in rows[1::12]]
    noisy = [own + np.random.default_rng(0).normal(0, own.std(), len(own)).astype(np.float32) for own in clean]
    sure, unsure = (
        np.mean([max(p.probabilities.values()) for p in model.predict(sounds, sample_rate=16_000) if not p.failure])
        for sounds in (clean, noisy)
    )
    assert unsure < sure - 0.1


def test_room_tone_changes_no_probability_of_the_hmm(corpus, store, unseen):
    model = accent_torch.fit("hmm", corpus, head={"components": 1}, store=store)
    sounds, tone = [sound_of(row) for row in records(unseen)], np.random.default_rng(0).normal(0, 2e-3, 45 * 16_000)
    plain, longer = (
        probabilities(model.predict(own, sample_rate=16_000)) for own in (sounds, [np.r_[s, tone] for s in sounds])
    )
    assert plain.amax(1).mean() > 0.7
    torch.testing.assert_close(longer, plain, atol=0.07, rtol=0)
