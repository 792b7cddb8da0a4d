"""The batch axes of points, which have shape (..., *point_shape)."""

import math
from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

__all__ = ["batch_shape", "per_point", "flatten", "per_row"]
_BLOCK_NUMBERS = 2**17


class Shaped(Protocol):
    """Anything with points of one shape, such as a manifold."""

    point_shape: tuple[int, ...]


def batch_shape(space: Shaped, x: Tensor) -> torch.Size:
    """The axes of x before `point_shape`."""
    return x.shape[: x.ndim - len(space.point_shape)]


def per_point(space: Shaped, scalars: Tensor) -> Tensor:
    """One number per point, (...), with axes added so that it multiplies points."""
    return scalars[(..., *(None,) * len(space.point_shape))]


def flatten(space: Shaped, x: Tensor) -> Tensor:
    """(..., *point_shape) as (..., prod(point_shape))."""
    batch = batch_shape(space, x)
    return x.reshape(*batch, math.prod(x.shape[len(batch) :]))


def per_row(space: Shaped, t: Tensor | float, x: Tensor) -> Tensor:
    """A number, or a tensor over x's leading batch axes, shaped to broadcast with the batch."""
    t = t.to(x) if isinstance(t, Tensor) else x.new_tensor(t)
    missing = x.ndim - len(space.point_shape) - t.ndim
    return t[(..., *(None,) * missing)] if missing > 0 else t


def blockwise(space: Shaped, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """function(x), for a function of each point alone, in blocks that fit the CPU's cache."""
    if x.numel() <= _BLOCK_NUMBERS or not x.is_cpu or not batch_shape(space, x):
        return function(x)
    rows = max(1, _BLOCK_NUMBERS * len(x) // x.numel())
    return torch.cat([function(block) for block in x.split(rows)])
