"""The lower layers of a pretrained Whisper or wav2vec2-family encoder, built from plain settings and tensors."""

import json
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from accent_torch.data.digests import Digests
from accent_torch.data.store import digest_of
from accent_torch.errors import InputError
from accent_torch.frontends.whisper import WhisperEncoder
from accent_torch.ops.products import linear

RATE, HOP = 16_000, 320
_FAMILIES = "whisper wav2vec2 wav2vec2-conformer hubert wavlm data2vec-audio unispeech unispeech-sat".split()
_INCOMPLETE = "The speech encoder's weights are incomplete: they lack {}."
_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")


def model_folder(name: str, option: str, weights: Sequence[str] = _WEIGHTS[:1]) -> Path:
    """A local folder, or a download from the Hugging Face hub of settings and the first kind of weights it has."""
    if Path(name).is_dir():
        return Path(name)
    from huggingface_hub import snapshot_download

    try:
        for pattern in weights:
            folder = Path(
                snapshot_download(name, allow_patterns=["*.json", "*.txt", pattern], ignore_patterns="*fp32*")
            )
            if any(folder.glob(pattern)):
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
            extractor = folder / "preprocessor_config.json"
            standardise = not extractor.exists() or json.loads(extractor.read_bytes()).get("do_normalize", True)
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


def up_to(depth: int, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors of the encoder's first `depth` layers, and of what comes before them."""

    def needed(name: str) -> bool:
        layer = re.search(r"encoder\.layers\.(\d+)\.", name)
        return int(layer[1]) < depth if layer else not re.search(r"decoder\.|proj_out|lm_head|quantizer", name)

    return {name: tensor for name, tensor in tensors.items() if needed(name)}


Network = Callable[[Float[Tensor, "window sample"]], list[Float[Tensor, "window frame dim"]]]


def build_network(
    settings: Mapping[str, Any], tensors: Mapping[str, Tensor], depth: int, device: torch.device
) -> Network:
    """It gives the outputs of the first `depth` layers, with a frame every `HOP` samples."""
    config, tensors = settings["config"], up_to(depth, tensors)
    if config["model_type"] not in _FAMILIES:
        raise InputError(f'"{config["model_type"]}" is not a known kind of speech encoder.')
    if config["model_type"] != "whisper":
        with torch.device("cpu"):
            return _Wav2Vec2(settings, tensors, depth).to(device)
    whisper = WhisperEncoder(config, tensors, device)

    def network(waveforms: Tensor) -> list[Tensor]:
        try:
            return list(whisper.layers(waveforms, depth))
        except KeyError as error:
            raise InputError(_INCOMPLETE.format(error.args[0])) from None

    return network


class _Wav2Vec2(nn.Module):
    def __init__(self, settings: Mapping[str, Any], tensors: Mapping[str, Tensor], depth: int) -> None:
        import transformers

        super().__init__()
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        # Only the architecture's own settings pass. Some of the general ones would have transformers fetch code.
        given, self.standardise = settings["config"], settings["standardise"]
        blank = transformers.AutoConfig.for_model(given["model_type"])
        own = blank.to_dict().keys() - transformers.PreTrainedConfig().to_dict().keys()
        config = type(blank)(**{name: value for name, value in given.items() if name in own and name[0] != "_"})
        config.num_hidden_layers = depth
        self.model, loading = transformers.MODEL_MAPPING[type(config)].from_pretrained(
            None, config=config, state_dict=tensors, dtype=torch.float32, output_loading_info=True
        )
        if missing := [name for name in loading["missing_keys"] if "masked_spec" not in name]:
            raise InputError(_INCOMPLETE.format(missing[0]))
        for module in self.model.modules():
            if isinstance(module, nn.Linear):
                module.forward = partial(_linear_layer, module)  # type: ignore[method-assign]
        self._running = threading.local()  # each thread encodes windows of its own
        for layer in self.model.encoder.layers:
            layer.register_forward_hook(self._keep)
        self.eval().requires_grad_(False)

    def _keep(self, layer: nn.Module, inputs: object, output: Tensor | tuple[Tensor, ...]) -> None:
        self._running.outputs.append(output if isinstance(output, Tensor) else output[0])

    def forward(self, waveforms: Tensor) -> list[Tensor]:
        self._running.outputs = []
        self.model(F.layer_norm(waveforms, waveforms.shape[1:], eps=1e-7) if self.standardise else waveforms)
        return list(vars(self._running).pop("outputs"))


def _linear_layer(layer: nn.Linear, rows: Tensor) -> Tensor:
    return linear(rows, layer.weight, layer.bias)
