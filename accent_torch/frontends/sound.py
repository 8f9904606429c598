"""What the front ends that analyse a band of the audio have in common."""

from abc import ABC
from collections.abc import Collection, Sequence
from copy import copy as shallow_copy
from itertools import islice
from typing import Any, Self

import torch

from accent_torch.data.given_phones import chosen_part
from accent_torch.data.manifest import Row
from accent_torch.errors import InputError, ItemError
from accent_torch.formats.alignments import has_one_choice
from accent_torch.frontends.activity import Activity, Totals, has_speech, speech_totals
from accent_torch.frontends.augmentation import Changed, Copy
from accent_torch.frontends.base import FrontEnd
from accent_torch.media.batches import MediaBatch
from accent_torch.store.digests import Digests
from accent_torch.store.shards import Arrays


class SoundFrontEnd(FrontEnd, ABC):
    stored: tuple[str, ...]
    copy: Copy | None = None

    def __init__(self, low_hz: float, high_hz: float, *buffers: str) -> None:
        super().__init__(*buffers)
        if not 0 <= low_hz <= high_hz - 1000 <= 6600:
            raise InputError("low_hz and high_hz must lie between 0 and 7600, at least 1000 apart.")
        self.low_hz, self.high_hz = float(low_hz), float(high_hz)
        self.sample_rate = 8000 if high_hz <= 3600 else 16000

    def changed(self, copy: Copy) -> Self:
        """The same front end, hearing that copy of each recording."""
        (other := shallow_copy(self)).copy = copy
        return other

    def fingerprint(self) -> dict[str, Any]:
        settings = super().fingerprint()
        return settings | {"name": f"Augmented{settings['name']}"} | self.copy.describe() if self.copy else settings

    def signals(self, batch: MediaBatch, timed: bool = True) -> Changed:
        """The samples of each piece, changed if this is a copy."""
        if self.copy and not self.copy.only_cropped:
            return self.copy(batch["samples"], [piece.samples for piece in batch.pieces], self.sample_rate, timed)
        return Changed(batch["samples"], [1.0] * len(batch.pieces), [0.0] * len(batch.pieces))

    def heard(self, batch: MediaBatch, activity: Sequence[Activity], states: Sequence[Any]) -> list[list[Totals]]:
        """The states that `check` takes. Where the phones are known, they say that there is speech."""
        totals = (speech_totals(own[None]) for own in activity)
        found = [
            [*(state or ()), *islice(totals, len(own))] for own, state in zip(batch.recordings, states, strict=True)
        ]
        return [
            [] if self.phones_needed and row.has_phones else own for row, own in zip(batch.rows, found, strict=True)
        ]

    def check(self, features: Arrays, state: list[Totals] | None) -> None:
        if state and not has_speech(torch.cat(state)):
            raise ItemError("no speech", "it sounds like noise, music or a tone")

    def inputs(self, row: Row, digests: Digests) -> object:
        if not row.alignment:
            return row.aligned or None
        path = row.locate(row.alignment)
        content = digests.of(path), path.suffix.lower()
        try:  # the row's names count only by the part that they choose
            return content if not row.tier and has_one_choice(path) else (content, chosen_part(row))
        except InputError as error:
            raise ItemError("bad alignment", str(error)) from None

    def columns(self, needed: Collection[str]) -> list[str]:
        if missing := set(needed) - set(self.stored):
            raise InputError(f"{type(self).__name__} cannot give the head what it needs: {', '.join(sorted(missing))}.")
        return list(self.stored)
