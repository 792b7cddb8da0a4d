"""Flat space."""

import torch
from torch import Tensor

from .base import Manifold


class Euclidean(Manifold):
    """R^d, with points of shape (..., d)."""

    has_global_log = True
    has_constant_metric = True

    def __init__(self, dim: int):
        self.dim, self.point_shape = dim, (dim,)

    def exp(self, x: Tensor, v: Tensor) -> Tensor:
        return x + v

    def log(self, x: Tensor, y: Tensor) -> Tensor:
        return y - x

    def metric(self, x: Tensor, u: Tensor, v: Tensor) -> Tensor:
        return (u * v).sum(-1)

    def project(self, x: Tensor) -> Tensor:
        return x

    def to_tangent(self, x: Tensor, v: Tensor) -> Tensor:
        return v

    def pull_back(self, x: Tensor, v: Tensor, y: Tensor, u: Tensor) -> Tensor:
        return u

    def log_det_exp(self, x: Tensor, v: Tensor) -> Tensor:
        return torch.zeros_like((x + v)[..., 0])
