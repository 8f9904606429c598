"""Whisper, run straight from its published files. Importing transformers' takes far longer than a short recording."""

import json
import re
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torchaudio.functional import melscale_fbanks

from accent_torch.ops.chunks import on_cores
from accent_torch.ops.int8 import BLOCK, Int8Linear, Int8Rows
from accent_torch.ops.products import attention, linear
from accent_torch.transfer import upload

STEP = 160  # samples
_ENGLISH_TOKENS = 51_864
_WINDOW_SAMPLES = 30 * 16_000
_LINEAR = re.compile(r"(encoder\..*(_proj|fc\d|conv2))\.weight")
Memory = dict[str, list[Float[Tensor, "item head step dim"]]]  # the keys and values that each decoder layer has seen


def optional_settings(file: Path) -> dict[str, Any]:
    return dict(json.loads(file.read_bytes())) if file.exists() else {}


def fits_int8(config: Mapping[str, Any]) -> bool:
    """Whether it is a Whisper whose layers can run in int8, as all the published ones can."""
    widths = [config.get(name, 0) for name in ("d_model", "encoder_ffn_dim")]
    return config.get("model_type") == "whisper" and not any(width % BLOCK for width in widths)


class WhisperEncoder:
    """Products and attention run in `dtype`. The spectra, the sums between layers and their norms stay in float32.

    In int8, only the encoder's linear layers and its second convolution do. They are then not among the `weights`, and
    cannot be trained or exported.
    """

    masks_padding = True

    def __init__(
        self, config: Mapping[str, Any], tensors: Mapping[str, Tensor], device: torch.device, dtype: torch.dtype
    ) -> None:
        tensors = {name.removeprefix("model."): tensor for name, tensor in tensors.items()}
        self._int8: dict[str, Int8Linear] = {}
        if dtype == torch.int8:
            tensors["encoder.conv2.weight"] = tensors["encoder.conv2.weight"].mT.flatten(1)  # three steps side by side
            names = [match[1] for match in map(_LINEAR.fullmatch, tensors) if match]
            pairs = [(tensors.pop(f"{name}.weight"), tensors.pop(f"{name}.bias", None)) for name in names]
            self._int8 = dict(zip(names, on_cores(lambda pair: Int8Linear(*pair), pairs, device), strict=True))
            dtype = torch.float32
        self.config, self.dtype = config, dtype
        self.weights = {
            name: tensor.to(device, non_blocking=True).to(torch.float32 if "norm" in name else dtype)
            for name, tensor in tensors.items()
        }
        with torch.device("cpu"):
            filters = melscale_fbanks(201, 0, 8000, config["num_mel_bins"], 16_000, "slaney", "slaney")
        self.filters, self.window = upload(filters.T.contiguous(), device), torch.hann_window(400, device=device)
        self.bytes_per_second = 50 * (24 * config["d_model"] + 2 * dtype.itemsize * config["encoder_ffn_dim"]) + 400_000

    def inputs(
        self, waveforms: Float[Tensor, "item sample"], present: Bool[Tensor, "item step"] | None = None
    ) -> Float[Tensor, "item step band"]:
        """Log mel spectra of up to 30 s at 16 kHz. Steps that are not `present` are zeros."""
        spectra = torch.stft(waveforms, 400, STEP, window=self.window, return_complex=True)[..., :-1]
        mels = self.filters @ (spectra.real.square() + spectra.imag.square())
        mels = (mels if present is None else mels * present[:, None]).clamp(min=1e-10).log10()
        mels = (mels.maximum(mels.amax((1, 2), keepdim=True) - 8) / 4 + 1).mT
        return mels if present is None else mels * present[..., None]

    def frame_count(self, steps: int) -> int:
        return (steps + 1) // 2

    def layers(
        self, inputs: Float[Tensor, "item step band"], present: Bool[Tensor, "item step"] | None, depth: int
    ) -> Iterator[Float[Tensor, "item frame dim"]]:
        """The outputs of the first layers. Steps that are not `present` are zeros, and no frame hears them."""
        frames = F.gelu(F.conv1d(inputs.mT.to(self.dtype), *self._pair("encoder.conv1"), 1, 1))
        frames = frames if present is None else frames * present[:, None]
        if "encoder.conv2" in self._int8:
            (frames,) = self._linear(F.pad(frames.mT, (0, 0, 1, 1)).unfold(1, 3, 2).mT.flatten(2), "encoder.conv2")
        else:
            frames = F.conv1d(frames, *self._pair("encoder.conv2"), 2, 1).mT
        frames = F.gelu(frames).contiguous().float()
        frames += self.weights["encoder.embed_positions.weight"][: frames.shape[1]]
        mask = None if present is None else present[:, None, None, ::2].contiguous()
        for layer in range(depth):
            frames = self._attend(f"encoder.layers.{layer}.self_attn", frames, None, mask)
            frames = self._feed_forward(f"encoder.layers.{layer}", frames)
            yield frames

    def last_layer(self, inputs: Tensor, depth: int, changed: Mapping[str, Tensor]) -> Float[Tensor, "item frame dim"]:
        """With other tensors in place of some of the `weights`. Gradients reach them."""
        (other := copy(self)).weights = self.weights | dict(changed)
        return deque(other.layers(inputs, None, depth), maxlen=1)[0]

    def _pair(self, name: str) -> tuple[Tensor, Tensor | None]:
        return self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias")

    def _norm(self, name: str, states: Tensor) -> Tensor:
        return F.layer_norm(states, states.shape[-1:], *self._pair(name)).to(self.dtype)

    def _linear(self, states: Tensor, *names: str) -> list[Tensor]:
        """Several layers of the same states, which are then rounded only once."""
        if names[0] in self._int8:
            rows = Int8Rows.of(states)
            return [self._int8[name](rows) for name in names]
        return [linear(states, *self._pair(name)) for name in names]

    def _heads(self, name: str, states: Tensor, parts: str) -> list[Float[Tensor, "item head step dim"]]:
        """Some of the queries, keys and values, by their initials."""
        count = self.config[f"{name.partition('.')[0]}_attention_heads"]
        if f"{name}.{parts}.weight" in self.weights:
            found = [*self._linear(states, f"{name}.{parts}")[0].chunk(len(parts), -1)]
        else:
            found = self._linear(states, *(f"{name}.{part}_proj" for part in parts))
        return [part.unflatten(2, (count, -1)).transpose(1, 2) for part in found]

    def _attend(
        self, name: str, states: Tensor, memory: Memory | None, mask: Tensor | None = None, causal: bool = False
    ) -> Tensor:
        normed = self._norm(f"{name}_layer_norm", states)
        seen = memory.get(name, []) if memory else []
        queries, *latest = self._heads(name, normed, "qkv")
        seen = [torch.cat(pair, 2) for pair in zip(seen, latest, strict=True)] if seen else latest
        if memory is not None:
            memory[name] = seen
        mixed = attention(queries, seen[0], seen[1], mask, causal)
        return states + self._linear(mixed.transpose(1, 2).flatten(2), f"{name}.out_proj")[0]

    def _feed_forward(self, name: str, states: Tensor) -> Tensor:
        (hidden,) = self._linear(self._norm(f"{name}.final_layer_norm", states), f"{name}.fc1")
        return states + self._linear(F.gelu(hidden), f"{name}.fc2")[0]


