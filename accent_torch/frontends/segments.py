"""The audio paper's front end: one vector per phone segment."""

from collections.abc import Collection, Sequence

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from accent_torch.frontends.sound import SoundFrontEnd
from accent_torch.media.batches import MediaBatch
from accent_torch.media.speech import SpeechReader
from accent_torch.ops.cepstra import FRAMES_PER_SECOND, Cepstra
from accent_torch.ops.pitch import REACH_FRAMES, Pitch
from accent_torch.ops.precision import full_precision
from accent_torch.ops.sequences import span_means
from accent_torch.ragged import Batch, Ragged
from accent_torch.transfer import upload


class SegmentFeatures(SoundFrontEnd):
    """12 MFCCs, log energy, log duration, F0 and its slope, and 51 context contrasts for each phone segment.

    Args:
        low_hz: The bottom of the band that is analysed.
        high_hz: Its top. The default band is one that telephone recordings also have, so a corpus that mixes
            bandwidths is not classified by bandwidth. Raise it only if every recording is wideband.
    """

    stored = ("vector", "phone", "time")
    phones_needed = "always"

    def __init__(self, low_hz: float = 300.0, high_hz: float = 3400.0) -> None:
        super().__init__(low_hz, high_hz)
        self.cepstra = Cepstra(self.sample_rate, low_hz, high_hz)
        self.pitch = Pitch(self.sample_rate)

    def reader(self) -> SpeechReader:
        return SpeechReader(self.sample_rate, self.high_hz, margin_seconds=(REACH_FRAMES + 3) / FRAMES_PER_SECOND)

    def forward(
        self, batch: MediaBatch, states: Sequence[None], columns: Collection[str]
    ) -> tuple[Batch, Sequence[None]]:
        spans = Ragged.from_arrays([piece.times - piece.offset for piece in batch.pieces], self.device)
        vectors = self.vectors(
            self.signals(batch).signals, spans, upload(batch.by_recording("contexts").values, self.device)
        )
        times = batch.by_recording("times")
        return {"vector": Ragged.of(vectors, times.sizes), "phone": batch.by_recording("phones"), "time": times}, states

    @full_precision()
    def vectors(
        self, signals: Ragged, spans: Ragged, contexts: Bool[Tensor, "segment 51"]
    ) -> Float[Tensor, "segment 67"]:
        """From (sample,) signals and (segment, 2) times in seconds within them, to the `FEATURES`.

        F0 is in semitones above 100 Hz, and its slope in semitones per frame. Both come from the three frames at the
        segment's centre, and are NaN if those are not voiced.
        """
        cepstra = self.cepstra(signals)
        origin, last = cepstra.starts[spans.owners], cepstra.lengths[spans.owners] - 1
        # A segment owns the frames centred in it, and always at least one.
        first, stop = (spans.values * FRAMES_PER_SECOND - 1e-3).ceil().long().clamp(min=0).unbind(1)
        first = first.minimum(last)
        count = (stop.minimum(last + 1) - first).clamp(min=1)
        centre = (first + count // 2)[:, None] + torch.arange(-1, 2, device=signals.device)
        semitones = (
            12 * (self.pitch(signals).values[origin[:, None] + centre.clamp(min=0).minimum(last[:, None])] / 100).log2()
        )
        level = semitones.nanmean(1).where(~semitones[:, 1].isnan(), torch.nan)
        slope = ((semitones[:, 2] - semitones[:, 0]) / 2).clamp(-1, 1)  # anything steeper is a tracking error
        prosody = torch.stack([spans.values.diff()[:, 0].log().float(), level, slope], 1)
        return torch.cat([span_means(cepstra.values, origin + first, count), prosody, contexts.float()], 1)
