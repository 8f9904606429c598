"""A training step on the same 3 s crops, with all the layers up to the head's learning, in the same precision.

transformers' Whisper takes only 30 s windows, so most of its work is on padding. The second peer is therefore given
a table of positions that is as short as the crops. Both are handed their spectra, and neither has our augmentation
or our pass of the frozen encoder.
"""

from argparse import Namespace
from copy import deepcopy
from typing import Any

import torch
import transformers
from race import OURS, race

from accent_torch.benchmark.training_step import CLASSES, TrainingStep
from accent_torch.frontends.encoder import FRAME
from accent_torch.model.recipe import EncoderTraining
from accent_torch.training.learner import FRAMES


def run(options: Namespace) -> list[dict[str, Any]]:
    device = options.device
    ours = TrainingStep("small" if device.type == "cuda" else "tiny", 18, device, EncoderTraining("all"))
    crops, dtype = [crop.samples[: FRAMES * FRAME] for crop in ours.crops], ours.learner.network.dtype
    labels, extractor = torch.arange(len(crops), device=device) % CLASSES, transformers.WhisperFeatureExtractor()

    def peer(positions: int):
        config = deepcopy(ours.config)
        config.encoder_layers, config.max_source_positions = ours.learner.depth, positions
        model = transformers.WhisperForAudioClassification(config).to(device).train()
        optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
        spectra = extractor(crops, sampling_rate=16_000, max_length=320 * positions, return_tensors="pt")

        @torch.enable_grad()
        def step() -> None:
            with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
                loss = model(spectra.input_features.to(device), labels=labels).loss
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

        return step

    peers = {"transformers": peer(1500), "transformers, cut to 3 s": peer(2 * FRAMES)}
    return [
        race("training step", {OURS: ours, name: step}, None, options, (len(crops), "crops a second"))
        for name, step in peers.items()
    ]
