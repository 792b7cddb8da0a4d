"""The choices that `fit` makes from the rows and the budget: smoothing, network and steps."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..couplings import OptimalTransport
from ..fields.clock import Clock, LinearClock
from ..fields.conditions import Features, Labels, embedding_for
from ..fields.multiscale import MultiScaleField
from ..fields.network import Network
from ..flows.flow import Flow
from ..manifolds.base import Manifold
from ..paths.base import Path
from .data import Rows
from .jitter import KernelJitter
from .loop import Run
from .smoothing import fit_smoothing
from .trainer import Trainer, default_path
from .two_stage import TwoStageTrainer

_OUTER_DEPTH = 1.4
_DEEPEST = 13.0
_GAIN_FROM_TIME = 4
_GPU_BATCH_FACTOR = 8


def learns_kernels(space: Manifold, rows: Rows) -> bool:
    """Whether the network gets a grid and learns the kernel mixture whole.

    Beyond three coordinates, or with a continuous condition, kernels are a poor estimate. There
    a plain network smooths better, if it stops early.
    """
    coordinates = space.features(rows.points[:1]).shape[-1]
    plain = rows.source is None and (rows.condition is None or rows.labels is not None)
    return plain and space.dim <= 3 and coordinates <= 4


@dataclass
class Recipe:
    """Sizes for `rows`, which are distinct, shuffled points of `space`.

    `held` are the validation rows, `noise` is a law that covers the data, and `starts` are some
    of the points that the flow starts from.
    """

    space: Manifold
    rows: Rows
    held: Rows | None
    noise: Any
    starts: Tensor
    run: Run
    device: torch.device
    grid: bool
    whitened: bool

    def __post_init__(self) -> None:
        space, ends = self.space, self.rows.draw(len(self.starts)).points
        self.samples = self.run.samples(4096)
        offsets = space.offset(ends, self.starts)
        gaps = space.features(ends) - space.features(self.starts)
        self.centre = space.features(self.starts).mean(0)
        # The distance from base to data along one axis: in the metric, as stored, and in features.
        self.reach, self.speed, self.length = (
            math.sqrt(float(squares.mean()) / space.dim) or 1.0
            for squares in (
                space.metric(ends, offsets, offsets),
                space.flatten(offsets).square().sum(-1),
                gaps.square().sum(-1),
            )
        )
        self.jitter = self._smooth()

    def _smooth(self) -> KernelJitter:
        """The smoothed rows. This also fixes the `depth` of the finest detail, and the plan."""
        space, rows, held, base = self.space, self.rows, self.held, self.noise
        queries = int(min(6000, max(200, self.samples / 3000), 200 + 30_000 / space.dim))
        smoothing = fit_smoothing(space, base, rows, held, queries, background=space.dim <= 3)
        # A plain network smooths by itself, the more so the more rows and dimensions it has.
        thinning = min(1, 3 / space.dim) ** 0.75
        share = thinning * min(1, (500 / len(rows)) ** 0.25)
        if self.grid or smoothing.clustered:
            share = thinning = 1
        elif rows.labels is None and rows.condition is not None or rows.source is not None:
            # Kernels fit the marginal, and a conditional law can be far narrower.
            share, thinning = share / 10, thinning / 10
        padding = torch.zeros(())
        if self.whitened and space.dim > 3:
            # Rows look thinner than fresh ones will along the axes that they chose for whitening.
            padding = (1 - rows.points.var(0)).clamp_min(0)
        jitter = KernelJitter(smoothing, share, padding, base, self.device)
        some, spreads = jitter.survey()
        finest = 0.7 * thinning * float(spreads.amin(1).quantile(0.05))
        self.depth = min(_DEEPEST, max(_OUTER_DEPTH + 0.8, math.log(self.reach / finest)))
        jitter.floor = self.reach * math.exp(-self.depth)
        radii = 2 * spreads.log().mean(1).exp() * self.length / self.reach
        self._plan(smoothing.kernels.cover(some, radii) if self.grid else len(rows))
        return jitter

    def trainer(
        self, flow: Flow, *parts: Any, kind: type[Trainer] = Trainer, **options: Any
    ) -> Trainer:
        """A trainer of `flow` with the planned batch, given its path and coupling."""
        options |= {"batch_size": self.batch_size, "patience": 5}
        return kind(flow.to(self.device), *parts, **options)

    def default_trainer(
        self, base: Any, conditions: Tensor | None, path: Path | None, coupling: Any, straight: bool
    ) -> Trainer:
        """A trainer of a new flow with the default field."""
        space, clock = self.space, self._clock(straight)
        embedding = None if conditions is None else embedding_for(conditions, self.sizes["width"])
        options: dict[str, Any] = {
            "loss_weight": partial(self._loss_weight, clock),
            "learning_rate": 1e-2,
            "weight_decay": 0.0 if self.grid else 0.03,
        }
        if clock.inner:
            options |= {"kind": TwoStageTrainer, "clock": clock, "reach": self.reach}
            if not space.has_geodesics:
                # Independent pairs crowd into a premetric's valleys, and leave streaks.
                coupling = OptimalTransport(space)
        flow = Flow(space, self._field(clock, embedding), base)
        return self.trainer(flow, path or default_path(space, clock), coupling, **options)

    def _clock(self, straight: bool) -> Clock:
        """Both stages, or linear time where paths are to stay `straight`."""
        if straight:
            return LinearClock(self.depth)
        # A wide blur would walk far over a mesh, where a premetric knows the way better.
        outer = _OUTER_DEPTH if self.space.has_geodesics else min(2.6, self.depth - 0.8)
        return Clock(outer, self.depth - outer)

    def _plan(self, features: float) -> None:
        """Set the steps, batch and network: more for many `features` to learn and many scales.

        The caps keep a default fit to about three minutes on one CPU core.
        """
        space, gpu = self.space, self.device.type == "cuda"
        if self.grid:
            wanted, most, batch = 9000 * features**0.75 * self.depth, 5e7, 8192
        else:
            wanted = 10_000 * math.sqrt(features) * max(3, self.depth - 1.5) ** 2
            most, batch = 2e7, 2048
        if not space.has_geodesics:  # Its paths are simulated, at several times the cost.
            most, batch = most / 6, 1024
        if self.grid and len(self.centre) > 3:  # A fourth coordinate triples the look-ups.
            most /= 2
        wide = space.dim > 16
        most /= 1 + wide + math.prod(space.point_shape) // 50 / 2
        wanted = max(1.5e6, wanted)
        wanted = min(wanted, most) if self.run.max_seconds is None else wanted * _GAIN_FROM_TIME
        samples = min(wanted, self.samples)
        batch = min(batch, max(512, 2 ** round(math.log2(1 + samples / 2500))))
        self.steps = math.ceil(wanted / batch)
        self.batch_size = batch * (_GPU_BATCH_FACTOR if gpu else 1)
        self.sizes: dict[str, Any] = {"width": 128, "layers": 6, "sharpest": 4.0}
        if space.dim > 3:  # Random waves seldom point along the data there, and add noise.
            self.sizes["waves"] = 0
        if wide:
            self.sizes |= {"width": 256, "layers": 3}
        if self.grid:
            # Every step updates the whole table, so its size is tied to the batch's.
            cells = 4 * features * self.depth**2
            log_size = max(14, round(math.log2(min(cells, 64 * self.batch_size, 2**21))))
            width = 128 if gpu or samples > 1e8 else 64
            self.sizes = {"width": width, "layers": 2, "grid": (log_size, 2)}

    def _field(self, clock: Clock, conditioning: Labels | Features | None) -> MultiScaleField:
        """The default field, with a network that is still 0 everywhere."""
        outputs = math.prod(self.space.point_shape)
        network = Network(self.centre, self.length, outputs, **self.sizes)
        # A surface has detail of its own, which shapes the field from the start.
        head_start = 0.0 if self.space.has_geodesics else 1.5
        normals = self._normals(conditioning) if self.whitened else None
        return MultiScaleField(
            self.space, network, clock, self.speed, conditioning, normals, head_start
        )

    def _normals(self, conditioning: Labels | Features | None) -> Tensor:
        """N(0, I), and each label's law, with its mean shrunk by what chance would explain."""
        points, labels = self.rows.points, self.rows.labels
        overall = torch.stack([torch.zeros_like(points[0]), torch.ones_like(points[0])])[None]
        if labels is None or not isinstance(conditioning, Labels):
            return overall
        index, classes = torch.searchsorted(conditioning.values, labels), len(conditioning.values)
        counts = index.bincount(minlength=classes)[:, None].clamp_min(1)
        means = points.new_zeros(classes, self.space.dim).index_add(0, index, points) / counts
        between = (((counts * means.square()).sum(0) - classes + 1) / len(points)).clamp(0, 0.9)
        means = means * between / (between + (1 - between) / counts)
        return torch.cat([overall, torch.stack([means, (1 - between).expand_as(means)], 1)])

    def _loss_weight(self, clock: Clock, t: Tensor) -> Tensor:
        """Gives the errors at every scale the same say."""
        depth, rate = clock.depth(t)
        size = self.reach * (rate + 0.1 * clock.total) * torch.exp(-depth)
        return 1 / (self.space.dim * size**2)
