"""The lower layers of a pretrained Whisper or wav2vec2-family encoder, built from plain settings and tensors."""

import json
import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from accent_torch.errors import InputError
from accent_torch.networks.hub import snapshot
from accent_torch.networks.wav2vec2 import INCOMPLETE, Wav2Vec2Encoder
from accent_torch.networks.whisper import WhisperEncoder, optional_settings
from accent_torch.store.digests import Digests
from accent_torch.store.shards import digest_of

RATE, HOP = 16_000, 320
_FAMILIES = "whisper wav2vec2 wav2vec2-conformer hubert wavlm data2vec-audio unispeech unispeech-sat".split()
_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")


def model_folder(name: str, option: str, weights: Sequence[str] = _WEIGHTS[:1]) -> Path:
    """A local folder, or a download from the Hugging Face hub of settings and the first kind of weights it has."""
    if Path(name).is_dir():
        return Path(name)
    try:
        for pattern in weights:
            if any((folder := snapshot(name, ["*.json", "*.txt", pattern])).glob(pattern)):
                break
    except Exception as error:
        raise InputError(
            f'The model "{name}" is not a folder, and could not be fetched from the Hugging Face hub '
            f"({type(error).__name__}). Give {option} a folder that holds it."
        ) from None
    return folder


def file_digest(file: Path) -> str:
    """The hub's cache names each large file by its SHA-256, which saves reading it."""
    blob = file.resolve()
    named = blob.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", blob.name)
    return blob.name[:32] if named else Digests().of(file)


class ModelFiles:
    """A model as it is published."""

    def __init__(self, name: str) -> None:
        folder = model_folder(name, "--model.frontend.model", _WEIGHTS)
        self.files = next(filter(None, (sorted(folder.glob(pattern)) for pattern in _WEIGHTS)), [])
        try:
            config = json.loads((folder / "config.json").read_bytes())
            processor, alone = (
                optional_settings(folder / f"{kind}_config.json") for kind in ("processor", "preprocessor")
            )
            standardise = (processor.get("feature_extractor") or processor.get("audio_processor") or alone).get(
                "do_normalize", True
            )
        except (OSError, ValueError):
            raise InputError(f"{name}: its config.json is missing or damaged.") from None
        if config.get("model_type") not in _FAMILIES or not self.files:
            raise InputError(f"{name}: no weights of one of these kinds of model: {', '.join(_FAMILIES)}.")
        self.settings = {"config": config, "standardise": standardise}
        self.settings["digest"] = digest_of([self.settings, [file_digest(file) for file in self.files]])

    def tensors(self) -> dict[str, Tensor]:
        load_pickled = partial(torch.load, map_location="cpu", weights_only=True)
        tensors: dict[str, Tensor] = {}
        for file in self.files:
            try:
                tensors |= safetensors.torch.load_file(file) if file.suffix == ".safetensors" else load_pickled(file)
            except Exception:
                raise InputError(f"{file}: damaged, or it holds more than tensors.") from None
        return tensors


def layer_count(settings: Mapping[str, Any]) -> int:
    config = settings["config"]
    return int(config.get("encoder_layers") or config["num_hidden_layers"])


def width(settings: Mapping[str, Any]) -> int:
    config = settings["config"]
    return int(config.get("d_model") or config["hidden_size"])


def up_to(depth: int, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors of the encoder's first `depth` layers, and of what comes before them."""

    def needed(name: str) -> bool:
        layer = re.search(r"encoder\.layers\.(\d+)\.", name)
        return int(layer[1]) < depth if layer else not re.search(r"decoder\.|proj_out|lm_head|quantizer", name)

    return {name: tensor for name, tensor in tensors.items() if needed(name)}


def build_network(
    settings: Mapping[str, Any], tensors: Mapping[str, Tensor], depth: int, device: torch.device, dtype: torch.dtype
) -> "Network":
    """Its first `depth` layers, which give a frame every `HOP` samples."""
    config, tensors = settings["config"], up_to(depth, tensors)
    if config["model_type"] not in _FAMILIES:
        raise InputError(f'"{config["model_type"]}" is not a known kind of speech encoder.')
    if config["model_type"] != "whisper":
        return Wav2Vec2Encoder(settings, tensors, depth, device, dtype)
    whisper = WhisperEncoder(config, tensors, device, dtype)
    try:  # a missing tensor shows only when it is used
        list(whisper.layers(torch.zeros(1, 2, config["num_mel_bins"], device=device), None, depth))
    except KeyError as error:
        raise InputError(INCOMPLETE.format(error.args[0])) from None
    return whisper


Network = WhisperEncoder | Wav2Vec2Encoder
