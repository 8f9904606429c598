import ast
from pathlib import Path

import pytest
import torch

import accent_torch
from accent_torch.classifier import Classifier
from accent_torch.data.manifest import Row, read_manifest
from accent_torch.frontends import MouthFeatures, SegmentFeatures, SpeechEncoder, SpeechFrames
from accent_torch.heads import DeepPhoneLDA, PhoneLDA, PhoneRecognisers, PooledLDA, SoftWords, VisualWords
from accent_torch.workspace import Workspace

LAYERS = [
    {"ragged", "errors", "progress"},
    {"ops"},
    {"estimators", "configurable"},
    {"frontends", "heads", "data"},
    {"evaluation", "extraction", "classifier", "fusion", "episodes", "checkpoint", "workspace", "alignment"},
    {"reporting", "listening"},
    {"training"},
    {"benchmark", "commands", "cli", "usage", "demo", "__init__", "__main__"},
]
ROOT = Path(accent_torch.__file__).parent


def test_imports_point_one_way_and_only_training_knows_lightning():
    level = {name: number for number, names in enumerate(LAYERS) for name in names}
    for file in ROOT.rglob("*.py"):
        own = file.relative_to(ROOT).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                for alias in node.names:
                    package, *inner = ".".join(filter(None, [getattr(node, "module", ""), alias.name])).split(".")
                    assert package != "lightning" or own in ("training", "cli"), file
                    assert (
                        package != "accent_torch"
                        or level.get(inner[0] if inner else "", level["__init__"]) <= level[own]
                    ), (file, inner)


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
