"""Pictures of a flow: its density, its coverage and its training."""

import math
from collections.abc import Callable
from itertools import cycle
from typing import Any

import torch
from torch import Tensor

from .._inputs import as_levels, import_extra, refuse_oversized
from ..flows.flow import Flow
from ..metrics import Coverage
from .canvas import Canvas, new_figure, view_on
from .points import scatter
from .regions import narrowed, region_points
from .views import View

_TOLERANCE: dict[str, Any] = {"rtol": 1e-2, "atol": 1e-2}
_COLOUR_RANGE = 12.0
# A picture's frame may leave out this share of the draws on each side.
_TRIM, _FRAMING_DRAWS = 0.002, 2000
# So many draws put a contour's probability within about a point of its level.
_LEVELS, _CONTOUR_DRAWS = (0.5, 0.9), 4000
_INK, _DASHES = "deepskyblue", ("solid", "dashed", "dotted")


def density(
    flow: Flow,
    ax: Any = None,
    *,
    condition: Any = None,
    resolution: int = 140,
    region: Any = "auto",
    levels: Any = None,
) -> Any:
    """Map the log density per unit of Riemannian volume, at about resolution² points.

    On a line or a circle it is a curve of the density itself. A space that no map can show whole
    gets resolution²/4 samples, coloured by their log density. `condition` is that of one point.
    `region` is as in `samples`, and so is the result.

    Contours enclose the densest regions that hold each of the `levels` of the probability. By
    default a map of a region has those of 50% and 90%, and a map of a whole space has none.
    """
    if not hasattr(resolution, "__index__") or resolution < 2:
        raise ValueError(f"resolution must be an integer of 2 or more, but it is {resolution!r}.")
    numbers = 16 * resolution**2 * math.prod(flow.manifold.point_shape)
    refuse_oversized(numbers, torch.float64, f"A picture at resolution {resolution:,}")
    manifold, solve = flow.manifold, {"condition": condition, **_TOLERANCE}
    (view, is_blank), frame = view_on(manifold, ax), region_points(manifold, region)
    levels = None if levels is None else as_levels(levels).unique()
    if levels is not None and len(levels) and (view.invert is None or manifold.dim != 2):
        raise ValueError(f"Contours need a flat map, which {manifold!r} lacks. Leave out `levels`.")
    # A generator of its own keeps the picture repeatable and the user's random stream intact.
    draw = {"generator": torch.Generator(flow.device or "cpu").manual_seed(0), **solve}

    def log_prob(points: Tensor) -> Tensor:
        return flow.log_prob(points.to(flow.device), **solve).cpu()

    def framed(draws: Callable[[], Tensor]) -> View:
        if frame is not None and is_blank:
            return narrowed(view, frame, always=True)
        is_unbounded = view.invert is not None and view.cover is None
        closes_in = is_blank and frame is None and region == "auto"
        return narrowed(view, draws(), _TRIM) if closes_in or is_unbounded else view

    if view.surface is not None and manifold.dim == 2:
        triangles = _subdivided(view.surface[0][view.surface[1]], resolution**2)
        values = log_prob(triangles.mean(1))
        canvas = Canvas(manifold, view, ax)
        artist = canvas.draw_surface(triangles, array=values.numpy(), cmap="magma")
        artist.set_clim(**_limits(values))
    elif view.invert is None:
        points, values = flow.sample_and_log_prob(resolution**2 // 4, **draw)
        (values, order), view = values.cpu().sort(), framed(lambda: points)
        page = view.project(points.cpu().double()[order])
        colours = values.repeat_interleave(page.shape[1:-1].numel()).numpy()
        canvas = Canvas(manifold, view, ax)
        artist = scatter(canvas, page.flatten(0, -2), c=colours, cmap="viridis", **_limits(values))
    else:
        view = framed(lambda: flow.sample(_FRAMING_DRAWS, **draw))
        assert view.cover is not None and view.invert is not None
        edges, centres = map(view.cover, _grid(view, resolution))
        values, canvas = log_prob(view.invert(centres)), Canvas(manifold, view, ax)
        if len(view.coordinates) == 1:
            canvas.result.plot(centres[:, 0].numpy(), values.exp().numpy())
            canvas.result.set_ylabel("density")
            return canvas.result
        limits = _limits(values)
        values = values.clamp_min(limits["vmin"] - 1)
        style = {"cmap": "magma", "rasterized": True, "zorder": 0, **limits}
        artist = canvas.result.pcolormesh(*edges.movedim(-1, 0).numpy(), values.numpy(), **style)
        levels = as_levels(_LEVELS if view.box is not None else ()) if levels is None else levels
        if len(levels):
            logs = flow.sample_and_log_prob(_CONTOUR_DRAWS, **draw)[1].cpu().double()
            _draw_contours(canvas.result, centres, values, levels, logs.quantile(1 - levels))
    if is_blank:
        canvas.keep_to_box()
    canvas.colour_bar(artist, "log density", extend="both")
    return canvas.result


def coverage(result: Coverage, ax: Any = None) -> Any:
    """Plot what `metrics.coverage` found, and return the axes.

    A calibrated model keeps to the band, which is two standard errors wide on each side.
    """
    if not isinstance(result, Coverage):
        raise ValueError("Pass the result of metrics.coverage(flow, x, condition=c).")
    ax = new_figure(5, 5).add_subplot() if ax is None else ax
    grid = torch.linspace(0, 1, 101, dtype=torch.float64)
    band = 2 * (grid * (1 - grid) / len(result.credibility)).sqrt()
    ax.fill_between(grid, grid - band, grid + band, color="0.85", label="calibrated")
    order = result.levels.argsort()
    ax.plot(result.levels[order].numpy(), result.covered[order].numpy(), ".-", label="model")
    ax.set(xlabel="credible level", ylabel="share of points covered", xlim=(0, 1), ylim=(0, 1))
    ax.set_aspect("equal")
    ax.legend(loc="upper left")
    return ax


def training_curve(flow: Flow, ax: Any = None) -> Any:
    """Plot the training and validation losses against the step, and return the axes."""
    history = flow.history
    if not history.get("step") and history.get("kept") != "mixture":
        raise ValueError("This flow has no training history. Train it with fit or Trainer first.")
    ax = new_figure(6, 4).add_subplot() if ax is None else ax
    ax.plot(history["step"], history["loss"], linewidth=1, label="training")
    if history.get("validation_step"):
        ax.plot(history["validation_step"], history["validation_loss"], ".-", label="validation")
    if history.get("kept") == "mixture":
        ax.set_title("fit kept the starting mixture")
    ax.set(xlabel="step", ylabel="loss")
    ax.legend()
    return ax


def _limits(values: Tensor) -> dict[str, float]:
    """Colour limits that neither a lone spike nor a far tail can stretch."""
    finite = values[values.isfinite()].sort().values if values.isfinite().any() else torch.zeros(1)
    low, high = (float(finite[int(share * (len(finite) - 1))]) for share in (0.01, 0.9995))
    return {"vmin": min(max(low, high - _COLOUR_RANGE), high - 1), "vmax": high}


def _draw_contours(ax: Any, centres: Tensor, values: Tensor, levels: Tensor, logs: Tensor) -> None:
    """A contour at each log density, named by its credible level in a legend."""
    line, handles = import_extra("matplotlib.lines", "plot").Line2D, []
    for level, log, dashes in zip(levels.tolist(), logs.tolist(), cycle(_DASHES), strict=False):
        grid = *centres.movedim(-1, 0).numpy(), values.numpy()
        ax.contour(*grid, [log], colors=_INK, linewidths=1.2, linestyles=dashes)
        handles.append(line([], [], color=_INK, linestyle=dashes, label=f"{100 * level:g}%"))
    ax.add_artist(ax.legend(handles=handles, loc="upper right"))


def _grid(view: View, resolution: int) -> tuple[Tensor, Tensor]:
    """The corners and the centres of cells that fill the unit square, or the unit interval."""
    stretch = math.sqrt(view.aspect)
    counts = [round(resolution * stretch), max(1, round(resolution / stretch))]
    counts = counts if len(view.coordinates) == 2 else [4 * resolution]
    edges = [torch.linspace(0, 1, count + 1, dtype=torch.float64) for count in counts]
    centres = [(edge[1:] + edge[:-1]) / 2 for edge in edges]
    return (
        torch.stack(torch.meshgrid(edges, indexing="ij"), -1),
        torch.stack(torch.meshgrid(centres, indexing="ij"), -1),
    )


def _subdivided(triangles: Tensor, most: int) -> Tensor:
    """(n, 3, 3) triangles, each cut in four for as long as that leaves at most `most`."""
    while 4 * len(triangles) <= most:
        middles = (triangles + triangles.roll(1, 1)) / 2
        tips = torch.stack([triangles, middles.roll(-1, 1), middles], 2)
        triangles = torch.cat([tips.flatten(0, 1), middles])
    return triangles
