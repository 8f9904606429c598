"""What a GPU would be asked to do. The budgets are about a quarter above the counts of the code as it is."""

from functools import partial

import numpy as np
import pytest
import standin
import torch
from support import (
    features,
    read_csv,
    records,
    run,
    sound_of,
    with_transcripts,
    write_audio,
    write_records,
    write_whisper,
)

import accent_torch
from accent_torch.alignment.recogniser import Transcriber
from accent_torch.benchmark.problems import SVMGrid, stacked_frames
from accent_torch.benchmark.recipes import has_encoder
from accent_torch.cli.benchmark import load_recipe
from accent_torch.cli.recipes import shipped_recipes
from accent_torch.data.manifest import Row, read_manifest
from accent_torch.estimators.kmeans import lloyd
from accent_torch.frontends import MouthFeatures, SpeechEncoder
from accent_torch.networks.speech_detector import speech_detector

GPU = standin.DEVICE
# The launches and syncs of `extract`, `fit` and `predict`, on 12 recordings.
BUDGETS = {
    "phonetic": [(370, 3), (7200, 640), (350, 50)],
    "phonetic-paper": [(370, 3), (8600, 490), (230, 35)],
    "phonetic-deep": [(410, 3), (13600, 480), (215, 9)],
    "phonetic-tuned": [(410, 3), (20300, 1040), (215, 9)],
    "pooled": [(430, 4), (12700, 850), (72, 10)],
    "hmm": [(110, 3), (120000, 420), (9700, 16)],
    "visual-paper": [(290, 5), (17000, 340), (165, 9)],
    "visual": [(320, 8), (63000, 890), (600, 10)],
    "audiovisual": [(850, 14), (82000, 2290), (670, 21)],
}
SHORT_TRAINING = {"trainer_max_epochs": 1, "model.encoder_training.steps_per_epoch": 2}


def assert_within(counts, launches, syncs):
    worst = sorted(counts.lines, key=lambda line: -counts.lines[line]["syncs"])[:5]
    assert 0 < counts["launches"] <= launches
    assert counts["syncs"] <= syncs, worst


def test_every_recipe_has_a_budget():
    assert BUDGETS.keys() == shipped_recipes().keys()


@pytest.mark.parametrize("recipe", BUDGETS)
def test_recipes(recipe, corpus, encoder, tmp_path):
    data = {"data_manifest": write_records(tmp_path / "m.csv", records(corpus)[::2]), "data_store": tmp_path / "store"}
    settings = {"config": recipe} | ({"model_frontend_model": encoder} if has_encoder(load_recipe(recipe)) else {})
    commands = {
        "extract": settings,
        "fit": settings | {"out": tmp_path} | (SHORT_TRAINING if recipe == "phonetic-tuned" else {}),
        "predict": {"ckpt_path": tmp_path / "model.ckpt", "out": tmp_path / "p.csv"},
    }
    for rate in (8000, 16_000):
        speech_detector(rate, GPU)  # its weights travel once, and not beside other work
    for (command, options), limits in zip(commands.items(), BUDGETS[recipe], strict=True):
        with standin.counting() as counts:
            assert run(command, **options, **data) == 0
        assert_within(counts, *limits)
        if command == "extract":
            assert counts["blocking_uploads"] == 0
            assert counts["overlapped_bytes"] > 0.8 * counts["upload_bytes"]
    right = [
        p["predicted"] == row["label"]
        for p, row in zip(read_csv(tmp_path / "p.csv"), records(corpus)[::2], strict=True)
    ]
    assert sum(right) >= 9


def test_evaluating_fine_tuning_and_explaining_run(corpus, tmp_path):
    data = {"data_manifest": corpus, "data_store": tmp_path / "store", "out": tmp_path}
    assert run("evaluate", config="phonetic", protocol="holdout", **data) == 0
    assert run("fit", config="phonetic", trainer_max_epochs=1, **data) == 0
    assert run("explain", ckpt_path=tmp_path / "model.ckpt", id="speaker00-0", **data) == 0


@pytest.mark.parametrize(("mesh_interval", "launches", "syncs"), [(1, 1000, 10), (8, 1700, 15)])
def test_the_tracker(real_data, mesh_interval, launches, syncs):
    rows = [row._replace(start=1.0, end=2.0) for row in read_manifest(real_data / "grid/last-word.csv")[::40]]
    frontend = partial(MouthFeatures, 25, mesh_interval=mesh_interval)
    with standin.counting() as counts:
        found = features(frontend().to(GPU, non_blocking=True), rows, ["dct", "landmarks"], precision=None)
    assert_within(counts, launches, syncs)
    assert counts["blocking_uploads"] == 0
    assert counts.operators["convolution", (torch.float16,) * 3] > 80
    for own, exact in zip(found, features(frontend(), rows, ["landmarks"]), strict=True):
        np.testing.assert_allclose(own["landmarks"], exact["landmarks"], atol=0.5)


