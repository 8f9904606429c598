"""Probabilities, fusion, and checkpoints of earlier formats."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from support import arguments, evaluate, read_csv, read_pictures, records, run, write_audio, write_records, write_video

import accent_torch
from accent_torch.data.manifest import read_manifest
from accent_torch.extraction.workspace import Workspace
from accent_torch.frontends import MouthFeatures, SegmentFeatures, SpeechFrames
from accent_torch.heads import PhoneLDA, PhoneRecognisers, VisualWords
from accent_torch.media.audio import read_audio
from accent_torch.model.checkpoint import write_checkpoint
from accent_torch.model.classifier import Classifier

ALONE = "import sys; from accent_torch.cli.main import main; assert not main(); assert 'lightning' not in sys.modules"
PAPERS = [
    lambda: Classifier(SegmentFeatures(), PhoneLDA()),
    lambda: Classifier(MouthFeatures(), VisualWords(sizes=[16])),
    lambda: Classifier(SpeechFrames(), PhoneRecognisers(components=1)),
]
NEW_IN_FORMAT_2 = {
    "shortest",
    "calibration.curve",
    *(f"head.{n}" for n in "votes spread shrinkages cost gamma".split()),
}


@pytest.fixture(scope="module", params=PAPERS)
def fitted(request, corpus, store):
    """A model, and the rows of other speakers."""
    model = request.param()
    extracted = model.extract(Workspace(store), read_manifest(corpus))
    model.fit(extracted.take(range(16)))
    return model, extracted.take(range(16, 24))


def probabilities(predictions):
    return torch.tensor([list(p.probabilities.values()) for p in predictions], dtype=torch.float64)


def test_calibration_keeps_the_decisions_and_claims_no_certainty(fitted):
    model, unseen = fitted
    (batch,), found = model.batches(unseen), probabilities(model.score(unseen))
    assert found.argmax(1).equal(model.head(batch).argmax(1))
    assert 0.7 < found.amax(1).mean() < 0.995


def test_too_little_speech_gets_a_reason(fitted, store):
    model, unseen = fitted
    rows = [unseen.rows[0]._replace(start=1.0, end=end) for end in (1.4, 2.5)]
    short, longer = model.score(model.extract(Workspace(store), rows))
    assert (short.failure.reason, short.predicted, longer.status) == ("too little speech", None, "ok")


def test_a_checkpoint_of_format_1_gives_the_scores_it_always_did(fitted, tmp_path):
    model, unseen = fitted
    write_checkpoint(path := tmp_path / "model.ckpt", model)
    assert probabilities(accent_torch.load(path, "cpu").score(unseen)).equal(probabilities(model.score(unseen)))
    old = torch.load(path) | {"format_version": 1}
    old["head"] = {k: v for k, v in old["head"].items() if k not in ("standardise", "rhythm", "saturation", "contexts")}
    old["state_dict"] = {name: tensor for name, tensor in old["state_dict"].items() if name not in NEW_IN_FORMAT_2}
    torch.save(old, path)
    (batch,) = model.batches(unseen)
    torch.testing.assert_close(
        probabilities(accent_torch.load(path, "cpu").score(unseen)), model.head(batch).softmax(1)
    )


def test_real_speech_is_calibrated_whole_and_in_clips(real_data, tmp_path):
    rows, model = (
        read_manifest(real_data / "saa/three-accents.csv"),
        Classifier(SegmentFeatures(), PhoneLDA(None, True)),
    )
    model.fit(model.extract(Workspace(tmp_path), rows[::2]))
    for cases in (rows[1::2], [row._replace(start=at, end=at + 2) for row in rows[1::2] for at in (2.0, 7.0, 12.0)]):
        scored = [p for p in model.score(model.extract(Workspace(tmp_path), cases)) if p.predicted]
        accuracy = np.mean([p.predicted == p.row.label for p in scored])
        assert probabilities(scored).amax(1).mean() == pytest.approx(accuracy, abs=0.08)


def test_fusion_uses_both_streams_or_the_one_that_is_there(corpus, store, encoder, tmp_path):
    options = {"config": "audiovisual", "model_frontend_model": encoder, "data_manifest": corpus, "data_store": store}
    options |= {"model.lips_head.words": 8, "model.lips_head.descriptors": "[dct]"}
    assert evaluate(tmp_path / "scores", folds=2, **options)["uar"] > 0.85
    assert run("fit", out=tmp_path, **options) == 0
    weights = json.loads((tmp_path / "fit.json").read_text())["chosen"]["weights"]
    both, model = read_manifest(corpus)[2], accent_torch.load(tmp_path / "model.ckpt")
    sound = write_audio(tmp_path / "a.wav", np.concatenate(list(read_audio(both.locate(both.path), 16_000))))
    silent = write_video(tmp_path / "v.mp4", read_pictures(both.locate(both.path)))
    rows = [both, both._replace(path=str(sound)), both._replace(path=str(silent)), both._replace(path="gone.mp4")]
    fused, heard, seen = (part.predict(rows) for part in (model, *model.streams))
    assert [p.predicted for p in fused] == [both.label] * 3 + [None]
    assert (fused[1].probabilities, fused[2].probabilities) == (heard[1].probabilities, seen[2].probabilities)
    product = probabilities(heard[:1]) ** weights["sound"] * probabilities(seen[:1]) ** weights["lips"]
    torch.testing.assert_close(probabilities(fused[:1]), product / product.sum())
    assert fused[3].failure.reason == "missing file"


@pytest.mark.parametrize("fitted", PAPERS[:1], indirect=True)
def test_predict_needs_no_lightning_and_agrees_with_the_trainer(fitted, corpus, tmp_path):
    write_checkpoint(tmp_path / "model.ckpt", fitted[0])
    options = {
        "ckpt_path": tmp_path / "model.ckpt",
        "data_manifest": write_records(tmp_path / "m.csv", records(corpus)[:2]),
    }
    subprocess.run([sys.executable, "-c", ALONE, *arguments("predict", out=tmp_path / "a.csv", **options)], check=True)
    assert run("predict", out=tmp_path / "b.csv", trainer_devices=1, **options) == 0
    assert read_csv(tmp_path / "a.csv") == read_csv(tmp_path / "b.csv")
    assert not torch.distributed.is_initialized()
