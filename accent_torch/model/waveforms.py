"""A fitted encoder recipe as a plain function of waveforms, with no step whose shape depends on the sound."""

from collections.abc import Sequence
from copy import copy, deepcopy
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from accent_torch.errors import InputError
from accent_torch.frontends import SpeechEncoder
from accent_torch.frontends.activity import FRAME_SECONDS, has_speech, near_speech, speech_totals
from accent_torch.frontends.encoder import FRAME, GRAIN, band_limited, levelled
from accent_torch.heads import FramePhoneLDA, PooledLDA
from accent_torch.media.waveforms import LONGEST_WINDOW
from accent_torch.networks.pretrained import RATE
from accent_torch.networks.speech_detector import speech_detector
from accent_torch.networks.whisper import STEP, WhisperEncoder
from accent_torch.ops.precision import full_precision
from accent_torch.ragged import Batch, Ragged

if TYPE_CHECKING:
    from accent_torch.model.classifier import Classifier

_MARGIN = 4 * GRAIN
_SCORING = ("head", "calibration", "distance", "language", "usual", "on_other_text")


def takes_waveforms(streams: Sequence["Classifier"]) -> bool:
    frontend = streams[0].frontend
    usual = type(frontend) is SpeechEncoder and not frontend.pauses and frontend.family == "whisper"
    return usual and len(streams) == 1 and isinstance(streams[0].head, FramePhoneLDA | PooledLDA)


class WaveformClassifier(nn.Module):
    """From 16 kHz waveforms to log probabilities, which are equal where `predict` would give a reason.

    Zeros at the end are a pause, so they can fill up a batch. It stays on the device of the model that it is from.
    """

    def __init__(self, streams: Sequence["Classifier"], dtype: torch.dtype | None = None) -> None:
        super().__init__()
        if not (
            takes_waveforms(streams) and isinstance(frontend := (classifier := streams[0]).frontend, SpeechEncoder)
        ):
            raise InputError(
                "Only a phonetic-deep or pooled model on a Whisper encoder, fitted by version 0.3 or later, is a "
                "module of waveforms. `predict` takes tensors with any model."
            )
        self.classes, self.high_hz, self.least_amount = classifier.classes, frontend.high_hz, classifier.least_amount
        self.longest = round(frontend.window_seconds * LONGEST_WINDOW * RATE)
        self.device, self.detector = frontend.device, deepcopy(speech_detector(RATE, frontend.device))
        (scorer := copy(classifier))._buffers, scorer._module = {}, ()
        scorer._modules = {name: deepcopy(part) for name, part in classifier.named_children() if name in _SCORING}
        self.column = scorer.compact().head.columns[0]
        self.depth = frontend.layers([self.column])[self.column]
        network = frontend.network(self.depth, dtype)
        assert isinstance(network, WhisperEncoder)
        # In a tuple, their tensors are constants of an exported program, and settings can be read from them.
        self._parts = network, scorer

    @full_precision()
    def forward(self, waveforms: Float[Tensor, "*item sample"]) -> Float[Tensor, "*item class"]:
        scorer, items = self._parts[1], waveforms.shape[:-1]
        windows, count = waveforms.reshape(-1, waveforms.shape[-1]).float(), 1
        if windows.shape[1] > self.longest:  # `predict` cuts at quiet points instead
            count = -(-windows.shape[1] // self.longest)
            windows = F.pad(windows, (0, -windows.shape[1] % count)).unflatten(1, (count, -1)).flatten(0, 1)
        activity = self.detector(windows)
        found = scorer.evidence(self._features(windows, activity[:, 0], count))
        answered = has_speech(speech_totals(activity).unflatten(0, (-1, count))) & ~found.foreign
        answered = answered & (found.amounts >= self.least_amount) & (found.amounts > 0)
        logits = scorer.log_probabilities(*found[:3]).where(answered[:, None], 0)
        return logits.log_softmax(1).float().reshape(*items, -1)

    def _features(self, windows: Tensor, probabilities: Tensor, count: int) -> Batch:
        """As the front end's, where what it drops has no duration here. Each item has `count` windows."""
        frames = windows.shape[1] // FRAME
        kept = near_speech(probabilities, frames)
        order, lengths = (~kept).byte().argsort(dim=1, stable=True), kept.sum(1, keepdim=True)
        sizes = (lengths * FRAME + GRAIN - 1).clamp(min=GRAIN) // GRAIN * GRAIN
        steps = torch.arange(frames * FRAME + 2 * GRAIN, device=windows.device)
        # The front end filters each window of `sizes` samples in a circle, and its spectra mirror the end.
        places = (torch.arange(steps.shape[0] + 2 * _MARGIN, device=windows.device) - _MARGIN) % sizes
        sources = order.gather(1, (places // FRAME).clamp(max=frames - 1)) * FRAME + places % FRAME
        heard = band_limited(windows.gather(1, sources) * (places < lengths * FRAME), self.high_hz)[:, _MARGIN:]
        heard = heard.gather(1, steps.minimum(2 * (sizes - 1) - steps).clamp(min=0))
        level = (heard * (steps < sizes)).norm(dim=1, keepdim=True) / (sizes - 1).sqrt()
        present, network = steps[::STEP] < sizes, self._parts[0]
        inputs = network.inputs(levelled(heard, level), present)
        *_, output = network.layers(inputs, present, self.depth)
        means = F.layer_norm(output, output.shape[2:])[:, : 2 * frames].unflatten(1, (frames, 2)).mean(2)

        inside = torch.arange(frames, device=windows.device) < lengths
        starts = (order + torch.arange(windows.shape[0], device=windows.device)[:, None] % count * frames).double()
        times = torch.stack([starts, starts + inside], 2) * FRAME_SECONDS
        rows = lengths.new_full((windows.shape[0] // count,), count * frames)
        columns = {self.column: means.half(), self._parts[1].head.columns[1]: times}
        return {name: Ragged(values.flatten(0, 1), rows) for name, values in columns.items()}
