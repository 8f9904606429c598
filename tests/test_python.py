"""The Python calls, against the commands."""

import json
import logging
import os
import random
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from support import evaluate, read_csv, records, run, sound_of, write_records, write_whisper

import accent_torch
from accent_torch import InputError
from accent_torch.alignment import recogniser
from accent_torch.frontends import SegmentFeatures
from accent_torch.heads import Head


def in_memory(row):
    return row | {"path": None, "bytes": Path(row["path"]).read_bytes()}


def process_state():
    generators = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()
    level = logging.getLogger("lightning.pytorch").level
    return generators, level, dict(os.environ), torch.get_num_threads(), torch.is_grad_enabled(), list(sys.path)


def weights(model):
    return {name: tensor.cpu() for name, tensor in model.state_dict().items()}


def test_fit_gives_the_commands_model_and_leaves_the_process_alone(corpus, store, phonetic_model, tmp_path, capfd):
    capfd.readouterr()
    before = process_state()
    with warnings.catch_warnings(action="error", category=UserWarning):
        model = accent_torch.fit("phonetic", pd.DataFrame(map(in_memory, records(corpus))), store=store)
    assert process_state() == before and capfd.readouterr() == ("", "")
    model.save(tmp_path / "model.ckpt")
    ours, theirs = torch.load(tmp_path / "model.ckpt"), torch.load(phonetic_model)
    torch.testing.assert_close(ours.pop("state_dict"), theirs.pop("state_dict"), atol=1e-4, rtol=1e-4)
    assert ours == theirs
    assert model.record == json.loads((phonetic_model.parent / "fit.json").read_text())


def test_keywords_are_the_options_also_in_fine_tuning(corpus, store, tmp_path, capfd):
    settings = {"seed": 3, "head": {"shrinkage": np.float64(0.4)}, "max_epochs": 1, "learning_rate": 0.1}
    options = {"seed_everything": 3, "model_head_shrinkage": 0.4, "trainer_max_epochs": 1, "model.learning_rate": 0.1}
    assert run("fit", config="phonetic", data_manifest=corpus, data_store=store, out=tmp_path / "a", **options) == 0
    capfd.readouterr()
    logging.getLogger("lightning.pytorch").setLevel(logging.INFO)
    before = process_state()
    model = accent_torch.fit("phonetic", corpus, store=store, out=tmp_path / "b", **settings)
    assert process_state() == before and capfd.readouterr() == ("", "")
    assert model.head.shrinkage == 0.4 and "fine_tuning" in model.record["chosen"]
    # Each can also go on from the other's settings.
    assert run("fit", config=tmp_path / "b/config.yaml", out=tmp_path / "c") == 0
    others = [accent_torch.load(tmp_path / name / "model.ckpt") for name in "abc"]
    for other in [*others, accent_torch.fit(tmp_path / "a/config.yaml", corpus)]:
        torch.testing.assert_close(weights(other), weights(model))


def test_evaluate_gives_the_commands_metrics_and_warns_of_failures(corpus, store, tmp_path):
    rows = records(corpus)
    rows[3]["path"] = str(tmp_path / "gone.wav")
    manifest = write_records(tmp_path / "m.csv", rows)
    expected = evaluate(tmp_path, config="phonetic", data_manifest=manifest, data_store=store, folds=2)
    with pytest.warns(UserWarning, match="Scored 23 of 24 recordings; 1 failed.\n.*missing file") as caught:
        result = accent_torch.evaluate("phonetic", rows, "kfold", folds=2, store=store)
    assert {warning.filename for warning in caught if "Scored" in str(warning.message)} == {__file__}
    assert dict(result) == expected and result.uar == expected["uar"]
    assert [p.predicted or "" for p in result.predictions] == [
        row["predicted"] for row in read_csv(tmp_path / "predictions.csv")
    ]
    with pytest.warns(UserWarning, match="Fitted on 23 of 24"):
        assert len(accent_torch.fit("phonetic", manifest, store=store).record["failed"]) == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"recipe": "nothing"}, "neither a file nor a recipe"),
        ({"recipe": None}, 'Give a recipe, such as "phonetic"'),
        ({"stor": "x"}, 'Did you mean "store"'),
        ({"shrinkage": 0.1}, 'Give `head={"shrinkage": ...}`'),
        ({"head": {"shrinkag": 0.1}}, 'Did you mean "shrinkage"'),
        ({"head": {"shrinkage": 3}}, "between 0 and 1"),
        ({"head": {"shrinkage": "much"}}, "shrinkage"),
        ({"head": Head}, r"an object of your own, such as Head\(\)"),
        ({"lips_head": {}}, "The recipe has no lips_head"),
        ({"recipe": "visual", "aligner": {"minutes": 1}}, "`aligner` would have no effect"),
        ({"learning_rate": 0.1}, "`learning_rate` would have no effect.* `max_epochs`"),
        ({"recipe": "hmm", "max_epochs": 1}, "Leave out `max_epochs`"),
        ({"protocol": "loso", "folds": 3}, "`folds` would have no effect"),
        ({"protocol": "some"}, "kfold"),
        ({"num_workers": "many"}, "num_workers"),
        ({"device": "cuda:99"}, "Leave out `device`"),
        ({"seed": -1}, "whole number"),
        ({"sample_rate": 8000}, "no effect"),
        ({"columns": {"label": "accent"}}, 'no column "accent", which `columns` gives'),
    ],
)
def test_mistakes_are_named_in_pythons_terms(corpus, settings, message):
    with pytest.raises(InputError, match=message) as caught:
        accent_torch.evaluate(**{"recipe": "phonetic", "corpus": corpus} | settings)
    assert "--" not in str(caught.value)


