"""Changes of coordinates that give data on an unbounded space unit scale."""

from __future__ import annotations

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from .._stored import Stored
from .base import Manifold
from .euclidean import Euclidean

_FULL_COVARIANCE_LIMIT = 1024


class Chart(Stored, nn.Module, ABC):
    """A diffeomorphism between `manifold` and the `space` in which a fitted flow runs.

    Its methods take and return float64.
    """

    manifold: Manifold
    space: Manifold

    @abstractmethod
    def encode(self, x: Tensor) -> Tensor:
        """Points of `manifold` as points of `space`."""

    @abstractmethod
    def decode(self, z: Tensor) -> Tensor:
        """The inverse of `encode`."""

    @abstractmethod
    def log_det(self, z: Tensor) -> Tensor:
        """log |det d decode| at z, between the two Riemannian volumes, of shape (...)."""


class Whitening(Stored, nn.Module):
    """z = ((c − shift) / spread) · rotation / scales, for coordinates c of shape (..., d)."""

    shift: Tensor
    spread: Tensor
    rotation: Tensor | None
    scales: Tensor

    def __init__(self, shift: Tensor, spread: Tensor, rotation: Tensor | None, scales: Tensor):
        super().__init__()
        self.register_buffer("shift", shift, persistent=False)
        self.register_buffer("spread", spread, persistent=False)
        self.register_buffer("rotation", rotation, persistent=False)
        self.register_buffer("scales", scales, persistent=False)

    @classmethod
    def of(cls, coordinates: Tensor) -> Whitening:
        """Whiten (n, d) rows, with variances taken on rows that did not choose the axes.

        Sample eigenvalues are too extreme when n is near d, and held-out ones are not.
        """
        rows, dim = coordinates.shape
        shift, spread = coordinates.mean(0), coordinates.std(0)
        varies = spread > 1e-12 * shift.abs()
        spread = torch.where(varies, spread, 1e-3 * spread[varies].min() if varies.any() else 1.0)
        if dim > _FULL_COVARIANCE_LIMIT:
            return cls(shift, spread, None, torch.ones_like(shift))
        standard = (coordinates - shift) / spread
        scatter = standard.mT @ standard
        variances = torch.zeros_like(shift)
        folds = min(10, rows)
        for fold in range(folds):
            held = standard[fold::folds]
            axes = torch.linalg.eigh(scatter - held.mT @ held).eigenvectors
            variances += (held @ axes).square().sum(0) / rows
        # Neighbouring eigenvalues share their noise, so a rising fit removes most of it.
        from scipy.optimize import isotonic_regression

        variances = variances.new_tensor(isotonic_regression(variances.cpu().numpy()).x)
        rotation = torch.linalg.eigh(scatter).eigenvectors.contiguous()
        # An axis's sign is arbitrary, and must not turn on rounding.
        rotation = rotation * torch.ones_like(shift).copysign(rotation[0])
        return cls(shift, spread, rotation, variances.clamp_min(1e-10).sqrt())

    def encode(self, coordinates: Tensor) -> Tensor:
        """Coordinates, whitened."""
        z = (coordinates - self.shift) / self.spread
        return (z if self.rotation is None else z @ self.rotation.to(z)) / self.scales

    def decode(self, z: Tensor) -> Tensor:
        """The inverse of `encode`."""
        z = z * self.scales
        z = z if self.rotation is None else z @ self.rotation.to(z).mT
        return z * self.spread + self.shift

    def log_det(self) -> Tensor:
        """log |det d decode|, a scalar."""
        return self.spread.log().sum() + self.scales.log().sum()


class NormalChart(Chart):
    """Whitened coordinates of log(centre, x), on a space where `log` is global."""

    centre: Tensor

    def __init__(self, manifold: Manifold, centre: Tensor, whitening: Whitening):
        super().__init__()
        self.manifold, self.space, self.whitening = manifold, Euclidean(manifold.dim), whitening
        self.register_buffer("centre", centre, persistent=False)

    @classmethod
    def around(cls, manifold: Manifold, points: Tensor) -> NormalChart:
        """The chart at the mean of (n, *point_shape) float64 points."""
        centre = manifold.mean(points)
        coordinates = manifold.to_coordinates(centre, manifold.log(centre, points))
        return cls(manifold, centre, Whitening.of(coordinates))

    def encode(self, x: Tensor) -> Tensor:
        centre = self.centre.to(x)
        tangent = self.manifold.log(centre, x)
        return self.whitening.encode(self.manifold.to_coordinates(centre, tangent))

    def decode(self, z: Tensor) -> Tensor:
        return self.manifold.exp(self.centre.to(z), self._tangent(z))

    def log_det(self, z: Tensor) -> Tensor:
        stretch = self.manifold.log_det_exp(self.centre.to(z), self._tangent(z))
        return stretch + self.whitening.log_det()

    def _tangent(self, z: Tensor) -> Tensor:
        return self.manifold.from_coordinates(self.centre.to(z), self.whitening.decode(z))
