"""How each space is seen: a table from the type of a manifold to coordinates on the page."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import singledispatch
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..manifolds._hyperbolic import Hyperbolic
from ..manifolds.base import Manifold
from ..manifolds.chain import AnyLength
from ..manifolds.euclidean import Euclidean
from ..manifolds.hyperboloid import Hyperboloid
from ..manifolds.mesh import Mesh
from ..manifolds.power import Power
from ..manifolds.product import Product
from ..manifolds.shapes import flatten
from ..manifolds.simplex import Simplex
from ..manifolds.so3 import SO3
from ..manifolds.spd import SPD
from ..manifolds.sphere import Sphere
from ..manifolds.torus import Torus

_MOST_COORDINATES = 7
_TRIANGLE = torch.tensor([[0, 0], [1, 0], [0.5, math.sqrt(0.75)]], dtype=torch.float64)


class Coordinate(NamedTuple):
    """An axis of a picture. An angle is in radians, and is labelled in degrees.

    One with a `half_turn` wraps at that distance from 0, or from the `centre` of a narrow picture.
    """

    label: str
    half_turn: float | None = None
    is_angle: bool = False
    centre: float | None = None


@dataclass(frozen=True)
class View:
    """`project` takes float64 points to (..., k) values of the k `coordinates`.

    A view that shows the whole space has `invert`, the inverse. `cover` then maps the unit square,
    cut into cells in the ratio `aspect`, onto the picture, unless the picture is unbounded.
    """

    coordinates: list[Coordinate]
    project: Callable[[Tensor], Tensor]
    invert: Callable[[Tensor], Tensor] | None = None
    cover: Callable[[Tensor], Tensor] | None = None
    aspect: float = 1.0
    has_hue: bool = False
    """The last of three coordinates is an angle that is drawn as a colour."""
    projection: str | None = None
    outline: Tensor | None = None
    """A closed curve that replaces the axes."""
    corners: tuple[str, ...] = ()
    """Labels for the first points of the outline."""
    surface: tuple[Tensor, Tensor] | None = None
    """The vertices and faces of a mesh."""
    box: Tensor | None = None
    """The (2, k) lower and upper limits of a picture that shows only a region."""
    stretch: float | None = None
    """How much longer a unit is drawn upwards than across, where that is fixed."""


@singledispatch
def view_of(manifold: Manifold) -> View:
    """The view of a space. By default it shows the first few stored coordinates."""
    count = min(math.prod(manifold.point_shape), _MOST_COORDINATES)
    return View(_numbered("x", count), lambda x: flatten(manifold, x)[..., :count])


def _numbered(symbol: str, count: int, half_turn: float | None = None) -> list[Coordinate]:
    return [Coordinate(f"{symbol}{'₀₁₂₃₄₅₆'[index]}", half_turn) for index in range(count)]


_stored_view = view_of.dispatch(object)


@view_of.register
def _plane(manifold: Euclidean) -> View:
    return replace(_stored_view(manifold), invert=manifold.project if manifold.dim <= 2 else None)


@view_of.register
def _torus(manifold: Torus) -> View:
    angles = _numbered("θ", min(manifold.dim, _MOST_COORDINATES), math.pi)
    if manifold.dim == 2:
        angles = [Coordinate("φ", math.pi), Coordinate("ψ", math.pi)]
    view = replace(_stored_view(manifold), coordinates=angles)
    if manifold.dim > 2:
        return view
    return replace(view, invert=manifold.project, cover=lambda u: math.tau * (u - 0.5))


def _lonlat(x: Tensor) -> Tensor:
    front, east, north = x.unbind(-1)
    return torch.stack([east.atan2(front), north.atan2(front.hypot(east))], -1)


_LONLAT = [Coordinate("longitude", math.pi), Coordinate("latitude", is_angle=True)]


@view_of.register
def _globe(manifold: Sphere) -> View:
    if manifold.dim != 2:
        return _stored_view(manifold)
    return View(
        _LONLAT,
        _lonlat,
        lambda page: manifold.from_latlon(*page.rad2deg().flip(-1).unbind(-1)),
        lambda u: (u - 0.5) * u.new_tensor([math.tau, math.pi]),
        aspect=2,
        projection="mollweide",
    )


@view_of.register
def _orientations(manifold: SO3) -> View:
    """Where a rotation takes the z axis, and how far it first turns about that axis."""

    def project(x: Tensor) -> Tensor:
        twist = torch.atan2(x[..., 1, 0] - x[..., 0, 1], x[..., 0, 0] + x[..., 1, 1])
        return torch.cat([_lonlat(x[..., 2]), twist[..., None]], -1)

    coordinates = [each._replace(label=f"{each.label} of z") for each in _LONLAT]
    coordinates.append(Coordinate("twist about z", math.pi))
    return View(coordinates, project, has_hue=True, projection="mollweide")


@view_of.register
def _disk(manifold: Hyperbolic) -> View:
    radius = (-manifold.curvature) ** -0.5  # type: ignore[has-type]
    count = min(manifold.dim, _MOST_COORDINATES)
    view = View(_numbered("p", count), lambda x: radius * manifold.features(x)[..., :count])
    if manifold.dim != 2:
        return view

    def polar(u: Tensor) -> Tensor:
        return torch.view_as_real(torch.polar(radius * u[..., 1], math.tau * u[..., 0]))

    rim = polar(torch.stack([torch.linspace(0, 1, 361), torch.ones(361)], -1))
    invert = manifold.from_poincare if isinstance(manifold, Hyperboloid) else manifold.project
    return replace(view, invert=invert, cover=polar, aspect=4, outline=rim)


@view_of.register
def _ternary(manifold: Simplex) -> View:
    if manifold.dim != 2:
        return _stored_view(manifold)
    left, right, top = _TRIANGLE

    def invert(page: Tensor) -> Tensor:
        shares = page @ _TRIANGLE[1:].inverse()
        return torch.cat([1 - shares.sum(-1, keepdim=True), shares], -1)

    return View(
        [Coordinate("x₁ + x₂/2"), Coordinate("x₂·√3/2")],
        lambda x: x @ _TRIANGLE,
        invert,
        lambda u: left.lerp(right, u[..., :1]).lerp(top, u[..., 1:]),
        outline=_TRIANGLE[[0, 1, 2, 0]],
        corners=("x₀", "x₁", "x₂"),
    )


@view_of.register
def _ellipsoids(manifold: SPD) -> View:
    """The size and the anisotropy of each matrix, and in the plane its major axis too."""
    is_planar = manifold.point_shape == (2, 2)

    def project(x: Tensor) -> Tensor:
        logs = torch.linalg.eigvalsh(x).log()
        columns = [logs.mean(-1), (logs - logs.mean(-1, keepdim=True)).square().mean(-1).sqrt()]
        if is_planar:
            columns.append(torch.atan2(2 * x[..., 0, 1], x[..., 0, 0] - x[..., 1, 1]) / 2)
        return torch.stack(columns, -1)

    coordinates = [
        Coordinate("mean of log eigenvalues"),
        Coordinate("s.d. of log eigenvalues"),
        Coordinate("major axis", math.pi / 2),
    ]
    return View(coordinates[: 2 + is_planar], project, has_hue=is_planar)


@view_of.register
def _surface(manifold: Mesh) -> View:
    vertices, faces = manifold.vertices.cpu().double(), manifold.faces.cpu()
    spreads, axes = torch.linalg.eigh(vertices.mT.cov())
    if spreads[0] > 1e-10 * spreads[2]:
        return replace(_stored_view(manifold), projection="3d", surface=(vertices, faces))
    # A flat mesh is drawn in its own plane, along the two axes that lie nearest to it.
    nearest = axes[:, 0].abs().argsort()[:2].sort().values
    frame, triangle = torch.linalg.qr(axes[:, 1:] @ axes[nearest, 1:].mT)
    frame = frame * triangle.diagonal().sign()
    coordinates = [_numbered("x", 3)[index] for index in nearest.tolist()]
    return View(coordinates, lambda x: x @ frame, surface=(vertices, faces))


@view_of.register
def _copies(manifold: Power) -> View:
    if isinstance(manifold, AnyLength):
        raise ValueError(f"This picture needs points of one shape, and not {manifold!r}.")
    """All copies in one picture: `project` keeps their axis."""
    return replace(view_of(manifold.factors[0]), invert=None)


@view_of.register
def _factors(manifold: Product) -> View:
    """The factors' coordinates side by side, with the first copy standing for a `Power`."""
    views = [view_of(factor) for factor in manifold.factors]

    def project(x: Tensor) -> Tensor:
        pages = [view.project(part) for view, part in zip(views, manifold.split(x), strict=True)]
        first: list[Any] = [(..., *(0,) * (page.ndim - x.ndim), slice(None)) for page in pages]
        columns = [page[index] for page, index in zip(pages, first, strict=True)]
        return torch.cat(columns, -1)[..., :_MOST_COORDINATES]

    coordinates = [
        coordinate._replace(label=f"{index}: {coordinate.label}")
        for index, view in enumerate(views)
        for coordinate in view.coordinates
    ]
    return View(coordinates[:_MOST_COORDINATES], project)
