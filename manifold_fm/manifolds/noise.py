"""The noise that needs no centre or scale, and the noise that undoes rounding."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ._vectors import dot
from .base import Manifold
from .composite import Composite
from .euclidean import Euclidean
from .shapes import batch_shape, per_point
from .simplex import Simplex


def has_standard(manifold: Manifold) -> bool:
    """Whether every factor is compact or Euclidean."""
    if isinstance(manifold, Composite):
        return all(map(has_standard, manifold.factors))
    return isinstance(manifold, Euclidean) or manifold.log_volume is not None


def random_standard(manifold: Manifold, n: int, **options: Any) -> Tensor:
    """n points: uniform on compact factors, and N(0, I) on Euclidean ones."""
    if isinstance(manifold, Composite):
        return manifold._draw(partial(random_standard, **options), n)
    if isinstance(manifold, Euclidean):
        return torch.randn(n, manifold.dim, **options)
    return manifold.random_uniform(n, **options)


def standard_log_prob(manifold: Manifold, x: Tensor) -> Tensor:
    """The log density of `random_standard`, of shape (...)."""
    if manifold.log_volume is not None:
        return x.new_full(batch_shape(manifold, x), -manifold.log_volume)
    if isinstance(manifold, Composite):
        return manifold._sum(manifold._each(standard_log_prob, x)) - manifold._log_volume_gain
    return -0.5 * (dot(x, x)[..., 0] + manifold.dim * math.log(math.tau))


def nudge(manifold: Manifold, x: Tensor, change: Tensor) -> Tensor:
    """The point whose stored coordinates are about x + change, or x if there is none."""
    if isinstance(manifold, Composite):
        return manifold._join(manifold._each(nudge, x, change))
    moved = (x + change).abs() if isinstance(manifold, Simplex) else x + change
    inside = per_point(manifold, manifold.contains(moved, 1.0))
    return torch.where(inside, manifold.project(moved), x)


def by_factor(
    manifold: Manifold, length: Callable[[Manifold, Tensor], float], points: Tensor
) -> Tensor:
    """For each tangent axis, (dim,), the `length` of its factor's part of the points."""
    if not isinstance(manifold, Composite):
        return points.new_full((manifold.dim,), length(manifold, points))
    copies = manifold._copies  # The first of several speaks for all.
    blocks = manifold._each(lambda f, x: by_factor(f, length, x[:, 0] if copies else x), points)
    return torch.cat(manifold._weighted(blocks, 0.5)).repeat(math.prod(copies))


def some_points(manifold: Manifold) -> Tensor:
    """Two float64 points of the manifold, from no random state."""
    coordinates = torch.rand(2, *manifold.point_shape, generator=torch.Generator().manual_seed(0))
    return manifold.project(coordinates.double())
