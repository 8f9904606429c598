"""Cepstra every 10 ms, for the HMMs."""

from collections.abc import Collection, Sequence
from typing import Any

import torch

from accent_torch.frontends.activity import detect, near_speech
from accent_torch.frontends.sound import SoundFrontEnd
from accent_torch.media.batches import MediaBatch
from accent_torch.media.waveforms import FramesReader
from accent_torch.ops.cepstra import FRAMES_PER_SECOND, Cepstra
from accent_torch.ragged import Batch, Ragged, ranges
from accent_torch.transfer import upload


class SpeechFrames(SoundFrontEnd):
    """12 MFCCs and log energy from 15 ms windows, with the frames that each phone covers if the phones are known.

    Args:
        low_hz: The bottom of the band that is analysed.
        high_hz: Its top. The default band is one that telephone recordings also have.
        any_rate: Also accept recordings whose sample rate does not reach `high_hz`.
    """

    stored = ("cepstra", "phone", "bounds")
    phones_needed = "to fit"

    def __init__(self, low_hz: float = 300.0, high_hz: float = 3400.0, any_rate: bool = False) -> None:
        super().__init__(low_hz, high_hz)
        self.any_rate = any_rate
        self.cepstra = Cepstra(self.sample_rate, low_hz, high_hz, window_seconds=0.015)

    def columns(self, needed: Collection[str]) -> list[str]:
        """`speech` says which frames lie in or near speech."""
        return super().columns(set(needed) - {"speech"}) + ["speech"] * ("speech" in needed)

    def reader(self) -> FramesReader:
        return FramesReader(self.sample_rate, 0 if self.any_rate else self.high_hz)

    def forward(
        self, batch: MediaBatch, states: Sequence[Any], columns: Collection[str]
    ) -> tuple[Batch, Sequence[Any]]:
        signals, found = self.signals(batch).signals, {}
        cepstra, counts = self.cepstra(signals), [sum(p.count for p in own) for own in batch.recordings]
        if "speech" in columns or not all(row.has_phones for row in batch.rows):
            states = self.heard(batch, activity := detect(signals, self.sample_rate), states)
            pairs = zip(activity, batch.pieces, strict=True)
            near = [near_speech(own[:1], p.skip + p.count, 1 / FRAMES_PER_SECOND)[0, p.skip :] for own, p in pairs]
            found["speech"] = Ragged.of(torch.cat(near), counts)
        skips, kept = upload([(piece.skip, piece.count) for piece in batch.pieces], self.device).unbind(1)
        found["cepstra"] = Ragged.of(cepstra.values[ranges(cepstra.starts + skips, kept, sum(counts)).values], counts)
        found |= {"phone": batch.by_recording("phones"), "bounds": batch.by_recording("bounds")}
        return {name: found[name] for name in columns}, states
