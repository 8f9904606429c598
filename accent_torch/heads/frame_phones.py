"""A discriminant for each phone, with the phones found in the encoder's own frames."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.distributions import constraints

from accent_torch.errors import InputError
from accent_torch.estimators.lda import shrink
from accent_torch.estimators.sampling import Reservoir
from accent_torch.estimators.shared_lda import SharedMoments
from accent_torch.heads.base import SegmentHead, Targets
from accent_torch.heads.encoded import Cells, LayerLDA
from accent_torch.ops.groups import Blocks
from accent_torch.ops.precision import full_precision
from accent_torch.ops.products import linear
from accent_torch.phonetics import phones
from accent_torch.phonetics.units import phone_units
from accent_torch.ragged import Batch, Ragged

_SAMPLE_BYTES = 96 << 20  # of frames, to learn the phones from
_LEAST_FRAMES = 10  # for a phone to be looked for
_SOFTENING = 2  # the posteriors' temperature, which lets a frame between two phones count for both
_LEAST_CELL = 0.5  # frames


class FramePhoneLDA(LayerLDA, SegmentHead):
    """One discriminant names the phone of each 40 ms frame, and one for each phone scores that phone's mean frame.

    Args:
        layers: The layers to choose from: numbers from 1, or shares of the encoder's depth.
        shrinkages: Those to choose from. Each is how far, from 0 to 1, correlations are pulled towards zero.
        sharing: How far, from 0 to 1, the differences between the accents in each phone are pulled towards those
            over all phones.
        own_covariance: The share, below 1, of a phone's covariance that is its own and not that of all phones.
        saturation: A phone that fills n frames of a recording counts as n / (n + saturation).
        min_segments: A phone casts no vote unless every class has it in this many windows.
    """

    span, beside, window_rows, least_crop = "frames", "frame", "window_frames", 12
    finds_phones = True
    tunable: ClassVar[Mapping[str, Any]] = {"votes": constraints.positive} | dict.fromkeys(
        ["shrinkage", "borrowed"], constraints.unit_interval
    )
    inventory: Tensor  # (phone,) sorted codes, with the pause
    spoken: Tensor  # (phone,) all but the pause
    votes: Tensor  # (phone,)
    phone_means: Tensor  # (layer, phone, dim)
    phone_weights: Tensor  # (layer, phone, dim + 1), the bias last

    def __init__(
        self,
        layers: Sequence[int | str] | int = ("83%",),
        shrinkages: Sequence[float] = (0.05,),
        sharing: float = 0.25,
        own_covariance: float = 0.6,
        saturation: float = 3.0,
        min_segments: int = 2,
    ) -> None:
        super().__init__(
            "layer", "shrinkage", "borrowed", "inventory", "spoken", "votes", "phone_means", "phone_weights"
        )
        if not (0 <= sharing <= 1 and 0 <= own_covariance < 1):
            raise InputError("sharing and own_covariance lie between 0 and 1.")
        if min_segments < 2 or saturation <= 0:
            raise InputError("min_segments is at least 2, and saturation is positive.")
        self._set_up(layers, shrinkages)
        self.sharing, self.own_covariance = sharing, own_covariance
        self.saturation, self.min_segments = saturation, min_segments

    def _members(self) -> Float[Tensor, "phone phone"]:
        return torch.eye(len(self.inventory), device=self.device)

    @full_precision()
    def fit(self, batches: Iterable[Batch], targets: Targets, seed: int = 0) -> dict[str, Any]:
        """The batches also have each frame's `phone`, or -1 where that is not known."""
        given = torch.cat([b["phone"].values[part.final[b["phone"].owners]] for b, part in targets.alongside(batches)])
        codes, counts = given[given >= 0].unique(return_counts=True)
        self.inventory = codes[counts >= _LEAST_FRAMES]
        self.spoken, self.votes = (
            self.inventory != phones.encode(phones.PAUSE),
            self._here.new_ones(len(self.inventory)),
        )
        if not self.spoken.any():
            raise InputError(
                "Too little speech with known phones to fit: no alignment, and no transcript that fits. "
                "`accent-torch align` says why; --config pooled needs no phones."
            )
        phones.require_one_set([phones.decode(code) for code in self.inventory[self.spoken].tolist()])
        self.borrowed = self._here.new_tensor(self.sharing)
        self._learn_phones(batches, targets, self.fitting_columns[:-1], seed)
        return self._choose(batches, targets, seed) | {"phones": int(self.spoken.sum())}

    @full_precision()
    def refit(self, batches: Iterable[Batch], targets: Targets, seed: int = 0) -> None:
        self._learn_phones(batches, targets, self.columns[:1], seed)
        self.solve(batches, targets, seed)

    def _learn_phones(self, batches: Iterable[Batch], targets: Targets, columns: Sequence[str], seed: int) -> None:
        samples, count = [Reservoir(_SAMPLE_BYTES, seed) for _ in columns], len(self.inventory)
        for batch, part in targets.alongside(batches):
            units = phone_units(batch["phone"].values, self.inventory)
            known = ((units >= 0) & part.final[batch["phone"].owners]).nonzero()[:, 0]
            for sample, column in zip(samples, columns, strict=True):
                sample.add(torch.cat([batch[column].values[known], units[known, None].half()], 1))
        if len(columns) == len(self.layers):
            shape = len(columns), count, samples[0].dim
            self.phone_means, self.phone_weights = self._here.new_zeros(shape)[..., 1:], self._here.new_zeros(shape)
        for rows, column in zip((sample.rows() for sample in samples), columns, strict=True):
            if len(rows):
                units, layer = rows[:, -1].long(), self.fitting_columns.index(column)
                (counts,), (means,), within, _ = SharedMoments.of(rows[:, :-1], units, 0 * units, count)
                ridge = 1e-6 * torch.eye(len(within), device=self.device)
                weights = torch.cholesky_solve(means.T, torch.linalg.cholesky(shrink(within, 0.1) + ridge)).T
                bias = counts.log() - (weights * means).sum(1) / 2
                self.phone_means[layer], self.phone_weights[layer] = means, torch.cat([weights, bias[:, None]], 1)

    def _phone_logits(self, frames: Float[Tensor, "frame dim"], column: str) -> Float[Tensor, "frame phone"]:
        weights = self.phone_weights[self.fitting_columns.index(column)]
        return linear(frames, weights[:, :-1].contiguous()) + weights[:, -1]

    def likeliest_phones(self, batch: Batch) -> Int[Tensor, " frame"]:
        """Their codes."""
        return self.inventory[self._phone_logits(batch[self.columns[0]].values, self.columns[0]).argmax(1)]

    def frame_shares(self, batch: Batch) -> Float[Tensor, "frame phone"]:
        """How far each frame counts for each phone's discriminant, in the mean evidence."""
        return self._shares(*self._posteriors(batch))

    @full_precision()
    def linear_maps(self, targets: Targets) -> Float[Tensor, "phone dim+1 class"]:
        """The discriminants, with the bias last, as solved on some of the items that it was last solved on."""
        lda = self._discriminants(targets)
        return torch.cat([lda.weights, lda.bias[:, None]], 1).float()

    def _posteriors(self, batch: Batch, column: str = "") -> tuple[Ragged, Float[Tensor, "frame phone"]]:
        """The frames, and how far each is each phone. A pause is none, and nor is a frame of no duration."""
        frames = batch[column := column or self.columns[0]]
        logits = self._phone_logits((frames := frames.with_values(frames.values.float())).values, column)
        speech = self.spoken[logits.argmax(1)] & (batch["frame"].values.diff()[:, 0] > 0)
        return frames, (logits / _SOFTENING).softmax(1) * self.spoken * speech[:, None]

    def _cells(self, batch: Batch, column: str) -> Cells:
        frames, posteriors = self._posteriors(batch, column)
        blocks, sizes = Blocks(frames.owners, len(frames)), frames.with_values(posteriors).sum()
        sums = blocks.total(blocks.pack(posteriors).mT @ blocks.pack(frames.values))
        items, groups = (sizes >= _LEAST_CELL).nonzero().unbind(1)
        sizes = sizes[items, groups]
        return Cells(sums[items, groups] / sizes[:, None], items, groups, sizes / (sizes + self.saturation))

    def _moments(self, cells: Cells, targets: Targets, own: float, weighted: bool = True) -> SharedMoments:
        moments = super()._moments(cells, targets, own, weighted)
        places = cells.groups * targets.classes + targets.labels[cells.items]
        windows = moments.counts.new_zeros(moments.counts.shape).put_(places, targets.final[cells.items].float(), True)
        return moments._replace(counts=moments.counts * (windows >= self.min_segments))

    def _opens(self, batch: Batch, posteriors: Tensor) -> tuple[Bool[Tensor, " frame"], Int[Tensor, " frame"]]:
        """Which frames start a segment, which is a run of one phone; and each frame's phone, or -1."""
        times, units = batch["frame"], posteriors.argmax(1).where(posteriors.any(1), -1)
        follows = (times.values[:, 0] - times.values[:, 1].roll(1)).abs() < 1e-3
        return (units >= 0) & ~(follows & (units == units.roll(1)) & (times.steps() > 0)), units

    def _counts(self, batch: Batch, posteriors: Tensor) -> Float[Tensor, " item"]:
        return batch["frame"].with_values(self._opens(batch, posteriors)[0].float()).sum()

    @full_precision()
    def amounts(self, batch: Batch) -> Float[Tensor, " item"]:
        return self._counts(batch, self._posteriors(batch)[1])

    def _shares(self, frames: Ragged, posteriors: Tensor) -> Float[Tensor, "frame phone"]:
        """Each frame's part in each phone's vote. They add up to 1 over a recording."""
        shares = posteriors * self.votes / (frames.with_values(posteriors).sum() + self.saturation)[frames.owners]
        return shares / frames.with_values(shares.sum(1)).sum().clamp(min=1e-9)[frames.owners, None]

    def _frame_scores(self, batch: Batch) -> tuple[Ragged, Float[Tensor, "frame phone"]]:
        """The discriminants are linear, so their scores of the means are sums over the frames."""
        frames, posteriors = self._posteriors(batch)
        weights, bias = self.lda.weights.float(), self.lda.bias.float()
        scores = linear(frames.values, weights.mT.flatten(0, 1), bias.flatten()).unflatten(1, bias.shape)
        scores = (self._shares(frames, posteriors)[..., None] * scores).sum(1).double()
        scores = (scores - scores.mean(1, keepdim=True)) * self._counts(batch, posteriors)[frames.owners, None]
        return frames.with_values(scores), posteriors

    @full_precision()
    def forward(self, batch: Batch) -> Float[Tensor, "item class"]:
        return self._frame_scores(batch)[0].sum()

    def _runs(self, batch: Batch, posteriors: Tensor) -> tuple[Ragged, Ragged]:
        """Each recording's segments as their phones, and each segment's frames as their indices."""
        opens, units = self._opens(batch, posteriors)
        codes, frames = batch["frame"].with_values(self.inventory[units]).select(opens), (units >= 0).nonzero()[:, 0]
        return codes, Ragged(frames, (opens.cumsum(0) - 1)[frames].bincount())

    @full_precision()
    def segments(self, batch: Batch) -> Batch:
        codes, runs = self._runs(batch, self._posteriors(batch)[1])
        times = batch["frame"].values[runs.values]
        spans = torch.stack([times[runs.starts, 0], times[runs.starts + runs.lengths - 1, 1]], 1)
        return {"phone": codes, "time": codes.with_values(spans)}

    @full_precision()
    def segment_scores(self, batch: Batch) -> Ragged:
        scores, posteriors = self._frame_scores(batch)
        codes, runs = self._runs(batch, posteriors)
        return codes.with_values(runs.with_values(scores.values[runs.values]).sum())

    @property
    def segment_columns(self) -> list[str]:
        return self.columns

    @full_precision()
    def embedding(self, batch: Batch) -> Float[Tensor, "item dim"]:
        """How the frames differ from those typical of their phones, which hardly depends on the text."""
        frames, posteriors = self._posteriors(batch)
        weights, sizes = posteriors.sum(1, keepdim=True), frames.with_values(posteriors).sum()
        typical = sizes @ self.phone_means[self.fitting_columns.index(self.columns[0])]
        return (frames.with_values(frames.values * weights).sum() - typical) / sizes.sum(1, keepdim=True).clamp(
            min=1e-9
        )

    @full_precision()
    def novelty(self, batch: Batch) -> Float[Tensor, "item 1"]:
        """How unclear the phones are."""
        frames, posteriors = self._posteriors(batch)
        weights, best = posteriors.sum(1), posteriors.amax(1)
        sums = frames.with_values(torch.stack([weights * best, weights], 1)).sum()
        return 1 - sums[:, :1] / sums[:, 1:].clamp(min=1e-9)
