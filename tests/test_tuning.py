import json
import subprocess
import sys

import pytest
import torch
from support import arguments, evaluate, read_csv, records, run, write_records

import accent_torch
from accent_torch.data.manifest import read_manifest
from accent_torch.extraction.workspace import Workspace
from accent_torch.frontends import MouthFeatures, SegmentFeatures
from accent_torch.heads import PhoneLDA, SoftWords, VisualWords
from accent_torch.model.classifier import Classifier
from accent_torch.training.episodes import Episodes


@pytest.fixture(scope="module")
def options(corpus, store):
    poor = {"config": "phonetic", "model_head_shrinkage": 0.9}  # the recipe's own leaves this corpus nothing to gain
    return poor | {"data_manifest": corpus, "data_store": store, "trainer_accelerator": "cpu"}


@pytest.fixture(scope="module")
def tuned(options, tmp_path_factory):
    out = tmp_path_factory.mktemp("tuned")
    assert run("fit", trainer_max_epochs=2, out=out, **options) == 0
    return out


def record(folder):
    return json.loads((folder / "fit.json").read_text())["chosen"]["fine_tuning"]


def state(path):
    return torch.load(path, weights_only=True)["state_dict"]


@pytest.mark.parametrize(
    "make",
    [
        lambda: Classifier(SegmentFeatures(), PhoneLDA(None, shrinkage=0.2)),
        lambda: Classifier(MouthFeatures(), VisualWords(sizes=[16], costs=[0.25])),
        lambda: Classifier(MouthFeatures(), SoftWords(["dct"], words=8, costs=[0.25])),
    ],
)
def test_the_loss_of_an_episode_has_a_gradient_for_every_tunable_buffer(corpus, store, make):
    rows, model = read_manifest(corpus), make()
    model.fit(extracted := model.extract(Workspace(store), rows))
    (episodes := Episodes(model, extracted, 0))(*episodes.for_training(0, [0], 4)).backward()
    assert episodes.free.keys() == model.head.tunable.keys()
    assert {name for name, free in episodes.free.items() if free.grad.isfinite().all() and free.grad.any()} == set(
        episodes.free
    )


def test_episodes_never_solve_on_a_speaker_that_they_score_nor_train_on_validation(corpus, store, monkeypatch):
    rows, model, seen = read_manifest(corpus), Classifier(SegmentFeatures(), PhoneLDA(None)), []
    model.fit(extracted := model.extract(Workspace(store), rows))
    episodes, batches = Episodes(model, extracted, 0), model.batches
    monkeypatch.setattr(model, "batches", lambda part: seen.append({r.speaker for r in part.rows}) or batches(part))
    episodes.for_validation()
    for step in range(3):
        episodes.for_training(step, [1], 4)
    assert all(solved and scored and not solved & scored for solved, scored in zip(seen[::2], seen[1::2], strict=True))
    assert not seen[1] & set().union(*seen[2:])


def test_fine_tuning_logs_and_its_model_predicts(tuned, corpus):
    result = record(tuned)
    assert result["validation_loss"]["best"] < result["validation_loss"]["solved"]
    assert state(tuned / "model.ckpt")["head.votes"].std() > 0
    logged = [float(row["val/loss"]) for row in read_csv(tuned / "logs/version_0/metrics.csv") if row["val/loss"]]
    assert logged[result["best_epoch"] - 1] == pytest.approx(result["validation_loss"]["best"])
    rows = read_manifest(corpus)[:4]
    assert [p.predicted for p in accent_torch.load(tuned / "model.ckpt").predict(rows)] == [row.label for row in rows]


def test_a_resumed_run_equals_an_uninterrupted_one(tuned, options, tmp_path, corpus, capsys):
    assert run("fit", trainer_max_epochs=1, out=tmp_path, **options) == 0
    resume = options | {"trainer_max_epochs": 2, "out": tmp_path, "ckpt_path": tmp_path / "checkpoints/last.ckpt"}
    assert run("fit", **resume) == 0
    for name in ("model.ckpt", "checkpoints/last.ckpt"):
        torch.testing.assert_close(state(tmp_path / name), state(tuned / name))
    assert run("fit", **resume | {"data_manifest": write_records(tmp_path / "m.csv", records(corpus)[1:])}) == 1
    assert "another recipe, corpus or seed" in capsys.readouterr().err
    assert run("fit", **resume | {"ckpt_path": tuned / "model.ckpt"}) == 1
    assert "cannot be resumed" in capsys.readouterr().err


def test_two_ranks_fine_tune_as_one(tuned, options, tmp_path):
    line = arguments("fit", trainer_max_epochs=2, trainer_devices=2, out=tmp_path, **options)
    subprocess.run([sys.executable, "-m", "accent_torch", *line], check=True, timeout=300)
    ours, theirs = (state(folder / "checkpoints/last.ckpt") for folder in (tmp_path, tuned))
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=1e-3)


def test_without_a_gain_it_stops_early_and_keeps_the_solved_model(options, tmp_path, capsys):
    assert run("fit", out=tmp_path / "solved", **options) == 0
    stopping = json.dumps(
        [{"class_path": "EarlyStopping", "init_args": {"monitor": "val/loss", "patience": 1, "min_delta": 0.01}}]
    )
    idle = {"trainer_max_epochs": 50, "trainer_callbacks": stopping, "model.learning_rate": 1e-9}
    assert run("fit", out=tmp_path, **options, **idle) == 0
    assert "the solved model is kept" in capsys.readouterr().out
    assert torch.load(tmp_path / "checkpoints/last.ckpt")["epoch"] == 1
    torch.testing.assert_close(state(tmp_path / "model.ckpt"), state(tmp_path / "solved/model.ckpt"), atol=0, rtol=0)


def test_evaluate_fine_tunes_inside_each_fold_and_hmm_has_nothing_to_tune(options, tmp_path, capsys):
    metrics = evaluate(tmp_path, trainer_max_epochs=1, folds=3, **options)
    assert [chosen["fine_tuning"]["best_epoch"] in (0, 1) for chosen in metrics["chosen"]] == [True] * 3
    assert metrics["uar"] > 0.85
    assert run("fit", trainer_max_epochs=1, out=tmp_path, config="hmm", data_manifest=options["data_manifest"]) == 1
    assert "nothing to fine-tune" in capsys.readouterr().err
