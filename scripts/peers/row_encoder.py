"""Files to the per-segment means of `phonetic-deep`. The peer's Whisper has our precision, and stops at our layer.

It takes only 30 s windows, and ours are shorter and unpadded, so the two agree closely but not to rounding.
"""

import tempfile
from argparse import Namespace
from pathlib import Path
from typing import Any

import librosa
import numpy as np
import torch
import torch.nn.functional as F
import transformers
from race import OURS, NotMeasured, race

from accent_torch.data.manifest import read_manifest
from accent_torch.extraction.workspace import Workspace
from accent_torch.frontends import SpeechEncoder
from accent_torch.heads import DeepPhoneLDA
from accent_torch.networks.pretrained import model_folder
from accent_torch.ops.precision import full_precision

WINDOW = 30 * 16_000


def mismatch(ours: list[np.ndarray], theirs: list[np.ndarray]) -> float:
    own, other = (torch.from_numpy(np.concatenate(parts)).float() for parts in (ours, theirs))
    return 1 - F.cosine_similarity(own - own.mean(0), other - other.mean(0)).mean()


@full_precision()
def run(options: Namespace) -> list[dict[str, Any]]:
    if not options.speech:
        raise NotMeasured("give --speech")
    on_gpu, folder = options.device.type == "cuda", model_folder(options.encoder, "--encoder")
    rows, frontend = (
        read_manifest(options.speech)[: 512 if on_gpu else 8],
        SpeechEncoder(str(folder)).to(options.device),
    )
    columns = [name for name in DeepPhoneLDA().fitting_columns if name.startswith("segments")]
    column, depth = max(frontend.layers(columns).items(), key=lambda item: item[1])
    encoder = transformers.WhisperModel.from_pretrained(folder, dtype=frontend.dtype).encoder.to(options.device).eval()
    encoder.layers, encoder.layer_norm = encoder.layers[:depth], torch.nn.Identity()
    extractor, spans = transformers.WhisperFeatureExtractor.from_pretrained(folder), []

    def ours() -> list[np.ndarray]:
        with tempfile.TemporaryDirectory() as store:
            extracted = Workspace(Path(store)).extract(frontend, rows, columns)
            spans[:] = extracted.store.read(extracted.results, "time")  # the peer is spared reading the alignments
            return extracted.store.read(extracted.results, column)

    def peer() -> list[np.ndarray]:
        audio = [librosa.load(row.locate(row.path), sr=16_000)[0] for row in rows]
        windows = [samples[first : first + WINDOW] for samples in audio for first in range(0, len(samples), WINDOW)]
        spectra = extractor(windows, sampling_rate=16_000, return_tensors="pt", device=str(options.device))
        batches = spectra.input_features.to(options.device, frontend.dtype).split(32 if on_gpu else 2)
        frames = torch.cat([encoder(batch).last_hidden_state.float() for batch in batches])
        means = []
        for own, times in zip(frames.split([-(-len(samples) // WINDOW) for samples in audio]), spans, strict=True):
            totals = F.pad(F.layer_norm(own, own.shape[2:]).flatten(0, 1).cumsum(0), (0, 0, 1, 0))
            first, stop = torch.tensor(times * 50, device=options.device).round().long().unbind(1)
            stop = stop.maximum(first + 1).clamp(max=len(totals) - 1)
            means.append(((totals[stop] - totals[first]) / (stop - first).clamp(min=1)[:, None]).cpu().numpy())
        return means

    amount = sum(librosa.get_duration(path=row.locate(row.path)) for row in rows), "x real time"
    contestants = {OURS: ours, "transformers": peer}
    return [race("phonetic-deep features", contestants, ("1 - cosine", mismatch, 0.25), options, amount)]
