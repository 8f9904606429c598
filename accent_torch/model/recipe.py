"""The settings of a model that is still to be fitted."""

import math
import re
from dataclasses import dataclass, field
from typing import Any, Literal

from accent_torch.alignment.aligner import Aligner
from accent_torch.errors import InputError
from accent_torch.frontends.augmentation import Augmentation
from accent_torch.frontends.base import FrontEnd
from accent_torch.frontends.encoder import SpeechEncoder
from accent_torch.heads.base import Head
from accent_torch.heads.frame_phones import FramePhoneLDA
from accent_torch.model.base import Model
from accent_torch.model.classifier import Classifier
from accent_torch.model.fusion import Fusion

OPTIMIZATION = ("optimizer", "lr_scheduler")  # the sections of a config file that replace those of encoder training


@dataclass
class EncoderTraining:
    """How a pretrained encoder learns through the head, for --trainer.max_epochs.

    Args:
        learn: Low-rank adapters in every layer, the top layers, or all layers.
        rank: Of the adapters.
        top_layers: How many learn, counting down from the one that the head reads.
        anchor: The weight in the loss of the frames' mean squared distance from the frozen encoder's.
        share: Of the learnt change that is validated and kept. Less than 1 stays nearer to the pretrained weights.
        learning_rate: The peak of AdamW's. By default 0.002 for adapters, and else 0.0001.
        batch_size: Crops of 3 s in a step, over all devices together.
        steps_per_epoch: Batches between two validations.
    """

    learn: Literal["adapters", "top", "all"] = "adapters"
    rank: int = 16
    top_layers: int = 2
    anchor: float = 3.0
    share: float = 0.5
    learning_rate: float | None = None
    batch_size: int = 18
    steps_per_epoch: int = 100

    def __post_init__(self) -> None:
        for name in ("rank", "top_layers", "learning_rate", "batch_size", "steps_per_epoch"):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise InputError(f"The encoder training's {name} must be positive.")
        if not 0 <= self.anchor < math.inf:
            raise InputError("The encoder training's anchor must not be negative.")
        if not 0 < self.share <= 1:
            raise InputError("The encoder training's share is above 0, and at most 1.")


@dataclass
class Recipe:
    """A front end and a head. Commands that take a checkpoint use those in it.

    Args:
        frontend: Turns media into features.
        head: Is fitted on the features and gives class scores.
        aligner: Finds the phones of rows that have no alignment.
        lips_frontend: With `lips_head`, a second recipe to fuse with the first.
        lips_head: The second recipe's head.
        augmentation: The changed copies of the training recordings.
        learning_rate: Of fine-tuning, which takes place if --trainer.max_epochs is above 0.
        encoder_training: With this, those epochs train the encoder, and not the head's settings.
    """

    frontend: FrontEnd | None = None
    head: Head | None = None
    aligner: Aligner | None = None
    lips_frontend: FrontEnd | None = None
    lips_head: Head | None = None
    augmentation: Augmentation = field(default_factory=Augmentation)
    learning_rate: float = 0.05
    encoder_training: EncoderTraining | None = None

    def __post_init__(self) -> None:
        if self.learning_rate <= 0:
            raise InputError("learning_rate must be positive.")
        if (self.lips_frontend is None) != (self.lips_head is None):
            raise InputError("lips_frontend and lips_head go together.")
        kinds: dict[str, Any] = {"frontend": FrontEnd, "head": Head, "aligner": Aligner}
        kinds |= {"lips_frontend": FrontEnd, "lips_head": Head}
        for name, kind in kinds.items():
            if (part := getattr(self, name)) is not None:
                if not isinstance(part, kind):
                    raise InputError(f"--model.{name} must be a {kind.__name__}, and {type(part).__name__} is not.")
                part.refuse_unless_describable()

    def model(self) -> Model:
        if self.frontend is None or self.head is None:
            raise InputError("Give a recipe, such as --config phonetic. `accent-torch --help` lists them.")
        on_frames = isinstance(self.frontend, SpeechEncoder) and not self.frontend.segments
        if self.encoder_training and not (on_frames and isinstance(self.head, FramePhoneLDA) and not self.lips_head):
            raise InputError(
                "--model.encoder_training takes the front end and the head of phonetic-deep, and no second recipe. "
                "Give --config phonetic-tuned."
            )
        first = Classifier(self.frontend, self.head, self.aligner, self.augmentation)
        return (
            Fusion(first, Classifier(self.lips_frontend, self.lips_head))
            if self.lips_frontend and self.lips_head
            else first
        )


def cause_of(error: Exception) -> str:
    """The parser wraps the cause in a list of the types that it tried, for each level of the settings."""
    lines = [line.strip(" -") for line in str(error).splitlines()]
    keys = [found[1] for line in lines if (found := re.match(r'Parser key "(?:[\w.]+\.)?(\w+)"', line))]
    wrapping = "Parser key|Does not validate|Subtypes|Errors:|Given value|Problem with given|.*<class 'NoneType'>"
    cause = next((line for line in lines if line and not re.match(wrapping, line)), str(error))
    return f"{keys[-1]}: {cause}" if keys else cause
