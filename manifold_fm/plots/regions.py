"""Views that are narrowed to where some points lie."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .._inputs import import_extra
from ..manifolds.base import Manifold
from .views import Coordinate, View

# A picture of a whole space is narrowed if the points take up less than this share of it.
_SMALL_SHARE = 1 / 16
_FEWEST_POINTS, _MARGIN = 10, 0.15
# A map that is longer than this many times its width is not kept true to shape.
_MOST_ELONGATED = 4.0


def on_page(view: View, points: Tensor) -> Tensor:
    """(..., *point_shape) points as (n, k) coordinates."""
    return view.project(points.detach().cpu().double())[None].flatten(0, -2)


def region_points(manifold: Manifold, region: Any) -> Tensor | None:
    """The points of a user's `region`, or None for "auto" and "whole"."""
    if isinstance(region, str):
        if region not in ("auto", "whole"):
            raise ValueError(f"region must be 'auto', 'whole' or some points, not {region!r}.")
        return None
    points = manifold.as_points(region, "region").reshape(-1, *manifold.point_shape)
    if len(points.unique(dim=0)) < 2:
        raise ValueError("region needs two or more different points, such as opposite corners.")
    return points


def narrowed(view: View, points: Tensor, trim: float = 0.0, always: bool = False) -> View:
    """The view of the region that holds the points, but for the share `trim` on each side.

    Unless `always`, a map of a whole space stays as it is if the points are few or widely spread.
    """
    if view.surface is not None or len(points) < (2 if always else _FEWEST_POINTS):
        return view
    whole, count = view, len(view.coordinates) - view.has_hue
    is_globe, page = view.projection == "mollweide", on_page(view, points)
    spans = [_span(page[:, i], each, trim) for i, each in enumerate(view.coordinates[:count])]
    if is_globe and spans[0][1] - spans[0][0] > math.pi and spans[1][0] * spans[1][1] > 0:
        view = _round_pole(view, math.copysign(1, spans[1][0]))
        page = on_page(view, points)
        spans = [_span(page[:, i], view.coordinates[i], trim) for i in range(count)]
    low, high = torch.tensor(spans, dtype=torch.float64).T
    sizes = (high - low).clamp_min(1e-9 * (1 + high.abs()))
    sizes = sizes.clamp_min(sizes.max() / 2) if is_globe else sizes
    box = (low + high) / 2 + torch.stack([-sizes, sizes]) * (0.5 + _MARGIN)

    coordinates, stretch = list(view.coordinates), view.stretch
    for i, each in enumerate(coordinates[:count]):
        if each.half_turn and sizes[i] < each.half_turn:
            coordinates[i] = each._replace(centre=float(box[:, i].mean()))
        elif each.half_turn:
            box[:, i] = box.new_tensor([-each.half_turn, each.half_turn])
    if is_globe and stretch is None:
        box[:, 1] = box[:, 1].clamp(-math.pi / 2, math.pi / 2)
        stretch = 1 / math.cos(box[:, 1].mean())
    if count <= 2 and not _is_worth_it(whole, box, always):
        return whole
    if stretch and abs(math.log(stretch * sizes[1] / sizes[0])) > math.log(_MOST_ELONGATED):
        stretch = None

    def project(x: Tensor) -> Tensor:
        columns = zip(view.project(x).unbind(-1), coordinates, strict=True)
        return torch.stack([_about(values, c.centre, c.half_turn) for values, c in columns], -1)

    plain: dict[str, Any] = {"projection": None, "outline": None, "aspect": 1.0}
    framed = replace(view, coordinates=coordinates, project=project, box=box, stretch=stretch)
    return replace(framed, cover=lambda u: box[0].lerp(box[1], u), **plain)


def _is_worth_it(whole: View, box: Tensor, always: bool) -> bool:
    """Whether a box lies within the picture of a whole space, and is small in it."""
    if whole.outline is not None:
        outline = import_extra("matplotlib.path", "plot").Path(whole.outline.numpy())
        if not outline.contains_points(torch.cartesian_prod(*box.T).numpy()).all():
            return False
        extent = float((whole.outline.amax(0) - whole.outline.amin(0)).prod())
    else:
        shown = whole.coordinates[: box.shape[1]]
        turns = [2 * c.half_turn if c.half_turn else math.pi if c.is_angle else None for c in shown]
        extent = math.prod(turn or math.inf for turn in turns)
    return always or float(box.diff(dim=0).prod()) < _SMALL_SHARE * extent


def _about(values: Tensor, centre: float | None, half_turn: float | None) -> Tensor:
    """Angles within half a turn of the centre."""
    if centre is None or half_turn is None:
        return values
    return values - 2 * half_turn * ((values - centre) / (2 * half_turn)).round()


def _span(values: Tensor, coordinate: Coordinate, trim: float) -> list[float]:
    """The shortest stretch that holds all but the trimmed values. It may cross a seam."""
    ordered, count = values.sort().values, len(values)
    inside = count - 2 * int(trim * count)
    if coordinate.half_turn is not None:
        ordered = torch.cat([ordered, ordered[: inside - 1] + 2 * coordinate.half_turn])
    first = int((ordered[inside - 1 :] - ordered[: len(ordered) - inside + 1]).argmin())
    return ordered[[first, first + inside - 1]].tolist()


def _round_pole(view: View, side: float) -> View:
    """A globe's view from above one pole, with distances from it kept."""

    def project(x: Tensor) -> Tensor:
        page = view.project(x)
        flat = torch.polar(math.pi / 2 - side * page[..., 1], side * page[..., 0])
        return torch.cat([torch.view_as_real(flat), page[..., 2:]], -1)

    def invert(page: Tensor) -> Tensor:
        assert view.invert is not None
        longitude = side * page[..., 1].atan2(page[..., 0])
        latitude = side * (math.pi / 2 - page.norm(dim=-1).clamp_max(math.pi))
        return view.invert(torch.stack([longitude, latitude], -1))

    pole = "north" if side > 0 else "south"
    towards = ("0°", "90° E" if side > 0 else "90° W")
    axes = [Coordinate(f"from the {pole} pole towards {way}", is_angle=True) for way in towards]
    polar = replace(view, coordinates=axes + view.coordinates[2:], project=project, stretch=1.0)
    return replace(polar, invert=view.invert and invert)
