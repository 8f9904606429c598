"""Silero VAD (MIT licence), run as batched tensor ops on the weights that its package ships.

It hears the telephone band alone, so that every recipe, at either of its sample rates, decides alike.
"""

from functools import cache
from importlib.metadata import distribution

import safetensors.torch
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

CHUNK_SECONDS = 0.032
BLOCK_CHUNKS, _LEAD_CHUNKS = 96, 32  # the LSTM takes the blocks of a recording side by side, each after a lead-in
_BINS = 65  # up to 4 kHz
_LEVEL = 0.08


class SpeechDetector(nn.Module):
    def __init__(self, sample_rate: int) -> None:
        super().__init__()
        # Importing the package would set torch's number of threads.
        file = distribution("silero-vad").locate_file("silero_vad/data/silero_vad_16k.safetensors")
        given, step = safetensors.torch.load_file(str(file)), 16_000 // sample_rate
        self.hop = 512 // step
        # Not on the meta device, whose first use takes half a second of imports.
        with torch.device("cpu"), torch.random.fork_rng([]):
            self.spectrum = nn.Linear(self.hop // 2, 2 * _BINS, bias=False)
            self.conv1, self.conv2, self.conv3, self.conv4 = (
                nn.Conv1d(before, after, 3, stride, 1)
                for before, after, stride in ((_BINS, 128, 1), (128, 64, 2), (64, 64, 2), (64, 128, 1))
            )
            self.lstm, self.final_conv = nn.LSTM(128, 128, batch_first=True), nn.Conv1d(128, 1, 1)
        basis = given.pop("stft_conv.weight").view(2, 129, 256)[:, :_BINS, ::step] * step
        given |= {"spectrum.weight": basis.flatten(0, 1), "conv1.weight": given["conv1.weight"][:, :_BINS].contiguous()}
        renamed = {name.replace("_cell", "") + "_l0" * ("_cell" in name): tensor for name, tensor in given.items()}
        self.load_state_dict(renamed, assign=True)
        self.eval().requires_grad_(False)

    def forward(self, waveforms: Float[Tensor, "item sample"]) -> Float[Tensor, "item 2 chunk"]:
        """The probability of speech and the power in each 32 ms, for whole blocks. Zeros at the end change nothing."""
        (items, samples), hop, context = waveforms.shape, self.hop, self.hop // 8
        blocks = samples // (hop * BLOCK_CHUNKS) + 1 + torch.compiler.is_compiling()  # a trace would fix a size of 1
        chunks = F.pad(waveforms, (context, blocks * BLOCK_CHUNKS * hop - samples)).unfold(1, hop + context, hop)
        frames = F.pad(chunks, (0, context), "reflect").unfold(2, hop // 2, hop // 4).contiguous()  # for one product
        spectra = self.spectrum(frames).square()
        spectra = spectra[..., :_BINS] + spectra[..., _BINS:]
        power = spectra[..., 2:].sum(3).mean(2) / (128 * 96)  # without hum and offset; 96 is the window's energy
        # The power of the loud parts, which pauses of any length hardly change.
        loud = power.double().square().sum(1) / power.double().sum(1).clamp(min=1e-30)
        states = (spectra * (_LEVEL**2 / loud.clamp(min=1e-12)).float()[:, None, None, None]).sqrt().flatten(0, 1).mT
        for layer in (self.conv1, self.conv2, self.conv3, self.conv4):
            states = layer(states).relu()
        states = F.pad(states.view(items, -1, 128), (0, 0, _LEAD_CHUNKS, 0))
        states = states.unfold(1, _LEAD_CHUNKS + BLOCK_CHUNKS, BLOCK_CHUNKS).flatten(0, 1).mT.contiguous()
        start = states.new_zeros(1, states.shape[0], 128)  # the module's own call upsets torch.export
        states = torch.lstm(states, (start, start), [*self.lstm.all_weights[0]], True, 1, 0.0, False, False, True)[0]
        logits = self.final_conv(states[:, _LEAD_CHUNKS:].relu().mT)
        return torch.stack([logits.sigmoid().reshape(items, -1), power], 1)


@cache
def speech_detector(sample_rate: int, device: torch.device) -> SpeechDetector:
    return SpeechDetector(sample_rate).to(device, non_blocking=True)
