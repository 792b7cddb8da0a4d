"""Hyperbolic space as the inside of a ball."""

import torch
from torch import Tensor

from ._hyperbolic import Hyperbolic, angle_and_sinh, geodesic_weights
from ._vectors import dot, length, smooth_sqrt
from .base import ROUNDING


class PoincareBall(Hyperbolic):
    """Hyperbolic space of curvature −k as the open ball k|x|² < 1, with points (..., d).

    The metric is (2 / (1 − k|x|²))² ⟨u, v⟩. The dtype alone limits the distance from the origin,
    to about 16/√k in float32 and 36/√k in float64: a move beyond that ends at the last point that
    the dtype holds. `Hyperboloid` is the same space and reaches further.
    """

    def __init__(self, dim: int, curvature: float = -1.0):
        super().__init__(dim, 0, curvature)

    def exp(self, x: Tensor, v: Tensor) -> Tensor:
        p, room = self._in_ball(x)
        scaled = v / room
        half = smooth_sqrt(self._k * dot(scaled, scaled))
        # Möbius addition of p and `step`, arranged so that no denominator cancels.
        step, step_room = scaled * (half.tanh() / half), half.clamp_max(100).cosh() ** -2
        total = p + step
        gain = room / torch.addcmul(self._k * dot(total, total), room, step_room)
        moved = torch.addcmul(p, gain, torch.addcmul(step, self._k * dot(step, step), p))
        return self.project(moved.to(x.dtype))

    def log(self, x: Tensor, y: Tensor) -> Tensor:
        (p, p_room), (q, q_room) = self._in_ball(x), self._in_ball(y)
        chord = q - p
        squared = self._k * dot(chord, chord)
        angle, sinh = angle_and_sinh(squared / (p_room * q_room))
        heading = torch.addcmul(p_room * chord, squared, p, value=-1)
        return (heading * (angle / (sinh * q_room))).to(x.dtype)

    def metric(self, x: Tensor, u: Tensor, v: Tensor) -> Tensor:
        return (dot(u, v) * (2 / self._in_ball(x)[1]).square())[..., 0].to(u.dtype)

    def project(self, x: Tensor) -> Tensor:
        """Points inside stay as they are. Others move to the last point inside on their ray."""
        used = (1 - self._in_ball(x.detach())[1]).clamp_min(0.5)
        shrink = (1 - 2 * torch.finfo(x.dtype).eps) * used.rsqrt()
        return x * torch.where(used < 1, 1, shrink).to(x.dtype)

    def to_tangent(self, x: Tensor, v: Tensor) -> Tensor:
        return torch.broadcast_tensors(x, v)[1]

    def distance(self, x: Tensor, y: Tensor) -> Tensor:
        (p, p_room), (q, q_room) = self._in_ball(x), self._in_ball(y)
        half_sinh = length(q - p) * (self._k / (p_room * q_room)).sqrt()
        return self._distance_from(half_sinh[..., 0].to(x.dtype))

    def geodesic(self, x: Tensor, y: Tensor, s: Tensor, rate: Tensor) -> tuple[Tensor, Tensor]:
        (p, p_room), (q, q_room) = self._in_ball(x), self._in_ball(y)
        chord = q - p
        squared = self._k * dot(chord, chord) / (p_room * q_room)
        a, b, a_rate, b_rate = geodesic_weights(squared, s, rate)
        # The hyperboloid's geodesic, seen from (−1, 0): p + along · chord − inwards · p.
        lift, lift_rate = (1 - a - b) / 2, -(a_rate + b_rate) / 2
        height = a / p_room + b / q_room + lift
        growth = (a_rate / p_room + b_rate / q_room + lift_rate) / height
        along, inwards = b / (q_room * height), lift / height
        along_rate = b_rate / (q_room * height) - growth * along
        inwards_rate = lift_rate / height - growth * inwards
        point = torch.addcmul((1 - inwards) * p, along, chord)
        velocity = torch.addcmul(along_rate * chord, inwards_rate, p, value=-1)
        return point.to(x.dtype), velocity.to(x.dtype)

    def retract(self, x: Tensor, v: Tensor) -> Tensor:
        """A straight move in the hyperboloid's spatial coordinates, which have no boundary."""
        p, room = self._in_ball(x)
        spatial = 2 * p / room + self._to_spatial(p, room, v)
        moved = spatial / (1 + (1 + self._k * dot(spatial, spatial)).sqrt())
        return self.project(moved.to(x.dtype))

    def pull_back(self, x: Tensor, v: Tensor, y: Tensor, u: Tensor) -> Tensor:
        p, room = self._in_ball(x)
        spatial = self._to_spatial(*self._in_ball(y), u)
        radial = 2 * self._k * dot(p, spatial) / (2 - room)
        return (room / 2 * (spatial - radial * p)).to(u.dtype)

    def to_coordinates(self, x: Tensor, v: Tensor) -> Tensor:
        return v * (2 / self._in_ball(x)[1]).to(v.dtype)

    def from_coordinates(self, x: Tensor, coordinates: Tensor) -> Tensor:
        return coordinates * (self._in_ball(x)[1] / 2).to(coordinates.dtype)

    def contains(self, x: Tensor, tolerance: float = ROUNDING) -> Tensor:
        """Whether k|x|² < 1. The boundary is infinitely far away, so no tolerance applies."""
        return self._in_ball(x)[1][..., 0] > 0

    def remedy(self, x: Tensor) -> str:
        if x.shape[-1:] == self.point_shape:
            return (
                f"Points have a norm below {self._radius:g}. If rounding put them on the "
                "boundary, export more digits. If they are points of a hyperboloid, use "
                f"Hyperboloid({max(self.dim - 1, 1)}) or its `to_poincare`."
            )
        if x.shape[-1:] == (self.dim + 1,):
            return (
                f"These are likely points of a hyperboloid: use Hyperboloid({self.dim}), or "
                "convert them with its `to_poincare`."
            )
        return "PoincareBall(d) holds points with d coordinates."

    def _in_ball(self, x: Tensor) -> tuple[Tensor, Tensor]:
        p = x.double()
        return p, torch.rsub(dot(p, p), 1, alpha=self._k)

    def _from_ball(self, p: Tensor) -> Tensor:
        return p

    def _to_spatial(self, p: Tensor, room: Tensor, v: Tensor) -> Tensor:
        """The tangent v at p as a velocity of the hyperboloid's spatial coordinates."""
        return 2 / room * (v + 2 * self._k * dot(p, v) / room * p)
