"""Rotations and poses as rigid bodies, and how one element looks from another."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .base import Manifold
from .euclidean import Euclidean, Flat
from .product import Product
from .so3 import SO3


def pose_factors(element: Manifold) -> tuple[int, int] | None:
    """The places of the rotation and the position, in a product that has one of each."""
    factors = list(enumerate(element.factors)) if isinstance(element, Product) else []
    rotations = [i for i, factor in factors if isinstance(factor, SO3)]
    positions = [i for i, factor in factors if isinstance(factor, Euclidean) and factor.dim == 3]
    return (rotations[0], positions[0]) if len(rotations) == len(positions) == 1 else None


def is_body(element: Manifold) -> bool:
    """Whether its points are rotations or poses, and nothing more."""
    return isinstance(element, SO3) or element.dim == 6 and pose_factors(element) is not None


def rotation_and_position(element: Manifold, x: Tensor) -> tuple[Tensor, Tensor]:
    """Those of bodies, (..., 3, 3) and (..., 3). A bare rotation is at the origin."""
    if (places := pose_factors(element)) is None:
        return x, torch.zeros_like(x[..., 0])
    assert isinstance(element, Product)
    parts = element._split(x)
    return parts[places[0]], parts[places[1]]


def _changed(
    element: Manifold, x: Tensor, change: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
) -> Tensor:
    changed = change(*rotation_and_position(element, x))
    if (places := pose_factors(element)) is None:
        return changed[0]
    assert isinstance(element, Product)
    parts = list(element._split(x))
    parts[places[0]], parts[places[1]] = changed
    return element._join(parts)


def _times(rotation: Tensor, vectors: Tensor) -> Tensor:
    return (rotation * vectors[..., None, :]).sum(-1)


def turned(element: Manifold, x: Tensor, rotation: Tensor) -> Tensor:
    """Bodies, or their tangents, turned about the origin."""
    return _changed(element, x, lambda r, p: (rotation @ r, _times(rotation, p)))


def shifted(element: Manifold, x: Tensor, shift: Tensor) -> Tensor:
    """Bodies, or their tangents, with (..., 3) added to the positions."""
    return _changed(element, x, lambda r, p: (r, p + shift))


def in_frame(element: Manifold, x: Tensor, y: Tensor) -> Tensor:
    """x⁻¹·y: the body y in the frame of the body x."""
    rotation, position = rotation_and_position(element, x)
    return turned(element, shifted(element, y, -position), rotation.mT)


def from_frame(element: Manifold, x: Tensor, y: Tensor) -> Tensor:
    """x·y, the inverse of `in_frame`."""
    rotation, position = rotation_and_position(element, x)
    return shifted(element, turned(element, y, rotation), position)


def seen_from(element: Manifold, x: Tensor, y: Tensor) -> Tensor:
    """Smooth (..., F) features of y relative to x. Rigid motion leaves those of bodies alone."""
    if is_body(element):
        return element.features(in_frame(element, x, y))
    if isinstance(element, Flat):
        return element.features(y - x)
    return element.features(y) - element.features(x)


def along_body_axes(element: Manifold, x: Tensor, coordinates: Tensor, undo: bool) -> Tensor:
    """The (..., dim) coordinates of a tangent at a pose, with the position's along its own axes."""
    places, rotation = pose_factors(element), rotation_and_position(element, x)[0]
    assert places is not None and isinstance(element, Product)
    blocks = list(element._blocks(coordinates))
    blocks[places[1]] = _times(rotation if undo else rotation.mT, blocks[places[1]])
    return torch.cat(blocks, -1)


def unit_of_position(element: Manifold) -> float:
    """The distance between two poses whose positions differ by 1."""
    places = pose_factors(element)
    assert places is not None and isinstance(element, Product)
    return math.sqrt(element.weights[places[1]])
