import os
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import settings
from support import run, write_encoder

from accent_torch.data.synthetic import write_corpus

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers have a core each
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

settings.register_profile("quick", max_examples=30, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


GPUS = ["standin"] if "standin" in sys.modules else ["cuda"] if torch.cuda.is_available() else []


def pytest_ignore_collect(collection_path):
    """The stand-in changes its process for good, so test_gpu_check.py gives its tests one of their own."""
    return (collection_path.name == "on_standin" and GPUS != ["standin"]) or None


@pytest.fixture(params=["cpu", *GPUS])
def device(request):
    return torch.device(request.param, *[0] * (request.param != "cpu"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def real_data():
    if "ACCENT_TORCH_TEST_DATA" not in os.environ:
        pytest.skip("ACCENT_TORCH_TEST_DATA is not set")
    return Path(os.environ["ACCENT_TORCH_TEST_DATA"])


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """The manifest of a synthetic corpus of 12 speakers. Tests must not change its files."""
    return write_corpus(tmp_path_factory.mktemp("corpus"), speakers=12)


@pytest.fixture(scope="session")
def unseen(tmp_path_factory):
    """The manifest of four clips of other voices."""
    return write_corpus(tmp_path_factory.mktemp("unseen"), speakers=2, seed=1)


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    """For the features of `corpus`, so that they are extracted once."""
    return tmp_path_factory.mktemp("store")


@pytest.fixture(scope="session")
def phonetic_model(corpus, store, tmp_path_factory):
    out = tmp_path_factory.mktemp("model")
    assert run("fit", config="phonetic", data_manifest=corpus, data_store=store, out=out) == 0
    return out / "model.ckpt"


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    write_encoder(folder := tmp_path_factory.mktemp("encoder"))
    return str(folder)


def pytest_collection_modifyitems(items):
    """The longest tests go first, so that no worker is left with one at the end."""
    items.sort(key=lambda item: item.path.name != "test_gpu_check.py")
