"""Checkpoints hold tensors and plain values only, so opening one never runs code from it."""

import io
from pathlib import Path
from typing import Any

import torch

from accent_torch.classifier import Classifier
from accent_torch.data.files import write_file
from accent_torch.errors import InputError
from accent_torch.frontends import Aligner, FrontEnd
from accent_torch.heads import Head

FORMAT_VERSION = 1


def write_checkpoint(path: Path, model: Classifier | Aligner) -> None:
    checkpoint: dict[str, Any] = {"format_version": FORMAT_VERSION}
    if isinstance(model, Classifier):
        checkpoint |= {name: getattr(model, name).describe() for name in ("frontend", "head", "aligner")}
        checkpoint |= {"classes": model.classes, "speakers": model.speakers}
    else:
        checkpoint["aligner"] = model.describe()
    # A copy, since saving a view would also save the training data around it.
    checkpoint["state_dict"] = {name: tensor.to("cpu", copy=True) for name, tensor in model.state_dict().items()}
    torch.save(checkpoint, content := io.BytesIO())
    write_file(path, content.getvalue())


def _read(path: Path) -> Classifier | Aligner:
    if not path.is_file():
        raise InputError(f"{path}: no such file. `accent-torch fit --out DIR` writes DIR/model.ckpt.")
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        if checkpoint["format_version"] != FORMAT_VERSION:
            raise InputError(f"{path}: its format is newer than this accent-torch reads. Upgrade it.")
        aligner = Aligner.from_description(checkpoint["aligner"] | {"lexicon": None})  # never a file of its choosing
        model: Classifier | Aligner = aligner
        if "head" in checkpoint:
            frontend, head = (
                FrontEnd.from_description(checkpoint["frontend"]),
                Head.from_description(checkpoint["head"]),
            )
            model = Classifier(frontend, head, aligner)
            model.classes, model.speakers = checkpoint["classes"], checkpoint["speakers"]
        model.load_state_dict(checkpoint["state_dict"])
    except (InputError, PermissionError):
        raise
    except Exception as error:
        raise InputError(f"{path}: not an accent-torch checkpoint, or a damaged one.") from error
    return model


def read_checkpoint(path: Path) -> Classifier:
    if isinstance(model := _read(path), Aligner):
        raise InputError(f"{path} holds only an aligner. `accent-torch fit` writes a model that can classify.")
    return model


def read_aligner(path: Path) -> Aligner:
    """From what either `align` or `fit` wrote."""
    model = _read(path)
    if not (aligner := model if isinstance(model, Aligner) else model.aligner).fitted:
        raise InputError(f"{path} holds no trained aligner. Leave out --ckpt_path to train one on this corpus.")
    return aligner
