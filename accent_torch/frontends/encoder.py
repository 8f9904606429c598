"""A pretrained encoder's frames, averaged over each phone segment and over each stretch of about 2 s."""

import json
import re
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import safetensors.torch
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from accent_torch.data.digests import Digests
from accent_torch.data.features import Batch
from accent_torch.data.manifest import Row
from accent_torch.data.store import Arrays
from accent_torch.data.waveforms import Window, WindowReader
from accent_torch.errors import InputError, ItemError
from accent_torch.frontends.pretrained import HOP, RATE, ModelFiles, Network, build_network, layer_count, up_to
from accent_torch.frontends.sound import SoundFrontEnd
from accent_torch.ops.chunks import in_chunks
from accent_torch.ops.precision import full_precision
from accent_torch.ops.sequences import span_means

_LAYER_COLUMN = re.compile(r"(segments|stretches):([1-9]\d*)(%?)")
_GRAIN = RATE // 4  # windows are padded to a multiple of this, so that those of one length make a batch with no mask
_CHUNK_SAMPLES = 20 * RATE
_MIN_SWING_DECIBELS = 4


class SpeechEncoder(SoundFrontEnd):
    """Runs a pretrained encoder on windows of the audio, as far as the deepest layer that the head reads.

    Args:
        model: A Whisper or wav2vec2-family model: its name on the Hugging Face hub, or a folder.
        window_seconds: The usual length of a window. They are cut where it is quietest.
        high_hz: The top of the band that the encoder hears. The default is one that 8 kHz recordings also have.
        segments: Also average over phone segments, which takes an alignment.
    """

    kept_settings: Tensor  # what a checkpoint holds of the model, as the bytes of a JSON and a safetensors file
    kept_weights: Tensor

    def __init__(
        self,
        model: str = "openai/whisper-small",
        window_seconds: float = 16.0,
        high_hz: float = 3800.0,
        segments: bool = True,
    ) -> None:
        super().__init__(0, high_hz, "kept_settings", "kept_weights")
        if not 2 <= window_seconds <= 23:
            raise InputError("window_seconds must lie between 2 and 23.")
        self.model, self.window_seconds, self.segments = model, float(window_seconds), segments
        self.phones_needed = "always" if segments else ""
        self._built: dict[tuple[int, torch.device], Network] = {}

    @cached_property
    def _files(self) -> ModelFiles:
        return ModelFiles(self.model)

    @property
    def _settings(self) -> dict[str, Any]:
        return json.loads(_bytes(self.kept_settings)) if len(self.kept_settings) else self._files.settings

    def fingerprint(self) -> dict[str, Any]:
        settings = super().fingerprint() | {"model": self._settings["digest"]}
        del settings["segments"]
        return settings

    def inputs(self, row: Row, digests: Digests) -> object:
        return super().inputs(row, digests) if self.segments else None

    def columns(self, needed: Collection[str]) -> list[str]:
        """`segments:10` and `stretches:10` are means of layer 10, and `stretches:50%` of the layer half-way up."""
        always = {"stretch", "swing", "phone", "time"} if self.segments else {"stretch", "swing"}
        for name in set(needed) - always:
            if not (match := _LAYER_COLUMN.fullmatch(name)) or (match[1] == "segments" and not self.segments):
                raise InputError(f"SpeechEncoder cannot give the head what it needs: {name}.")
        return sorted({*needed, *always})

    def _layers(self, columns: Collection[str]) -> dict[str, int]:
        count, matches = layer_count(self._settings), filter(None, map(_LAYER_COLUMN.fullmatch, columns))
        layers = {m[0]: max(1, round(int(m[2]) * count / 100)) if m[3] else int(m[2]) for m in matches}
        if max(layers.values(), default=0) > count:
            raise InputError(f"{self.model} has only {count} layers. Choose among them with --model.head.layers.")
        return layers

    def _tensors(self) -> dict[str, Tensor]:
        return safetensors.torch.load(_bytes(self.kept_weights)) if len(self.kept_weights) else self._files.tensors()

    def keep_for(self, columns: Collection[str]) -> None:
        tensors = up_to(max(self._layers(columns).values(), default=1), self._tensors())
        # Whisper was trained in half precision, so its files are twice as large as they need be.
        tensors = {name: t.half() if t.half().to(t.dtype).equal(t) else t.contiguous() for name, t in tensors.items()}
        files = json.dumps(self._settings).encode(), safetensors.torch.save(tensors)
        self.kept_settings, self.kept_weights = (
            torch.frombuffer(bytearray(file), dtype=torch.uint8).to(self.device) for file in files
        )

    def _network(self, depth: int) -> Network:
        if (depth, self.device) not in self._built:
            self._built = {(depth, self.device): build_network(self._settings, self._tensors(), depth, self.device)}
        return self._built[depth, self.device]

    def reader(self) -> WindowReader:
        return WindowReader(self.window_seconds, self.high_hz, self.segments)

    @full_precision()
    def forward(
        self, items: Sequence[Sequence[Window]], states: Sequence[None], columns: Collection[str]
    ) -> tuple[Batch, Sequence[None]]:
        windows, layers = [window for item in items for window in item], self._layers(columns)
        sizes = np.array([-(-len(window.samples) // _GRAIN) * _GRAIN for window in windows])
        means: dict[str, dict[int, Tensor]] = {name: {} for name in layers}
        network = self._network(max(layers.values(), default=1))

        def encode(chunk: Tensor) -> None:
            indices = chunk.cpu().numpy()
            for size in np.unique(sizes[indices]):
                alike = indices[sizes[indices] == size].tolist()
                for name, rows in self._means(network, [windows[index] for index in alike], size, layers).items():
                    means[name].update(zip(alike, rows.unbind(), strict=True))

        longest_first = self.upload([np.argsort(-sizes, kind="stable")])
        if len(windows) == 1:  # then the cores had better share it
            encode(longest_first)
        else:
            in_chunks(encode, longest_first, size=max(1, int(_CHUNK_SAMPLES / sizes.mean())))
        values = {name: torch.cat([rows[index] for index in range(len(windows))]) for name, rows in means.items()}
        plain = {"stretch": "stretches", "swing": "swing", "phone": "phones", "time": "times"}
        batch = {
            n: self.ragged([np.concatenate([getattr(w, plain[n]) for w in item]) for item in items]) for n in plain
        }
        for name in layers:
            batch[name] = batch["time" if name.startswith("segments") else "stretch"].with_values(values[name])
        return {name: batch[name] for name in columns}, states

    def _means(self, network: Network, windows: Sequence[Window], size: int, layers: dict[str, int]) -> Batch:
        """For windows that pad to `size` samples, the means of each layer's standardised frames."""
        signals = self.ragged([window.samples for window in windows])
        padded = signals.padded()
        outputs = network(self._in_band(F.pad(padded, (0, size - padded.shape[1]))))
        frames = outputs[0].shape[1]
        spans = {
            "segments": self.ragged([window.times - window.offset for window in windows]),
            "stretches": self.ragged([window.stretches - window.offset for window in windows]),
        }
        batch = {}
        for name, layer in layers.items():
            times = spans[name.partition(":")[0]]
            first, stop = (times.values * (RATE / HOP)).round().long().unbind(1)
            first = first.clamp(0, frames - 1)
            # A few frames grow a hundred times as large as the rest, and would drown their segments.
            rows = F.layer_norm(outputs[layer - 1], outputs[0].shape[2:]).flatten(0, 1)
            count = (stop.clamp(max=frames) - first).clamp(min=1)
            batch[name] = times.with_values(span_means(rows, times.owners * frames + first, count).half())
        return batch

    def _in_band(self, waveforms: Float[Tensor, "window sample"]) -> Float[Tensor, "window sample"]:
        """Faded out over the 200 Hz below `high_hz`, and brought to one level."""
        hertz = torch.fft.rfftfreq(waveforms.shape[1], 1 / RATE, device=self.device)
        gain = ((self.high_hz - hertz) / 200).clamp(0, 1) * (hertz > 20)
        filtered = torch.fft.irfft(torch.fft.rfft(waveforms) * gain, waveforms.shape[1])
        return 0.05 * filtered / filtered.std(1, keepdim=True).clamp(min=1e-6)

    def check(self, features: Arrays, state: Any) -> None:
        # A single word has no pause, so its level may be steady too.
        if np.ptp(features["stretch"]) >= 1 and features["swing"].max() < _MIN_SWING_DECIBELS:
            raise ItemError("no speech", "the level hardly changes")


def _bytes(tensor: Tensor) -> bytes:
    return tensor.cpu().numpy().tobytes()
