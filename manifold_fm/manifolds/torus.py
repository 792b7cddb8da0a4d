"""Angles."""

import math
from typing import Any

import torch
from torch import Tensor

from .._inputs import as_floats, refuse_non_finite
from .base import ROUNDING
from .euclidean import Flat
from .wrapping import unwrap, wrap, wraps_once

# Each angle is wrapped by itself, so that N(0, 2π) becomes the uniform law.
_UNIFORM_WIDTH = 2 * math.sqrt(math.pi)


class Torus(Flat):
    """The flat torus of d angles in radians, with points of shape (..., d) in [−π, π).

    Primitives take any angle and wrap it. `as_points` refuses angles beyond ±2π.
    """

    def __init__(self, dim: int):
        super().__init__(dim)
        self.log_volume = self.dim * math.log(math.tau)

    def _wrap(self, x: Tensor) -> Tensor:
        turns = (x.detach() + math.pi).div_(math.tau).floor_()
        wrapped = torch.sub(x, turns, alpha=math.tau)
        # Rounding can leave an angle just outside. Mend its value and leave its gradient.
        below_pi = math.pi - 2 * torch.finfo(x.dtype).eps
        wrapped.detach().clamp_min_(-math.pi).clamp_max_(below_pi)
        return wrapped

    def log(self, x: Tensor, y: Tensor) -> Tensor:
        # In float32, close points on either side of the seam would lose their digits to 2π.
        step = y.double() - x.double()
        turns = (step.detach() / math.tau).round_()
        return step.sub_(turns, alpha=math.tau).to(x.dtype)

    def project(self, x: Tensor) -> Tensor:
        return torch.where((x >= -math.pi) & (x < math.pi), x, self._wrap(x))

    def before_cut_locus(self, x: Tensor, v: Tensor) -> Tensor:
        return self.to_tangent(x, v).abs().amax(-1) < math.pi

    def random_uniform(
        self,
        n: int,
        *,
        generator: torch.Generator | None = None,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> Tensor:
        turns = torch.rand(n, self.dim, generator=generator, dtype=dtype, device=device)
        return self._wrap(math.tau * (turns - 0.5))

    def features(self, x: Tensor) -> Tensor:
        """The cosines and then the sines, of shape (..., 2d)."""
        return torch.cat([x.cos(), x.sin()], -1)

    def mean(self, points: Tensor) -> Tensor:
        """The circular mean of each angle, moved to the Fréchet mean nearest to it."""
        centre = torch.atan2(points.sin().mean(0), points.cos().mean(0))
        for _ in range(4):
            centre = self.exp(centre, self.log(centre, points).mean(0))
        return centre

    def contains(self, x: Tensor, tolerance: float = ROUNDING) -> Tensor:
        """Whether every angle lies within ±2π, which holds both −π..π and 0..2π."""
        return x.abs().amax(-1) <= math.tau * (1 + tolerance)

    def remedy(self, x: Tensor) -> str:
        if x.shape[-1:] != self.point_shape:
            return super().remedy(x)
        return (
            "Angles are radians within ±2π, and these are likely degrees: convert them with "
            "`from_degrees`. If they are unwrapped radians, wrap them with `project`."
        )

    def from_degrees(self, degrees: Any) -> Tensor:
        """Angles in degrees, (..., d) and in any range, as points."""
        degrees = as_floats(degrees, "degrees")
        refuse_non_finite(degrees, "degrees", min(degrees.ndim, 1))
        # Whole turns come off exactly in degrees, so 350 and −10 give the same point.
        degrees = degrees - 360 * (degrees / 360 + 0.5).floor()
        return self.as_points(degrees.deg2rad(), "degrees")

    def to_degrees(self, x: Any) -> Tensor:
        """Points, (..., d), as degrees from −180 to 180."""
        return self.as_points(x, "x").rad2deg()


def wrapped_angles(lengths: Tensor) -> Tensor:
    """The angles in (−π, π) by which `wrap` turns, for these coordinates."""
    return math.pi * (lengths / _UNIFORM_WIDTH).erf()


wraps_once.register(Torus, lambda torus: True)
wrap.register(Torus, lambda torus, x, lengths: torus.exp(x, wrapped_angles(lengths)))


@unwrap.register
def _(torus: Torus, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    lengths = (torus.log(x, y) / math.pi).clamp(-1 + 1e-15, 1 - 1e-15).erfinv()
    return _UNIFORM_WIDTH * lengths, -lengths.square().sum(-1)
