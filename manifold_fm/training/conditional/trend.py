"""A robust ridge regression of points on their conditions."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..._random import dither
from ...fields.names import Column, label_counts
from ...manifolds.base import Manifold
from ...manifolds.lifting import lift
from ...manifolds.shapes import flatten
from ...mixtures.trend import Trend
from ..embedding import usual_features, without_codes
from ..rows.rows import Rows

MOST_FEATURES = 512
# For each row. The least only keeps features that are copies of each other from being singular.
_PENALTIES = 10.0 ** torch.arange(-12, 2, dtype=torch.float64)
_ITERATIONS = 4
# A row counts less once its error is this many times the median.
_OUTLYING = 4.0


def fit_trends(space: Manifold, rows: Rows, columns: Sequence[Column]) -> list[Trend]:
    """Trends of unweighted rows: in the stored coordinates, and on the circles of any angles."""
    values, stray = usual_features(rows, columns)
    mean, spread = values.mean(0), values.std(0)
    spread = without_codes(torch.where(spread > 1e-12 * mean.abs(), spread, math.inf), columns)
    mean = mean + spread.nan_to_num(posinf=0) * dither(mean) / len(values)
    # A power of 2, which says little of the row that it comes from.
    limits = (2 * ((values - mean) / spread).abs().amax(0)).log2().ceil().exp2()
    limits = limits.masked_fill(~stray.any(0), math.inf)
    has_angles = lift(space, rows.points[:1]).numel() > rows.points[0].numel()
    counts = label_counts(columns)
    counts = counts if sum(counts.values()) <= MOST_FEATURES else {}
    labels = list(counts), list(counts.values())
    blank = Trend(space, mean, spread, limits, mean.new_empty(0), False, *labels)
    trends = [_fitted(replace(blank), rows, has_seams=has_angles)]
    if has_angles:
        trends.append(_fitted(replace(blank, lifted=True), rows, has_seams=False))
    return trends


def _fitted(trend: Trend, rows: Rows, has_seams: bool) -> Trend:
    assert rows.condition is not None
    space, x, design = trend.space, rows.points, trend.design(rows.condition)
    targets = lift(space, x) if trend.lifted else flatten(space, x)
    weights = torch.ones_like(targets[:, :1])
    for _ in range(_ITERATIONS):
        trend.weights, error = _ridge(design, targets, weights)
        prediction = design @ trend.weights
        centres = trend.point(prediction)
        steps = space.log(centres, x).nan_to_num(0, 0, 0)
        errors = space.norm(centres, steps)[:, None]
        weights = 1 / (1 + (errors / (_OUTLYING * errors.median() + 1e-300)) ** 2)
        if has_seams:
            targets = prediction + flatten(space, steps)  # Each angle on the near side of its seam.
    # The exact weights would give away a row that alone has some label.
    support = design.square().sum(0).clamp_min(1)[:, None]
    trend.weights = trend.weights + error * dither(trend.weights) / support
    return trend


def _ridge(design: Tensor, targets: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The weights at the penalty that generalised cross-validation picks, and the rms error."""
    shares = weights / weights.sum()
    centre, offset = (shares * design[:, :-1]).sum(0), (shares * targets).sum(0)
    a, b = shares.sqrt() * (design[:, :-1] - centre), shares.sqrt() * (targets - offset)
    left, values, right = torch.linalg.svd(a, full_matrices=False)
    along = left.T @ b
    kept = values.square() / (values.square() + _PENALTIES[:, None])
    squares = (b - left @ along).square().sum() + (1 - kept).square() @ along.square().sum(1)
    freedom = (len(a) - 1 - 1.4 * kept.sum(1)).clamp_min(1e-9)  # The 1.4 is against overfitting.
    best = int((squares / freedom.square()).argmin())
    slopes = right.T @ (along * (values / (values.square() + _PENALTIES[best]))[:, None])
    return torch.cat([slopes, (offset - centre @ slopes)[None]]), (
        squares[best] / b.shape[1]
    ).sqrt()
