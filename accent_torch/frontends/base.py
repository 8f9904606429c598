"""What extraction asks of a front end."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import Any

import torch

from accent_torch.data.manifest import Row
from accent_torch.estimators.configurable import Configurable
from accent_torch.media.batches import MediaBatch
from accent_torch.media.decoder import Reader
from accent_torch.ops.int8 import has_int8_products
from accent_torch.ops.precision import native_dtype
from accent_torch.ragged import Batch
from accent_torch.store.digests import Digests
from accent_torch.store.shards import Arrays


class FrontEnd(Configurable, ABC):
    """A reader cuts each recording into pieces in a decoder process, and `forward` turns batches of them into rows."""

    revision = 1  # raise it when the same settings start to give other features, so that stored ones are not served
    phones_needed: str = ""  # "always", or only "to fit" the head; rows without an alignment then get an automatic one
    half_types: tuple[torch.dtype, ...] = ()  # those in which its networks may run, the best first
    precision: torch.dtype | None = None  # the user's choice, which extraction passes on
    exact_by_default = False

    @property
    def dtype(self) -> torch.dtype:
        """What its networks run in."""
        if self.precision and self.half_types:
            return self.precision
        if self.exact_by_default:
            return torch.float32
        native = native_dtype(self.device, self.half_types)
        return torch.int8 if native == torch.float32 and has_int8_products(self.device) and self.takes_int8 else native

    @property
    def takes_int8(self) -> bool:
        """Whether its networks can have 8-bit products, which a CPU with no half precision then uses."""
        return False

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
        """A picklable function from a row to its `Piece`s."""

    @abstractmethod
    def forward(
        self, batch: MediaBatch, states: Sequence[Any], columns: Collection[str]
    ) -> tuple[Batch, Sequence[Any]]:
        """From each recording's next pieces and the state that earlier ones left (or None), to rows and new states."""

    def check(self, features: Arrays, state: Any) -> str | None:
        """Raise ItemError if a finished item's features are not fit to use. It may return a note on what they lack."""
        return None
