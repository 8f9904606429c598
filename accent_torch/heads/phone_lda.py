"""The audio paper's head: one linear discriminant per phone, and a sum of log posteriors."""

from collections.abc import Iterable
from functools import reduce
from operator import add
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from accent_torch.data import phones
from accent_torch.data.features import Batch
from accent_torch.errors import Failure, InputError
from accent_torch.estimators.lda import LDA, Moments
from accent_torch.estimators.selection import NestedLDA, rank, screen, smallest_size
from accent_torch.frontends.frames import phone_units
from accent_torch.frontends.segments import FEATURES
from accent_torch.heads.base import SegmentHead, Targets
from accent_torch.ops.groups import group_means
from accent_torch.ops.precision import full_precision
from accent_torch.ragged import Ragged

_BROAD = len(phones.BROAD_CLASSES)


class PhoneLDA(SegmentHead):
    """Scores each segment with the discriminant of its phone, or of its broad class if the phone is too rare.

    Args:
        set_size: Each phone keeps the fewest features that reach this fraction of its best single-segment accuracy on
            held-back speakers. The paper has 1, 0.95 and 0.9. With null, all that pass the screening are kept.
        normalise: Remove each recording's own offset in cepstrum, energy, tempo and F0, for obstruents and for
            sonorants.
        shrinkage: How far, from 0 to 1, correlations between features are pulled towards zero.
        pooling: How far, from 0 to 1, training segments are pulled towards their recording's mean of that phone.
            Differences between tokens average out over a recording, and those between speakers do not.
        f0: Use F0 and its slope.
        min_segments: The segments that a phone needs from every class to get a discriminant of its own.
    """

    inventory: Tensor  # (phone,) the sorted codes of the phones seen in training
    routes: Tensor  # (phone + broad class,) the discriminant that scores each, or -1
    typical: Tensor  # (phone + broad class, dim) the mean vector, which stands in for missing F0
    selected: Tensor  # (phone + broad class, dim)

    def __init__(
        self,
        set_size: float | None = 1.0,
        normalise: bool = False,
        shrinkage: float = 0.0,
        pooling: float = 0.0,
        f0: bool = True,
        min_segments: int = 10,
    ) -> None:
        super().__init__("inventory", "routes", "typical", "selected")
        if not all(0 <= fraction <= 1 for fraction in (shrinkage, pooling, set_size or 0)) or min_segments < 2:
            raise InputError("set_size, shrinkage and pooling lie between 0 and 1, and min_segments is at least 2.")
        self.set_size, self.normalise, self.shrinkage = set_size, normalise, shrinkage
        self.pooling, self.f0, self.min_segments = pooling, f0, min_segments
        self.lda = LDA(shrinkage)

    @property
    def columns(self) -> list[str]:
        return ["vector", "phone"]

    def _groups(self, codes: Int[Tensor, " segment"]) -> Int[Tensor, " segment"]:
        """Each phone's place in the inventory or, if it is not there, that of its broad class after it."""
        distinct, inverse = codes.unique(return_inverse=True)
        place = phone_units(distinct, self.inventory)
        return place.where(place >= 0, len(self.inventory) + _broad_classes(distinct))[inverse]

    def _segments(self, batch: Batch) -> tuple[Float[Tensor, "segment dim"], Int[Tensor, " segment"]]:
        vectors, groups = batch["vector"], self._groups(batch["phone"].values)
        typical = self.typical[groups]
        departures = vectors.values - typical
        if self.normalise:
            # Measured against each phone's typical vector, the offset does not depend on what was said.
            broad = torch.cat([_broad_classes(self.inventory), torch.arange(_BROAD, device=self.device)])
            sonorant = (broad >= phones.BROAD_CLASSES.index("nasal"))[groups]
            acoustic = departures[:, : -len(phones.CONTEXTS)]
            acoustic -= group_means(acoustic, 2 * vectors.owners + sonorant)
        if not self.f0:
            departures[:, [FEATURES.index("F0"), FEATURES.index("F0 slope")]] = 0
        return typical + departures.nan_to_num(), groups

    @full_precision()
    def fit(self, batches: Iterable[Batch], targets: Targets, seed: int = 0) -> dict[str, Any]:
        members = self._survey(batches, targets)
        count, folds = len(members), int(targets.folds.max()) + 1 if self.set_size is not None else 0

        def moments_of(batch: Batch, part: Targets) -> Moments:
            """By fold and phone. The slot after the folds is for items never held back."""
            (vectors, groups), owners = self._segments(batch), batch["phone"].owners
            if self.pooling:
                vectors = vectors.lerp(group_means(vectors, owners * count + groups), self.pooling)
            slots = part.folds.where((part.folds >= 0) & (part.folds < folds), folds + ~part.final)[owners]
            return Moments.of(
                vectors, part.labels[owners], slots * count + groups, targets.classes, (folds + 2) * count
            )

        by_slot = reduce(add, (moments_of(*pair) for pair in targets.alongside(batches)))
        # Model k learns from all but fold k, and the last one from the final items.
        learns_from = 1 - torch.eye(folds + 1, folds + 2, device=self.device)
        learns_from[-1] = 1
        learns_from[-1, targets.folds[~targets.final & (targets.folds < folds)]] = 0
        learns_from[:, -1] = 0
        final = by_slot.mix(torch.kron(learns_from[-1:], members))
        modelled = final.counts.amin(1) >= self.min_segments
        if not modelled.any():
            raise InputError(
                f"Too little speech to fit: no kind of phone occurs {self.min_segments} times in every class."
            )
        own = torch.arange(count, device=self.device)
        broad = torch.cat([count - _BROAD + _broad_classes(self.inventory), own[-_BROAD:]])
        self.routes = own.where(modelled, broad.where(modelled[broad], -1))
        self.selected = screen(final) & modelled[:, None]
        if self.set_size is not None:
            held_out = by_slot.mix(torch.kron(learns_from[:-1], members))
            self._select(batches, targets, final, held_out, self.set_size)
        self.lda.solve(final, self.selected)
        sizes = self.selected.sum(1)[:-_BROAD][modelled[:-_BROAD]].tolist()
        names = map(phones.decode, self.inventory[modelled[:-_BROAD]].tolist())
        return {"features_per_phone": dict(sorted(zip(names, sizes, strict=True)))}

    def _survey(self, batches: Iterable[Batch], targets: Targets) -> Float[Tensor, "group group"]:
        """Find the inventory and the typical vectors. Returns which groups' segments each group learns from."""
        found, totals = [], []
        for batch, part in targets.alongside(batches):
            final = part.final[batch["phone"].owners]
            vectors, (codes, inverse) = (
                batch["vector"].values[final],
                batch["phone"].values[final].unique(return_inverse=True),
            )
            both = torch.cat([vectors.nan_to_num(), ~vectors.isnan()], 1).double()
            found.append(codes)
            totals.append(both.new_zeros(len(codes), both.shape[1]).index_add_(0, inverse, both))
        self.inventory, inverse = torch.cat(found).unique(return_inverse=True)
        symbols = [phones.decode(code) for code in self.inventory.tolist()]
        phones.require_one_set(symbols)
        members = torch.eye(len(symbols) + _BROAD, device=self.device)
        members[len(symbols) :, : len(symbols)] = F.one_hot(_broad_classes(self.inventory), _BROAD).T
        sums, counts = (members.double()[:, inverse] @ torch.cat(totals)).chunk(2, 1)
        self.typical = (sums / counts.clamp(min=1)).float()
        return members

    def _select(
        self, batches: Iterable[Batch], targets: Targets, final: Moments, held_out: Moments, fraction: float
    ) -> None:
        """Rank each phone's features, and cut the ranking where accuracy on held-back speakers says."""
        count, folds = len(self.selected), len(held_out.counts) // len(self.selected)
        nested = NestedLDA(held_out, screen(held_out) & self.selected.repeat(folds, 1), self.shrinkage)
        hits = torch.zeros(count, self.selected.shape[1], device=self.device)
        broad = count - _BROAD + _broad_classes(self.inventory)
        for batch, part in targets.alongside(batches):
            (vectors, groups), owners = self._segments(batch), batch["phone"].owners
            # A broad class is judged on the segments of all its phones, but only if some phone falls back on it.
            fallback = broad[groups.clamp(max=len(broad) - 1)]
            also = (groups < len(broad)) & torch.isin(fallback, self.routes[: len(broad)])
            vectors, groups, owners = (
                torch.cat([vectors, vectors[also]]),
                torch.cat([groups, fallback[also]]),
                torch.cat([owners, owners[also]]),
            )
            held = part.folds[owners] >= 0
            labels, fold, groups = part.labels[owners][held], part.folds[owners][held], groups[held]
            weights = 1 / final.counts[groups, labels].clamp(min=1).float()  # the priors are equal
            found = nested.hits(vectors[held], labels, fold * count + groups, weights).view(folds, count, -1).sum(0)
            hits += F.pad(found[None], (0, hits.shape[1] - found.shape[1]), mode="replicate")[0]
        order = rank(final, self.selected, self.shrinkage)
        wanted = torch.arange(order.shape[1], device=self.device) < smallest_size(hits, fraction)[:, None]
        self.selected &= torch.zeros_like(self.selected).scatter_(1, order, wanted)

    def segment_scores(self, batch: Batch) -> Ragged:
        vectors, groups = self._segments(batch)
        routes = self.routes[groups]
        return batch["phone"].with_values(self.lda(vectors, routes.clamp(min=0)) * (routes >= 0)[:, None])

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
    return codes.new_tensor([phones.attributes(phones.decode(code))[:_BROAD].argmax() for code in codes.tolist()])
