"""The untrained conditional mixtures that may suit a problem."""

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..._random import generator
from ...distributions import Distribution
from ...fields.embeddings import Encoder, Features
from ...manifolds.base import Manifold
from ...manifolds.charts import Chart, storable_mean
from ...manifolds.covariance import error_root
from ...manifolds.wrapping import unwrap, wraps_once
from ...mixtures.anchored import AnchoredMixture
from ...mixtures.autoregressive import AutoregressiveMixture
from ...mixtures.conditional import ConditionalMixture
from ...mixtures.trend import Trend
from ..embedding import reader_for
from ..mixture.start import Start, fit_start
from ..problem import Problem
from ..rows.coordinates import chart_for, encoded
from ..rows.holdout import Holdout
from ..rows.rows import Rows
from .trend import MOST_FEATURES, fit_trends

LEAST_SHARE = 1e-6
"""Of the marginal in a conditional law: so small that no sample shows it."""
# The marginal is needed only for guidance and as a background, so it gets little time.
_MARGINAL_TIME, _MARGINAL_SECONDS = 0.08, 2.0
_SURVEYED_NUMBERS, _MOST_ROWS, _JUDGED_ROWS = 2**21, 8192, 2000
# A trend is tried if its errors are under the first share of the rows' spread, or under the second
# on a compact space, where a loose one has singular points. Under the third it is tried alone.
_USEFUL_TREND, _SAFE_TREND, _DECISIVE_TREND = 0.8, 0.25, 0.15
_MOST_COMPONENTS = 16
# Beyond these dimensions: a trend stays in the chart, and anchors are too sparse.
_MOST_UNCHARTED_DIM, _MOST_ANCHORED_DIM = 16, 6
# Few modes are learned best by few anchors, so this many times fewer are tried as well.
_ANCHOR_RATIO = 3
_FEWEST_ANCHORS, _DRAWS_PER_ANCHOR, _CLUSTERING_ROUNDS = 8, 32, 12

Maker = Callable[[Features | Encoder], ConditionalMixture]


class Candidates(NamedTuple):
    """Each of the `makers` builds a mixture round a copy of an embedding, the likeliest first."""

    marginal: Distribution
    makers: list[Maker]

    def build(self, problem: Problem) -> list[ConditionalMixture]:
        """The mixtures, which share no weights."""
        tuning, columns = problem.parts.tuning, problem.names.columns
        sizes = tuning.head_width, tuning.summary_width, tuning.summary_layers
        if problem.tidy.manifold.dim > tuning.wide_dim:
            sizes = tuning.wide_summary_width, tuning.wide_summary_width, tuning.summary_layers
        reader = reader_for(problem.holdout.rest, columns, problem.encoder, *sizes)
        return [make(copy.deepcopy(reader)) for make in self.makers]


