import json
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import Callback
from support import arguments, read_csv, records, run, sound_of, write_encoder

import accent_torch
from accent_torch.data.manifest import read_manifest
from accent_torch.extraction.resources import Resources
from accent_torch.extraction.workspace import Workspace
from accent_torch.frontends import SpeechEncoder
from accent_torch.frontends.augmentation import Augmentation
from accent_torch.heads import FramePhoneLDA
from accent_torch.model.classifier import Classifier
from accent_torch.model.recipe import EncoderTraining
from accent_torch.training import validation
from accent_torch.training.crops import Crops
from accent_torch.training.learner import Learner

OWN = "model.encoder_training."
ALWAYS_BETTER = """from accent_torch.training.validation import Validation
losses = iter(range(0, -99, -1))
Validation.__call__ = lambda *_: (float(next(losses)), 0.5)
"""


@pytest.fixture(scope="module")
def options(corpus, store, encoder):
    return {
        "config": "phonetic-tuned",
        "model_frontend_model": encoder,
        "model.augmentation.copies": 1,
        OWN + "steps_per_epoch": 4,
        OWN + "batch_size": 4,
        "data_manifest": corpus,
        "data_store": store,
        "data_num_workers": 1,
        "trainer_accelerator": "cpu",
        "trainer_precision": 32,
        "trainer_max_epochs": 2,
        "trainer_accumulate_grad_batches": 2,
    }


def always_better(monkeypatch):
    """A few steps on random weights need not help, and these tests are about what follows if they do."""
    losses = iter(range(0, -99, -1))
    monkeypatch.setattr(validation.Validation, "__call__", lambda *_: (float(next(losses)), 0.5))


@pytest.fixture(scope="module")
def trained(options, tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        always_better(monkeypatch)
        out = tmp_path_factory.mktemp("trained")
        assert run("fit", out=out, **options) == 0
    return out


def learnt(folder):
    state = torch.load(folder / "checkpoints/last.ckpt", weights_only=True)["state_dict"]
    return {name: tensor for name, tensor in state.items() if name.startswith("learner")}


def test_the_model_is_an_ordinary_one_with_features_of_its_own(trained, corpus, encoder, store, tmp_path):
    model, rows = accent_torch.load(trained / "model.ckpt"), read_manifest(corpus)[:4]
    assert json.loads((trained / "fit.json").read_text())["chosen"]["encoder_training"]["best_epoch"] == 2
    assert model.frontend.fingerprint()["model"] != SpeechEncoder(encoder).fingerprint()["model"]
    fresh = model.embed(rows, 32)
    torch.testing.assert_close(model.embed(rows, 32, store=store), fresh, atol=1e-3, rtol=0)
    assert [p.predicted for p in model.predict(rows)] == [row.label for row in rows]
    assert model.classes[model(torch.as_tensor(sound_of(records(corpus)[0]))).argmax()] == rows[0].label
    assert run("explain", ckpt_path=trained / "model.ckpt", data_manifest=corpus, id=rows[0].id, out=tmp_path) == 0
    model.frontend = SpeechEncoder(encoder, segments=False)
    assert (model.embed(rows, 32, store=store) - fresh).abs().max() > 1e-3


class Terminate(Callback):
    def on_train_batch_end(self, trainer, module, outputs, batch, number):
        if (trainer.current_epoch, number) == (1, 1):
            os.kill(os.getpid(), signal.SIGTERM)


def test_a_run_resumed_after_sigterm_equals_an_uninterrupted_one(trained, options, tmp_path, capsys, monkeypatch):
    always_better(monkeypatch)
    assert run("fit", out=tmp_path, trainer_callbacks=f"{__name__}.Terminate", **options) == 143
    assert f"--ckpt_path {tmp_path}" in capsys.readouterr().err
    resume = options | {"out": tmp_path, "ckpt_path": tmp_path / "checkpoints/last.ckpt"}
    assert run("fit", **resume | {OWN + "anchor": 0}) == 1
    assert "another recipe" in capsys.readouterr().err
    assert run("fit", **resume) == 0
    torch.testing.assert_close(learnt(tmp_path), learnt(trained), atol=0, rtol=0)
    torch.testing.assert_close(*(torch.load(own / "model.ckpt")["state_dict"] for own in (tmp_path, trained)))


def test_two_ranks_train_as_one(trained, options, tmp_path):
    (tmp_path / "better.py").write_text(ALWAYS_BETTER)
    line = arguments("fit", trainer_devices=2, out=tmp_path, **options, **{"import": tmp_path / "better.py"})
    subprocess.run([sys.executable, "-m", "accent_torch", *line], check=True, timeout=300)
    ours, theirs = (torch.cat([part.flatten() for part in learnt(own).values()]) for own in (tmp_path, trained))
    assert (ours - theirs).norm() < 0.01 * theirs.norm()
    ours, theirs = (accent_torch.load(own / "model.ckpt") for own in (tmp_path, trained))
    assert ours.frontend.is_trained
    torch.testing.assert_close(ours.head.phone_means, theirs.head.phone_means, atol=0.01, rtol=0)


def test_an_optimizer_acts_and_without_a_gain_the_frozen_model_is_kept(options, tmp_path, capsys):
    idle = {"optimizer": "SGD", "optimizer.lr": 1e-12, "lr_scheduler": "ExponentialLR", "lr_scheduler.gamma": 0.5}
    assert run("fit", out=tmp_path, **options | idle) == 0
    assert "the frozen encoder is kept" in capsys.readouterr().out
    (group,) = torch.load(tmp_path / "checkpoints/last.ckpt")["optimizer_states"][0]["param_groups"]
    assert (group["lr"], "momentum" in group) == (0.25e-12, True)
    assert len([row for row in read_csv(tmp_path / "logs/version_0/metrics.csv") if row["val/uar"]]) == 3
    assert "ExponentialLR" in (tmp_path / "config.yaml").read_text()
    frozen = {name: value for name, value in options.items() if not name.startswith((OWN, "trainer_max"))}
    assert run("fit", out=tmp_path / "frozen", **frozen | {"config": "phonetic-deep"}) == 0
    ours, theirs = (torch.load(own / "model.ckpt")["state_dict"] for own in (tmp_path, tmp_path / "frozen"))
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)


