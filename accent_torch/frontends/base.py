"""What extraction asks of a front end."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from accent_torch.configurable import Configurable
from accent_torch.data.decoder import Reader
from accent_torch.data.digests import Digests
from accent_torch.data.features import Batch
from accent_torch.data.manifest import Row
from accent_torch.data.store import Arrays
from accent_torch.ragged import Ragged


class FrontEnd(Configurable, ABC):
    """A reader cuts each recording into pieces in a decoder process, and `forward` turns batches of them into rows."""

    revision = 1  # raise it when the same settings start to give other features, so that stored ones are not served
    phones_needed: str = ""  # "always", or only "to fit" the head; rows without an alignment then get an automatic one

    def fingerprint(self) -> dict[str, Any]:
        """Everything about this front end that its features depend on."""
        return self.describe() | {"revision": self.revision}

    @abstractmethod
    def inputs(self, row: Row, digests: Digests) -> object:
        """Everything besides the media and its span that this row's features depend on, as JSON values."""

    @abstractmethod
    def columns(self, needed: Collection[str]) -> list[str]:
        """The columns to store, given those that a head needs. Raises InputError if it cannot give them."""

    def prepare(self, rows: Sequence[Row]) -> None:
        """Load the weights that these rows need."""

    def keep_for(self, columns: Collection[str]) -> None:
        """Take into the state dict the pretrained weights that these columns need."""

    @abstractmethod
    def reader(self) -> Reader:
        """A picklable function from a row to its pieces. A piece has `nbytes` and `kind`."""

    @abstractmethod
    def forward(
        self, items: Sequence[Sequence[Any]], states: Sequence[Any], columns: Collection[str]
    ) -> tuple[Batch, Sequence[Any]]:
        """From each item's next pieces and the state that its earlier ones left (or None), to rows and new states."""

    def check(self, features: Arrays, state: Any) -> None:
        """Raise ItemError if a finished item's features are not fit to use."""

    def upload(self, arrays: Sequence[np.ndarray]) -> Tensor:
        """Join arrays along their first axis on the device."""
        parts = [torch.from_numpy(array).to(self.device) for array in arrays]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def ragged(self, arrays: Sequence[np.ndarray]) -> Ragged:
        return Ragged(self.upload(arrays), torch.tensor([len(array) for array in arrays], device=self.device))