def candidates_for(problem: Problem) -> Candidates | None:
    """None on a space that normal coordinates do not cover once."""
    tidy, rest, tuning = problem.tidy, problem.holdout.rest, problem.parts.tuning
    chart = chart_for(tidy, [rest], None, rotated=False)
    space = tidy.manifold if chart is None else chart.space
    start = _marginal(problem) if space.has_geodesics and wraps_once(space) else None
    if start is None:
        return None
    assert rest.condition is not None
    numbers = rest.condition[0].numel() + rest.points[0].numel()
    rows = rest.resampled(min(_MOST_ROWS, max(1000, _SURVEYED_NUMBERS // numbers)))
    usual = tidy.usual(rows)
    supported = problem.supply / tuning.rows_per_component
    components = int(max(2, min(_MOST_COMPONENTS, tuning.mixed_components / space.dim, supported)))

    def autoregressive(chart: Chart | None, centre: Tensor | Trend) -> list[Maker]:
        offsets = _offsets(tidy.manifold, chart, centre, usual)
        roots = [error_root(*offsets)]
        if roots[0].ndim == 2 and space.dim > tuning.wide_dim:
            # Errors that the network will remove can pass for correlations, which it must undo.
            roots.append(roots[0].norm(dim=1))
        sizes = {"components": components, "width": tuning.masked_width}
        build = partial(AutoregressiveMixture, start.law, LEAST_SHARE, chart, centre=centre)
        return [partial(build, root=root, layers=tuning.masked_layers, **sizes) for root in roots]

    makers: list[Maker] = []
    ratio = 1.0
    if problem.encoder is None and rest.condition[0].numel() <= MOST_FEATURES:
        ratio, own_chart, trend = _best_trend(problem, chart, usual)
        if ratio < (_USEFUL_TREND if space.has_global_log else _SAFE_TREND):
            makers = autoregressive(own_chart, trend)
    if ratio < _DECISIVE_TREND:
        return Candidates(start.law, makers)
    is_warped = start.warped or bool(tidy.far_rows)
    if is_warped:
        chart = chart_for(tidy, [rest], "all" if tidy.far_rows else "usual", rotated=False)
    if not makers or is_warped or not space.has_global_log:
        centre = storable_mean(space, encoded(chart, rows).points)
        makers = autoregressive(chart, centre) + makers
    most = int(min(tuning.most_anchors, problem.supply / tuning.rows_per_anchor))
    for count in (most // _ANCHOR_RATIO, most):
        if 1 < space.dim <= _MOST_ANCHORED_DIM and count >= _FEWEST_ANCHORS:
            anchors, scales = _anchors(start.law, chart, count)
            build = partial(AnchoredMixture, start.law, LEAST_SHARE, chart)
            makers.append(partial(build, anchors=anchors, scales=scales))
    return Candidates(start.law, makers)


def _marginal(problem: Problem) -> Start | None:
    """The mixture of the points alone."""
    rest, held, _ = problem.holdout
    bare = partial(replace, condition=None)
    tidy = replace(problem.tidy, rows=bare(problem.tidy.rows))
    effort = problem.effort(_MARGINAL_TIME)
    effort.seconds = min(effort.seconds, _MARGINAL_SECONDS)
    start = fit_start(tidy, Holdout(bare(rest), held and bare(held), None), effort)
    return start and start._replace(law=start.trial if held else start.law)


def _best_trend(
    problem: Problem, chart: Chart | None, rows: Rows
) -> tuple[float, Chart | None, Trend]:
    """The median held-out error over that of the mean point, with the trend and its chart."""
    manifold, charts = problem.tidy.manifold, [chart]
    held = (problem.holdout.held or rows)[:_JUDGED_ROWS]
    # A curved space's next point may be linear in its last one only as it is stored.
    curved = not manifold.has_constant_metric and wraps_once(manifold)
    charts += [None] if chart and curved and manifold.dim <= _MOST_UNCHARTED_DIM else []
    assert held.condition is not None

    def error(chart: Chart | None, centres: Tensor) -> float:
        centres = centres if chart is None else chart.decode(centres)
        return float(manifold.distance(centres, held.points).nan_to_num(torch.inf).median())

    found = []
    for own in charts:
        space = manifold if own is None else own.space
        trends = fit_trends(space, encoded(own, rows), problem.names.columns)
        found += [(error(own, trend(held.condition)), own, trend) for trend in trends]
    least, own, trend = min(found, key=lambda entry: entry[0])
    return least / (error(None, manifold.mean(rows.points)) or 1.0), own, trend


def _offsets(
    manifold: Manifold, chart: Chart | None, centre: Tensor | Trend, rows: Rows
) -> tuple[Tensor, float]:
    """The rows' (n, dim) coordinates at their centres, and the spread of the rows themselves."""
    space, z = manifold if chart is None else chart.space, encoded(chart, rows).points
    assert rows.condition is not None
    centres = centre(rows.condition) if isinstance(centre, Trend) else centre
    return unwrap(space, centres, z)[0], float(space.distance(z[:256], z.flip(0)[:256]).mean())


def _anchors(marginal: Distribution, chart: Chart | None, count: int) -> tuple[Tensor, Tensor]:
    """Evenly spread draws of the marginal, by k-means, and their cells' (count, dim) sizes."""
    x = marginal.sample(_DRAWS_PER_ANCHOR * count, generator=generator(), dtype=torch.float64)
    space, z = (marginal.manifold, x) if chart is None else (chart.space, chart.encode(x))
    features = space.features(z)
    centres = features[:count]
    for _ in range(_CLUSTERING_ROUNDS):
        cell = torch.cdist(features, centres).argmin(1)
        centres = centres.index_add(0, cell, features) / (1 + cell.bincount(None, count)[:, None])
    anchors = z[torch.cdist(centres, features).argmin(1)]
    squares = unwrap(space, anchors[cell], z)[0].square().mean(1)
    # One more row of the usual size, so that no cell of one draw has the size 0.
    sizes = (cell.bincount(squares, count) + squares.median()) / (cell.bincount(None, count) + 1)
    return anchors, sizes.sqrt()[:, None].repeat(1, space.dim)
