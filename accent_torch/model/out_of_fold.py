"""Scores of training recordings, whole and in excerpts, from heads that were solved without their speakers."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from accent_torch.heads.base import Head, Scorer, Targets
from accent_torch.ragged import Batch, Ragged

_SHARES = (1 / 3, 1 / 9, 1 / 27, 1 / 81)


class OutOfFold(NamedTuple):
    items: Int[Tensor, " case"]
    whole: Bool[Tensor, " case"]
    scores: Float[Tensor, "case class"]
    amounts: Float[Tensor, " case"]

    def with_joined(self, groups: Int[Tensor, " item"]) -> "OutOfFold":
        """Add a case for each group of several items, as if they were one recording. The scores must be sums."""
        own, counts = groups[self.items[self.whole]], groups.bincount()
        order = own.argsort(stable=True)
        items, scores, amounts = (
            Ragged(part[self.whole][order], counts) for part in (self.items, self.scores, self.amounts)
        )
        joined = items.values[items.starts], counts < 0, scores.sum(), amounts.sum()
        return OutOfFold(*(torch.cat([old, new[counts > 1]]) for old, new in zip(self, joined, strict=True)))


def score_out_of_fold(
    head: Head, scorers: Mapping[int, Scorer], batches: Iterable[Batch], targets: Targets, seed: int
) -> OutOfFold:
    """Each item is scored by the scorer of its fold."""
    nothing, first = targets.labels[:0], 0
    found = [OutOfFold(nothing, nothing.bool(), nothing.double().view(0, targets.classes), nothing.double())]
    # Drawn on the CPU and for all items at once, so that they depend on neither the device nor the batches.
    generator = torch.Generator().manual_seed(seed)
    places = torch.rand(len(targets.labels), len(_SHARES), generator=generator, device="cpu").to(head.device)
    for batch, part in targets.alongside(batches):
        for fold in part.folds.unique().tolist():
            own = (part.folds == fold).nonzero()[:, 0]
            items, cases = _with_excerpts(head, batch, own, places[first + own])
            whole = torch.arange(len(items), device=head.device) < len(own)
            found.append(OutOfFold(first + items, whole, scorers[fold](cases).double(), head.amounts(cases).double()))
        first += len(part.folds)
    return OutOfFold(*map(torch.cat, zip(*found, strict=True)))


def _with_excerpts(
    head: Head, batch: Batch, items: Int[Tensor, " item"], places: Float[Tensor, "item share"]
) -> tuple[Int[Tensor, " case"], Batch]:
    """The items, followed by excerpts of them that are long enough; and the item that each case is from."""
    steps = batch[head.columns[0]]
    lengths = steps.lengths[items, None]
    counts = (lengths * places.new_tensor(_SHARES)).round().long()
    usable = counts >= head.least_crop
    starts = (steps.starts[items, None] + (places * (lengths - counts + 1)).long().minimum(lengths - counts))[usable]
    cases = torch.cat([items, items[:, None].expand_as(usable)[usable]])
    spans = torch.cat([steps.starts[items], starts]), torch.cat([lengths[:, 0], counts[usable]])
    return cases, {
        name: rows.excerpts(*spans) if rows.lengths.equal(steps.lengths) else rows.take(cases)
        for name, rows in batch.items()
    }
