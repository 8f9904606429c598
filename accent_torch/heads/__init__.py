"""Heads are fitted on features and give class scores."""

from accent_torch.heads.base import Head, SegmentHead, Targets
from accent_torch.heads.encoded import DeepPhoneLDA, PooledLDA
from accent_torch.heads.frame_phones import FramePhoneLDA
from accent_torch.heads.phone_lda import PhoneLDA
from accent_torch.heads.recognisers import PhoneRecognisers
from accent_torch.heads.soft_words import SoftWords
from accent_torch.heads.visual_words import VisualWords

__all__ = [
    "DeepPhoneLDA",
    "FramePhoneLDA",
    "Head",
    "PhoneLDA",
    "PhoneRecognisers",
    "PooledLDA",
    "SegmentHead",
    "SoftWords",
    "Targets",
    "VisualWords",
]
