import ast
import re
from pathlib import Path

import pytest
import torch

import accent_torch
from accent_torch.data.manifest import Row, read_manifest
from accent_torch.extraction.workspace import Workspace
from accent_torch.frontends import MouthFeatures, SegmentFeatures, SpeechEncoder, SpeechFrames
from accent_torch.heads import DeepPhoneLDA, PhoneLDA, PhoneRecognisers, PooledLDA, SoftWords, VisualWords
from accent_torch.model.classifier import Classifier

RANKS = """errors transfer replay ragged ops estimators phonetics formats store data media networks frontends
extraction alignment heads model evaluation listening reporting training benchmark cli __init__ __main__""".split()
ROOT = Path(accent_torch.__file__).parent


def imported(file):
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield from (".".join(filter(None, [getattr(node, "module", ""), a.name])).split(".") for a in node.names)


def test_imports_point_one_way_and_only_training_knows_lightning():
    for file in ROOT.rglob("*.py"):
        own = file.relative_to(ROOT).parts[0].removesuffix(".py")
        for package, *inner in imported(file):
            assert package != "lightning" or own in ("training", "cli"), file
            if package == "accent_torch":
                assert RANKS.index(inner[0] if inner else "__init__") <= RANKS.index(own), (file, inner)
                assert (own, inner[0]) != ("heads", "frontends"), file
            assert own not in ("ops", "estimators") or package not in ("threading", "ctypes", "os"), file


def test_the_manual_shows_every_package_in_its_rank():
    table = (ROOT.parent / "docs/architecture.md").read_text(encoding="utf-8")
    assert re.findall(r"^\| `([a-z]+)(?:/|\.py)` ", table, re.MULTILINE) == RANKS[-3::-1]


def run_with_another_default_device(classifier, rows, folder):
    """A tensor made without naming its device lands on "meta" here, and fails as it would beside a GPU's tensors."""
    with torch.device("meta"):
        extracted = classifier.extract(Workspace(folder), rows)
        classifier.fit(extracted)
        return [prediction.predicted for prediction in classifier.score(extracted)]


@pytest.mark.parametrize(
    "make",
    [
        lambda: Classifier(SpeechFrames(), PhoneRecognisers()),
        lambda: Classifier(
            SegmentFeatures(), PhoneLDA(1, True, pooling=0.5, standardise=True, rhythm=True, saturation=1)
        ),
        lambda: Classifier(MouthFeatures(outputs=["dct", "dwt", "lbp", "hog", "roi", "landmarks"]), VisualWords("pca")),
        lambda: Classifier(MouthFeatures(), SoftWords(["still-dct", "lips"], words=8)),
    ],
)
def test_every_tensor_follows_the_models_device(corpus, tmp_path, make):
    rows = read_manifest(corpus)[:8]
    assert run_with_another_default_device(make(), rows, tmp_path) == [row.label for row in rows]


@pytest.mark.parametrize("head", [DeepPhoneLDA, PooledLDA])
def test_the_encoders_tensors_follow_it_too(corpus, encoder, tmp_path, head):
    rows, classifier = read_manifest(corpus)[:8], Classifier(SpeechEncoder(encoder), head())
    assert run_with_another_default_device(classifier, rows, tmp_path) == [row.label for row in rows]


def test_the_trackers_tensors_follow_it_too(real_data, tmp_path):
    rows = [row for row in read_manifest(real_data / "grid/last-word.csv") if row.label in ("now", "soon")][:10]
    rows.append(Row("", str(real_data / "formats/video/no_face.mp4"), "none", "now", end=1))
    predicted = run_with_another_default_device(Classifier(MouthFeatures(25), VisualWords()), rows, tmp_path)
    assert [label is not None for label in predicted] == [True] * 10 + [False]
