"""Checkpoints hold tensors and plain values only, so opening one never runs code from it."""

import io
from pathlib import Path

import torch

from accent_torch.classifier import Classifier
from accent_torch.data.files import write_file
from accent_torch.errors import InputError
from accent_torch.frontends import FrontEnd
from accent_torch.heads import Head

FORMAT_VERSION = 1


def write_checkpoint(path: Path, classifier: Classifier) -> None:
    checkpoint = {
        "format_version": FORMAT_VERSION,
        "frontend": classifier.frontend.describe(),
        "head": classifier.head.describe(),
        "classes": classifier.classes,
        "speakers": classifier.speakers,
        # A copy, since saving a view would also save the training data around it.
        "state_dict": {name: tensor.to("cpu", copy=True) for name, tensor in classifier.state_dict().items()},
    }
    torch.save(checkpoint, content := io.BytesIO())
    write_file(path, content.getvalue())


def read_checkpoint(path: Path) -> Classifier:
    if not path.is_file():
        raise InputError(f"{path}: no such file. `accent-torch fit --out DIR` writes DIR/model.ckpt.")
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        if checkpoint["format_version"] != FORMAT_VERSION:
            raise InputError(f"{path}: its format is newer than this accent-torch reads. Upgrade it.")
        frontend, head = FrontEnd.from_description(checkpoint["frontend"]), Head.from_description(checkpoint["head"])
        classifier = Classifier(frontend, head)
        classifier.classes, classifier.speakers = checkpoint["classes"], checkpoint["speakers"]
        classifier.load_state_dict(checkpoint["state_dict"])
    except (InputError, PermissionError):
        raise
    except Exception as error:
        raise InputError(f"{path}: not an accent-torch checkpoint, or a damaged one.") from error
    return classifier
