"""`fit`: the library's parts, assembled with a tuned recipe."""

import math
import os
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from ..distributions import SourceData, Standard, Uniform, WrappedNormal
from ..flows.charted import ChartedBase, ChartedField
from ..flows.flow import Flow
from ..manifolds.base import Manifold
from ..manifolds.charts import Chart
from ..paths.base import Path
from ..solvers.integrate import exact_arithmetic
from .data import Rows, Stream
from .jitter import FloorJitter
from .loop import Run
from .randomness import stream
from .recipe import Recipe, learns_kernels
from .trainer import read_inputs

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
    capture: bool = False,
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
        device: Where to train and keep the flow. By default, where `data` is.
        capture: On a GPU, replay training and solver steps as CUDA graphs.
        field, base, path: Your own parts, in the manifold's stored coordinates.
        coupling: How noise is paired with data, such as `OptimalTransport(manifold)`.
        source, source_condition: Rows, and their labels, to start from in place of noise. Such a
            flow has `transport`, and neither `sample` nor `log_prob`.
        checkpoint: A file that is written every `checkpoint_seconds`. The same call resumes it.
    """
    if not isinstance(manifold, Manifold):
        raise ValueError("Call fit(data, manifold), with a manifold such as Sphere(2) second.")
    run = Run(steps, max_seconds, seed, progress, checkpoint, checkpoint_seconds)
    worker = training_device(device, data)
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

        is_ours = field is None and base is None and path is None
        chart = _chart(manifold, rows, sources) if is_ours else None
        space = manifold if chart is None else chart.space
        encode = partial(_encoded, manifold, chart)
        rows, held, sources = encode(rows), held and encode(held), sources and encode(sources)
        if chart is not None and coupling is not None:
            coupling = _in_chart(coupling, chart)

        grid, conditions = field is None and learns_kernels(space, rows), rows.condition
        if held is None and not grid and len(rows) >= 10:
            count = min(len(rows) // 10, _MOST_HELD_ROWS)
            held, rows = rows[:count], rows[count:]
        noise = _default_base(space, rows, chart is not None) if base is None else base
        from_data = sources if rows.source is None else Rows(rows.source)
        starts = from_data.draw(512).points if from_data else noise.sample(512, dtype=torch.float64)
        straight = bool(path or coupling or from_data)
        whitened = chart is not None and space.has_global_log and not straight
        recipe = Recipe(space, rows, held, noise, starts.cpu(), run, worker, grid, whitened)
        run.steps = recipe.steps if steps is None else steps

        base = SourceData(space) if from_data else noise
        if field is None:
            trainer = recipe.default_trainer(base, conditions, path, coupling, straight)
        else:
            trainer = recipe.trainer(Flow(space, field, base), path, coupling)
        if capture:
            trainer.flow.field.capturable = True
        checked = None if grid else held
        if rows.source is not None:  # Jitter would part a row from its pair.
            trainer.train(rows, checked, sources, run)
        else:
            jitter = recipe.jitter if loader is None else FloorJitter(recipe.jitter, loader, encode)
            trainer.train(jitter, checked and FloorJitter(jitter, checked), sources, run)

        flow = inner = trainer.flow
        if chart is not None:
            flow = Flow(manifold, ChartedField(chart, inner.field), ChartedBase(chart, inner.base))
            flow.history, flow.condition_shape = inner.history, inner.condition_shape
        flow.sample_like = like
        return flow.to(worker).eval()


def training_device(device: torch.device | str | None, data: Any) -> torch.device:
    """The device asked for, or else the data's. Under `torchrun`, "cuda" is this rank's GPU."""
    device = torch.device(device or (data.device if isinstance(data, Tensor) else _CPU))
    if device.type != "cuda" or device.index is not None:
        return device
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())))


def _tidy(manifold: Manifold, rows: Rows) -> Rows:
    """Distinct rows of positive weight, shuffled, in float64 on the CPU."""
    rows = rows.map(lambda part: part.to(_CPU, torch.float64 if part.is_floating_point() else None))
    rows = (rows if rows.weights is None else rows[rows.weights > 0]).distinct()
    return replace(rows, points=manifold.project(rows.points))[torch.randperm(len(rows))]


def _chart(manifold: Manifold, rows: Rows, sources: Rows | None) -> Chart | None:
    """The chart that suits the rows and any points that they start from."""
    parts = rows.points, rows.source, None if sources is None else sources.points
    return manifold.chart(
        torch.cat([p[:_CHART_ROWS].to(rows.points) for p in parts if p is not None])
    )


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
