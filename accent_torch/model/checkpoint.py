"""Checkpoints hold tensors and plain values only, so opening one never runs code from it."""

import io
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from accent_torch.alignment.aligner import Aligner
from accent_torch.errors import InputError
from accent_torch.formats.files import write_file
from accent_torch.frontends import FrontEnd
from accent_torch.heads import Head
from accent_torch.model.base import Model
from accent_torch.model.classifier import Classifier
from accent_torch.model.fusion import Fusion

FORMAT_VERSION = 3
_WINDOW_AMOUNTS = {"DeepPhoneLDA": 120, "PooledLDA": 14}  # format 2 weakened the scores of less speech than that
_PREFIXES = ("", "lips_")  # of each stream's keys


def write_checkpoint(path: Path, model: Model | Aligner) -> None:
    checkpoint: dict[str, Any] = {"format_version": FORMAT_VERSION}
    if isinstance(model, Model):
        for prefix, stream in zip(_PREFIXES, model.streams, strict=False):
            checkpoint |= {prefix + name: getattr(stream, name).describe() for name in ("frontend", "head", "aligner")}
        checkpoint |= {"classes": model.classes, "speakers": model.speakers}
    else:
        checkpoint["aligner"] = model.describe()
    # A copy, since saving a view would also save the training data around it.
    checkpoint["state_dict"] = {name: tensor.to("cpu", copy=True) for name, tensor in model.state_dict().items()}
    torch.save(checkpoint, content := io.BytesIO())
    write_file(path, content.getvalue())


def _aligner(description: dict[str, Any]) -> Aligner:
    return Aligner.from_description(description | {"lexicon": None})  # never a file of the checkpoint's choosing


def _with_pauses(description: dict[str, Any]) -> dict[str, Any]:
    """Before format 3, these two heard the pauses."""
    return ({"pauses": True} if description["name"] in ("SpeechEncoder", "PhoneRecognisers") else {}) | description


def _model(checkpoint: dict[str, Any]) -> Model:
    streams = [
        Classifier(
            FrontEnd.from_description(_with_pauses(checkpoint[prefix + "frontend"])),
            Head.from_description(_with_pauses(checkpoint[prefix + "head"])),
            _aligner(checkpoint[prefix + "aligner"]),
        )
        for prefix in _PREFIXES
        if prefix + "head" in checkpoint
    ]
    model = Fusion(*streams) if len(streams) > 1 else streams[0]
    for part in (model, *streams):
        part.classes, part.speakers = checkpoint["classes"], checkpoint["speakers"]
    for stream in streams:
        stream.frontend.exact_by_default = checkpoint["format_version"] < 3  # so that it gives the answers that it gave
    return model


def _migrated(state: dict[str, Tensor], model: Model | Aligner) -> dict[str, Tensor]:
    """What an earlier format lacks stays empty: fingerprints and, in format 1, calibration. There, votes are equal."""
    votes = {"head.votes": torch.ones(len(state["head.routes"]))} if "head.routes" in state else {}
    found = {name: tensor for name, tensor in model.state_dict().items() if not tensor.numel()} | votes | state
    for name, part in model.named_modules():
        if isinstance(part, Classifier) and (window := _WINDOW_AMOUNTS.get(type(part.head).__name__)):
            prefix = f"{name}." * bool(name)
            shortest = found[f"{prefix}shortest"].clamp(max=window)
            found[f"{prefix}calibration.context"] = torch.cat([shortest, shortest.new_tensor([0.2])])
    return found


def _load(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise InputError(f"{path}: no such file. `accent-torch fit --out DIR` writes DIR/model.ckpt.")
    try:
        with zipfile.ZipFile(path) as archive:  # torch writes a checksum for each record, and does not read it
            if archive.testzip() or any(record.external_attr & 0x10 for record in archive.infolist()):
                raise zipfile.BadZipFile
        return dict(torch.load(path, map_location="cpu", weights_only=True))
    except PermissionError:
        raise
    except Exception as error:
        raise InputError(f"{path}: not an accent-torch checkpoint, or a damaged one.") from error


def _read(path: Path) -> Model | Aligner:
    if "fine_tuning" in (checkpoint := _load(path)):
        raise InputError(f"{path} only resumes fine-tuning. The model is the model.ckpt that `fit` writes at its end.")
    try:
        if checkpoint["format_version"] not in range(1, FORMAT_VERSION + 1):
            raise InputError(f"{path}: its format is newer than this accent-torch reads. Upgrade it.")
        model = _model(checkpoint) if "head" in checkpoint else _aligner(checkpoint["aligner"])
        state = checkpoint["state_dict"]
        model.load_state_dict(state if checkpoint["format_version"] == FORMAT_VERSION else _migrated(state, model))
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{path}: not an accent-torch checkpoint, or a damaged one.") from error
    return model


def is_resumable(path: Path) -> bool:
    return "fine_tuning" in _load(path)


def read_checkpoint(path: Path) -> Model:
    if isinstance(model := _read(path), Aligner):
        raise InputError(f"{path} holds only an aligner. `accent-torch fit` writes a model that can classify.")
    return model


def read_aligner(path: Path) -> Aligner:
    """From what either `align` or `fit` wrote."""
    model = _read(path)
    if not (aligner := model if isinstance(model, Aligner) else model.streams[0].aligner).fitted:
        raise InputError(f"{path} holds no trained aligner. Leave out --ckpt_path to train one on this corpus.")
    return aligner
