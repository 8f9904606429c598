"""A pretrained encoder's frames, averaged over each phone segment and over each stretch of about 2 s."""

import json
import re
from collections.abc import Collection, Sequence
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np
import safetensors.torch
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from accent_torch.data.manifest import Row
from accent_torch.errors import InputError, ItemError
from accent_torch.frontends.sound import SoundFrontEnd
from accent_torch.media.batches import MediaBatch
from accent_torch.media.waveforms import Window, WindowReader
from accent_torch.networks.pretrained import HOP, RATE, ModelFiles, Network, build_network, layer_count, up_to
from accent_torch.ops.memory import budget
from accent_torch.ops.precision import full_precision
from accent_torch.ops.sequences import span_means
from accent_torch.ragged import Batch
from accent_torch.store.digests import Digests
from accent_torch.store.shards import Arrays
from accent_torch.transfer import upload

_LAYER_COLUMN = re.compile(r"(segments|stretches):([1-9]\d*)(%?)")
_GRAIN = (
    RATE // 4
)  # windows are filled up to a multiple of this, so that few lengths need a Fourier transform of their own
# A group of windows may hold as much padding as takes about as long as starting another group.
_CPU_PADDING, _GPU_PADDING = RATE // 2, 160 * RATE
_MIN_SWING_DECIBELS = 4


class SpeechEncoder(SoundFrontEnd):
    """Runs a pretrained encoder on windows of the audio, as far as the deepest layer that the head reads.

    Args:
        model: A Whisper or wav2vec2-family model: its name on the Hugging Face hub, or a folder.
        window_seconds: The usual length of a window. They are cut where it is quietest.
        high_hz: The top of the band that the encoder hears. The default is one that 8 kHz recordings also have.
        segments: Also average over phone segments, which takes an alignment.
    """

    half_types = (torch.bfloat16, torch.float16)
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
        self._built: dict[object, Network] = {}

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
        self.kept_settings, self.kept_weights = (torch.frombuffer(bytearray(file), dtype=torch.uint8) for file in files)

    def _network(self, depth: int) -> Network:
        if (kind := (depth, self.device, self.dtype)) not in self._built:
            self._built = {kind: build_network(self._settings, self._tensors(), *kind)}
        return self._built[kind]

    def reader(self) -> WindowReader:
        return WindowReader(self.window_seconds, self.high_hz, self.segments)

    @full_precision()
    def forward(
        self, batch: MediaBatch, states: Sequence[None], columns: Collection[str]
    ) -> tuple[Batch, Sequence[None]]:
        windows, layers, signals = batch.pieces, self._layers(columns), batch["samples"]
        sizes = [-(-size // _GRAIN) * _GRAIN for size in signals.sizes]
        network = self._network(max(layers.values(), default=1))
        signals = signals.with_values(F.pad(signals.values, (0, _GRAIN)))

        def inputs(alike: list[int]) -> Tensor:
            own, size = upload(alike, self.device), sizes[alike[0]]
            inside = torch.arange(size, device=self.device) < signals.lengths[own, None]
            return network.inputs(self._in_band(signals.values.unfold(0, size, 1)[signals.starts[own]] * inside))

        def encode(group: list[int]) -> dict[str, Tensor]:
            by_size = [inputs(list(alike)) for _, alike in groupby(group, sizes.__getitem__)]
            return self._means(network, [windows[index] for index in group], by_size, layers)

        groups = self._groups(network, sizes)
        means, order = list(map(encode, groups)), np.argsort(np.concatenate(groups))
        plain = {"stretch": "stretches", "swing": "swing", "phone": "phones", "time": "times"}
        found = {name: batch.by_recording(field) for name, field in plain.items()}
        for name in layers:
            spans = "time" if name.startswith("segments") else "stretch"
            counts = [len(getattr(windows[index], plain[spans])) for group in groups for index in group]
            rows = torch.cat([own[name] for own in means]).cpu().split(counts)
            found[name] = found[spans].with_values(torch.cat([rows[place] for place in order]))
        return {name: found[name] for name in columns}, states

    def _groups(self, network: Network, sizes: Sequence[int]) -> list[list[int]]:
        """Windows that are encoded together, the longest first."""
        most = budget(self.device) // 2 * RATE // network.bytes_per_second
        spare = _CPU_PADDING if self.device.type == "cpu" else _GPU_PADDING
        groups: list[list[int]] = []
        longest = padding = 0
        for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
            padding += longest - sizes[index]
            if not groups or (len(groups[-1]) + 1) * longest > most or padding > spare * network.masks_padding:
                groups.append([])
                longest, padding = sizes[index], 0
            groups[-1].append(index)
        return groups

    def _means(
        self, network: Network, windows: Sequence[Window], inputs: Sequence[Tensor], layers: dict[str, int]
    ) -> dict[str, Tensor]:
        """The means of each layer's standardised frames, from the inputs of the windows of each length."""
        steps, present = np.array([part.shape[1] for part in inputs for _ in range(len(part))]), None
        if len(inputs) > 1:
            present = upload(np.arange(steps[0]) < steps[:, None], self.device)
        padded = torch.cat([F.pad(part, (0, 0, 0, steps[0] - part.shape[1])) for part in inputs])
        frames, spans, means = [network.frame_count(count) for count in steps], {}, {}
        for kind, field in (("segments", "times"), ("stretches", "stretches")):
            parts = []
            for place, (window, count) in enumerate(zip(windows, frames, strict=True)):
                first, stop = np.round((getattr(window, field) - window.offset) * (RATE / HOP)).astype(int).T
                first = first.clip(0, count - 1)
                parts.append([place * frames[0] + first, (stop.clip(max=count) - first).clip(min=1)])
            bounds = np.hstack(parts)
            spans[kind] = upload(bounds, self.device), int(bounds[1].sum())
        for layer, output in enumerate(network.layers(padded, present, max(layers.values(), default=1)), 1):
            for name in (name for name in layers if layers[name] == layer):
                # A few frames grow a hundred times as large as the rest, and would drown their segments.
                rows = F.layer_norm(output, output.shape[2:]).flatten(0, 1)
                places, total = spans[name.partition(":")[0]]
                means[name] = span_means(rows, places[0], places[1], total).half()
        return means

    def _in_band(self, waveforms: Float[Tensor, "window sample"]) -> Float[Tensor, "window sample"]:
        """Faded out over the 200 Hz below `high_hz`, and brought to one level."""
        hertz = torch.fft.rfftfreq(waveforms.shape[1], 1 / RATE, device=self.device)
        gain = ((self.high_hz - hertz) / 200).clamp(0, 1) * (hertz > 20)
        filtered = torch.fft.irfft(torch.fft.rfft(waveforms) * gain, waveforms.shape[1])
        return 0.05 * filtered / filtered.std(1, keepdim=True).clamp(min=1e-6)

    def check(self, features: Arrays, state: Any) -> None:
        if any(np.isnan(rows).any() for rows in features.values()):
            raise ItemError("encoder overflowed", "give --trainer.precision 32")
        # A single word has no pause, so its level may be steady too.
        if np.ptp(features["stretch"]) >= 1 and features["swing"].max() < _MIN_SWING_DECIBELS:
            raise ItemError("no speech", "the level hardly changes")


def _bytes(tensor: Tensor) -> bytes:
    return tensor.numpy().tobytes()
