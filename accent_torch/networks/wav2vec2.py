"""The lower layers of a wav2vec2-family encoder, as transformers builds them from plain settings and tensors."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor, nn

from accent_torch.errors import InputError
from accent_torch.ops.products import linear

INCOMPLETE = "The speech encoder's weights are incomplete: they lack {}."


def quiet_transformers() -> Any:
    import transformers  # it takes seconds, and Whisper does without it

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


def _linear(module: nn.Linear, rows: Tensor) -> Tensor:
    return linear(rows, module.weight, module.bias)


class Wav2Vec2Encoder:
    """It has the methods of `WhisperEncoder`."""

    def __init__(
        self,
        settings: Mapping[str, Any],
        tensors: Mapping[str, Tensor],
        depth: int,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        # Only the architecture's own settings pass. Some of the general ones would have transformers fetch code.
        transformers, given, self.standardise = quiet_transformers(), settings["config"], settings["standardise"]
        blank = transformers.AutoConfig.for_model(given["model_type"])
        own = blank.to_dict().keys() - transformers.PreTrainedConfig().to_dict().keys()
        config = type(blank)(**{name: value for name, value in given.items() if name in own and name[0] != "_"})
        config.num_hidden_layers, self.dtype = depth, dtype
        with torch.device("cpu"):
            self.model, loading = transformers.MODEL_MAPPING[type(config)].from_pretrained(
                None, config=config, state_dict=tensors, dtype=dtype, output_loading_info=True
            )
        if missing := [name for name in loading["missing_keys"] if "masked_spec" not in name]:
            raise InputError(INCOMPLETE.format(missing[0]))
        for module in self.model.to(device, non_blocking=True).eval().requires_grad_(False).modules():
            if isinstance(module, nn.Linear):
                module.forward = partial(_linear, module)  # type: ignore[method-assign]
        self.weights: dict[str, Tensor] = dict(self.model.encoder.named_parameters("encoder"))
        self._outputs: list[Tensor] = []
        for layer in self.model.encoder.layers:
            layer.register_forward_hook(self._keep)
        # Padding would reach a window's last frames through a second convolution over time, or a norm before the first.
        stacked = given["model_type"] in ("data2vec-audio", "wav2vec2-conformer")
        self.masks_padding = not (stacked or given.get("conv_pos_batch_norm"))
        self.bytes_per_second = dtype.itemsize * (
            3 * 3200 * config.conv_dim[0] + 50 * config.hidden_size * (depth + 16)
        )

    def _keep(self, layer: nn.Module, inputs: object, output: Tensor | tuple[Tensor, ...]) -> None:
        self._outputs.append(output if isinstance(output, Tensor) else output[0])

    def inputs(self, waveforms: Float[Tensor, "item sample"]) -> Float[Tensor, "item step dim"]:
        waveforms = F.layer_norm(waveforms, waveforms.shape[1:], eps=1e-7) if self.standardise else waveforms
        return self.model.feature_extractor(waveforms.to(self.dtype)).mT

    def frame_count(self, steps: int) -> int:
        return steps

    def layers(self, inputs: Tensor, present: Bool[Tensor, "item step"] | None, depth: int) -> Iterator[Tensor]:
        return (output.float() for output in self._run(inputs, present, {}))

    def last_layer(self, inputs: Tensor, depth: int, changed: Mapping[str, Tensor]) -> Tensor:
        return self._run(inputs, None, changed)[-1].float()

    def _run(self, inputs: Tensor, present: Tensor | None, changed: Mapping[str, Tensor]) -> list[Tensor]:
        self._outputs, frames = [], self.model.feature_projection(inputs)
        own = {name.removeprefix("encoder."): tensor for name, tensor in changed.items()}
        frames = frames if isinstance(frames, Tensor) else frames[0]
        torch.func.functional_call(self.model.encoder, own, frames, {"attention_mask": present})
        return vars(self).pop("_outputs")
