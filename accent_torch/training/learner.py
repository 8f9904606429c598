"""From crops of audio to the loss that trains an encoder: augmentation, the encoder with its adapters, and the head."""

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn

from accent_torch.errors import InputError
from accent_torch.frontends.activity import FRAME_SECONDS
from accent_torch.frontends.augmentation import apply_draws
from accent_torch.frontends.encoder import FRAME, SpeechEncoder, band_limited, levelled
from accent_torch.heads import FramePhoneLDA
from accent_torch.model.recipe import EncoderTraining
from accent_torch.networks.pretrained import RATE
from accent_torch.ops.precision import full_precision
from accent_torch.ragged import Batch, Ragged
from accent_torch.training.adapters import Adapters
from accent_torch.training.crops import Decoded
from accent_torch.transfer import upload

FRAMES = 75  # of 40 ms in a crop
SOURCE_FRAMES = 94  # enough for the fastest change of speed
_SMOOTHING = 0.1
Frames = Float[Tensor, "crop frame dim"]


class Learner(nn.Module):
    """Only the adapters are in its state dict. The pretrained weights and the heads stay as and where they are."""

    def __init__(
        self,
        frontend: SpeechEncoder,
        head: FramePhoneLDA,
        discriminants: Float[Tensor, "fold phone dim+1 class"],
        settings: EncoderTraining,
        seed: int,
    ) -> None:
        super().__init__()
        self._parts, self.discriminants = (frontend, head), discriminants
        (self.depth,) = frontend.layers(head.columns).values()
        if settings.learn == "top" and settings.top_layers > self.depth:
            raise InputError(
                f"The head reads layer {self.depth}, so --model.encoder_training.top_layers is at most that."
            )
        self.network = frontend.network(self.depth)
        self.adapters = Adapters(self.network.weights, self.depth, settings, seed)

    @property
    def frontend(self) -> SpeechEncoder:
        return self._parts[0]

    @property
    def head(self) -> FramePhoneLDA:
        return self._parts[1]

    def build(self, scaled: bool) -> None:
        """Gradients underflow in float16 unless the loss is `scaled`."""
        if self.network.dtype == torch.float16 and not scaled:
            self.network = self.frontend.network(self.depth, torch.float32)

    def inputs(self, crops: Sequence[Decoded]) -> Tensor:
        signals = Ragged.from_arrays([crop.samples for crop in crops], device := self.frontend.device)
        changed = apply_draws(signals, [crop.draw for crop in crops], RATE).signals
        heard = changed.rows(torch.arange(len(crops), device=device), FRAMES * FRAME)
        heard = band_limited(heard, self.frontend.high_hz)
        return self.network.inputs(levelled(heard, heard.std(1, keepdim=True)))

    def weights(self, share: float = 1.0) -> dict[str, Tensor]:
        """Those that learn. Adding a change to its weight once costs less than applying it to every frame."""
        pretrained = self.network.weights
        return {
            name: (change + pretrained[name]).to(pretrained[name].dtype)
            for name, change in self.adapters(share).items()
        }

    def frames(self, inputs: Tensor, weights: Mapping[str, Tensor]) -> Frames:
        """As the front end's."""
        output = self.network.last_layer(inputs, self.depth, weights)
        return F.layer_norm(output, output.shape[2:]).unfold(1, 2, 2).mean(3)

    def batch(self, frames: Frames) -> Batch:
        """As the head reads it from a store."""
        rows = Ragged.of(frames.flatten(0, 1), [frames.shape[1]] * len(frames))
        times = torch.stack([rows.steps(), rows.steps() + 1], 1).double() * FRAME_SECONDS
        return {self.head.columns[0]: rows, "frame": rows.with_values(times)}

    def phones(self, frames: Frames) -> Int[Tensor, " frame"]:
        return self.head.likeliest_phones(self.batch(frames))

    @full_precision()
    def forward(self, crops: Sequence[Decoded], labels: Sequence[int], solvers: Sequence[int]) -> Float[Tensor, "2"]:
        """Sums over the crops: the cross-entropy under each one's discriminants, and the drift from the frozen frames.

        The frozen encoder says which phone a frame is, so training cannot gain by renaming the phones.
        """
        with torch.no_grad():
            frozen = self.frames(inputs := self.inputs(crops), {})
            shares = self.head.frame_shares(self.batch(frozen)).unflatten(0, frozen.shape[:2])
        frames, (truth, own) = self.frames(inputs, self.weights()), upload([labels, solvers], frozen.device)
        cells = shares.mT @ F.pad(frames, (0, 1), value=1)
        logits = torch.einsum("ipd,ipdc->ic", cells, self.discriminants[own])
        accent = F.cross_entropy(logits, truth, reduction="sum", label_smoothing=_SMOOTHING)
        return torch.stack([accent, (frames - frozen).square().mean((1, 2)).sum()])
