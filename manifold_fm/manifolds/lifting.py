"""Coordinates in which points can be regressed: the stored ones, with each angle on its circle."""

import math
from functools import singledispatch

import torch
from torch import Tensor

from .base import Manifold
from .composite import Composite
from .shapes import flatten
from .torus import Torus


@singledispatch
def lift(manifold: Manifold, x: Tensor) -> Tensor:
    """Points as (..., k) coordinates that have no seam."""
    return flatten(manifold, x)


@singledispatch
def nearest_point(manifold: Manifold, lifted: Tensor) -> Tensor:
    """The point whose `lift` is nearest to these coordinates."""
    return manifold.project(lifted.unflatten(-1, manifold.point_shape))


lift.register(Torus, Torus.features)
lift.register(Composite, lambda manifold, x: manifold._concatenate(manifold._each(lift, x)))


@nearest_point.register
def _(torus: Torus, lifted: Tensor) -> Tensor:
    return torus.project(torch.atan2(lifted[..., torus.dim :], lifted[..., : torus.dim]))


@nearest_point.register
def _(manifold: Composite, lifted: Tensor) -> Tensor:
    sizes = [math.prod(lift(f, torch.zeros(f.point_shape)).shape) for f in manifold.factors]
    blocks = lifted.unflatten(-1, (*manifold._copies, sum(sizes))).split(sizes, -1)
    return manifold._join(list(map(nearest_point, manifold.factors, blocks)))
