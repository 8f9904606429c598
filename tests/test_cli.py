import json
import random
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import arguments, evaluate, read_csv, records, run, write_records

import accent_torch
from accent_torch.cli.main import COMMANDS, main
from accent_torch.data.manifest import read_manifest
from accent_torch.formats.outputs import RECORD
from accent_torch.model.classifier import Classifier


@pytest.fixture
def model(phonetic_model):
    return phonetic_model


def with_splits(corpus):
    splits = ["train"] * 6 + ["dev"] * 2 + ["TEST"] * 4
    return [row | {"split": splits[int(row["speaker"][-2:])]} for row in records(corpus)]


@pytest.mark.parametrize("recipe", ["phonetic-paper", "phonetic", "visual-paper"])
def test_fit_validate_test_and_predict_agree_with_evaluate(corpus, store, tmp_path, recipe, device):
    data = {"data_manifest": write_records(tmp_path / "m.csv", with_splits(corpus)), "data_store": store}
    data["trainer_accelerator"] = "cpu" if device.type == "cpu" else "gpu"
    metrics = evaluate(tmp_path / "evaluate", config=recipe, **data)
    assert (metrics["protocol"], metrics["scored"], metrics["failed"]) == ("holdout", 8, 0)
    assert metrics["uar"] > 0.85
    assert run("fit", config=tmp_path / "evaluate/config.yaml", out=tmp_path) == 0
    data["ckpt_path"] = tmp_path / "model.ckpt"
    assert torch.load(data["ckpt_path"], weights_only=True)["format_version"] == 3
    for command, out in (("validate", "validate"), ("test", "test"), ("predict", "all.csv")):
        assert run(command, out=tmp_path / out, **data) == 0
    tested = read_csv(tmp_path / "test/predictions.csv")
    assert tested == read_csv(tmp_path / "evaluate/predictions.csv")  # identical scores from the reloaded model
    assert len(read_csv(tmp_path / "validate/predictions.csv")) == 4
    assert [row["predicted"] for row in read_csv(tmp_path / "all.csv")[16:]] == [row["predicted"] for row in tested]
    (python,) = accent_torch.load(data["ckpt_path"], device).predict(tested[0]["path"])
    assert python.probabilities["synthetic-wide"] == pytest.approx(float(tested[0]["p_synthetic-wide"]), abs=1e-4)


@pytest.mark.parametrize("descriptor", ["pca", "dwt", "lbp", "hog"])
def test_every_descriptor_fits_and_reloads(corpus, store, tmp_path, descriptor):
    data = {"data_manifest": write_records(tmp_path / "m.csv", records(corpus)[:12:2]), "data_store": store}
    assert run("fit", config="visual-paper", model_head_descriptor=descriptor, out=tmp_path, **data) == 0
    write_records(data["data_manifest"], records(corpus)[1:12:2])
    assert run("test", ckpt_path=tmp_path / "model.ckpt", out=tmp_path, **data) == 0
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert metrics["scored"] == 6
    assert "not a score on unseen speakers" in metrics["warnings"][0]


@pytest.mark.parametrize("protocol", ["holdout", "kfold", "loso"])
def test_no_fit_sees_a_speaker_that_it_is_scored_on(corpus, store, tmp_path, protocol, monkeypatch):
    calls = []
    for method in (Classifier.fit, Classifier.score):

        def spy(self, part, *rest, original=method):
            calls.append({row.speaker for row in part.rows})
            return original(self, part, *rest)

        monkeypatch.setattr(Classifier, method.__name__, spy)
    evaluate(tmp_path, config="phonetic-paper", data_manifest=corpus, data_store=store, protocol=protocol)
    assert len(calls) == 2 * {"holdout": 1, "kfold": 5, "loso": 12}[protocol]
    assert all(not fitted & scored for fitted, scored in zip(calls[::2], calls[1::2], strict=True))


