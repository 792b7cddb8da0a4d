"""From rows as users hold them to rows that have a density."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ...manifolds.base import Manifold
from ...manifolds.shapes import blockwise
from ...manifolds.warps import usual_range
from .repeats import Repeats, as_copies, numbered, point_masses
from .rows import Rows

_SURVEYED_NUMBERS = 2**17
# Far rows are a cluster, and not codes, from this many copies or this share up.
_CLUSTER_COPIES, _CLUSTER_SHARE = 10, 0.003


@dataclass
class Tidy:
    """Shuffled float64 `rows` on the CPU, without ties and without `outliers`.

    Outliers are lone rows far beyond all others, such as a code for a missing value. `far_rows`
    are as far out, and too many to be dropped. `limits` bound the features of the usual rows, on a
    space that is not bounded itself.
    """

    manifold: Manifold
    rows: Rows
    outliers: Rows
    repeats: Repeats
    masses: Tensor
    far_rows: Rows
    limits: tuple[Tensor, Tensor] | None

    @classmethod
    def of(cls, manifold: Manifold, given: Rows, most: float) -> Tidy:
        """Tidy the given rows, or about `most` that stand for them."""
        rows = given if given.weights is None else given[given.weights > 0]
        rows = on_cpu(manifold, rows.thinned(most))
        masses = point_masses(rows)
        distinct = numbered(rows.distinct().shuffled(), masses)
        distinct = replace(distinct, weights=as_copies(distinct.mass))
        if len(distinct) < 2:
            raise ValueError("data has only one distinct row, which has no density. Pass more.")
        limits, beyond = None, torch.zeros(len(distinct), 1, dtype=torch.bool)
        if manifold.log_volume is None:
            features = manifold.features(distinct.points)
            limits = usual_range(features[: max(200, _SURVEYED_NUMBERS // features.shape[1])])
            beyond = _beyond(features, limits)
        outlier = _outliers(distinct, beyond)
        rows = distinct[~outlier] if outlier.any() else distinct
        repeats = Repeats.of(manifold, rows)
        if rows.source is None:  # Moving a row would part it from its pair.
            rows = repeats.spread(repeats.separated(rows))
        masses = masses[:0] if rows.point_mass is None else masses
        far_rows = distinct[beyond.any(1) & ~outlier]
        return cls(manifold, rows, distinct[outlier], repeats, masses, far_rows, limits)

    def usual(self, rows: Rows) -> Rows:
        """Those of the tidy rows that may set a scale: all but the far ones."""
        return self._within_limits(rows) if len(self.far_rows) else rows

    def alike(self, rows: Rows) -> Rows:
        """Further rows from the same source, treated alike."""
        rows = numbered(on_cpu(self.manifold, rows), self.masses)
        return self.repeats.spread(rows if len(self.far_rows) else self._within_limits(rows))

    def _within_limits(self, rows: Rows) -> Rows:
        if self.limits is None:
            return rows
        far = _beyond(self.manifold.features(rows.points), self.limits).any(1)
        return rows[~far] if far.any() and (~far).sum() >= max(2, len(rows) / 2) else rows


def on_cpu(manifold: Manifold, rows: Rows) -> Rows:
    """The rows in float64 on the CPU, where all set-up is done."""
    exact = rows.points.dtype == torch.float64
    condition = rows.condition  # It keeps its dtype, since it may be far larger than the points.
    rows = replace(rows, condition=None).map(
        lambda part: part.to("cpu", torch.float64 if part.is_floating_point() else None)
    )
    if condition is not None:
        rows.condition = condition.to("cpu", torch.float32 if condition.itemsize < 4 else None)
    return (
        rows if exact else replace(rows, points=blockwise(manifold, manifold.project, rows.points))
    )


def _beyond(features: Tensor, limits: tuple[Tensor, Tensor]) -> Tensor:
    """Which features lie below the limits, and then which above, (n, 2F)."""
    return torch.cat([features < limits[0], features > limits[1]], 1)


def _outliers(rows: Rows, beyond: Tensor) -> Tensor:
    """Which rows lie beyond a limit nearly alone, while their class as a whole does not."""
    far = beyond.any(1)
    if not far.any():
        return far
    mass, sides = rows.mass, beyond[far]
    company = mass[far] @ sides.double()
    lone = (sides.sum(0) <= 2) | (company < _CLUSTER_SHARE * mass.sum())
    lone &= company < _CLUSTER_COPIES * mass.median().clamp_min(1)
    outlier = far.clone()
    outlier[far] = (sides & lone).any(1)
    shares = rows.classes.bincount(mass * outlier) / rows.classes.bincount(mass)
    outlier &= (shares < 0.2)[rows.classes]
    return outlier if rows.point_mass is None else outlier & (rows.point_mass == 0)
