"""Hyperbolic space as a sheet in Minkowski space."""

from typing import Any

import torch
from torch import Tensor

from ._hyperbolic import Hyperbolic, angle_and_sinh, geodesic_weights
from ._vectors import dot, length, smooth_sqrt
from .poincare import PoincareBall


class Hyperboloid(Hyperbolic):
    """Hyperbolic space of curvature −k as the sheet x₀² − |x₁..|² = 1/k, x₀ > 0.

    Points have shape (..., d + 1), time first. The spatial coordinates define a point or a
    tangent, and the time coordinate is derived from them. On tangents the metric is Minkowski's.
    """

    def __init__(self, dim: int, curvature: float = -1.0):
        super().__init__(dim, 1, curvature)

    def exp(self, x: Tensor, v: Tensor) -> Tensor:
        (a, time), w = self._parts(x), v[..., 1:].double()
        coordinates = self._in_frame(a, time, w)
        angle = smooth_sqrt(self._k * dot(coordinates, coordinates))
        return self._lift(torch.addcmul(angle.cosh() * a, angle.sinh() / angle, w)).to(x.dtype)

    def log(self, x: Tensor, y: Tensor) -> Tensor:
        (a, a_time), (b, b_time) = self._parts(x), self._parts(y)
        squared = self._half_sinh(a, a_time, b, b_time).square()
        angle, sinh = angle_and_sinh(squared)
        spatial = torch.addcmul(b - a, squared, a, value=-2) * (angle / sinh)
        return self._tangent(a, a_time, spatial).to(x.dtype)

    def metric(self, x: Tensor, u: Tensor, v: Tensor) -> Tensor:
        a, time = self._parts(x)
        first = self._in_frame(a, time, u[..., 1:])
        second = first if v is u else self._in_frame(a, time, v[..., 1:])
        return dot(first, second)[..., 0].to(u.dtype)

    def project(self, x: Tensor) -> Tensor:
        return self._lift(x[..., 1:].double()).to(x.dtype)

    def to_tangent(self, x: Tensor, v: Tensor) -> Tensor:
        return self._tangent(*self._parts(x), v[..., 1:]).to(v.dtype)

    def distance(self, x: Tensor, y: Tensor) -> Tensor:
        half_sinh = self._half_sinh(*self._parts(x), *self._parts(y))
        return self._distance_from(half_sinh[..., 0]).to(x.dtype)

    def geodesic(self, x: Tensor, y: Tensor, s: Tensor, rate: Tensor) -> tuple[Tensor, Tensor]:
        (a, a_time), (b, b_time) = self._parts(x), self._parts(y)
        squared = self._half_sinh(a, a_time, b, b_time).square()
        from_a, from_b, a_rate, b_rate = geodesic_weights(squared, s, rate)
        point = self._lift(torch.addcmul(from_a * a, from_b, b))
        velocity = torch.addcmul(a_rate * a, b_rate, b)
        return point.to(x.dtype), self._tangent(point[..., 1:], point[..., :1], velocity).to(
            x.dtype
        )

    def retract(self, x: Tensor, v: Tensor) -> Tensor:
        return self.project(x + v)

    def pull_back(self, x: Tensor, v: Tensor, y: Tensor, u: Tensor) -> Tensor:
        return self.to_tangent(x, u)

    def to_coordinates(self, x: Tensor, v: Tensor) -> Tensor:
        return self._in_frame(*self._parts(x), v[..., 1:]).to(v.dtype)

    def from_coordinates(self, x: Tensor, coordinates: Tensor) -> Tensor:
        a, time = self._parts(x)
        rise = dot(a, coordinates) / self._radius
        spatial = torch.addcmul(coordinates, rise / (self._radius + time), a)
        return torch.cat([rise, spatial], -1).to(coordinates.dtype)

    def remedy(self, x: Tensor) -> str:
        if x.shape[-1:] == (self.dim,):
            return (
                "These are likely points of the Poincaré ball: convert them with "
                "`from_poincare`, or use PoincareBall."
            )
        if x.shape[-1:] != self.point_shape:
            return "Hyperboloid(d) holds points with d + 1 coordinates, time first."
        if (length(x) < self._radius).all():
            return (
                f"These are likely points of the Poincaré ball: use PoincareBall({self.dim + 1}), "
                f"or Hyperboloid({self.dim + 1}).from_poincare."
            )
        return (
            f"Points have x₀ = √({1 / self._k:g} + |x₁..|²). Check that the time coordinate comes "
            "first and that the curvature is right, or derive x₀ from the others with `project`."
        )

    def from_poincare(self, points: Any) -> Tensor:
        """Points of the Poincaré ball of the same curvature, (..., d), as (..., d + 1)."""
        return self._from_ball(PoincareBall(self.dim, self.curvature).as_points(points, "points"))

    def to_poincare(self, x: Any) -> Tensor:
        """Points, (..., d + 1), in the Poincaré ball of the same curvature, (..., d)."""
        x = self.as_points(x, "x")
        return PoincareBall(self.dim, self.curvature).project(self._in_ball(x)[0].to(x.dtype))

    def _in_ball(self, x: Tensor) -> tuple[Tensor, Tensor]:
        a, time = self._parts(x)
        shrink = self._radius / (self._radius + time)
        return a * shrink, 2 * shrink

    def _from_ball(self, p: Tensor) -> Tensor:
        wide = p.double()
        return self._lift(2 * wide / (1 - self._k * dot(wide, wide))).to(p.dtype)

    def _time(self, spatial: Tensor) -> Tensor:
        return (dot(spatial, spatial) + 1 / self._k).sqrt()

    def _parts(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The spatial coordinates and the time that they imply, in float64."""
        spatial = x[..., 1:].double()
        return spatial, self._time(spatial)

    def _lift(self, spatial: Tensor) -> Tensor:
        return torch.cat([self._time(spatial), spatial], -1)

    def _tangent(self, a: Tensor, time: Tensor, spatial: Tensor) -> Tensor:
        rise = dot(a, spatial) / time
        return torch.cat([rise, spatial.expand(*rise.shape[:-1], self.dim)], -1)

    def _in_frame(self, a: Tensor, time: Tensor, spatial: Tensor) -> Tensor:
        """Orthonormal coordinates of a tangent. Minkowski's form would cancel twice the digits."""
        return torch.addcmul(spatial, dot(a, spatial) / (time * (self._radius + time)), a, value=-1)

    def _half_sinh(self, a: Tensor, a_time: Tensor, b: Tensor, b_time: Tensor) -> Tensor:
        """sinh(√k · distance / 2), from the chord in the ball, with differences taken first."""
        chord = b - a
        rise = dot(chord, a + b) / (a_time + b_time)
        a_nearer = a_time < b_time
        near = self._radius + torch.where(a_nearer, a_time, b_time)
        far = self._radius + torch.where(a_nearer, b_time, a_time)
        across = torch.addcmul(chord, rise / near, torch.where(a_nearer, a, b), value=-1)
        return length(across) * (near / far * (self._k / 4)).sqrt()