@pytest.mark.parametrize("recipe", ["phonetic-paper", "visual-paper"])
def test_random_labels_score_at_chance(corpus, store, tmp_path, recipe):
    rows, scores = records(corpus), []
    for seed in range(4):
        labels = random.Random(seed).sample("ab" * 6, 12)
        shuffled = write_records(tmp_path / "m.csv", [row | {"label": labels[n // 2]} for n, row in enumerate(rows)])
        scores.append(evaluate(tmp_path, config=recipe, data_manifest=shuffled, data_store=store, folds=3)["uar"])
    assert 0.25 < sum(scores) / 4 < 0.68


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"split": "test"}, 'line 3: speaker "speaker00" is in both train and test'),
        ({"label": ""}, 'line 3: the "label" cell is empty'),
        ({"label": "Synthetic-Round"}, "line 3: the label .* only in case"),
        ({"label": "other"}, 'line 3: the class "other" has one speaker'),
        (None, "line 3: the same recording as line 2"),
    ],
)
def test_bad_manifests_get_one_message(corpus, store, tmp_path, capsys, change, message):
    rows = with_splits(corpus)
    rows[1] |= change or rows[0] | {"speaker": "speaker02"}
    manifest = write_records(tmp_path / "m.csv", rows)
    assert run("evaluate", config="phonetic", data_manifest=manifest, data_store=store, out=tmp_path) == 1
    assert re.search(f"m.csv, {message}", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train", "is not a command"),
        ("fit --config nothing --out {0}", "neither a file nor a recipe"),
        ("fit --config phonetic --out {0}", "Give --data.manifest"),
        ("fit --config phonetic --data.manifest {0}/gone.csv --out {0}", "gone.csv: No such file"),
        ("fit --data.manifest {1} --out {0}", "Give a recipe"),
        ("fit --config phonetic --data.manifest {1}", "out"),
        ("fit --config phonetic --model.head.shrinkage 3 --out {0}", "between 0 and 1"),
        ("fit --config phonetic --no-such-option 1 --out {0}", "no-such-option"),
        ("fit --config phonetic --model.head my_heads.Own --out {0}", "name its module or file with --import"),
        ("fit --config phonetic --import {0}/gone.py --out {0}", "gone.py: no such file"),
        ("predict --import my_heads --ckpt_path {2} --out {0}/p.csv", "no such module"),
        ("test --ckpt_path {1} --data.manifest {1}", "not an accent-torch checkpoint"),
        ("predict --ckpt_path {2} --data.manifest {1} --out {1}", "not written by this version"),
        ("predict --ckpt_path {2} --out {0}/p.csv {0}/gone.wav", "No recording succeeded"),
    ],
)
def test_mistakes_on_the_command_line(corpus, model, tmp_path, capsys, line, message):
    assert main(line.format(tmp_path, corpus, model).split()) != 0
    assert message in capsys.readouterr().err


def test_a_bad_recording_keeps_its_row_and_text_stays_text(unseen, model, tmp_path, capsys):
    rows = records(unseen)[:3]
    rows[1] |= {"path": "gone.wav", "id": "=1+1<script>"}
    assert run("test", ckpt_path=model, data_manifest=write_records(tmp_path / "m.csv", rows), out=tmp_path) == 0
    assert "1 x missing file" in capsys.readouterr().out
    found = read_csv(tmp_path / "predictions.csv")
    assert list(found[0]) == ["id", "path", "status", "predicted", "p_synthetic-round", "p_synthetic-wide"]
    assert [row["status"].split(":")[0] for row in found] == ["ok", "missing file", "ok"]
    assert (found[1]["id"], found[1]["predicted"]) == ("'=1+1<script>", "")
    assert "=1+1&lt;script&gt;" in (tmp_path / "report.html").read_text()
    assert [file.name for file in tmp_path.glob(".*")] == [RECORD]


