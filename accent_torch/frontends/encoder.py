"""A pretrained encoder's frames, averaged over each 40 ms, each stretch of about 2 s, or each phone segment."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from copy import copy
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple, Self

import numpy as np
import safetensors.torch
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from accent_torch.data.manifest import Row
from accent_torch.errors import InputError, ItemError
from accent_torch.frontends.activity import FRAME_SECONDS, Activity, Totals, detect, near_speech
from accent_torch.frontends.sound import SoundFrontEnd
from accent_torch.media.batches import MediaBatch
from accent_torch.media.waveforms import Window, WindowReader
from accent_torch.networks.pretrained import HOP, RATE, ModelFiles, Network, build_network, layer_count, up_to, width
from accent_torch.networks.whisper import fits_int8
from accent_torch.ops.chunks import core_count, on_cores
from accent_torch.ops.memory import budget
from accent_torch.ops.precision import full_precision
from accent_torch.ops.sequences import span_means
from accent_torch.ragged import Batch, Ragged
from accent_torch.store.digests import Digests, content_digest
from accent_torch.store.shards import Arrays
from accent_torch.transfer import upload

_LAYER_COLUMN = re.compile(r"(frames|segments|stretches):([1-9]\d*)(%?)")
GRAIN = RATE // 4  # windows are filled up to a multiple of this, so that few lengths need a transform of their own
# A group of windows may hold as much padding as takes about as long as starting another group.
_CPU_PADDING, _GPU_PADDING = RATE // 2, 160 * RATE
FRAME = round(FRAME_SECONDS * RATE)
# The columns that go with each kind of mean.
_BESIDE = {
    "frames": ("frame", "window_frames"),
    "stretches": ("stretch", "window_stretches"),
    "segments": ("time", "phone"),
}


class _Spans(NamedTuple):
    """What is averaged in one window."""

    heard: np.ndarray  # (span, 2) seconds in the signal that the encoder hears
    times: np.ndarray  # and from the start of the file


class SpeechEncoder(SoundFrontEnd):
    """Runs a pretrained encoder on windows of the audio, as far as the deepest layer that the head reads.

    Args:
        model: A Whisper or wav2vec2-family model: its name on the Hugging Face hub, or a folder.
        window_seconds: The usual length of a window. They are cut where it is quietest.
        high_hz: The top of the band that the encoder hears. The default is one that 8 kHz recordings also have.
        segments: Also average over phone segments, which takes an alignment. The encoder then hears the pauses too.
        pauses: Let the encoder hear the pauses, and count them in the means.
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
        pauses: bool = False,
    ) -> None:
        super().__init__(0, high_hz, "kept_settings", "kept_weights")
        self.sample_rate = RATE
        if not 2 <= window_seconds <= 23:
            raise InputError("window_seconds must lie between 2 and 23.")
        self.model, self.window_seconds, self.segments = model, float(window_seconds), segments
        self.pauses = pauses or segments
        self.phones_needed = "always" if segments else ""
        self._built: dict[object, Network] = {}

    @cached_property
    def _files(self) -> ModelFiles:
        return ModelFiles(self.model)

    @property
    def _settings(self) -> dict[str, Any]:
        return json.loads(_bytes(self.kept_settings)) if len(self.kept_settings) else self._files.settings

    @property
    def takes_int8(self) -> bool:
        return fits_int8(self._settings["config"])

    def fingerprint(self) -> dict[str, Any]:
        settings = super().fingerprint() | {"model": self._settings["digest"]}
        return {
            name: value for name, value in settings.items() if name != "segments" and (name, value) != ("pauses", True)
        }

    def inputs(self, row: Row, digests: Digests) -> object:
        return super().inputs(row, digests) if self.segments else None

    def columns(self, needed: Collection[str]) -> list[str]:
        """`frames:10`, `stretches:10` and `segments:10` are means of layer 10, and `frames:50%` of the middle one."""
        kinds = {kind: beside for kind, beside in _BESIDE.items() if kind != "segments" or self.segments}
        found = {*needed, *_BESIDE["stretches"], *kinds.get("segments", ())}
        for name in needed:
            if (match := _LAYER_COLUMN.fullmatch(name)) and match[1] in kinds:
                found.update(kinds[match[1]])
            elif not any(name in beside for beside in kinds.values()):
                raise InputError(f"SpeechEncoder cannot give the head what it needs: {name}.")
        return sorted(found)

    def layers(self, columns: Collection[str]) -> dict[str, int]:
        count, matches = layer_count(self._settings), filter(None, map(_LAYER_COLUMN.fullmatch, columns))
        layers = {m[0]: max(1, round(int(m[2]) * count / 100)) if m[3] else int(m[2]) for m in matches}
        if max(layers.values(), default=0) > count:
            raise InputError(f"{self.model} has only {count} layers. Choose among them with --model.head.layers.")
        return layers

    def _tensors(self) -> dict[str, Tensor]:
        return safetensors.torch.load(_bytes(self.kept_weights)) if len(self.kept_weights) else self._files.tensors()

    def keep_for(self, columns: Collection[str]) -> None:
        self._keep(self._settings, up_to(max(self.layers(columns).values(), default=1), self._tensors()))

    def trained(self, changes: Mapping[str, Tensor], columns: Collection[str]) -> Self:
        """A copy with these changes added to its network's `weights`. A store takes it for another model."""
        tensors = up_to(max(self.layers(columns).values()), self._tensors())
        for name, tensor in tensors.items():
            if (change := changes.get(name[name.find("encoder.") :])) is not None:
                tensors[name] = (tensor.float() + change.cpu()).half()
        digest = content_digest(self._settings["digest"].encode() + safetensors.torch.save(_compact(tensors)))
        other = copy(self)
        other._buffers, other._built = dict(self._buffers), {}
        other._keep(self._settings | {"digest": digest, "trained": True}, tensors)
        return other

    def _keep(self, settings: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        files = json.dumps(settings).encode(), safetensors.torch.save(_compact(tensors))
        self.kept_settings, self.kept_weights = (torch.frombuffer(bytearray(file), dtype=torch.uint8) for file in files)

    @property
    def is_trained(self) -> bool:
        return bool(len(self.kept_settings)) and "trained" in self._settings

    @property
    def family(self) -> str:
        return str(self._settings["config"]["model_type"])

    def network(self, depth: int, dtype: torch.dtype | None = None) -> Network:
        """By default one that can be trained and exported, so not in int8.

        The latest two stay built, for this front end and for its changed copies.
        """
        dtype = dtype or (self.dtype if self.dtype.is_floating_point else torch.float32)
        if (kind := (depth, self.device, dtype)) not in self._built:
            for earlier in list(self._built)[:-1]:
                del self._built[earlier]
            self._built[kind] = build_network(self._settings, self._tensors(), *kind)
        return self._built[kind]

    def reader(self) -> WindowReader:
        return WindowReader(self.window_seconds, self.high_hz, self.segments, self.copy.seed if self.copy else ())

    @full_precision()
    def forward(
        self, batch: MediaBatch, states: Sequence[Any], columns: Collection[str]
    ) -> tuple[Batch, Sequence[Any]]:
        layers, (signals, speeds, delays) = self.layers(columns), self.signals(batch, timed=self.segments)
        kept = [np.arange(-(-size // FRAME)) for size in signals.sizes]
        if not self.segments:
            states = self.heard(batch, activity := detect(signals, RATE), states)
            if not self.pauses:
                signals, kept = _without_pauses(signals, activity)
        spans = [_spans(*parts) for parts in zip(batch.pieces, signals.sizes, kept, speeds, delays, strict=True)]

        def by_recording(parts: Sequence[np.ndarray]) -> Ragged:
            in_order = iter(parts)
            return Ragged.from_arrays([np.concatenate([next(in_order) for _ in own]) for own in batch.recordings])

        found = {}
        for kind, (times, counts) in _BESIDE.items():
            found[times] = by_recording([own[kind].times for own in spans])
            found[counts] = by_recording([np.trim_zeros(np.array([len(own[kind].times)])) for own in spans])
        found["phone"] = batch.by_recording("phones")
        for name, rows in self._encode(signals, spans, layers).items():
            found[name] = found[_BESIDE[name.partition(":")[0]][0]].with_values(rows)
        return {name: found[name] for name in columns}, states

    def _encode(self, signals: Ragged, spans: Sequence[dict[str, _Spans]], layers: dict[str, int]) -> dict[str, Tensor]:
        """The means of all windows in order, on the host."""
        sizes = [-(-size // GRAIN) * GRAIN for size in signals.sizes]
        network = self.network(max(layers.values(), default=1), self.dtype)

        def inputs(alike: list[int]) -> Tensor:
            heard = band_limited(signals.rows(upload(alike, self.device), sizes[alike[0]]), self.high_hz)
            return network.inputs(levelled(heard, heard.std(1, keepdim=True)))

        def encode(group: list[int]) -> dict[str, Tensor]:
            by_size = [inputs(list(alike)) for _, alike in groupby(group, sizes.__getitem__)]
            return self._means(network, [spans[index] for index in group], by_size, layers)

        # Each core encodes whole groups, if the budget has room for the longest window on all of them at once.
        most, cores = budget(self.device) // 2 * RATE // network.bytes_per_second, core_count(self.device)
        cores = cores if cores * max(sizes) <= most and len(sizes) >= 2 * cores else 1
        if not (groups := self._groups(network, sizes, most // cores)):
            return dict.fromkeys(layers, torch.empty(0, width(self._settings), dtype=torch.half, device="cpu"))
        means = on_cores(encode, groups, self.device) if cores > 1 else list(map(encode, groups))
        order, found = np.argsort(np.concatenate(groups)), {}
        for name in layers:
            counts = [len(spans[index][name.partition(":")[0]].times) for group in groups for index in group]
            rows = torch.cat([own[name] for own in means]).cpu().split(counts)
            found[name] = torch.cat([rows[place] for place in order])
        return found

    def _groups(self, network: Network, sizes: Sequence[int], most: int) -> list[list[int]]:
        """Windows that are encoded together, the longest first, in at most so many samples."""
        spare = _CPU_PADDING if self.device.type == "cpu" else _GPU_PADDING
        groups: list[list[int]] = []
        longest = padding = 0
        for index in sorted(np.flatnonzero(sizes).tolist(), key=lambda index: -sizes[index]):
            padding += longest - sizes[index]
            if not groups or (len(groups[-1]) + 1) * longest > most or padding > spare * network.masks_padding:
                groups.append([])
                longest, padding = sizes[index], 0
            groups[-1].append(index)
        return groups

    def _means(
        self, network: Network, windows: Sequence[dict[str, _Spans]], inputs: Sequence[Tensor], layers: dict[str, int]
    ) -> dict[str, Tensor]:
        """The means of each layer's standardised frames, from the inputs of the windows of each length."""
        steps, present = np.array([part.shape[1] for part in inputs for _ in range(len(part))]), None
        if len(inputs) > 1:
            present = upload(np.arange(steps[0]) < steps[:, None], self.device)
        padded = torch.cat([F.pad(part, (0, 0, 0, steps[0] - part.shape[1])) for part in inputs])
        frames, spans, means = [network.frame_count(count) for count in steps], {}, {}
        for kind in {name.partition(":")[0] for name in layers}:
            parts = []
            for place, (window, count) in enumerate(zip(windows, frames, strict=True)):
                first, stop = np.round(window[kind].heard * (RATE / HOP)).astype(int).T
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

    def check(self, features: Arrays, state: list[Totals] | None) -> None:
        super().check(features, state)
        if any(np.isnan(rows).any() for rows in features.values()):
            raise ItemError("encoder overflowed", "give --trainer.precision 32")


def band_limited(waveforms: Float[Tensor, "window sample"], high_hz: float) -> Float[Tensor, "window sample"]:
    """Faded out over the 200 Hz below `high_hz`."""
    spectra = torch.fft.rfft(waveforms)
    hertz = torch.arange(spectra.shape[1], device=waveforms.device) * (1 / (waveforms.shape[1] * (1 / RATE)))
    return torch.fft.irfft(spectra * (((high_hz - hertz) / 200).clamp(0, 1) * (hertz > 20)), waveforms.shape[1])


def levelled(waveforms: Float[Tensor, "window sample"], levels: Float[Tensor, "window 1"]) -> Tensor:
    return 0.05 * waveforms / levels.clamp(min=1e-6)


def _without_pauses(signals: Ragged, activity: Sequence[Activity]) -> tuple[Ragged, list[np.ndarray]]:
    """Each signal's whole frames near speech, end to end; and which frames those are."""
    kept = [
        np.flatnonzero(near_speech(own[:1], size // FRAME)[0].numpy())
        for own, size in zip(activity, signals.sizes, strict=True)
    ]
    starts = np.cumsum(signals.sizes) - signals.sizes
    firsts = upload(
        np.concatenate([start + FRAME * own for start, own in zip(starts, kept, strict=True)]), signals.device
    )
    frames = signals.values[firsts[:, None] + torch.arange(FRAME, device=signals.device)]
    return Ragged.of(frames.flatten(), [FRAME * len(own) for own in kept]), kept


def _spans(window: Window, size: int, kept: np.ndarray, speed: float, delay: float) -> dict[str, _Spans]:
    """Of each kind. A stretch is as long as the sound that it averages, and so may end before its last frame."""
    edges = np.linspace(0, size / RATE, max(1, round(size / RATE / 2)) + 1 if size else 0)
    stretches, frames = (np.stack([own[:-1], own[1:]], 1) for own in (edges, np.arange(len(kept) + 1) * FRAME_SECONDS))
    dropped = (kept - np.arange(len(kept))) * FRAME_SECONDS  # before each frame

    def with_times(heard: np.ndarray) -> _Spans:
        played = heard + dropped[(heard[:, :1] / FRAME_SECONDS + 1e-6).astype(int)]
        return _Spans(heard, window.offset + (played - delay) * speed)

    segments = _Spans(window.times - window.offset, window.times)
    return {"frames": with_times(frames), "stretches": with_times(stretches), "segments": segments}


def _compact(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Whisper was trained in half precision, so its files are twice as large as they need be."""
    return {name: t.half() if t.half().to(t.dtype).equal(t) else t.contiguous() for name, t in tensors.items()}


def _bytes(tensor: Tensor) -> bytes:
    return tensor.numpy().tobytes()
