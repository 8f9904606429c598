"""Pieces of several recordings, on their way from the decoders to the device."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from accent_torch.data.manifest import Row
from accent_torch.ragged import Ragged
from accent_torch.transfer import Transfer, join_for_upload


class MediaBatch:
    """`batch[name]` is one of the fields that the pieces name as `uploaded`, with a sequence for each piece."""

    def __init__(self, rows: Sequence[Row], pieces: Sequence[tuple[int, Any]], device: torch.device) -> None:
        """From pieces with the index of their row."""
        self._all_rows, self.device = rows, device
        self.owners, self.pieces = map(list, zip(*sorted(pieces, key=lambda pair: pair[0]), strict=True))
        self.nbytes: int = sum(piece.nbytes for piece in self.pieces)
        self.following: MediaBatch | None = None
        self._joined = {name: self._join(name) for name in self.pieces[0].uploaded}
        self._tensors = self._joined
        self._transfer: Transfer | None = None
        by_row: dict[int, list[Any]] = {}
        for index, piece in zip(self.owners, self.pieces, strict=True):
            by_row.setdefault(index, []).append(piece)
        self.indices, self.recordings = list(by_row), list(by_row.values())
        self.rows = [rows[index] for index in by_row]

    def _join(self, name: str) -> Tensor:
        """The pieces then view the joined tensor, so that their own arrays can be freed."""
        parts = [getattr(piece, name) for piece in self.pieces]
        on_device = isinstance(parts[0], Tensor)  # from the GPU's decoder
        joined = torch.cat(parts) if on_device else join_for_upload(parts, self.device)
        views = (view if on_device else view.numpy() for view in joined.split([len(part) for part in parts]))
        self.pieces = [replace(piece, **{name: view}) for piece, view in zip(self.pieces, views, strict=True)]
        return joined

    def __getitem__(self, name: str) -> Ragged:
        return Ragged.of(self._tensors[name], [len(getattr(piece, name)) for piece in self.pieces])

    def by_recording(self, name: str) -> Ragged:
        """Any array of the pieces, on the host, with a sequence for each recording."""
        return Ragged.from_arrays([np.concatenate([getattr(piece, name) for piece in own]) for own in self.recordings])

    def upload(self) -> Self:
        """Without blocking. The following batch sets off too, and travels while this one is computed."""
        self._tensors = self._set_off().result()
        if self.following:
            self.following._set_off()
        return self

    def _set_off(self) -> Transfer:
        self._transfer = self._transfer or Transfer(self._joined, self.device)
        return self._transfer

    def release(self) -> None:
        """Give back its memory on the device."""
        self._tensors, self._transfer, self.following = self._joined, None, None

    def halves(self) -> list["MediaBatch"]:
        pairs, middle = list(zip(self.owners, self.pieces, strict=True)), len(self.pieces) // 2
        return [MediaBatch(self._all_rows, half, self.device) for half in (pairs[:middle], pairs[middle:])]
