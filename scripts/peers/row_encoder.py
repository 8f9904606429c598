"""Files to the 40 ms frames of `phonetic-deep`. The peer's Whisper stops at our layer.

On a CPU the peer is CTranslate2 in int8, on unpadded windows as long as ours. On a GPU it is transformers in our
precision, which takes only 30 s windows. Both hear the pauses, so they agree with us closely but not to rounding.
"""

import tempfile
from argparse import Namespace
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import librosa
import numpy as np
import torch
import torch.nn.functional as F
import transformers
from race import OURS, NotMeasured, installed, race
from torch import Tensor

from accent_torch.data.manifest import read_manifest
from accent_torch.extraction.resources import usable_cores
from accent_torch.extraction.workspace import Workspace
from accent_torch.frontends import SpeechEncoder
from accent_torch.frontends.activity import FRAME_SECONDS
from accent_torch.frontends.encoder import FRAME
from accent_torch.heads import FramePhoneLDA
from accent_torch.networks.pretrained import RATE, model_folder
from accent_torch.ops.precision import full_precision

Encoder = Callable[[Sequence[np.ndarray]], list[Tensor]]  # from windows to their standardised 20 ms frames


def mismatch(ours: list[tuple[np.ndarray, np.ndarray]], theirs: list[np.ndarray]) -> float:
    places = (np.round(times[:, 0] / FRAME_SECONDS).astype(int) for times, _ in ours)
    matched = [frames.take(at, 0, mode="clip") for frames, at in zip(theirs, places, strict=True)]
    own, other = (torch.from_numpy(np.concatenate(parts)).float() for parts in ([f for _, f in ours], matched))
    return 1 - F.cosine_similarity(own - own.mean(0), other - other.mean(0)).mean()


def first_layers(folder: Path, depth: int) -> Any:
    """With a last norm that only standardises."""
    model = transformers.WhisperForConditionalGeneration.from_pretrained(folder).eval()
    encoder, model.config.encoder_layers = model.model.encoder, depth
    encoder.layers = encoder.layers[:depth]
    encoder.layer_norm.reset_parameters()
    return model


def in_transformers(folder: Path, depth: int, device: torch.device, dtype: torch.dtype) -> Encoder:
    encoder = first_layers(folder, depth).model.encoder.to(device, dtype)
    extractor, size = transformers.WhisperFeatureExtractor.from_pretrained(folder), 2 if device.type == "cpu" else 32

    def encode(windows: Sequence[np.ndarray]) -> list[Tensor]:
        frames: list[Tensor] = []
        for first in range(0, len(windows), size):
            spectra = extractor(windows[first : first + size], sampling_rate=RATE, device=str(device)).input_features
            frames += encoder(torch.as_tensor(np.asarray(spectra)).to(device, dtype)).last_hidden_state
        return frames

    return encode


def in_ctranslate2(folder: Path, depth: int) -> Encoder:
    """Each core takes whole windows."""
    import ctranslate2

    with tempfile.TemporaryDirectory() as cut, tempfile.TemporaryDirectory() as converted:
        first_layers(folder, depth).save_pretrained(cut)
        transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(cut)
        ctranslate2.converters.TransformersConverter(cut).convert(converted, quantization="int8", force=True)
        threads = torch.get_num_threads()
        model = ctranslate2.models.Whisper(
            converted, compute_type="int8", inter_threads=usable_cores(), intra_threads=1
        )
        torch.set_num_threads(threads)  # `intra_threads` goes to the OpenMP runtime, which torch shares
    extractor = transformers.WhisperFeatureExtractor.from_pretrained(folder)

    def encode(windows: Sequence[np.ndarray]) -> list[Tensor]:
        spectra = [extractor(window, sampling_rate=RATE, padding="longest").input_features for window in windows]
        views = [ctranslate2.StorageView.from_array(np.ascontiguousarray(own)) for own in spectra]
        with ThreadPoolExecutor(usable_cores()) as threads:
            return [torch.from_numpy(np.array(frames)[0]) for frames in threads.map(model.encode, views)]

    return encode


@full_precision()
def run(options: Namespace) -> list[dict[str, Any]]:
    if not options.speech:
        raise NotMeasured("give --speech")
    on_gpu, folder = options.device.type == "cuda", model_folder(options.encoder, "--encoder")
    rows = read_manifest(options.speech)[: 512 if on_gpu else 8]
    frontend = SpeechEncoder(str(folder), segments=False).to(options.device)
    ((column, depth),) = frontend.layers(FramePhoneLDA().fitting_columns).items()
    if not on_gpu and installed("ctranslate2"):
        name, seconds, encode = "CTranslate2", frontend.window_seconds, in_ctranslate2(folder, depth)
    else:
        dtype = frontend.network(depth).dtype
        name, seconds, encode = "transformers", 30, in_transformers(folder, depth, options.device, dtype)

    def ours() -> list[tuple[np.ndarray, np.ndarray]]:
        with tempfile.TemporaryDirectory() as store:
            extracted = Workspace(Path(store)).extract(frontend, rows, [column])
            if len(extracted.keys()) < len(rows):
                raise NotMeasured("some recordings fail; `accent-torch check` lists them")
            return list(zip(*(extracted.store.read(extracted.results, c) for c in ("frame", column)), strict=True))

    def windows(path: Path) -> list[np.ndarray]:
        """Of about one length, in whole frames, and at our level."""
        samples = librosa.load(path, sr=RATE)[0]
        frames = (samples * (0.05 / samples.std()))[: len(samples) // FRAME * FRAME].reshape(-1, FRAME)
        return [part.ravel() for part in np.array_split(frames, -(-frames.size // round(seconds * RATE)))]

    def peer() -> list[np.ndarray]:
        with ThreadPoolExecutor(usable_cores()) as threads:
            files = list(threads.map(windows, [row.locate(row.path) for row in rows]))
        encoded = iter(encode([window for own in files for window in own]))
        halves = (torch.cat([next(encoded)[: 2 * len(window) // FRAME] for window in own]) for own in files)
        return [own.unflatten(0, (-1, 2)).mean(1).half().cpu().numpy() for own in halves]

    amount = sum(librosa.get_duration(path=row.locate(row.path)) for row in rows), "x real time"
    return [race("phonetic-deep features", {OURS: ours, name: peer}, ("1 - cosine", mismatch, 0.25), options, amount)]
