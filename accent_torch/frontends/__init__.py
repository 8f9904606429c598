"""Front ends turn media into features without looking at labels, so their output can be stored."""

from accent_torch.frontends.aligner import Aligner
from accent_torch.frontends.base import FrontEnd
from accent_torch.frontends.encoder import SpeechEncoder
from accent_torch.frontends.frames import SpeechFrames
from accent_torch.frontends.mouth import MouthFeatures
from accent_torch.frontends.segments import SegmentFeatures

__all__ = ["Aligner", "FrontEnd", "MouthFeatures", "SegmentFeatures", "SpeechEncoder", "SpeechFrames"]
