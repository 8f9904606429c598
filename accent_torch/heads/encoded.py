"""Heads on a pretrained encoder's layers: a discriminant for each phone, and the usual pooled baseline."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from typing import Any, ClassVar, NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.distributions import constraints

from accent_torch.errors import InputError
from accent_torch.estimators.calibration import best_scale, cross_entropy, smoothed
from accent_torch.estimators.sampling import balanced_sample
from accent_torch.estimators.shared_lda import SharedLDA, SharedMoments
from accent_torch.heads.base import Head, Scorer, Targets
from accent_torch.heads.phonewise import Phonewise
from accent_torch.ops.precision import full_precision
from accent_torch.ragged import Batch, Ragged

_LAYERS = ("58%", "67%", "83%", "100%")
_MAX_CELLS = 400_000  # over all the layers that are held in memory at once


class Cells(NamedTuple):
    """The means of a layer over one group's part of one recording."""

    rows: Float[Tensor, "cell dim"]
    items: Int[Tensor, " cell"]
    groups: Int[Tensor, " cell"]
    weights: Float[Tensor, " cell"]


class LayerLDA(Head, ABC):
    """Chooses a layer and a shrinkage on held-back speakers."""

    span: ClassVar[str]  # what the front end averages the layers over
    beside: ClassVar[str]  # the column that goes with those means
    layer: Tensor  # the place of the chosen one in `layers`
    shrinkage: Tensor
    borrowed: Tensor
    own_covariance = 0.0
    knows_language = learns_text = True
    _chosen: tuple[Tensor | None, int] = None, 0
    _solved_on: Cells | None = None  # kept for calibration

    def _set_up(self, layers: Sequence[int | str] | int, shrinkages: Sequence[float]) -> None:
        layers = [layers] if isinstance(layers, int) else layers
        if not layers or not all(re.fullmatch(r"[1-9]\d*%?", str(layer)) for layer in layers):
            raise InputError("layers are numbers from 1, or shares of the encoder's depth such as 50%.")
        if not shrinkages or not all(0 < shrinkage <= 1 for shrinkage in shrinkages):
            raise InputError("shrinkages are above 0, and at most 1.")
        self.layers, self.shrinkages, self.lda = list(layers), list(shrinkages), SharedLDA()

    @property
    def fitting_columns(self) -> list[str]:
        return [*(f"{self.span}:{layer}" for layer in self.layers), self.beside]

    @property
    def columns(self) -> list[str]:
        if not self.layer.numel() or len(self.layers) == 1:
            return self.fitting_columns
        if self._chosen[0] is not self.layer:  # reading it waits for a GPU
            self._chosen = self.layer, int(self.layer)
        return [self.fitting_columns[self._chosen[1]], self.beside]

    @abstractmethod
    def _cells(self, batch: Batch, column: str) -> Cells: ...

    @abstractmethod
    def _members(self) -> Float[Tensor, "group group"]: ...

    def _sample(
        self,
        batches: Iterable[Batch],
        targets: Targets,
        among: Bool[Tensor, " item"],
        columns: Sequence[str],
        seed: int,
    ) -> list[Cells]:
        """For each column, the cells of those items, or of as many of them as bounds the memory."""
        steps = torch.cat([batch[self.beside].lengths for batch in batches]).clamp(max=len(self._members()))
        wanted = balanced_sample(targets.labels, among, int(_MAX_CELLS / len(columns) / steps.float().mean()), seed)
        found, first = [], 0
        for batch, part in targets._replace(final=wanted).alongside(batches):
            items, first = first + part.final.nonzero()[:, 0], first + len(part.final)
            if len(items):
                own = {name: rows.take(part.final) for name, rows in batch.items()}
                each = (self._cells(own, column) for column in columns)
                found.append([cells._replace(rows=cells.rows.half(), items=items[cells.items]) for cells in each])
        return [Cells(*map(torch.cat, zip(*parts, strict=True))) for parts in zip(*found, strict=True)]

    def _moments(self, cells: Cells, targets: Targets, own: float, weighted: bool = False) -> SharedMoments:
        rows, items, groups, weights = (part[targets.final[cells.items]] for part in cells)
        labels, members = targets.labels[items], self._members()
        return SharedMoments.of(rows, labels, groups, targets.classes, members, own, weights if weighted else None)

    def _held_back_losses(self, cells: Cells, targets: Targets) -> Float[Tensor, " shrinkage"]:
        """For speed, with one covariance for all groups."""
        scores = cells.weights.new_zeros(
            len(self.shrinkages), len(targets.labels), targets.classes, dtype=torch.float64
        )
        totals = torch.zeros_like(scores[0, :, 0])
        for fold in targets.spare_folds():
            moments = self._moments(cells, targets.without(fold), 0)
            rows, items, groups, weights = (part[targets.folds[cells.items] == fold] for part in cells)
            totals.index_add_(0, items, weights.double())
            for own, shrinkage in zip(scores, self.shrinkages, strict=True):
                lda = SharedLDA(shrinkage, self.borrowed).borrow(moments)
                own.index_add_(0, items, lda(rows, groups) * weights[:, None])
        scores, labels = (scores / totals[:, None])[:, totals > 0], targets.labels[totals > 0]
        truth = smoothed(labels, targets.classes, len(labels)) / labels.bincount()[labels, None] / targets.classes
        return cross_entropy(scores * best_scale(scores, truth)[:, None, None], truth).sum(1)

    def _choose(self, batches: Iterable[Batch], targets: Targets, seed: int) -> dict[str, Any]:
        layer, setting, record = 0, 0, {}
        if len(self.layers) * len(self.shrinkages) > 1:
            layers = self._sample(batches, targets, torch.ones_like(targets.final), self.fitting_columns[:-1], seed)
            losses = torch.stack([self._held_back_losses(cells, targets) for cells in layers])
            layer, setting = divmod(int(losses.argmin()), len(self.shrinkages))
            record = {"validation_loss": dict(zip(map(str, self.layers), losses.amin(1).tolist(), strict=True))}
        self.layer, self.shrinkage = targets.labels.new_tensor(layer), self._here.new_tensor(self.shrinkages[setting])
        self.solve(batches, targets, seed)
        return {"layer": self.layers[layer], "shrinkage": self.shrinkages[setting]} | record

    @full_precision()
    def solve(self, batches: Iterable[Batch], targets: Targets, seed: int = 0) -> None:
        (self._solved_on,) = self._sample(batches, targets, targets.final, self.columns[:1], seed)
        self.lda = self._discriminants(targets)

    def _discriminants(self, targets: Targets) -> SharedLDA:
        assert self._solved_on
        moments = self._moments(self._solved_on, targets, self.own_covariance)
        return SharedLDA(self.shrinkage, self.borrowed).borrow(moments)

    @full_precision()
    def without_fold(self, fold: int, batches: Iterable[Batch], targets: Targets, seed: int = 0) -> Scorer:
        if not self._solved_on:
            self.solve(batches, targets, seed)
        other = copy(self)
        other._modules = {"lda": self._discriminants(targets.without(fold))}
        return other.evidence

    def forget(self) -> None:
        self._solved_on = None