def test_memory_gives_the_files_answers_without_a_process(phonetic_model, unseen, monkeypatch):
    model, rows = accent_torch.load(phonetic_model), records(unseen)
    expected = [prediction.probabilities for prediction in model.predict(unseen)]
    monkeypatch.setattr(subprocess, "Popen", None)
    assert [prediction.probabilities for prediction in model.predict(map(in_memory, rows))] == expected
    waves = [{"array": torch.from_numpy(sound_of(row)), "alignment": row["alignment"]} for row in rows]
    for prediction, own in zip(model.predict(waves, sample_rate=16_000), expected, strict=True):
        assert prediction.probabilities == pytest.approx(own, abs=1e-3)
    assert model.predict([]) == []


def test_the_recogniser_is_loaded_once(phonetic_model, unseen, tmp_path, monkeypatch):
    loads, load = [], recogniser.Whisper.__init__
    monkeypatch.setattr(recogniser.Whisper, "__init__", lambda *given: (loads.append(1), load(*given))[1])
    model, folder = accent_torch.load(phonetic_model), write_whisper(tmp_path)
    for row in records(unseen)[:2]:
        model.predict(sound_of(row), sample_rate=16_000, recogniser=folder)
    assert len(loads) == 1


def test_priors_follow_bayes_rule(phonetic_model, unseen):
    model, given = accent_torch.load(phonetic_model), [in_memory(records(unseen)[0]), b""]
    (round_, wide), equal = model.classes, model.predict(given)[0].probabilities
    weighted, failed = model.predict(given, priors={round_: 1, wide: 9})
    assert weighted.probabilities[wide] == pytest.approx(9 * equal[wide] / (equal[round_] + 9 * equal[wide]))
    assert (failed.predicted, failed.probabilities) == (None, {})
    assert model.predict(given[0], priors=pd.Series({round_: 0, wide: 5}))[0].probabilities == {round_: 0, wide: 1}
    for priors in ({wide: 1}, {round_: 1, wide: 1, "x": 1}, {round_: -1, wide: 2}, {round_: np.nan, wide: 1}, [1, 1]):
        with pytest.raises(InputError, match=r"^`priors` "):
            model.predict(given, priors=priors)


def test_embed_keeps_the_place_of_what_fails(phonetic_model, unseen):
    model, rows = accent_torch.load(phonetic_model), list(map(in_memory, records(unseen)))
    with pytest.warns(UserWarning, match="1 x empty file"):
        vectors = model.embed([rows[0], b"", rows[1]])
    assert vectors[1].isnan().all()
    torch.testing.assert_close(vectors[[2, 0]], model.embed(rows[1::-1]))
    assert not vectors[0].allclose(vectors[2])
    with pytest.raises(InputError, match="empty file"):
        model.embed(b"")


class Layer(Head):
    columns = ("vector",)

    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(67, 2)

    def fit(self, batches, targets, seed=0):
        torch.nn.init.normal_(self.linear.weight)
        return {}

    def forward(self, batch):
        return self.linear(batch["vector"].mean().nan_to_num())


def variant(name="Variant", **members):
    return type(name, (Layer,), members | {"__module__": __name__})


def test_a_head_that_draws_random_numbers_follows_the_seed(corpus, store):
    head = Layer()
    first, again, other = (accent_torch.fit("phonetic", corpus, head=head, store=store, seed=n).head for n in (0, 0, 1))
    assert first.linear.weight.equal(again.linear.weight)
    assert not any(first.linear.weight.equal(own.linear.weight) for own in (other, head))


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"name": "PooledLDA"}, "Rename it"),
        ({"__init__": lambda self, size=1: Layer.__init__(self)}, 'keep its argument "size"'),
        ({"__init__": lambda self, at=Path(): Layer.__init__(self) or setattr(self, "at", at)}, "cannot hold"),
        ({"fit": lambda self, *_: setattr(self, "means", torch.ones(2)) or {}}, 'lose Variant\'s "means"'),
        ({"fit": lambda self, *_: setattr(self, "late", torch.nn.Linear(1, 1)) or {}}, '"late.weight"'),
    ],
)
def test_a_head_that_would_not_come_back_is_refused(corpus, store, tmp_path, members, message):
    with pytest.raises(InputError, match=message):
        accent_torch.fit("phonetic", corpus, head=variant(**members)(), store=store).save(tmp_path / "model.ckpt")
    assert not (tmp_path / "model.ckpt").exists()


def test_a_reader_that_the_decoders_cannot_import_is_refused_for_files_only(corpus):
    class Local(SegmentFeatures):
        def reader(self):
            return lambda row, read=super().reader(): read(row)  # noqa: B008

    with pytest.raises(InputError, match="cannot import Local's reader"):
        accent_torch.fit("phonetic", corpus, frontend=Local())
    assert not accent_torch.fit("phonetic", map(in_memory, records(corpus)[:12:2]), frontend=Local()).record["failed"]
