"""Arithmetic that the spaces whose points are vectors have in common."""

from numbers import Integral

import torch
from torch import Tensor

from .base import Manifold


def dot(u: Tensor, v: Tensor) -> Tensor:
    """⟨u, v⟩ over the last axis, of shape (..., 1)."""
    return (u * v).sum(-1, keepdim=True)


def length(v: Tensor) -> Tensor:
    """|v| over the last axis, of shape (..., 1), with gradient 0 at v = 0."""
    return torch.linalg.vector_norm(v, dim=-1, keepdim=True)


def smooth_sqrt(squared: Tensor) -> Tensor:
    """r = √squared, for use in even functions of r such as cos r and sin r / r.

    The shift changes those by less than their rounding, and gives them derivatives at 0.
    """
    return (squared + torch.finfo(squared.dtype).eps / 64).sqrt()


def chords(x: Tensor, y: Tensor) -> Tensor:
    """The (n, m) Euclidean distances, from differences, so that close pairs keep their digits."""
    return torch.cdist(x, y, compute_mode="donot_use_mm_for_euclid_dist")


class VectorManifold(Manifold):
    """A space with points of shape (..., dim + extra) and `from_coordinates` in closed form."""

    def __init__(self, dim: int, extra: int):
        if not isinstance(dim, Integral) or dim < 1:
            raise ValueError(f"dim is {dim!r}. Pass the dimension as a whole number, 1 or more.")
        self.dim, self.point_shape = int(dim), (int(dim) + extra,)

    def tangent_basis(self, x: Tensor) -> Tensor:
        axes = torch.eye(self.dim, dtype=x.dtype, device=x.device)
        return self.from_coordinates(x, axes.reshape(self.dim, *(1,) * (x.ndim - 1), self.dim))
