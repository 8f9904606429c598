import json
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support import records, write_audio, write_records

from accent_torch.benchmark import timing
from accent_torch.benchmark.problems import Segments
from accent_torch.cli.main import main


def benchmark(tmp_path, line, *more):
    out = tmp_path / "new/b.json"
    status = main(
        ["benchmark", "--sizes", "small", "--repeats", "1", "--out", str(out), *line.split(), *map(str, more)]
    )
    return status, json.loads(out.read_text()) if out.exists() else None


def test_the_first_run_is_kept_apart_and_long_work_is_repeated_less(monkeypatch):
    now, durations = [0], iter([100, 1, 2, 3, 40, 5])
    monkeypatch.setattr(timing, "clock", lambda device: sum(now))
    found = timing.measure(lambda: now.append(next(durations)), torch.device("cpu"), repeats=9)
    assert (found.warm_up_seconds, found.seconds) == (100, [1, 2, 3, 40])
    assert found.quartiles == [1.75, 2.5, 12.25]


def test_stages_and_a_recipe_on_a_manifest(corpus, tmp_path, capsys):
    rows = records(corpus)[:8]
    manifest = write_records(tmp_path / "m.csv", [*rows, rows[0] | {"path": "missing.mp4"}])
    line = "--stages decode-video frames-to-descriptors pca lbp segment-vectors --config phonetic --data.manifest"
    status, record = benchmark(tmp_path, line, manifest)
    *stages, recipe = record["results"]
    assert status == 0
    assert record["machine"]["versions"]["torch"] in torch.__version__
    assert [stage["unit"] for stage in stages] == ["frames"] * 4 + ["s of audio"]
    assert all(r["per_second"] == pytest.approx(r["amount"] / r["seconds"][0]) for r in record["results"])
    assert (recipe["amount"], recipe["failed"]) == (9, 1)
    assert recipe["parts"].keys() == {"decoding", "front end", "fit", "score"}
    assert 0 < min(recipe["parts"].values()) <= sum(recipe["parts"].values()) <= recipe["seconds"][0]
    assert f"limit: {max(recipe['parts'], key=recipe['parts'].get)} (" in capsys.readouterr().out


def test_what_the_corpus_cannot_serve_is_skipped(tmp_path):
    sound = write_audio(tmp_path / "a.wav", torch.randn(32_000).numpy() / 9)
    manifest = write_records(tmp_path / "m.csv", [{"path": sound}])
    status, record = benchmark(tmp_path, "--stages decode-video decode-audio --config visual --data.manifest", manifest)
    assert status == 0
    assert [r.get("skipped") for r in record["results"]] == ["the corpus has no video", None, "the corpus has no video"]
    assert record["results"][1]["amount"] == pytest.approx(2, abs=0.02)


@pytest.mark.parametrize(
    ("line", "message"),
    [("--stages warp9", "is not a stage"), ("--config best", "nor a recipe"), ("--repeats 0", "at least 1")],
)
def test_bad_options_are_refused(tmp_path, capsys, line, message):
    assert benchmark(tmp_path, line) == (1, None)
    assert message in capsys.readouterr().err


def test_the_selection_stage_gives_the_scores_of_refitting_with_scikit_learn():
    peer = runpy.run_path(str(Path(__file__).parents[2] / "scripts/peers/selection_job.py"))["phone_scores"]
    vectors, labels, folds = segments = Segments.generate(30, 2, torch.device("cpu"))
    expected = peer(vectors[:, 1].numpy(), labels.numpy(), folds.numpy())
    torch.testing.assert_close(segments.fit_and_score()[:, 1], torch.from_numpy(expected), atol=1e-4, rtol=0)


def test_a_peer_that_disagrees_gets_no_ratio():
    race = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "scripts/peers/race.py")))
    options = SimpleNamespace(device=torch.device("cpu"), repeats=2, seconds=60)
    contestants = {race.OURS: lambda: 1.0, "peer": lambda: 1.5}
    agreed = race.race("work", contestants, ("gap", lambda ours, theirs: theirs - ours, 0.6), options)
    assert (agreed["contestants"]["peer"]["gap"], len(agreed["contestants"]["peer"]["seconds"])) == (0.5, 2)
    with pytest.raises(race.Disagreement):
        race.race("work", contestants, ("gap", lambda ours, theirs: theirs - ours, 0.4), options)
