"""What released versions wrote still opens, and gives the answers that they gave."""

import shutil
from pathlib import Path
from typing import ClassVar

import numpy as np
import pytest
from support import assert_same, read_csv, run

import accent_torch
from accent_torch.benchmark.recipes import has_encoder
from accent_torch.cli.main import main
from accent_torch.data.manifest import read_manifest
from accent_torch.heads.phone_lda import PhoneLDA

RELEASED = Path(__file__).parent / "released"
CLIPS = RELEASED / "clips/manifest.csv"


@pytest.mark.parametrize("checkpoint", sorted(RELEASED.glob("*/*.ckpt")), ids=lambda p: f"{p.parent.name}-{p.stem}")
def test_checkpoints(checkpoint, device):
    model, rows = accent_torch.load(checkpoint, device), read_manifest(CLIPS)
    half = [("bf16-mixed", 0.05)] * has_encoder(model)
    for precision, tolerance in [(None, 1e-3), *half]:
        for found, old in zip(model.predict(rows, precision), read_csv(checkpoint.with_suffix(".csv")), strict=True):
            assert (found.id, found.status, found.predicted) == (old["id"], "ok", old["predicted"])
            assert found.probabilities == pytest.approx({c: float(old[f"p_{c}"]) for c in model.classes}, abs=tolerance)


@pytest.mark.parametrize("release", ["43b2021", "6a5ae0d"])
def test_stores_open_whole_and_keep_their_columns_when_they_are_used_again(release, tmp_path):
    store = shutil.copytree(RELEASED / release / "store", tmp_path / "store")
    for recipe, name in (("phonetic", "Segment"), ("visual-paper", "Mouth")):
        features = accent_torch.open_store(store, name)
        assert len(features) == 2
        assert_same(features.arrays(0), dict(np.load(RELEASED / release / f"{name}.npz")), 0)
        other = {"model_head_descriptor": "lbp"} if name == "Mouth" else {}
        assert run("extract", config=recipe, data_manifest=CLIPS, out=store, **other) == 0
        found = accent_torch.open_store(store, name).arrays(0)
        assert_same({column: found[column] for column in features.arrays(0)}, features.arrays(0))


def test_a_saved_config_is_understood(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["fit", "--config", str(RELEASED / "6a5ae0d/config.yaml"), "--out", "x", "--print_config"])
    assert "minutes: 5" in capsys.readouterr().out


def test_a_head_may_use_the_names_that_the_manual_gave():
    class Own(PhoneLDA):
        knobs: ClassVar = {"votes": None}

        def understudy(self, fold, batches, targets, seed=0):
            return fold

    assert (Own.tunable, Own().without_fold(3, [], None)) == ({"votes": None}, 3)
