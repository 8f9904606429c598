"""Means and matrix products over rows that belong to groups, with no loop over the groups."""

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from accent_torch.ragged import ranges


def run_means(
    rows: Float[Tensor, "row dim"], lengths: Int[Tensor, " run"], order: Int[Tensor, " row"] | None = None
) -> Float[Tensor, "run dim"]:
    """As `Ragged.mean` of `rows[order]`, but several times as fast for narrow rows on a CPU."""
    order, starts = torch.arange(len(rows), device=rows.device) if order is None else order, lengths.cumsum(0) - lengths
    present = rows.detach().clone().eq_(rows)
    return F.embedding_bag(order, rows.nan_to_num(), starts, mode="sum") / F.embedding_bag(
        order, present, starts, mode="sum"
    )


def group_means(rows: Float[Tensor, "row dim"], groups: Int[Tensor, " row"]) -> Float[Tensor, "row dim"]:
    """For each row, the mean of its group, passing over NaN."""
    ordered, order = groups.sort(stable=True)
    _, runs, lengths = ordered.unique_consecutive(return_inverse=True, return_counts=True)
    return run_means(rows, lengths, order).index_select(0, torch.empty_like(runs).scatter_(0, order, runs))


class Blocks:
    """Sorts rows into blocks of equal size that each hold one group, padded with zeros.

    Padding each group to the largest would waste most of the work, since some groups are a hundred times commoner
    than others. Here each group wastes less than one block.
    """

    def __init__(self, groups: Int[Tensor, " row"], count: int, size: int = 64) -> None:
        self.count, self.size = count, size
        members = torch.bincount(groups, minlength=count)
        blocks = (members + size - 1) // size
        self.groups = torch.repeat_interleave(blocks)
        self.slots = torch.empty_like(groups)
        self.slots[groups.argsort(stable=True)] = ranges((blocks.cumsum(0) - blocks) * size, members).values

    def pack(self, rows: Float[Tensor, "row dim"]) -> Float[Tensor, "block size dim"]:
        packed = rows.new_zeros(len(self.groups) * self.size, rows.shape[1])
        return packed.index_copy_(0, self.slots, rows).view(-1, self.size, rows.shape[1])

    def total(self, per_block: Float[Tensor, "block ..."]) -> Float[Tensor, "group ..."]:
        return per_block.new_zeros(self.count, *per_block.shape[1:]).index_add_(0, self.groups, per_block)

    def scatter(self, rows: Float[Tensor, "row dim"]) -> Float[Tensor, "group dim dim"]:
        """Each group's sum of outer products."""
        packed = self.pack(rows)
        return self.total(packed.mT @ packed)

    def multiply(
        self, rows: Float[Tensor, "row dim"], matrices: Float[Tensor, "group dim out"]
    ) -> Float[Tensor, "row out"]:
        """Each row times its group's matrix."""
        return (self.pack(rows) @ matrices[self.groups]).flatten(0, 1).index_select(0, self.slots)
