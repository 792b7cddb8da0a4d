"""Pictures of points and of their trajectories."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._inputs import import_extra
from ..manifolds.base import Manifold
from ..manifolds.chain import sized
from ..manifolds.shapes import batch_shape
from .canvas import Canvas, mark_degrees, view_on
from .regions import narrowed, on_page, region_points


def samples(
    manifold: Manifold, points: Any, ax: Any = None, *, region: Any = "auto", **scatter_kwargs: Any
) -> Any:
    """Scatter (..., *point_shape) points, and return the axes.

    A space with more than two coordinates gets a corner plot, with a panel for each pair and a
    histogram for each coordinate, and the figure is returned. Pass a result back as `ax` to draw
    over it. A new picture shows the `region` round some points, or the "whole" space. Under "auto"
    it closes in on these points if they take up little of the space. Other keywords go to
    matplotlib's `scatter`.
    """
    points = manifold.as_points(points, "points")
    manifold = sized(manifold, points)
    points = points.reshape(-1, *manifold.point_shape)
    (view, is_blank), frame = view_on(manifold, ax), region_points(manifold, region)
    if is_blank and (frame is not None or region == "auto"):
        view = narrowed(view, points if frame is None else frame, always=frame is not None)
    canvas = Canvas(manifold, view, ax)
    scatter(canvas, on_page(view, points), **scatter_kwargs)
    if frame is not None:
        canvas.keep_to_box()
    return canvas.result


def trajectories(manifold: Manifold, trajectory: Any, ax: Any = None) -> Any:
    """Draw (times, n, *point_shape) paths, each ending in a dot. Returns what `samples` does.

    A line breaks where it crosses a seam of the picture. One coordinate is drawn against time.
    """
    points = manifold.as_points(trajectory, "trajectory")
    if len(batch_shape(manifold, points)) == 0 or len(points) < 2:
        raise ValueError(
            f"trajectory has shape {tuple(points.shape)}. Pass two times or more on the first "
            "axis, as integrate(..., trajectory=True) returns them."
        )
    canvas = Canvas(manifold, view_on(manifold, ax)[0], ax)
    canvas.draw_surface()
    page = canvas.view.project(points.detach().cpu().double())
    page = page.unsqueeze(1).flatten(1, -2)
    half_turns = page.new_tensor([each.half_turn or math.inf for each in canvas.view.coordinates])
    breaks = page.diff(dim=0).abs() > half_turns
    times = torch.linspace(0, 1, len(page))[:, None, None].expand(*page.shape[:2], 1)
    for axes, shown in canvas.panels:
        path = page[..., shown]
        if len(shown) == 1:
            path = torch.cat([path, times], -1)
            axes.set_ylabel("time")
        (line,) = axes.plot(*_polyline(path, breaks[..., shown].any(-1)), linewidth=0.9, alpha=0.7)
        axes.scatter(*path[-1].numpy().T, s=8, color=line.get_color(), linewidths=0, zorder=3)
    return canvas.result


def scatter(canvas: Canvas, page: Tensor, **options: Any) -> Any:
    """Scatter (n, k) coordinates in every panel, and return the last panel's artist."""
    view, columns = canvas.view, page.numpy().T
    canvas.draw_surface()
    options = import_extra("matplotlib.cbook", "plot").normalize_kwargs(
        options, import_extra("matplotlib.collections", "plot").PathCollection
    )
    size = min(16, max(1, 8000 / max(1, len(page)) / len(canvas.panels) ** 0.5))
    style: dict[str, Any] = {"s": size} | ({} if "marker" in options else {"linewidth": 0})
    hue = view.coordinates[-1]
    half_turn = hue.half_turn
    uses_hue = view.has_hue and not options.keys() & {"c", "color", "facecolor"}
    if uses_hue and half_turn:
        style |= {"c": columns[-1], "cmap": "hsv", "vmin": -half_turn, "vmax": half_turn}
        if view.box is not None and len(page) > 1 and np.ptp(columns[-1]) < half_turn / 2:
            style |= {"cmap": "viridis", "vmin": None, "vmax": None}
            hue = hue._replace(centre=float(columns[-1].mean()))
    for ax, shown in canvas.panels:
        if len(shown) > 1:
            artist = ax.scatter(*columns[shown], **style | options)
            continue
        artist = ax.scatter(columns[0], 0 * columns[0], **{"marker": "|"} | options)
        _histogram(ax, columns[0], artist, alpha=0.4)
    for ax, values in zip(canvas.marginals, columns, strict=False):
        _histogram(ax, values, artist, histtype="step")
    if uses_hue and half_turn:
        mark_degrees(canvas.colour_bar(artist, hue.label).ax.yaxis, hue)
    return artist


def _histogram(ax: Any, values: np.ndarray, dots: Any, **style: Any) -> None:
    """The density of one coordinate, in the colour of its dots if they have only one."""
    if len(values):
        colours = dots.get_facecolor() if dots.get_array() is None else []
        colour = colours[0] if len(colours) == 1 and colours[0][:3].min() < 1 else "0.3"
        ax.hist(values, min(80, 2 + math.isqrt(len(values))), density=True, color=colour, **style)


def _polyline(path: Tensor, breaks: Tensor) -> Any:
    """(times, n, k) paths as k rows of one line, which NaN interrupts at breaks and at ends."""
    gap_follows = torch.cat([breaks, torch.ones_like(breaks[:1])]).mT
    vertices = torch.stack([path, torch.full_like(path, math.nan)], -2).transpose(0, 1)
    return vertices[torch.stack([torch.ones_like(gap_follows), gap_follows], -1)].numpy().T
