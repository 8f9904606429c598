"""The audio paper's head: one linear discriminant per phone, and a sum of log posteriors."""

from collections.abc import Iterable, Mapping
from functools import reduce
from operator import add
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.distributions import constraints

from accent_torch.errors import InputError
from accent_torch.estimators.lda import LDA, Moments
from accent_torch.estimators.selection import NestedLDA, rank, screen, smallest_size
from accent_torch.heads.base import Scorer, Targets
from accent_torch.heads.phonewise import BROAD, Phonewise
from accent_torch.ops.groups import group_means
from accent_torch.ops.precision import full_precision
from accent_torch.ops.sequences import neighbours
from accent_torch.phonetics import phones
from accent_torch.phonetics.phones import FEATURES
from accent_torch.ragged import Batch, Ragged

_ACOUSTIC = len(FEATURES) - len(phones.CONTEXTS)
_RHYTHM = ("log energy", "log duration")
_RARE_PAIR = 2e-4  # of all pairs. Slips of the tongue and of the aligner make rarer ones.
_PRIOR_SEGMENTS = 10  # what the usual spread counts for beside a recording's own


class PhoneLDA(Phonewise):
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
        standardise: Give every recording's features the same spread, and damp the outliers.
        rhythm: Add the energy and duration of the segments before and after.
        saturation: A phone that occurs n times in a recording counts as n / (n + saturation), since its tokens share
            the speaker's habits. With null, every segment counts the same.
        contexts: Use the attributes of the phones on either side. Learnt from one text, they mislead on another.
        unfamiliar: A segment's weight is multiplied by this for each neighbour that its phone did not have in training.
    """

    tunable: ClassVar[Mapping[str, Any]] = {"shrinkages": constraints.unit_interval, "votes": constraints.positive}
    paper = "audio"
    typical: Tensor  # (group, dim) the mean vector, which stands in for missing F0
    spread: Tensor  # (acoustic dim,) of the departures from it
    selected: Tensor  # (group, feature)
    shrinkages: Tensor  # (group,)
    pairs: Tensor  # (group, group) which follow each other in training

    def __init__(
        self,
        set_size: float | None = 1.0,
        normalise: bool = False,
        shrinkage: float = 0.0,
        pooling: float = 0.0,
        f0: bool = True,
        min_segments: int = 10,
        standardise: bool = False,
        rhythm: bool = False,
        saturation: float | None = None,
        contexts: bool = True,
        unfamiliar: float = 1.0,
    ) -> None:
        super().__init__(saturation, min_segments, "typical", "spread", "selected", "shrinkages", "pairs")
        if not all(0 <= fraction <= 1 for fraction in (shrinkage, pooling, set_size or 0)):
            raise InputError("set_size, shrinkage and pooling lie between 0 and 1.")
        if not 0 < unfamiliar <= 1:
            raise InputError("unfamiliar is above 0, and at most 1.")
        self.set_size, self.normalise, self.shrinkage = set_size, normalise, shrinkage
        self.pooling, self.f0, self.standardise, self.rhythm = pooling, f0, standardise, rhythm
        self.contexts, self.unfamiliar, self.lda = contexts, unfamiliar, LDA()

    @property
    def columns(self) -> list[str]:
        return ["vector", "phone"]

    def _departures(self, batch: Batch) -> tuple[Ragged, Int[Tensor, " segment"]]:
        """How the acoustic features differ from those typical of the phone, and the segments' groups."""
        vectors, groups = batch["vector"], self._groups(batch["phone"].values)
        departures = vectors.values[:, :_ACOUSTIC] - self.typical[groups, :_ACOUSTIC]
        if self.normalise:
            # Measured against each phone's typical vector, the offset does not depend on what was said.
            sonorant = (self._broad() >= phones.BROAD_CLASSES.index("nasal"))[groups]
            departures = departures - group_means(departures, 2 * vectors.owners + sonorant)
        if not self.f0:
            departures[:, [FEATURES.index("F0"), FEATURES.index("F0 slope")]] = 0
        return vectors.with_values(departures.nan_to_num()), groups

    def segment_vectors(self, batch: Batch) -> tuple[Float[Tensor, "segment feature"], Int[Tensor, " segment"]]:
        """What the discriminants read, which starts with the acoustic `FEATURES`; and the segments' groups."""
        departures, groups = self._departures(batch)
        own = departures.values
        if self.standardise:
            squares = departures.with_values((own / self.spread).square()).sum()
            spread = ((squares + _PRIOR_SEGMENTS) / (departures.lengths[:, None] + _PRIOR_SEGMENTS)).sqrt()
            own = 2 * self.spread * (own / (2 * self.spread * spread[departures.owners])).tanh()
        parts = [self.typical[groups, :_ACOUSTIC] + own]
        if self.contexts:
            parts.append(batch["vector"].values[:, _ACOUSTIC:])
        if self.rhythm:
            around = neighbours(departures, 1)[:, ::2]
            beat = own[:, [FEATURES.index(name) for name in _RHYTHM]][around]
            parts.append((beat * (around != departures.positions()[:, None])[..., None]).flatten(1))
        return torch.cat(parts, 1), groups

    def acoustics(self, batch: Batch) -> tuple[Tensor, Tensor]:
        vectors, groups = self.segment_vectors(batch)
        return vectors[:, :_ACOUSTIC], self.selected[self.routes[groups], :_ACOUSTIC]

    def embedding(self, batch: Batch) -> Float[Tensor, "item dim"]:
        """The mean and the spread of the departures from each phone's typical vector, which noise and rooms change."""
        vectors = batch["vector"]
        departures = vectors.values[:, :_ACOUSTIC] - self.typical[self._groups(batch["phone"].values), :_ACOUSTIC]
        means = vectors.with_values(departures).mean()
        spreads = vectors.with_values((departures - means[vectors.owners]).abs()).mean()
        return torch.cat([means, spreads], 1).nan_to_num()

    def _pairs(self, batch: Batch) -> Ragged:
        """Each segment's phone and the one before it, as one number."""
        groups = batch["phone"].with_values(self._groups(batch["phone"].values))
        return groups.with_values(groups.values[neighbours(groups, 1)[:, 0]] * len(self.votes) + groups.values)

    def novelty(self, batch: Batch) -> Float[Tensor, "item 1"]:
        """The share of its phones that follow another as they did not in training. It is high on another text."""
        return self._unseen(batch).mean()[:, None]

    def _unseen(self, batch: Batch) -> Ragged:
        pairs = self._pairs(batch)
        return pairs.with_values((~self.pairs.flatten()[pairs.values] & (pairs.steps() > 0)).float())

    def _learn_pairs(self, batches: Iterable[Batch], targets: Targets) -> None:
        counts = self.votes.new_zeros(len(self.votes), len(self.votes))
        for batch, part in targets.alongside(batches):
            counts.put_((pairs := self._pairs(batch)).values, part.final[pairs.owners].float(), accumulate=True)
        self.pairs = counts >= (counts.sum() * _RARE_PAIR).clamp(min=2)

    @full_precision()
    def refit(self, batches: Iterable[Batch], targets: Targets, seed: int = 0) -> None:
        self._learn_pairs(batches, targets)
        self.solve(batches, targets, seed)

    @full_precision()
    def fit(self, batches: Iterable[Batch], targets: Targets, seed: int = 0) -> dict[str, Any]:
        self._take_inventory(batches, targets)
        self._survey(batches, targets)
        self._learn_pairs(batches, targets)
        self.shrinkages = torch.full_like(self.votes, self.shrinkage, dtype=torch.float64)
        final = self._gather(batches, targets)
        modelled = self._route(final.counts)
        self.selected = screen(final) & modelled[:, None]
        self._held_selected = screen(self._held_out).view(-1, *self.selected.shape) & self.selected
        if self.set_size is not None:
            self._select(batches, targets, final, self.set_size)
        self.lda = LDA(self.shrinkages).solve(final, self.selected)
        sizes = self.selected.sum(1)[:-BROAD][modelled[:-BROAD]].tolist()
        names = map(phones.decode, self.inventory[modelled[:-BROAD]].tolist())
        return {"features_per_phone": dict(sorted(zip(names, sizes, strict=True)))}

    @full_precision()
    def solve(self, batches: Iterable[Batch], targets: Targets, seed: int = 0) -> None:
        final = self._gather(batches, targets)
        self.lda = self._discriminants(final, self.selected & screen(final))

    @full_precision()
    def without_fold(self, fold: int, batches: Iterable[Batch], targets: Targets, seed: int = 0) -> Scorer:
        """Its features are ranked without that fold too."""
        count = len(self.votes)
        lda = self._discriminants(self._held_out[fold * count : (fold + 1) * count], self._held_selected[fold])
        return lambda batch: self._scores(lda, batch).sum()

    def _discriminants(self, moments: Moments, selected: Bool[Tensor, "group feature"]) -> LDA:
        return LDA(self.shrinkages).solve(moments, selected & moments.counts.all(1, keepdim=True))

    def _survey(self, batches: Iterable[Batch], targets: Targets) -> None:
        """Find the typical vectors, and the spread around them."""
        totals = self.votes.new_zeros(len(self.votes), 2 * len(FEATURES), dtype=torch.float64)
        for batch, part in targets.alongside(batches):
            final = part.final[batch["phone"].owners]
            vectors, groups = batch["vector"].values[final], self._groups(batch["phone"].values[final])
            totals.index_add_(0, groups, torch.cat([vectors.nan_to_num(), ~vectors.isnan()], 1).double())
        sums, counts = (self._members().double() @ totals).chunk(2, 1)
        self.typical = (sums / counts.clamp(min=1)).float()
        if self.standardise:
            parts = ((self._departures(batch)[0], part) for batch, part in targets.alongside(batches))
            squares = sum(rows.values[part.final[rows.owners]].double().square().sum(0) for rows, part in parts)
            self.spread = (squares / counts[:-BROAD, 0].sum()).sqrt().float().clamp(min=1e-3)

    def _gather(self, batches: Iterable[Batch], targets: Targets) -> Moments:
        """The moments of the final items. Those without each fold in turn are kept for later."""
        count, folds, members = len(self.votes), int(targets.folds.max()) + 1, self._members()

        def moments_of(batch: Batch, part: Targets) -> Moments:
            """By fold and phone. After the folds come the items that are never held back, and those not to learn."""
            (vectors, groups), owners = self.segment_vectors(batch), batch["phone"].owners
            if self.pooling:
                vectors = vectors.lerp(group_means(vectors, owners * count + groups), self.pooling)
            slots = part.folds.where(part.folds >= 0, folds).where(part.final, folds + 1)[owners]
            return Moments.of(
                vectors, part.labels[owners], slots * count + groups, targets.classes, (folds + 2) * count
            )

        by_slot = reduce(add, (moments_of(*pair) for pair in targets.alongside(batches)))
        # Model k learns from all but fold k, and the last one from all.
        learns_from = 1 - torch.eye(folds + 1, folds + 2, device=self.device)
        learns_from[-1], learns_from[:, -1] = 1, 0
        models = by_slot.mix(torch.kron(learns_from, members))
        self._held_out = models[:-count]
        return models[-count:]

    def _select(self, batches: Iterable[Batch], targets: Targets, final: Moments, fraction: float) -> None:
        """Rank each phone's features, and cut the ranking where accuracy on held-back speakers says."""
        folds, count, _ = self._held_selected.shape
        nested = NestedLDA(self._held_out, self._held_selected.flatten(0, 1), self.shrinkage)
        hits = torch.zeros(count, self.selected.shape[1], device=self.device)
        broad = count - BROAD + self._broad()[:-BROAD]
        for batch, part in targets.alongside(batches):
            (vectors, groups), owners = self.segment_vectors(batch), batch["phone"].owners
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
        sizes = smallest_size(hits, fraction)[:, None]

        def cut(selected: Tensor, order: Tensor) -> None:
            wanted = (torch.arange(order.shape[-1], device=self.device) < sizes).expand_as(order)
            selected &= torch.zeros_like(selected).scatter_(-1, order, wanted)

        cut(self.selected, rank(final, self.selected, self.shrinkage))
        cut(self._held_selected, nested.order.view(folds, count, -1))

    def _scores(self, lda: LDA, batch: Batch) -> Ragged:
        vectors, groups = self.segment_vectors(batch)
        scores = lda(vectors, self.routes[groups].clamp(min=0))
        if self.unfamiliar < 1:
            unseen = self._unseen(batch)
            weights = unseen.with_values(self.unfamiliar ** (unseen.values + unseen.values.roll(-1)))
            scores = scores * (weights.values / weights.mean()[weights.owners])[:, None]
        return self._weighted(batch["phone"].with_values(groups), scores)

    def segment_scores(self, batch: Batch) -> Ragged:
        return self._scores(self.lda, batch)