class Whisper(WhisperEncoder):
    """Raises OSError, ValueError or KeyError if the folder's files are missing or damaged."""

    def __init__(self, folder: Path, device: torch.device, dtype: torch.dtype = torch.float32) -> None:
        config = json.loads((folder / "config.json").read_bytes())
        tokenizer = (
            optional_settings(folder / "tokenizer.json")
            if not (folder / "added_tokens.json").exists() or not (folder / "vocab.json").exists()
            else {}
        )
        vocabulary = optional_settings(folder / "vocab.json") or tokenizer["model"]["vocab"]
        # Older and fine-tuned models name their special tokens only in the tokenizer's files, or as a fixed prompt.
        self.generation = config | {
            k: v for k, v in optional_settings(folder / "generation_config.json").items() if v is not None
        }
        self.special: dict[str, int] = {token["content"]: token["id"] for token in tokenizer.get("added_tokens", [])}
        self.special |= optional_settings(folder / "added_tokens.json") | self.generation.get("lang_to_id", {})
        self.special |= {f"<|{task}|>": token for task, token in self.generation.get("task_to_id", {}).items()}
        self.end: int = self.generation["decoder_start_token_id"] - 1  # the text tokens come before it
        self.spellings = {token: spelling for spelling, token in vocabulary.items() if token < self.end}
        try:
            files = [safetensors.torch.load_file(file) for file in sorted(folder.glob("model*.safetensors"))]
        except safetensors.SafetensorError as error:
            raise ValueError(error) from None
        super().__init__(config, {name: tensor for file in files for name, tensor in file.items()}, device, dtype)
        self.embeddings = self.weights["decoder.embed_tokens.weight"]
        for name in (f"decoder.layers.{layer}.self_attn" for layer in range(config["decoder_layers"])):
            # One product for the queries, keys and values, since a step's few rows make each cost the same.
            self.weights[f"{name}.k_proj.bias"] = torch.zeros_like(self.weights[f"{name}.q_proj.bias"])
            for kind in ("weight", "bias"):
                self.weights[f"{name}.qkv.{kind}"] = torch.cat(
                    [self.weights.pop(f"{name}.{p}_proj.{kind}") for p in "qkv"]
                )

    def prompt(self, language: str) -> list[int]:
        """For transcribing without timestamps. Raises KeyError with the token that it lacks."""
        forced = [token for _, token in self.generation.get("forced_decoder_ids") or ()]
        if not self.special and forced and None not in forced:
            return [self.end + 1, *forced]
        multilingual = self.generation.get("is_multilingual", self.config["vocab_size"] > _ENGLISH_TOKENS)
        task = [self.special[f"<|{name}|>"] for name in (language, "transcribe")] if multilingual else []
        return [self.end + 1, *task, self.generation.get("no_timestamps_token_id") or self.special["<|notimestamps|>"]]

    def encode(self, waveforms: Float[Tensor, "item sample"]) -> Float[Tensor, "item frame dim"]:
        """From up to 30 s each, at 16 kHz."""
        padded = F.pad(waveforms, (0, _WINDOW_SAMPLES - waveforms.shape[1]))
        frames = self.last_layer(self.inputs(padded), self.config["encoder_layers"], {})
        return self._norm("encoder.layer_norm", frames)

    def _listen(self, name: str, states: Tensor, encoded: Float[Tensor, "item frame dim"]) -> Tensor:
        """Attention to the frames, with the projections of keys and values moved to the few queries and results.

        So all heads and layers read the same frames, and none has to keep keys and values of its own.
        """
        (queries,) = self._heads(name, self._norm(f"{name}_layer_norm", states), "q")
        items, heads, steps, size = queries.shape
        to_keys, to_values = (self.weights[f"{name}.{part}_proj.weight"].view(heads, size, -1) for part in "kv")
        wide = queries.permute(1, 0, 2, 3).flatten(1, 2) @ to_keys
        wide, frames = wide.unflatten(1, (items, steps)).transpose(0, 1).flatten(1, 2)[:, None], encoded[:, None]
        heard = F.scaled_dot_product_attention(wide, frames, frames, scale=size**-0.5)
        heard = heard[:, 0].unflatten(1, (heads, steps)).transpose(0, 1).flatten(1, 2)
        mixed = torch.baddbmm(self.weights[f"{name}.v_proj.bias"].view(heads, 1, size), heard, to_values.mT)
        return states + self._linear(mixed.transpose(0, 1).reshape(states.shape), f"{name}.out_proj")[0]

    def decode(
        self, tokens: Int[Tensor, "item step"], encoded: Float[Tensor, "item frame dim"], memory: Memory
    ) -> Float[Tensor, "item step token"]:
        """Logits after the whole prompt, or later after one more token. Adds to `memory`, which starts empty."""
        seen = memory[first][0].shape[2] if (first := "decoder.layers.0.self_attn") in memory else 0
        states = (
            self.embeddings[tokens].float()
            + self.weights["decoder.embed_positions.weight"][seen : seen + tokens.shape[1]]
        )
        for layer in range(self.config["decoder_layers"]):
            states = self._attend(f"decoder.layers.{layer}.self_attn", states, memory, causal=not seen)
            states = self._listen(f"decoder.layers.{layer}.encoder_attn", states, encoded)
            states = self._feed_forward(f"decoder.layers.{layer}", states)
        output = self.weights.get("proj_out.weight", self.embeddings)
        return linear(self._norm("decoder.layer_norm", states), output).float()

    def text(self, tokens: Sequence[int]) -> str:
        from tokenizers.decoders import ByteLevel

        return str(ByteLevel().decode([self.spellings[token] for token in tokens if token in self.spellings]))
