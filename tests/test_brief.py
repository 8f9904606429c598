"""What the project promises of how it computes, whatever would be faster."""

import os
import subprocess
import sys
from collections import defaultdict
from types import SimpleNamespace
from typing import ClassVar

import kornia
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import Callback
from support import features, records, run, write_records
from torch.overrides import TorchFunctionMode

import accent_torch
from accent_torch.data.manifest import Row, read_manifest
from accent_torch.frontends import MouthFeatures
from accent_torch.ops.descriptors import DESCRIPTORS


class Calls(TorchFunctionMode):
    """The tensors that each torch function is first given."""

    def __init__(self):
        super().__init__()
        self.inputs = defaultdict(list)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.inputs[function] += args[:1]
        return function(*args, **kwargs or {})


def test_the_warp_samples_through_kornia(corpus, monkeypatch):
    rows, remap = read_manifest(corpus)[:1], kornia.geometry.transform.remap
    (plain,) = features(MouthFeatures(), rows, ["difference"])
    monkeypatch.setattr(kornia.geometry.transform, "remap", lambda *given, **named: remap(*given, **named) / 2)
    (halved,) = features(MouthFeatures(), rows, ["difference"])
    np.testing.assert_allclose(2 * halved["difference"], plain["difference"], atol=1e-3)
    assert np.abs(plain["difference"]).max() > 0.1


@pytest.mark.parametrize("name", DESCRIPTORS)
def test_each_descriptor_convolves_the_image(name):
    rois, descriptor = torch.rand(3, 64, 64), DESCRIPTORS[name]()
    with Calls() as calls:
        descriptor(rois)
    first = calls.inputs[F.conv2d][0]
    assert (first.data_ptr(), first.numel()) == (rois.data_ptr(), rois.numel())


class Watcher(Callback):
    seen: ClassVar = []

    def on_predict_batch_end(self, trainer, module, outputs, batch, *_):
        self.seen.append(([row.id for row in batch.rows], len(batch["samples"]), module.work.frontend.dtype))


@pytest.fixture
def watched(corpus, tmp_path, monkeypatch):
    """Extract with a user's callback, and return what it saw."""
    monkeypatch.setitem(sys.modules, "users_module", SimpleNamespace(Watcher=Watcher))
    monkeypatch.setattr(Watcher, "__module__", "users_module")

    def extract(**options):
        Watcher.seen.clear()
        manifest = write_records(tmp_path / "m.csv", [row | {"id": n} for n, row in enumerate(records(corpus)[:6])])
        assert (
            run(
                "extract",
                data_manifest=manifest,
                out=tmp_path / "store",
                trainer_callbacks="users_module.Watcher",
                **options,
            )
            == 0
        )
        return list(Watcher.seen)

    return extract


def test_a_users_callback_sees_each_media_batch_of_extract(watched):
    seen = watched(config="phonetic", data_batch_mb=10)
    assert len(seen) > 1
    assert sorted(name for ids, *_ in seen for name in ids) == list("012345")
    assert all(pieces == len(ids) for ids, pieces, _ in seen)
    assert watched(config="phonetic") == []


def test_rows_that_the_trainer_leaves_out_are_counted(watched, capsys):
    watched(config="phonetic", data_batch_mb=1, trainer_limit_predict_batches=2)
    assert "4 x not processed" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("precision", "dtype"),
    [(32, torch.float32), ("bf16-mixed", torch.bfloat16), ("bf16-true", torch.bfloat16), (None, None)],
)
def test_the_precision_reaches_the_encoder(watched, encoder, precision, dtype):
    with Calls() as calls:
        watched(
            config="pooled",
            model_frontend_model=encoder,
            trainer_accelerator="cpu",
            trainer_precision=precision or "null",
        )
    native = (
        torch.bfloat16
        if any(torch.cpu.get_capabilities().get(f"{unit}_bf16") for unit in ("avx512", "amx"))
        else torch.float32
    )
    assert {tensor.dtype for tensor in calls.inputs[F.linear] if tensor.dim() == 3} == {dtype or native}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_precision_reaches_the_tracker(real_data, dtype):
    rows = [Row("", str(real_data / "grid/s1/bbaf2n.mp4"), start=1.0, end=1.5)]
    with Calls() as calls:
        (found,) = features(MouthFeatures(), rows, ["landmarks"], dtype)
    assert {tensor.dtype for tensor in calls.inputs[F.conv2d] if tensor.shape[-1] > 64} == {dtype}
    assert np.abs(found["landmarks"] - features(MouthFeatures(), rows, ["landmarks"])[0]["landmarks"]).mean() < 0.1


def test_a_store_serves_any_precision_unless_one_is_asked_for(watched, encoder, tmp_path):
    options = {"config": "pooled", "model_frontend_model": encoder}
    assert watched(**options, trainer_precision="bf16-mixed")
    assert not watched(**options)
    assert watched(**options, trainer_precision=32)
    assert len(accent_torch.open_store(tmp_path / "store")) == 6


SWITCHES = [
    'torch.set_float32_matmul_precision("medium")',
    "torch.backends.cuda.matmul.allow_tf32 = True",
    'torch.backends.fp32_precision = "tf32"',
    'torch.backends.cuda.matmul.fp32_precision = "tf32"',
    'torch.backends.mkldnn.conv.fp32_precision = torch.backends.mkldnn.matmul.fp32_precision = "bf16"',
]
EXACT = """
import os, sys, torch
from accent_torch.estimators.pca import PCA
from accent_torch.ops.descriptors import DESCRIPTORS
from accent_torch.ops.precision import full_precision
b, rois = torch.backends, torch.rand(64, 64, 64)
state = lambda: [part.fp32_precision for part in (b.cuda.matmul, b.cudnn.conv, b.mkldnn.matmul, b.mkldnn.conv)]
results = lambda: [*(make()(rois) for make in made), PCA().fit(rois.flatten(1))(rois.flatten(1))]
made = [lambda own=make(): own for make in DESCRIPTORS.values()]
torch.set_num_threads(1)
exact = results()
for switch in sys.argv[1:]:
    if not os.fork():
        exec(switch)
        before = state()
        with torch.autocast("cpu"):
            same = all(map(torch.equal, results(), exact))
        with full_precision():
            inside = set(state()) <= {"ieee", "none"} and not b.cuda.matmul.allow_tf32
        os._exit(not (same and inside and state() == before))
    assert not os.wait()[1], switch
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="each switch needs a process of its own")
def test_solvers_and_descriptors_stay_exact_whichever_switch_is_set_and_leave_it_so():
    subprocess.run([sys.executable, "-c", EXACT, *SWITCHES], check=True)
