"""`fit`: the library's parts, assembled with a tuned recipe."""

import math
import os
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from ..couplings import OptimalTransport
from ..distributions import SourceData, Standard, Uniform, WrappedNormal
from ..fields.conditions import embedding_for
from ..flows.charted import ChartedBase, ChartedField
from ..flows.flow import Flow
from ..manifolds.base import Manifold
from ..manifolds.charts import Chart
from ..paths.base import Path
from ..solvers.integrate import exact_arithmetic
from .data import Rows, Stream
from .jitter import FloorJitter, Jitter
from .loop import Run
from .randomness import stream
from .recipe import Recipe, learns_kernels
from .trainer import Trainer, default_path, read_inputs
from .two_stage import TwoStageTrainer

_CPU = torch.device("cpu")
_LOADER_PREVIEW_NUMBERS = 2**20
_CHART_ROWS = 50_000
_MOST_HELD_ROWS = 10_000


def fit(
    data: Any,
    manifold: Manifold,
    *,
    validation: Any = None,
    condition: Any = None,
    validation_condition: Any = None,
    weights: Any = None,
    steps: int | None = None,
    max_seconds: float | None = None,
    seed: int | None = None,
    device: torch.device | str | None = None,
    progress: bool = True,
    field: nn.Module | None = None,
    base: Any = None,
    path: Path | None = None,
    coupling: Any = None,
    source: Any = None,
    source_condition: Any = None,
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_seconds: float = 30.0,
) -> Flow:
    """Learn the distribution of `data` on `manifold`.

    Args:
        data: (n, *point_shape) rows, or a shuffled `DataLoader` of points or (points, condition).
        validation: Rows that tune the smoothing and the stop, and are never trained on. Pass
            whole groups if neighbouring rows are nearly equal. By default `data` is split.
        condition, validation_condition: Integer labels, (n,), or float features, (n, k).
        weights: One weight of 0 or more per row.
        steps: The number of training steps. By default it follows the data.
        max_seconds: A bound on the whole call. It also allows more steps than the default.
        seed: Without `max_seconds`, a seed gives the same model each time on one CPU machine.
        device: Where to train and keep the flow. By default a GPU is used if there is one, and
            the flow returns to the device of `data`.
        field, base, path: Your own parts, in the manifold's stored coordinates.
        coupling: How noise is paired with data, such as `OptimalTransport(manifold)`.
        source, source_condition: Rows, and their labels, to start from in place of noise. Such a
            flow has `transport`, and neither `sample` nor `log_prob`.
        checkpoint: A file that is written every `checkpoint_seconds`. The same call resumes it.
    """
    if not isinstance(manifold, Manifold):
        raise ValueError("Call fit(data, manifold), with a manifold such as Sphere(2) second.")
    run = Run(steps, max_seconds, seed, progress, checkpoint, checkpoint_seconds)
    worker = training_device(device)
    with exact_arithmetic(_CPU, False), stream(worker, run.root, 2):
        given, held, sources = read_inputs(
            manifold,
            coupling,
            (data, condition, weights),
            (validation, validation_condition),
            (source, source_condition),
        )
        rows, loader = given, None
        if isinstance(rows, Stream):
            rows, loader = rows.preview(_LOADER_PREVIEW_NUMBERS // math.prod(manifold.point_shape))
        like = rows.points.new_empty(0)
        rows, held = _tidy(manifold, rows), held and _tidy(manifold, held)
        if len(rows) < 2:
            raise ValueError("data has only one distinct row, which has no density. Pass more.")

        chart = None
        if field is None and base is None and path is None:
            others = [
                part for part in (rows.source, sources and sources.points) if part is not None
            ]
            points = torch.cat(
                [part[:_CHART_ROWS].to(rows.points) for part in (rows.points, *others)]
            )
            chart = manifold.chart(points)
        space = manifold if chart is None else chart.space
        encode = partial(_encoded, manifold, chart)
        rows, held, sources = encode(rows), held and encode(held), sources and encode(sources)

        grid = field is None and learns_kernels(space, rows)
        known_conditions = rows.condition
        if held is None and not grid and len(rows) >= 10:
            count = min(len(rows) // 10, _MOST_HELD_ROWS)
            held, rows = rows[:count], rows[count:]
        noise = _default_base(space, rows, chart is not None) if base is None else base
        from_data = sources or (rows.source is not None and Rows(rows.source))
        starts = from_data.draw(512).points if from_data else noise.sample(512, dtype=torch.float64)
        whitened = chart is not None and space.has_global_log and not (coupling or from_data)
        recipe = Recipe(space, rows, starts.cpu(), run, worker, grid, whitened)
        smoothed = recipe.jitter(noise, held)
        jitter: Jitter = smoothed if loader is None else FloorJitter(smoothed, loader, encode)

        run.steps = recipe.steps if steps is None else steps
        options: dict[str, Any] = {"batch_size": recipe.batch_size, "patience": 5}
        options["coupling"] = coupling and chart and _in_chart(coupling, chart) or coupling
        trainer_class: type[Trainer] = Trainer
        if field is None:
            clock = recipe.clock(straight=bool(path or coupling or from_data))
            conditioning = None
            if known_conditions is not None:
                conditioning = embedding_for(known_conditions, recipe.sizes["width"])
            field = recipe.field(clock, conditioning)
            path = path or default_path(space, clock)
            options["loss_weight"] = partial(recipe.loss_weight, clock)
            options["learning_rate"] = 1e-2
            options["weight_decay"] = 0.0 if grid else 0.03
            if clock.inner:
                trainer_class = TwoStageTrainer
                if not space.has_geodesics:
                    # Independent pairs crowd into a premetric's valleys, and leave streaks.
                    options["coupling"] = OptimalTransport(space)
                options |= {"clock": clock, "reach": recipe.reach}
        flow = Flow(space, field, SourceData(space) if from_data else noise).to(worker)
        if held is not None and known_conditions is not None:
            held = replace(held, condition=flow.checked_condition(held.condition, (len(held),)))
        trainer = trainer_class(flow, path, **options)
        examples = rows if rows.source is not None else jitter
        checked = None if grid else held
        if checked is not None and rows.source is None:
            checked = FloorJitter(smoothed, checked)
        trainer.train(examples, checked, sources, run)

        if chart is not None:
            inner = flow
            start = ChartedBase(chart, inner.base)
            flow = Flow(manifold, ChartedField(chart, inner.field), start)
            flow.history, flow.condition_shape = inner.history, inner.condition_shape
        flow.sample_like = like
        return flow.to(like.device if device is None else worker).eval()


def training_device(device: torch.device | str | None) -> torch.device:
    """The device asked for, or else this process's GPU, or else the CPU."""
    if device is not None:
        return torch.device(device)
    if not torch.cuda.is_available():
        return _CPU
    rank = os.environ.get("LOCAL_RANK", torch.cuda.current_device())
    return torch.device("cuda", int(rank) % torch.cuda.device_count())


def _tidy(manifold: Manifold, rows: Rows) -> Rows:
    """Distinct rows of positive weight, shuffled, in float64 on the CPU."""
    rows = rows.map(lambda part: part.to(_CPU, torch.float64 if part.is_floating_point() else None))
    rows = (rows if rows.weights is None else rows[rows.weights > 0]).distinct()
    return replace(rows, points=manifold.project(rows.points))[torch.randperm(len(rows))]


def _encoded(manifold: Manifold, chart: Chart | None, rows: Rows) -> Rows:
    def encode(x: Tensor) -> Tensor:
        x = manifold.project(x.to(_CPU, torch.float64))
        return x if chart is None else torch.cat([chart.encode(part) for part in x.split(2**14)])

    source = None if rows.source is None else encode(rows.source)
    return replace(rows, points=encode(rows.points), source=source)


def _default_base(space: Manifold, rows: Rows, whitened: bool) -> Any:
    """Uniform where there is one, and otherwise a normal law that covers the data."""
    if space.log_volume is not None:
        return Uniform(space)
    if whitened and space.has_standard:
        return Standard(space)
    centre = space.mean(rows.points)
    spread = space.to_coordinates(centre, space.log(centre, rows.points[:2048])).std(0)
    return WrappedNormal(space, centre, spread.clamp_min(spread.max() / 10))


def _in_chart(coupling: Any, chart: Chart) -> Any:
    """The coupling, for points of the chart's space. It still pairs them on the manifold."""

    def pair(z0: Tensor, z1: Tensor, condition: Tensor | None = None) -> Tensor:
        x0, x1 = (chart.decode(z.to(_CPU, torch.float64)) for z in (z0, z1))
        return chart.encode(coupling.pair(x0, x1, condition)).to(z0)

    return SimpleNamespace(pair=pair)
