"""Training rows in memory. A row of weight k counts as k copies of it in everything here."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..._inputs import as_weights
from ..._modes import with_float64
from ..._random import options, permutation
from ...fields.conditions import are_labels, as_condition
from ...fields.names import ConditionNames
from ...flows.files import digest
from ...manifolds.base import Manifold
from ...manifolds.shapes import batch_shape

# This share of the training batches is spread evenly over the classes, so small ones are learned.
_EVEN_SHARE = 0.25
_FEWEST_ROWS_TO_SPLIT = 8
_MOST_HELD_ROWS = 10_000
# SplitMix64's multipliers, as signed integers.
_MIXERS = (-4658895280553007687, -7723592293110705685)


@dataclass
class Rows:
    """Points (n, *point_shape), each with an optional condition, weight and paired source.

    `point_mass` numbers the rows that stand for a point mass from 1 up, and is 0 for the others.
    """

    points: Tensor
    condition: Tensor | None = None
    weights: Tensor | None = None
    source: Tensor | None = None
    point_mass: Tensor | None = None

    @classmethod
    def of(
        cls,
        manifold: Manifold,
        name: str,
        names: ConditionNames,
        points: Any,
        condition: Any = None,
        weights: Any = None,
    ) -> Rows:
        """Validated rows from users' input, with text labels as their codes in `names`."""
        if isinstance(points, Tensor):
            points = points.to(with_float64(points.device))
        points = manifold.as_points(points, name).detach()
        batch = batch_shape(manifold, points)
        if len(batch) != 1 or not len(points):
            raise ValueError(
                f"{name} has shape {tuple(points.shape)}. Pass one or more rows, each one point: "
                f"(n, {', '.join(map(str, manifold.point_shape))})."
            )
        if condition is not None:
            condition = names.read(condition).detach().to(points.device)
            if condition.shape[:1] != batch:
                raise ValueError(
                    f"The condition has shape {tuple(condition.shape)}, but {name} has "
                    f"{len(points)} rows. Pass one label or feature vector per row."
                )
            condition = as_condition(condition, batch)
        weights = None if weights is None else as_weights(weights, len(points))
        rows = cls(points, condition, weights).map(lambda part: part.to(points.device))
        return rows.map(lambda part: part.clone() if part.is_inference() else part)

    def __len__(self) -> int:
        return len(self.points)

    def __getitem__(self, index: Tensor | slice) -> Rows:
        return self.map(lambda part: part[index])

    def parts(self) -> list[Tensor | None]:
        """The fields, in order."""
        return [self.points, self.condition, self.weights, self.source, self.point_mass]

    def map(self, function: Callable[[Tensor], Tensor]) -> Rows:
        """The same rows, with `function` applied to each part that they have."""
        return Rows(
            function(self.points), *(p if p is None else function(p) for p in self.parts()[1:])
        )

    @classmethod
    def join(cls, pieces: list[Rows]) -> Rows:
        """The rows of all pieces, which have the same parts."""
        columns: Any = zip(*(piece.parts() for piece in pieces), strict=True)
        joined: Any = (None if column[0] is None else torch.cat(column) for column in columns)
        return cls(*joined)

    @property
    def mass(self) -> Tensor:
        """The weights, which are 1 if none were given."""
        ones = self.points.new_ones(len(self), dtype=torch.float64)
        return ones if self.weights is None else self.weights

    @property
    def labels(self) -> Tensor | None:
        """The condition, of shape (n,), if it is one integer per row."""
        condition = self.condition
        return condition.flatten() if condition is not None and are_labels(condition) else None

    @cached_property
    def label_values(self) -> Tensor | None:
        """The distinct labels, sorted."""
        return None if self.labels is None else self.labels.unique()

    @property
    def has_features(self) -> bool:
        """Whether there is a condition, and it is not a label."""
        return self.condition is not None and self.labels is None

    @cached_property
    def classes(self) -> Tensor:
        """The rank of each row's label among the labels, or 0 without them."""
        if self.labels is None:
            return self.points.new_zeros(len(self), dtype=torch.long)
        return self.labels.unique(return_inverse=True)[1]

    def classes_of(self, others: Rows) -> Tensor:
        """The classes of other rows, numbered as these rows' are."""
        if self.label_values is None or others.labels is None:
            return others.points.new_zeros(len(others), dtype=torch.long)
        return torch.searchsorted(self.label_values, others.labels.contiguous())

    @property
    def class_shares(self) -> Tensor:
        """Each class's share of the weight."""
        return self.classes.bincount(self.mass) / self.mass.sum()

    @property
    def batch_shares(self) -> Tensor:
        """Each class's share of the training batches."""
        shares = self.class_shares
        return (1 - _EVEN_SHARE) * shares + _EVEN_SHARE / len(shares)

    def balanced(self) -> Rows:
        """The rows, with the classes weighted by their `batch_shares`."""
        return replace(
            self, weights=self.mass * (self.batch_shares / self.class_shares)[self.classes]
        )

    def mean_and_error(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """The weighted mean of (..., n) values, one for each row, and its standard error."""
        weights = self.mass / self.mass.sum()
        mean = values @ weights
        return mean, (weights * (values - mean[..., None])).norm(dim=-1)

    def hashes(self) -> Tensor:
        """A 64-bit number for each row, the same for equal rows."""
        parts = [part for part in (self.points, self.condition, self.source) if part is not None]
        flat = [part.reshape(len(self), -1) for part in parts]
        columns = torch.arange(sum(part.shape[1] for part in flat), device=self.points.device)
        offsets, size, sums = _MIXERS[0] * columns, max(1, 2**16 // len(columns)), []
        for block in zip(*(part.split(size) for part in flat), strict=True):
            # Adding 0 turns −0 into 0, so that equal rows have equal bits.
            bits = [
                (p.double() + 0).view(torch.long) if p.is_floating_point() else p for p in block
            ]
            mixed = torch.cat(bits, 1).add_(offsets)
            for mixer in _MIXERS:
                mixed.bitwise_xor_(mixed >> 31 & 2**33 - 1).mul_(mixer)
            sums.append(mixed.bitwise_xor_(mixed >> 31 & 2**33 - 1).sum(1))
        return torch.cat(sums)

    def distinct(self) -> Rows:
        """Each row once, with the total weight of its copies."""
        found, group = self.hashes().unique(return_inverse=True)
        order = torch.arange(len(self), device=group.device)
        first = torch.empty_like(found).scatter_reduce(0, group, order, "amin", include_self=False)
        # In an order that neither the order of the input nor an offset in a condition changes.
        flat = self.points[first].flatten(1)
        order = (flat @ torch.linspace(1, 2, flat.shape[1]).to(flat).sqrt()).argsort(stable=True)
        return replace(self[first[order]], weights=group.bincount(self.mass)[order])

    def shuffled(self) -> Rows:
        """The rows in a random order."""
        return self[permutation(len(self), self.points.device)]

    def thinned(self, most: float) -> Rows:
        """About `most` rows, reweighted to stand for all. Heavy rows and small classes stay."""
        if len(self) <= most:
            return self
        chances = self.mass if self.labels is None else self.balanced().mass
        chances = (chances * (most / chances.sum())).clamp_max(1)
        kept = torch.rand(len(self), **options(chances)) < chances
        return replace(self[kept], weights=(self.mass / chances)[kept])

    def resampled(self, most: int) -> Rows:
        """Up to `most` unweighted rows that stand for these. A row's copies are neighbours."""
        mass = self.mass
        if (mass == mass[0]).all():
            return replace(self[:most], weights=None)
        count = min(most, 8 * len(self))
        places = (torch.arange(count).to(mass) + 0.5) * (mass.sum() / count)
        return replace(self[torch.searchsorted(mass.cumsum(0)[:-1], places)], weights=None)

    def split(self) -> tuple[Rows, Rows | None]:
        """Most of the shuffled rows, and a tenth to a quarter of each class to hold out."""
        sizes, totals = self.classes.bincount(), self.classes.bincount(self.mass)
        share = min(0.25, max(0.1, 100 / len(self)), _MOST_HELD_ROWS / len(self))
        wanted = torch.maximum(share * sizes, (sizes / 4).clamp_max(25)).long()
        wanted *= sizes >= _FEWEST_ROWS_TO_SPLIT
        order = self.classes.argsort(stable=True)
        rank = order.argsort() - (sizes.cumsum(0) - sizes)[self.classes]
        # A heavy row would be missed in training, and would decide the validation alone.
        light = self.mass <= (totals * (4 / sizes).clamp_min(0.01))[self.classes]
        held = (rank < wanted[self.classes]) & light
        return (self[~held], self[held]) if held.sum() >= 2 else (self, None)

    @cached_property
    def _cumulative(self) -> Tensor | None:
        return None if self.weights is None else self.weights.cumsum(0) / self.weights.sum()

    def choose(self, n: int) -> Tensor:
        """n row numbers, drawn by weight with replacement."""
        if self._cumulative is None:
            return torch.randint(len(self), (n,), **options(self.points, torch.long))
        draws = torch.rand(n, **options(self._cumulative))
        return torch.searchsorted(self._cumulative, draws, right=True).clamp_max(len(self) - 1)

    def draw(self, n: int) -> Rows:
        """n rows, drawn by weight with replacement."""
        return self[self.choose(n)]

    def identity(self) -> str:
        """A digest of the rows."""
        return digest("", {str(i): p for i, p in enumerate(self.parts()) if p is not None})