class DeepPhoneLDA(LayerLDA, Phonewise):
    """A discriminant for each phone on an encoder's segment means, trained on each recording's mean of that phone.

    Args:
        layers: The layers to choose from: numbers from 1, or shares of the encoder's depth.
        shrinkages: Those to choose from. Each is how far, from 0 to 1, correlations are pulled towards zero.
        sharing: How far, from 0 to 1, the differences between the accents in each phone are pulled towards those
            over all phones.
        own_covariance: The share, below 1, of a phone's covariance that is its own and not that of all phones.
        saturation: A phone that occurs n times in a recording counts as n / (n + saturation).
        min_segments: The segments that a phone needs from every class to get a discriminant of its own.
    """

    span, beside, knows_language = "segments", "phone", False
    tunable: ClassVar[Mapping[str, Any]] = {"votes": constraints.positive} | dict.fromkeys(
        ["shrinkage", "borrowed"], constraints.unit_interval
    )
    _members = Phonewise._members

    def __init__(
        self,
        layers: Sequence[int | str] | int = _LAYERS,
        shrinkages: Sequence[float] = (0.05, 0.15, 0.4),
        sharing: float = 0.3,
        own_covariance: float = 0.3,
        saturation: float = 1.5,
        min_segments: int = 5,
    ) -> None:
        super().__init__(saturation, min_segments, "layer", "shrinkage", "borrowed")
        if not (0 <= sharing <= 1 and 0 <= own_covariance < 1):
            raise InputError("sharing and own_covariance lie between 0 and 1.")
        self._set_up(layers, shrinkages)
        self.sharing, self.own_covariance = sharing, own_covariance

    def _cells(self, batch: Batch, column: str) -> Cells:
        count, codes = len(self.votes), batch["phone"]
        cells, inverse, sizes = (codes.owners * count + self._groups(codes.values)).unique(True, True, True)
        rows = Ragged(batch[column].values[inverse.argsort(stable=True)].float(), sizes).sum() / sizes[:, None]
        return Cells(rows, cells // count, cells % count, sizes / (sizes + self.saturation))

    @full_precision()
    def fit(self, batches: Iterable[Batch], targets: Targets, seed: int = 0) -> dict[str, Any]:
        self._take_inventory(batches, targets)
        counts = self.votes.new_zeros(len(self.votes), targets.classes)
        for batch, part in targets.alongside(batches):
            owners = batch["phone"].owners
            counts.index_put_(
                (self._groups(batch["phone"].values), part.labels[owners]), part.final[owners].float(), True
            )
        self._route(self._members() @ counts)
        self.borrowed = self._here.new_tensor(self.sharing)
        return self._choose(batches, targets, seed)

    @full_precision()
    def segment_scores(self, batch: Batch) -> Ragged:
        groups = self._groups(batch["phone"].values)
        scores = self.lda(batch[self.columns[0]].values, self.routes[groups].clamp(min=0))
        return self._weighted(batch["phone"].with_values(groups), scores)


class PooledLDA(LayerLDA):
    """The usual approach: a linear classifier on the mean of an encoder's frames. It needs no phones.

    Args:
        layers: The layers to choose from: numbers from 1, or shares of the encoder's depth.
        shrinkages: Those to choose from. Each is how far, from 0 to 1, correlations are pulled towards zero.
    """

    span, beside, window_rows = "stretches", "stretch", "window_stretches"
    unit, least_amount, least_crop = "seconds", 0.5, 1
    tunable: ClassVar[Mapping[str, Any]] = {"shrinkage": constraints.unit_interval}

    def __init__(
        self, layers: Sequence[int | str] | int = _LAYERS, shrinkages: Sequence[float] = (0.1, 0.3, 0.6, 0.9)
    ) -> None:
        super().__init__("layer", "shrinkage", "borrowed")
        self._set_up(layers, shrinkages)

    def _members(self) -> Float[Tensor, "1 1"]:
        return self._here.new_ones(1, 1)

    def amounts(self, batch: Batch) -> Float[Tensor, " item"]:
        return batch["stretch"].with_values(batch["stretch"].values.diff()[:, 0]).sum()

    def _cells(self, batch: Batch, column: str) -> Cells:
        items = torch.arange(len(batch[column]), device=self.device)
        return Cells(self.embedding(batch, column), items, 0 * items, self._here.new_ones(len(items)))

    @full_precision()
    def fit(self, batches: Iterable[Batch], targets: Targets, seed: int = 0) -> dict[str, Any]:
        self.borrowed = self._here.new_zeros(())
        return self._choose(batches, targets, seed)

    def embedding(self, batch: Batch, column: str = "") -> Float[Tensor, "item dim"]:
        means = batch[column or self.columns[0]]
        sums = means.with_values(means.values * batch["stretch"].values.diff()).sum()
        return (sums / self.amounts(batch)[:, None].clamp(min=1e-9)).float()

    @full_precision()
    def forward(self, batch: Batch) -> Float[Tensor, "item class"]:
        return (self.embedding(batch).double() @ self.lda.weights[0] + self.lda.bias[0]).log_softmax(1)
