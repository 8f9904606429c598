"""One step of encoder training, from crops on the host to the optimizer's update, with random weights."""

import tempfile

import numpy as np
import torch

from accent_torch.frontends import SpeechEncoder
from accent_torch.frontends.augmentation import Augmentation, Copy
from accent_torch.frontends.encoder import FRAME
from accent_torch.heads import FramePhoneLDA
from accent_torch.model.recipe import EncoderTraining
from accent_torch.networks.pretrained import RATE
from accent_torch.networks.wav2vec2 import quiet_transformers
from accent_torch.training.crops import Decoded
from accent_torch.training.learner import SOURCE_FRAMES, Learner

SHAPES = {"tiny": (384, 4), "base": (512, 6), "small": (768, 12)}  # Whisper's widths and depths
_PHONES, CLASSES = 40, 9


class TrainingStep:
    def __init__(self, shape: str, crops: int, device: torch.device, settings: EncoderTraining | None = None) -> None:
        transformers, (width, depth), head = quiet_transformers(), SHAPES[shape], FramePhoneLDA()
        sizes = {"encoder_layers": depth, "encoder_attention_heads": width // 64, "encoder_ffn_dim": 4 * width}
        self.config = transformers.WhisperConfig(d_model=width, num_labels=CLASSES, **sizes)
        with tempfile.TemporaryDirectory() as folder:
            transformers.WhisperForAudioClassification(self.config).save_pretrained(folder)
            (frontend := SpeechEncoder(folder, segments=False)).keep_for(head.columns)
        head.phone_weights, head.votes = torch.randn(1, _PHONES, width + 1), torch.ones(_PHONES)
        head.spoken, self.settings = torch.arange(_PHONES) > 0, settings or EncoderTraining()
        discriminants = torch.randn(1, _PHONES, width + 1, CLASSES, device=device) / width
        self.learner = Learner(frontend.to(device), head.to(device), discriminants, self.settings, 0)
        self.learner.to(device).build(scaled=False)
        self.optimizer = torch.optim.AdamW(self.learner.parameters(), 1e-5)
        noise = np.random.default_rng(0).standard_normal((crops, SOURCE_FRAMES * FRAME), np.float32)
        self.crops = [Decoded(samples, Copy(Augmentation(), 0).draw(samples, RATE, False), 0) for samples in noise]

    @torch.enable_grad()
    def __call__(self) -> None:
        count = len(self.crops)
        accent, drift = self.learner(self.crops, [crop % CLASSES for crop in range(count)], [0] * count) / count
        self.optimizer.zero_grad()
        (accent + self.settings.anchor * drift).backward()
        self.optimizer.step()
