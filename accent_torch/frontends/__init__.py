"""Front ends turn media into features without looking at labels, so their output can be stored."""

from importlib import import_module

from accent_torch.frontends.base import FrontEnd
from accent_torch.frontends.encoder import SpeechEncoder
from accent_torch.frontends.frames import SpeechFrames
from accent_torch.frontends.mouth import MouthFeatures
from accent_torch.frontends.segments import SegmentFeatures

__all__ = ["FrontEnd", "MouthFeatures", "SegmentFeatures", "SpeechEncoder", "SpeechFrames"]


def __getattr__(name: str) -> object:
    """The config.yaml of a run up to version 0.2.1 names the aligner as this package's."""
    if name != "Aligner":
        raise AttributeError(name)
    return import_module("accent_torch.alignment.aligner").Aligner
