"""What the heads with a discriminant for each phone have in common."""

from abc import ABC
from collections.abc import Iterable

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from accent_torch.errors import Failure, InputError
from accent_torch.heads.base import SegmentHead, Targets
from accent_torch.phonetics import phones
from accent_torch.phonetics.units import phone_units
from accent_torch.ragged import Batch, Ragged

BROAD = len(phones.BROAD_CLASSES)


class Phonewise(SegmentHead, ABC):
    """A group is a phone seen in training or, after those, a broad class, which stands in for its rare phones."""

    inventory: Tensor  # (phone,) the sorted codes of the phones seen in training
    routes: Tensor  # (group,) the discriminant that scores each, or -1
    votes: Tensor  # (group,) the weight of each discriminant

    def __init__(self, saturation: float | None, min_segments: int, *buffers: str) -> None:
        super().__init__("inventory", "routes", "votes", *buffers)
        if min_segments < 2 or (saturation is not None and saturation <= 0):
            raise InputError("min_segments is at least 2, and saturation is positive.")
        self.saturation, self.min_segments = saturation, min_segments

    def _take_inventory(self, batches: Iterable[Batch], targets: Targets) -> None:
        found = [b["phone"].values[part.final[b["phone"].owners]].unique() for b, part in targets.alongside(batches)]
        self.inventory = torch.cat(found).unique()
        phones.require_one_set([phones.decode(code) for code in self.inventory.tolist()])
        self.votes = torch.ones(len(self.inventory) + BROAD, device=self.device)

    def _broad(self) -> Int[Tensor, " group"]:
        """Each group's broad class."""
        return torch.cat([_broad_classes(self.inventory), torch.arange(BROAD, device=self.device)])

    def _members(self) -> Float[Tensor, "group group"]:
        """Which groups' segments each group learns from."""
        members = torch.eye(len(self.votes), device=self.device)
        members[-BROAD:] = F.one_hot(self._broad(), BROAD).T
        return members

    def _groups(self, codes: Int[Tensor, " segment"]) -> Int[Tensor, " segment"]:
        distinct, inverse = codes.unique(return_inverse=True)
        place = phone_units(distinct, self.inventory)
        return place.where(place >= 0, len(self.inventory) + _broad_classes(distinct))[inverse]

    def _route(self, counts: Float[Tensor, "group class"]) -> Bool[Tensor, " group"]:
        """Send rare phones to their broad class. Returns the groups that have a discriminant of their own."""
        modelled = counts.amin(1) >= self.min_segments
        if not modelled.any():
            raise InputError(
                f"Too little speech to fit: no kind of phone occurs {self.min_segments} times in every class."
            )
        broad = len(self.inventory) + self._broad()
        self.routes = torch.arange(len(broad), device=self.device).where(modelled, broad.where(modelled[broad], -1))
        return modelled

    def _weighted(self, groups: Ragged, scores: Float[Tensor, "segment class"]) -> Ragged:
        """Weigh the scores that the segments got from their routes."""
        routes = self.routes[groups.values]
        weights = self.votes[routes] * (routes >= 0)
        if self.saturation is not None:
            cells = groups.owners * len(self.votes) + groups.values
            shares = groups.with_values(1 / (self.saturation + cells.bincount()[cells]))
            weights = weights * shares.values / shares.mean()[groups.owners]
        return groups.with_values(scores * weights[:, None])

    def refusals(self, batch: Batch) -> dict[int, Failure]:
        codes = batch["phone"]
        votes = codes.select(self.routes[self._groups(codes.values)] >= 0).lengths.tolist()
        expected = phones.phone_set(phones.decode(int(self.inventory[0])))
        refusals = {item: Failure("no phones that the model knows") for item, count in enumerate(votes) if not count}
        for item, code in enumerate(codes.values[codes.starts].tolist()):
            if (found := phones.phone_set(phones.decode(code))) != expected:
                refusals[item] = Failure("other phone set", f"the alignment is in {found}, the model in {expected}")
        return refusals


def _broad_classes(codes: Int[Tensor, " phone"]) -> Int[Tensor, " phone"]:
    return codes.new_tensor([phones.attributes(phones.decode(code))[:BROAD].argmax() for code in codes.tolist()])
