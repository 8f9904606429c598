"""Values and lengths: the one way that a batch of unequal sequences travels."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Bool, Int, Shaped
from torch import Tensor

from accent_torch.transfer import join_for_upload, upload


@dataclass(frozen=True)
class Ragged:
    """Sequences laid end to end along the first axis of `values`. A sequence may be empty."""

    values: Shaped[Tensor, "row ..."]
    lengths: Int[Tensor, " item"]

    @classmethod
    def of(cls, values: Tensor, sizes: Sequence[int]) -> "Ragged":
        """From lengths that the host knows, and so need never fetch."""
        ragged = cls(values, upload(sizes, values.device, torch.long))
        vars(ragged)["sizes"] = list(sizes)
        return ragged

    @classmethod
    def from_list(cls, sequences: Sequence[Tensor]) -> "Ragged":
        return cls.of(torch.cat(list(sequences)), [len(sequence) for sequence in sequences])

    @classmethod
    def from_arrays(cls, arrays: Sequence[np.ndarray], device: torch.device | str = "cpu") -> "Ragged":
        values = upload(join_for_upload(arrays, torch.device(device)), device)
        return cls.of(values, [len(array) for array in arrays])

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def device(self) -> torch.device:
        return self.values.device

    def to(self, device: torch.device | str) -> "Ragged":
        return Ragged.of(upload(self.values, device), self.sizes)

    def unbind(self) -> tuple[Tensor, ...]:
        return self.values.split(self.sizes)

    def with_values(self, values: Tensor) -> "Ragged":
        """Other values for the same rows."""
        vars(other := copy(self))["values"] = values
        return other

    @cached_property
    def sizes(self) -> list[int]:
        """The lengths, on the host."""
        return self.lengths.tolist()

    @cached_property
    def starts(self) -> Int[Tensor, " item"]:
        """The first row of each sequence."""
        return self.lengths.cumsum(0) - self.lengths

    @cached_property
    def owners(self) -> Int[Tensor, " row"]:
        """The sequence that each row belongs to."""
        return torch.repeat_interleave(self.lengths, output_size=self.values.shape[0])

    def positions(self) -> Int[Tensor, " row"]:
        """Each row's index in `values`."""
        return torch.arange(self.values.shape[0], device=self.device)

    def steps(self) -> Int[Tensor, " row"]:
        """Each row's index in its own sequence."""
        return self.positions() - self.starts[self.owners]

    def bounds(self) -> tuple[Int[Tensor, " row"], Int[Tensor, " row"]]:
        """For each row, the first and last row of its sequence."""
        first = self.starts[self.owners]
        return first, first + self.lengths[self.owners] - 1

    def select(self, keep: Bool[Tensor, " row"]) -> "Ragged":
        return Ragged(self.values[keep], torch.zeros_like(self.lengths).index_add_(0, self.owners, keep.long()))

    def take(self, items: Tensor) -> "Ragged":
        """Some of the sequences, by a mask or by their indices."""
        return self.excerpts(self.starts[items], self.lengths[items])

    def excerpts(self, starts: Int[Tensor, " excerpt"], lengths: Int[Tensor, " excerpt"]) -> "Ragged":
        """Runs of rows as sequences of their own."""
        return Ragged(self.values[ranges(starts, lengths).values], lengths)

    def sum(self) -> Shaped[Tensor, "item ..."]:
        """Sum each sequence of floats. Unlike `index_add`, this gives the same bits on every run on a GPU."""
        if not self.values.shape[0]:
            return self.values.new_zeros(len(self), *self.values.shape[1:])
        return torch.segment_reduce(self.values, "sum", lengths=self.lengths, unsafe=True)

    def mean(self) -> Shaped[Tensor, "item ..."]:
        """Average each sequence, passing over NaN. With nothing to average, the result is NaN."""
        present = self.with_values((~self.values.isnan()).to(self.values.dtype))
        return self.with_values(self.values.nan_to_num()).sum() / present.sum()

    def cumsum(self) -> "Ragged":
        """Running totals that restart with each sequence."""
        totals = self.values.double().cumsum(0)
        before = (totals - self.values)[self.starts[self.owners]]
        return self.with_values((totals - before).to(self.values.dtype))

    def rows(self, items: Int[Tensor, " chosen"], size: int) -> Shaped[Tensor, "chosen step"]:
        """Some of the sequences of numbers, filled up with zeros to one size."""
        steps = torch.arange(size, device=self.device)
        places = (self.starts[items, None] + steps).clamp_(max=self.values.shape[0] - 1)
        return self.values[places] * (steps < self.lengths[items, None])

    def padded(self, fill: float = 0) -> Shaped[Tensor, "item step ..."]:
        padded = self.values.new_full((len(self), max(self.sizes, default=0), *self.values.shape[1:]), fill)
        padded[self.owners, self.steps()] = self.values
        return padded


Batch = dict[str, Ragged]  # the columns of some recordings


def ranges(starts: Int[Tensor, " item"], lengths: Int[Tensor, " item"], total: int | None = None) -> Ragged:
    """`arange(start, start + length)` for every item. Given the `total` of the lengths, it does not wait for a GPU."""
    total = int(lengths.sum()) if total is None else total
    shift = torch.repeat_interleave(starts - (lengths.cumsum(0) - lengths), lengths, output_size=total)
    return Ragged(shift + torch.arange(total, device=starts.device), lengths)
