"""What a reader cuts a recording into."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar


@dataclass
class Piece(ABC):
    uploaded: ClassVar[tuple[str, ...]] = ("samples",)  # the arrays that a batch joins and takes to the device

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """An estimate of the memory that it takes to process."""

    @property
    def kind(self) -> object:
        """Pieces of one kind can share a batch."""
        return None