def test_no_fold_trains_or_calibrates_on_speakers_that_it_must_not(corpus, encoder, store, monkeypatch):
    always_better(monkeypatch)
    heard, folds, batches, score = set(), [], Crops.batches, Classifier.score

    def noted(self, crops, size):
        heard.update(self.corpus.rows[crop.row].speaker for crop in crops)
        return batches(self, crops, size)

    def scored(self, extracted):
        calibrating = {training[-1].rows[row].speaker for row in self.out_of_fold}
        folds.append((set(heard), calibrating, {row.speaker for row in extracted.rows}))
        assert extracted.store.folder.name == training[-1].store.folder.name != training[-2].store.folder.name
        assert training[-2].store.folder.name == training[0].store.folder.name
        heard.clear()
        return score(self, extracted)

    training, fit = [], Classifier.fit
    monkeypatch.setattr(Classifier, "fit", lambda self, rows, *more: training.append(rows) or fit(self, rows, *more))
    monkeypatch.setattr(Crops, "batches", noted)
    monkeypatch.setattr(Classifier, "score", scored)
    settings = {"frontend": {"model": encoder}, "augmentation": {"copies": 1}, "store": store, "num_workers": 1}
    short = {"encoder_training": {"steps_per_epoch": 2}, "max_epochs": 1, "precision": 32}
    accent_torch.evaluate("phonetic-tuned", corpus, "kfold", folds=2, shortcuts=False, **settings, **short)
    assert len(folds) == 2
    for trained_on, calibrating, unseen in folds:
        assert trained_on and calibrating and not trained_on & (calibrating | unseen) and not calibrating & unseen


def test_crops_are_balanced_keep_to_their_part_and_hold_the_recordings_speech(corpus, encoder, store):
    rows = read_manifest(corpus)
    found = Workspace(store, precision=torch.float32).extract(SpeechEncoder(encoder, segments=False), rows, ["frame"])
    crops = Crops(found, 20, Augmentation(), Resources(num_workers=2))
    uneven = [index for index, row in enumerate(rows) if row.label == rows[0].label or row.speaker == rows[2].speaker]
    first, last = (crops.draw(crops.voices(uneven), range(200), 0, held_back) for held_back in (False, True))
    assert sum(rows[crop.row].label == rows[0].label for crop in first) == 100
    assert all(crop.stop <= other.first for crop in first for other in last if crop.row == other.row)
    (batch,) = crops.batches(first[:3], 3)
    for crop, (samples, *_) in zip(first, batch, strict=False):
        starts = found.store.entry(found.results[crop.row])["frame"][crop.first : crop.stop, 0]
        expected = sound_of(records(corpus)[crop.row])[np.round(starts * 16_000).astype(int)[:, None] + range(640)]
        assert np.corrcoef(samples, expected.flatten())[0, 1] > 0.99


@pytest.mark.parametrize("family", ["whisper", "wav2vec2", "wavlm"])
@pytest.mark.parametrize("learn", ["adapters", "top", "all"])
def test_the_kept_encoder_is_the_one_that_was_trained(family, learn, tmp_path):
    write_encoder(tmp_path, family)
    frontend, head = SpeechEncoder(str(tmp_path), segments=False), FramePhoneLDA()
    frontend.precision, settings = torch.float32, EncoderTraining(learn, top_layers=1)
    learner = Learner(frontend, head, torch.empty(0), settings, 0)
    assert any(".layers.0." in name for name in learner.adapters.names) == (learn != "top")
    inputs = learner.network.inputs(torch.randn(2, 8000))
    learner.frames(inputs, learner.weights())[..., 0].sum().backward()
    torch.optim.Adam(learner.parameters(), 0.01).step()
    assert all(parameter.grad is not None for parameter in learner.parameters())
    with torch.no_grad():
        *_, kept = frontend.trained(learner.adapters(), head.columns).network(2).layers(inputs, None, 2)
        kept, frames = F.avg_pool1d(F.layer_norm(kept, (16,)).mT, 2).mT, learner.frames(inputs, learner.weights())
        assert (kept - frames).abs().max() < 0.1 * (learner.frames(inputs, {}) - frames).abs().max()


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"trainer_max_epochs": 0}, "Give --trainer.max_epochs"),
        ({"model.learning_rate": 0.1}, "would have no effect"),
        ({OWN + "learn": "top", OWN + "rank": 2}, "would have no effect"),
        ({OWN + "batch_size": 0}, "must be positive"),
        ({"model_frontend_segments": True}, "the head of phonetic-deep"),
    ],
)
def test_settings_that_cannot_act_are_refused(changed, message, options, tmp_path, capsys):
    assert run("fit", out=tmp_path, **options | changed) == 1
    assert message in capsys.readouterr().err


def test_an_optimizer_is_refused_for_other_recipes(corpus, tmp_path, capsys):
    assert run("fit", config="phonetic", optimizer="SGD", data_manifest=corpus, out=tmp_path) == 1
    assert "it is for training the encoder" in capsys.readouterr().err
