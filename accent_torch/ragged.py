"""Values and lengths: the one way that a batch of unequal sequences travels."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Bool, Int, Shaped
from torch import Tensor


@dataclass(frozen=True)
class Ragged:
    """Sequences laid end to end along the first axis of `values`. A sequence may be empty."""

    values: Shaped[Tensor, "row ..."]
    lengths: Int[Tensor, " item"]

    @classmethod
    def from_list(cls, sequences: Sequence[Tensor]) -> "Ragged":
        values = torch.cat(list(sequences))
        return cls(values, torch.tensor([len(sequence) for sequence in sequences], device=values.device))

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def device(self) -> torch.device:
        return self.values.device

    def to(self, device: torch.device | str) -> "Ragged":
        return Ragged(self.values.to(device), self.lengths.to(device))

    def unbind(self) -> tuple[Tensor, ...]:
        return self.values.split(self.lengths.tolist())

    def with_values(self, values: Tensor) -> "Ragged":
        return Ragged(values, self.lengths)

    @cached_property
    def starts(self) -> Int[Tensor, " item"]:
        """The first row of each sequence."""
        return self.lengths.cumsum(0) - self.lengths

    @cached_property
    def owners(self) -> Int[Tensor, " row"]:
        """The sequence that each row belongs to."""
        return torch.repeat_interleave(self.lengths, output_size=len(self.values))

    def positions(self) -> Int[Tensor, " row"]:
        """Each row's index in `values`."""
        return torch.arange(len(self.values), device=self.device)

    def steps(self) -> Int[Tensor, " row"]:
        """Each row's index in its own sequence."""
        return self.positions() - self.starts[self.owners]

    def bounds(self) -> tuple[Int[Tensor, " row"], Int[Tensor, " row"]]:
        """For each row, the first and last row of its sequence."""
        first = self.starts[self.owners]
        return first, first + self.lengths[self.owners] - 1

    def select(self, keep: Bool[Tensor, " row"]) -> "Ragged":
        return Ragged(self.values[keep], torch.bincount(self.owners[keep], minlength=len(self)))

    def take(self, items: Tensor) -> "Ragged":
        """Some of the sequences, by a mask or by their indices."""
        return self.excerpts(self.starts[items], self.lengths[items])

    def excerpts(self, starts: Int[Tensor, " excerpt"], lengths: Int[Tensor, " excerpt"]) -> "Ragged":
        """Runs of rows as sequences of their own."""
        return Ragged(self.values[ranges(starts, lengths).values], lengths)

    def sum(self) -> Shaped[Tensor, "item ..."]:
        """Sum each sequence of floats. Unlike `index_add`, this gives the same bits on every run on a GPU."""
        if not len(self.values):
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

    def padded(self, fill: float = 0) -> Shaped[Tensor, "item step ..."]:
        longest = int(self.lengths.max()) if len(self) else 0
        padded = self.values.new_full((len(self), longest, *self.values.shape[1:]), fill)
        padded[self.owners, self.steps()] = self.values
        return padded


def ranges(starts: Int[Tensor, " item"], lengths: Int[Tensor, " item"]) -> Ragged:
    """`arange(start, start + length)` for every item."""
    shift = torch.repeat_interleave(starts - (lengths.cumsum(0) - lengths), lengths)
    return Ragged(shift + torch.arange(len(shift), device=starts.device), lengths)
