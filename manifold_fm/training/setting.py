"""Where a flow is trained, and on what: its chart, its split and its smoothed rows."""

import math
from dataclasses import replace

import torch

from .._random import options
from ..fields.multiscale import MultiScaleField
from ..fields.network import ResidualNetwork
from ..flows.model import copy_of
from ..manifolds.base import Manifold
from ..manifolds.charts import Chart
from ..manifolds.shapes import flatten
from ..manifolds.warps import Warping
from .mixture.start import Rival, Start
from .problem import Problem
from .rows.coordinates import chart_for, covering_law, encoded
from .rows.rows import Rows
from .rows.simulator import Simulator
from .smoothing.candidates import affordable_queries
from .smoothing.data import SmoothedRows
from .smoothing.shares import Smoothing, blended, fit_smoothing, with_small_classes

_MIXTURE_NUMBERS = 2**19


class Setting:
    """The problem's `rows` and `held` rows in a `chart`, and the smoothed `data`.

    `field` and `base` are the user's, or copies of those of `init`, or None. `unseen` are the rows
    on the manifold that stop the training, if any do. `gain` is by how many nats the smoothed rows
    beat the `rival` mixture, where that is known before training. `follows_race` says that a
    conditional mixture has been trained already.
    """

    def __init__(self, problem: Problem, start: Start | None, follows_race: bool = False):
        parts, tidy, holdout = problem.parts, problem.tidy, problem.holdout
        self.problem, self.tuning, self.gain = problem, parts.tuning, math.inf
        self.follows_race, self.simulated = follows_race, isinstance(problem.loader, Simulator)
        self.init = None if problem.earlier_mixture else parts.init
        self.field, self.base = parts.field, parts.base
        if self.init is None:
            self.chart = self._chart(start)
        else:
            self.chart, _, self.field, self.base = copy_of(self.init)._unwrapped()
        chart = self.chart
        self.space = tidy.manifold if chart is None else chart.space
        self.grid = self._has_grid()

        self.splits = holdout.validation is None and not self.grid
        self.unseen = holdout.held if self.splits else holdout.validation
        self.rows = encoded(chart, holdout.rest if self.splits else tidy.rows)
        self.held = self.unseen and encoded(chart, self.unseen)
        self.sources = problem.sources and encoded(chart, problem.sources)
        law = start and (start.trial if self.splits else start.law)
        self.rival = Rival(law, start.trial, chart, holdout) if start and law else None

        usual = encoded(chart, tidy.usual(tidy.rows[:20_000]))
        unit_scale = chart is not None and parts.chart == "auto"
        self.noise = parts.base or covering_law(self.space, usual, unit_scale)
        # The exact field to a normal law presumes the base N(0, I), and independent pairs.
        from_normal = unit_scale and self.space.has_global_log and parts.base is None
        self.whitened = from_normal and not problem.straight
        self._measure()
        self.data = self._smooth()

    def _has_grid(self) -> bool:
        if self.field is None and self.problem.parts.network is None:
            return learns_kernels(self.space, encoded(self.chart, self.problem.tidy.rows[:1]))
        network = self.field.network if isinstance(self.field, MultiScaleField) else None
        return isinstance(network, ResidualNetwork) and network.grid is not None

    def _chart(self, start: Start | None) -> Chart | None:
        parts, tidy, holdout = self.problem.parts, self.problem.tidy, self.problem.holdout
        if not isinstance(parts.chart, str):
            return parts.chart
        if any(part is not None for part in (parts.field, parts.base, parts.path)):
            return None  # They are written in the manifold's stored coordinates.
        rows = tidy.rows if holdout.validation else holdout.rest
        ends = rows, None if rows.source is None else Rows(rows.source), self.problem.sources
        # A network needs even its far rows within its range, where a mixture does not.
        warping: Warping = "usual" if start is None or start.warped else None
        return chart_for(tidy, [part for part in ends if part], "all" if tidy.far_rows else warping)

    def _measure(self) -> None:
        """The distance from base to data along one axis: by the metric, as stored, in features."""
        space, rows = self.space, self.rows
        origins = self.sources if rows.source is None else Rows(rows.source)
        like = options(rows.points)
        starts = origins.draw(512).points if origins else self.noise.sample(512, **like)
        ends = rows.draw(512).points
        offsets, gaps = space.offset(ends, starts), space.features(ends) - space.features(starts)
        self.centre = space.features(starts).mean(0)
        squares = space.metric(ends, offsets, offsets), offsets.square(), gaps.square()
        self.scale, self.speed, self.length = (
            math.sqrt(float(part.sum()) / len(ends) / space.dim) or 1.0 for part in squares
        )

    def _smooth(self) -> SmoothedRows:
        """The smoothed rows. This also finds the `last_log_snr`, and the `patches` to learn."""
        space, rows, tuning, run = self.space, self.rows, self.tuning, self.problem.run
        seconds = run.max_seconds or math.inf
        queries = affordable_queries(rows, space.dim, run.draws(), seconds)
        # Noise would stand in for a row whatever its features, and so blur what they say.
        noise = self.noise if space.dim <= 3 and not rows.has_features else None
        smoothing = fit_smoothing(space, noise, rows, self.held, queries, seconds)
        smoothing, mixture = self._with_mixture(smoothing, queries)
        # An MLP smooths by itself, the more so the more rows and dimensions it has.
        thinning = min(1, 3 / space.dim) ** tuning.kernel_dim_power
        share = thinning * min(1, (tuning.kernel_rows / len(rows)) ** tuning.kernel_row_power)
        if self.grid or smoothing.clustered and not rows.has_features:
            share = thinning = 1
        elif rows.has_features or rows.source is not None:
            # Kernels fit the marginal, and a conditional law can be far narrower.
            share, thinning = (part * tuning.conditional_kernel_share for part in (share, thinning))
        padding = torch.zeros(())
        if self.whitened and space.dim > 3 and self.init is None:
            # Rows look thinner than fresh ones will along the axes that they chose for whitening.
            padding = (1 - rows.resampled(20_000).points.var(0)).clamp_min(0)
        data = SmoothedRows(smoothing, share, padding, mixture, self.noise, tuning)
        some, bandwidths = data.survey()
        finest = float(bandwidths.amin(1).quantile(tuning.finest_kernels))
        finest = tuning.last_noise * thinning * finest
        least = tuning.first_stage + tuning.least_second_stage
        self.last_log_snr = min(tuning.most_log_snr, max(least, math.log(self.scale / finest)))
        data.floor = self.scale * math.exp(-self.last_log_snr)
        radii = 2 * bandwidths.log().mean(1).exp() * self.length / self.scale
        self.patches: float = smoothing.kernels.cover(some, radii) if self.grid else len(rows)
        if self.simulated:  # The flow sees far more rows than these.
            self.gain = math.inf
            self.patches = self.patches if self.grid else self.problem.supply
        return data

    def _with_mixture(self, smoothing: Smoothing, queries: int) -> tuple[Smoothing, Rows | None]:
        """The smoothing with the starting mixture's shares, and weighted draws of that mixture."""
        rival, rows = self.rival, self.rows
        if rival is None or not self.grid and rows.labels is None:
            return smoothing, None
        smoothing = with_small_classes(smoothing)
        rest, held, _ = rival.holdout
        if self.grid and held is not None:
            rest = rows if len(rest) == len(rows) else encoded(rival.chart, rest)
            scored = rival.log_probs(held.thinned(queries))
            smoothing, self.gain = blended(smoothing, self.noise, rest, *scored)
        shares = smoothing.mixture_shares * rows.batch_shares
        if shares.sum() < 1e-3:
            return smoothing._replace(mixture_shares=torch.zeros_like(shares)), None
        total = min(self.problem.run.draws(), _MIXTURE_NUMBERS / self.space.dim)
        counts = (total * shares).clamp_min(256 * (shares > 1e-6)).long()
        draws = rival.draws(rows, counts)
        draws = replace(draws, weights=(shares / counts).repeat_interleave(counts))
        # A draw from a wide background, far beyond every row, would swamp a step.
        sizes = [flatten(self.space, part.points).abs().amax(1) for part in (draws, rows)]
        return smoothing, draws[sizes[0] <= 5 * sizes[1].max() + 5]


def learns_kernels(space: Manifold, rows: Rows) -> bool:
    """Whether the network gets a grid and learns the kernel mixture whole.

    Beyond three coordinates, or with a continuous condition, kernels are a poor estimate. There
    a plain network smooths better, if it stops early.
    """
    coordinates = space.features(rows.points[:1]).shape[-1]
    plain = rows.source is None and not rows.has_features
    return plain and space.dim <= 3 and coordinates <= 4
