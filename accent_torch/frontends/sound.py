"""What the front ends that analyse a band of the audio have in common."""

from abc import ABC
from collections.abc import Collection

from accent_torch.data.given_phones import chosen_part
from accent_torch.data.manifest import Row
from accent_torch.errors import InputError, ItemError
from accent_torch.formats.alignments import has_one_choice
from accent_torch.frontends.base import FrontEnd
from accent_torch.store.digests import Digests


class SoundFrontEnd(FrontEnd, ABC):
    stored: tuple[str, ...]

    def __init__(self, low_hz: float, high_hz: float, *buffers: str) -> None:
        super().__init__(*buffers)
        if not 0 <= low_hz <= high_hz - 1000 <= 6600:
            raise InputError("low_hz and high_hz must lie between 0 and 7600, at least 1000 apart.")
        self.low_hz, self.high_hz = float(low_hz), float(high_hz)
        self.sample_rate = 8000 if high_hz <= 3600 else 16000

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