def test_predict_takes_folders_and_loggers_get_the_scores(corpus, unseen, model, store, tmp_path):
    assert run("predict", corpus.parent, ckpt_path=model, out=tmp_path / "p.csv") == 0
    assert [row["predicted"] for row in read_csv(tmp_path / "p.csv")] == [row.label for row in read_manifest(corpus)]
    logger = json.dumps({"class_path": "CSVLogger", "init_args": {"save_dir": str(tmp_path)}})
    assert run("test", ckpt_path=model, data_manifest=unseen, data_store=store, trainer_logger=logger) == 0
    assert read_csv(next(tmp_path.glob("lightning_logs/*/metrics.csv")))[0]["test/uar"] == "1.0"


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_opening_a_checkpoint_runs_no_code(model, tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    for change in ({"classes": Touch(tmp_path / "ran")}, {"head": {"name": "planted.Head"}}):
        torch.save(torch.load(model) | change, tmp_path / "bad.ckpt")
        assert run("predict", "a.wav", ckpt_path=tmp_path / "bad.ckpt", out=tmp_path / "p.csv") == 1
    assert not (tmp_path / "ran").exists()


def test_the_overview_imports_no_torch():
    script = "import sys, atexit; from accent_torch.cli.main import main\n"
    script += "atexit.register(lambda: print('torch' in sys.modules)); main(['--help'])"
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert all(word in printed for word in [*COMMANDS, "phonetic-paper"])
    assert printed.endswith("False\n")


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    printed = capsys.readouterr().out
    assert COMMANDS[command] in printed
    if command in ("fit", "predict", "extract", "explain"):
        assert all(word in printed for word in ("--trainer.precision", "--data.batch_mb", "Decoder processes for"))


def test_demo_and_the_python_examples(tmp_path, capsys, corpus, monkeypatch):
    assert run("demo", out=tmp_path) == 0
    assert "synthetic data" in capsys.readouterr().out
    for recipe in ("phonetic", "visual-paper"):
        assert json.loads((tmp_path / recipe / "metrics.json").read_text())["uar"] > 0.85
    monkeypatch.chdir(tmp_path)
    examples = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[1] / "docs/python.md").read_text(), re.DOTALL)
    exec("\n".join(examples), {})
    printed = capsys.readouterr().out
    assert "speaker01-0 ok synthetic-wide" in printed
    assert "learnt [True, True, True, True]" in printed
    assert run("demo", write_records(tmp_path / "own.csv", records(corpus)[:12]), out=tmp_path / "own") == 0
    assert "predict --ckpt_path" in capsys.readouterr().out


def test_two_ranks_equal_one(corpus, model, tmp_path):
    def two_ranks(command, **options):
        line = arguments(command, trainer_devices=2, trainer_accelerator="cpu", **options)
        subprocess.run([sys.executable, "-m", "accent_torch", *line], check=True, timeout=300)

    two_ranks("fit", config="phonetic", data_manifest=corpus, out=tmp_path)
    ours, theirs = (torch.load(path)["state_dict"] for path in (tmp_path / "model.ckpt", model))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
    options = {"config": "phonetic", "data_manifest": corpus}
    two_ranks("extract", out=tmp_path / "two", **options)
    two_ranks("evaluate", out=tmp_path / "two", folds=3, **options)
    single = evaluate(tmp_path / "one", folds=3, data_store=tmp_path / "one", **options)
    torch.testing.assert_close(
        *(list(accent_torch.open_store(tmp_path / name)) for name in ("one", "two")), atol=1e-4, rtol=0, equal_nan=True
    )
    assert json.loads((tmp_path / "two/metrics.json").read_text())["confusion"] == single["confusion"]
    for ours, theirs in zip(*(read_csv(tmp_path / name / "predictions.csv") for name in ("one", "two")), strict=True):
        assert float(ours["p_synthetic-wide"]) == pytest.approx(float(theirs["p_synthetic-wide"]), abs=1e-4)
    one = write_records(tmp_path / "one.csv", records(corpus)[:1])  # fewer items than ranks
    two_ranks("predict", ckpt_path=model, data_manifest=one, out=tmp_path / "two.csv")
    run("predict", ckpt_path=model, data_manifest=one, out=tmp_path / "single.csv")
    assert read_csv(tmp_path / "two.csv") == read_csv(tmp_path / "single.csv")
