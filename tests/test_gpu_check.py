"""The CUDA branches, on the stand-in device. It needs a CUDA build of torch, and a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[1]
ENVIRONMENT = os.environ | {"PYTHON": sys.executable, "PYTHONPATH": str(ROOT / "tests"), "CUDA_VISIBLE_DEVICES": ""}
pytestmark = pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="this torch has no CUDA kernels to list")


def output_of(*command, **variables):
    done = subprocess.run(command, cwd=ROOT, env=ENVIRONMENT | variables, capture_output=True, text=True, check=False)
    return done.returncode, done.stdout + done.stderr


def test_every_recipe_keeps_to_its_budgets():
    status, printed = output_of(sys.executable, "-m", "standin", "pytest", "-q", "tests/on_standin")
    assert status == 0, printed


def test_gpu_check_runs_every_step():
    status, printed = output_of("scripts/gpu-check", "--standin", "--small")
    assert status == 0, printed
    assert printed.count("probabilities within") == 9
    assert printed.count("not timed") + printed.count("skipped: the face") >= 16


def test_gpu_check_goes_on_after_a_failure():
    line = "scripts/gpu-check --standin --small --only visual-paper dct".split()
    status, printed = output_of(*line, ACCENT_TORCH_NVDEC="many")
    assert (status, "| visual-paper | FAILED" in printed, "| dct | 64 frames" in printed) == (1, True, True), printed