def speech(corpus, folder, seconds):
    sound = np.tile(sound_of(records(corpus)[0])[6400:-6400], 8)
    return [Row(str(s), str(write_audio(folder / f"{s}.wav", sound[: int(s * 16_000)]))) for s in seconds]


def test_26_windows_of_different_lengths_take_at_most_three_batches(corpus, encoder, tmp_path):
    rows = speech(corpus, tmp_path, np.linspace(1, 19.75, 26))
    frontend = SpeechEncoder(encoder, segments=False).to(GPU)
    features(frontend, rows[:1], ["stretches:1"], precision=None)
    with standin.counting() as counts:
        features(frontend, rows, ["stretches:1"], precision=None)
    assert 1 <= counts.operators["scaled_dot_product_attention", (torch.bfloat16,) * 3] <= 3
    assert_within(counts, 1590, 2)


def test_transcribing(corpus, tmp_path):
    rows, recogniser = speech(corpus, tmp_path, [1, 2, 3]), Transcriber(write_whisper(tmp_path / "whisper"))
    expected = features(Transcriber(recogniser.model), rows)
    with standin.counting() as counts:
        found = features(recogniser.to(GPU), rows)
    assert_within(counts, 2300, 7)
    assert str(found) == str(expected)


@pytest.fixture(scope="module")
def aligner(corpus, tmp_path_factory):
    rows, lexicon = with_transcripts(corpus, out := tmp_path_factory.mktemp("aligner"))
    with standin.counting() as counts:
        assert (
            run("align", data_manifest=write_records(out / "m.csv", rows), model_aligner_lexicon=lexicon, out=out) == 0
        )
    assert_within(counts, 126000, 54)
    return out / "aligner.ckpt"


def test_aligning_waits_for_batches_and_not_for_recordings_or_frames(corpus, aligner, tmp_path):
    manifest = write_records(tmp_path / "m.csv", with_transcripts(corpus, tmp_path)[0])
    with standin.counting() as counts:
        assert run("align", data_manifest=manifest, ckpt_path=aligner, out=tmp_path / "b") == 0
    assert_within(counts, 2830, 12)
    assert {row["status"] for row in read_csv(tmp_path / "b/alignments.csv")} == {"ok"}


def test_a_step_of_k_means():
    points, totals = stacked_frames(4000, GPU), []
    for steps in (2, 3):
        with standin.counting() as counts:
            lloyd(points, [points[:64]], max_steps=steps)
        totals.append(counts)
    assert not counts["longest_bag"]
    totals[1].subtract(totals[0])
    assert_within(totals[1], 61, 3)


def test_the_svm_grid():
    grid = SVMGrid.generate(200, GPU)
    with standin.counting() as counts:
        assert grid.solve().converged.all()
    assert_within(counts, 3900, 40)


@pytest.mark.parametrize("stage", ["segments", "mouth", "encoder", "align", "hmm"])
def test_a_stage_keeps_to_batch_mb_and_goes_on_when_memory_runs_out(stage, corpus, encoder, aligner, tmp_path):
    rows = with_transcripts(corpus, tmp_path)[0] if stage == "align" else records(corpus)[:12]
    command, options = {
        "segments": ("extract", {"config": "phonetic"}),
        "mouth": ("extract", {"config": "visual-paper", "model_head_descriptor": "lbp"}),
        "encoder": ("extract", {"config": "pooled", "model_frontend_model": encoder}),
        "align": ("align", {"ckpt_path": aligner}),
        "hmm": ("fit", {"config": "hmm", "model_head_components": 1}),
    }[stage]
    options["data_manifest"] = write_records(tmp_path / "m.csv", rows)
    with standin.counting() as counts:
        assert run(command, out=tmp_path / "a", data_batch_mb=12, **options) == 0
    assert counts["peak_bytes"] <= 12 << 20
    with standin.room(12 << 20), standin.counting() as counts:
        assert run(command, out=tmp_path / "b", **options) == 0
    assert counts["out_of_memory"]
    if command == "extract":
        for found, expected in zip(*(accent_torch.open_store(tmp_path / name) for name in "ab"), strict=True):
            torch.testing.assert_close(found, expected, atol=0.05, rtol=0, equal_nan=True)
