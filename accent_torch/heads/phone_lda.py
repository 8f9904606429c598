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
from accent_torch.ops.groups import group_means, run_means
from accent_torch.ops.precision import full_precision
from accent_torch.phonetics import phones
from accent_torch.phonetics.phones import FEATURES
from accent_torch.ragged import Batch, Ragged

_ACOUSTIC = len(FEATURES) - len(phones.CONTEXTS)
_RHYTHM = slice(FEATURES.index("log energy"), FEATURES.index("log duration") + 1)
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
    typical: Tensor  # (group, acoustic dim) the mean vector, which stands in for missing F0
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

    def _typical_of(self, groups: Int[Tensor, " segment"]) -> Float[Tensor, "segment acoustic"]:
        return self.typical[:, :_ACOUSTIC].contiguous().index_select(0, groups)

    def _departures(self, batch: Batch) -> tuple[Ragged, Int[Tensor, " segment"]]:
        """How the acoustic features differ from those typical of the phone, and the segments' groups."""
        vectors, groups = batch["vector"], self._groups(batch["phone"].values)
        departures = vectors.values[:, :_ACOUSTIC] - self._typical_of(groups)
        if self.normalise:
            # Measured against each phone's typical vector, the offset does not depend on what was said.
            sonorant = (self._broad() >= phones.BROAD_CLASSES.index("nasal")).index_select(0, groups)
            departures = departures - group_means(departures, 2 * vectors.owners + sonorant)
        if not self.f0:
            departures[:, [FEATURES.index("F0"), FEATURES.index("F0 slope")]] = 0
        return vectors.with_values(departures.nan_to_num()), groups

    def segment_vectors(self, batch: Batch) -> tuple[Float[Tensor, "segment feature"], Int[Tensor, " segment"]]:
        """What the discriminants read, which starts with the acoustic `FEATURES`; and the segments' groups."""
        departures, groups = self._departures(batch)
        own = departures.values
        if self.standardise:
            squares = departures.with_values(own * own).sum() / self.spread.square()
            spread = (
                self.spread * ((squares + _PRIOR_SEGMENTS) / (departures.lengths[:, None] + _PRIOR_SEGMENTS)).sqrt()
            )
            # This is 2 tanh(x / 2), which is four times as slow.
            own = 4 * self.spread * ((own / spread.index_select(0, departures.owners)).sigmoid() - 0.5)
        parts = [self._typical_of(groups) + own]
        if self.contexts:
            parts.append(batch["vector"].values[:, _ACOUSTIC:])
        if self.rhythm:
            beat, follows = own[:, _RHYTHM], _follows(departures)[:, None]
            parts += [beat.roll(1, 0) * follows, (beat * follows).roll(-1, 0)]
        return torch.cat(parts, 1), groups

    def acoustics(self, batch: Batch) -> tuple[Tensor, Tensor]:
        vectors, groups = self.segment_vectors(batch)
        return vectors[:, :_ACOUSTIC], self.selected[self.routes[groups], :_ACOUSTIC]

    def embedding(self, batch: Batch) -> Float[Tensor, "item dim"]:
        """The mean and the spread of the departures from each phone's typical vector, which noise and rooms change."""
        vectors = batch["vector"]
        departures = vectors.values[:, :_ACOUSTIC] - self._typical_of(self._groups(batch["phone"].values))
        means = run_means(departures, vectors.lengths)
        spreads = run_means((departures - means.index_select(0, vectors.owners)).abs(), vectors.lengths)
        return torch.cat([means, spreads], 1).nan_to_num()

    def _grouped(self, batch: Batch) -> Ragged:
        return batch["phone"].with_values(self._groups(batch["phone"].values))

    def _pairs(self, groups: Ragged) -> Int[Tensor, " segment"]:
        """Each segment's group and the one before it, as one number."""
        return groups.values.roll(1).where(_follows(groups), groups.values) * len(self.votes) + groups.values

    def novelty(self, batch: Batch) -> Float[Tensor, "item 1"]:
        """The share of its phones that follow another as they did not in training. It is high on another text."""
        return self._unseen(self._grouped(batch)).mean()[:, None]

    def _unseen(self, groups: Ragged) -> Ragged:
        return groups.with_values((~self.pairs.take(self._pairs(groups)) & _follows(groups)).float())

    def _learn_pairs(self, batches: Iterable[Batch], targets: Targets) -> None:
        counts = self.votes.new_zeros(len(self.votes), len(self.votes))
        for batch, part in targets.alongside(batches):
            groups = self._grouped(batch)
            counts.put_(self._pairs(groups), part.final.float().index_select(0, groups.owners), accumulate=True)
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
        count = len(self.votes)  # and one more group takes what is not to be learnt from
        sums, counts = self.votes.new_zeros(2, count + 1, _ACOUSTIC, dtype=torch.float64)
        for batch, part in targets.alongside(batches):
            vectors, groups = batch["vector"].values[:, :_ACOUSTIC].contiguous(), self._grouped(batch)
            learnt = groups.values.where(part.final.index_select(0, groups.owners), count)
            sums.index_add_(0, learnt, vectors.nan_to_num().double())
            counts += vectors.new_zeros(counts.shape).index_add_(0, learnt, vectors.clone().eq_(vectors))
        sums, counts = (self._members().double() @ totals[:count] for totals in (sums, counts))
        self.typical = (sums / counts.clamp(min=1)).float()
        if self.standardise:
            parts = ((self._departures(batch)[0], part) for batch, part in targets.alongside(batches))
            squares = sum(
                part.final.double() @ rows.with_values(rows.values.square()).sum().double() for rows, part in parts
            )
            self.spread = (squares / counts[:-BROAD, 0].sum()).sqrt().float().clamp(min=1e-3)

    def _gather(self, batches: Iterable[Batch], targets: Targets) -> Moments:
        """The moments of the final items. Those without each fold in turn are kept for later."""
        count, folds, members = len(self.votes), int(targets.folds.max()) + 1, self._members()

        def moments_of(batch: Batch, part: Targets) -> Moments:
            """By fold and phone. After the folds come the items that are never held back, and those not to learn."""
            (vectors, groups), owners = self.segment_vectors(batch), batch["phone"].owners
            if self.pooling:
                vectors = vectors.lerp(group_means(vectors, owners * count + groups), self.pooling)
            slots = part.folds.where(part.folds >= 0, folds).where(part.final, folds + 1)
            labels, slots = part.labels.index_select(0, owners), slots.index_select(0, owners)
            return Moments.of(vectors, labels, slots * count + groups, targets.classes, (folds + 2) * count)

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
            unseen = self._unseen(batch["phone"].with_values(groups))
            weights = unseen.with_values(self.unfamiliar ** (unseen.values + unseen.values.roll(-1)))
            scores = scores * (weights.values / weights.mean()[weights.owners])[:, None]
        return self._weighted(batch["phone"].with_values(groups), scores)

    def segment_scores(self, batch: Batch) -> Ragged:
        return self._scores(self.lda, batch)


def _follows(segments: Ragged) -> Bool[Tensor, " segment"]:
    """Whether a segment has one before it in its recording."""
    return segments.owners.diff(prepend=segments.owners[:1] - 1) == 0
