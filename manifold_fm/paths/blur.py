"""A path that reaches blurred data first, and then takes the blur away."""

import math
from typing import Any

import torch
from torch import Tensor

from .._random import options
from ..manifolds.base import Manifold
from ..manifolds.shapes import batch_shape, flatten, per_point, per_row
from ..schedules import NoiseSchedule, TwoStage
from .base import Kernels, Path, PathSample
from .premetric import default_path

# The step of the difference that gives a velocity, as a share of the noise level.
_STEP = 1e-4
# Across a crease, a velocity of more noise levels than this is a jump to another face.
_JUMP = 6.0


class BlurPath(Path):
    """With y(σ) = exp(x1, σ·ε) and σ(t) = `scale`·e^−λ(t): from x0 to y, and then along y(σ(t)).

    The first stage is the space's default path, and ends at the `schedule`'s `switch_time`. The
    second is the variance-exploding path of Song et al. (2021, arXiv 2011.13456), and ends at the
    noise level `scale`·e^−last. Geodesics from a uniform base alone would blur each row with a
    sharp-edged disc. Normal blur gives a smoother field, and targets with far less noise.

    `scale` is about the distance from base to data along one axis. ε is drawn anew in each call.
    """

    def __init__(
        self, manifold: Manifold, schedule: NoiseSchedule | None = None, scale: float = 1.0
    ):
        if not 0 < scale < math.inf or not isinstance(schedule, NoiseSchedule | None):
            raise ValueError(
                "BlurPath takes a positive scale, and a schedule such as TwoStage(1.4, 7)."
            )
        self.manifold, self.schedule, self.scale = manifold, schedule or TwoStage(1.4, 7.0), scale
        self.first_stage = default_path(manifold, self.schedule)
        self.times_per_pair = self.first_stage.times_per_pair if self.schedule.switch_time else 1

    def __repr__(self) -> str:
        return f"BlurPath({self.manifold!r}, {self.schedule!r}, scale={self.scale:.3g})"

    @property
    def last_noise(self) -> float:
        """The noise level at t = 1."""
        return self.scale * math.exp(-self.schedule.last)

    def sample(self, x0: Tensor, x1: Tensor, t: Tensor | float, *, mask: Any = None) -> PathSample:
        if mask is not None or self._goes_by_element(t, x0, x1):
            return self._sample_elements(x0, x1, t, mask)
        space, shape = self.manifold, self.manifold.point_shape
        times = per_point(space, per_row(space, t, x0 if x0.ndim >= x1.ndim else x1))
        x0, x1, times = torch.broadcast_tensors(x0, x1, times)
        times = flatten(space, times)[..., 0].flatten()
        x, u, valid = self.sample_rows(x0.reshape(-1, *shape), x1.reshape(-1, *shape), times)
        valid = None if valid is None else valid.view(batch_shape(space, x0))
        return PathSample(x.view(x0.shape), u.view(x0.shape), valid)

    def velocity(self, x: Tensor, x1: Tensor, t: Tensor | float, *, mask: Any = None) -> Tensor:
        """u_t(x | x1) = dλ/dt · log_x x1. In the first stage, x1 stands for the blurred point."""
        if mask is not None or self._goes_by_element(t, x, x1):
            return self._element_velocity(x, x1, t, mask)
        space, switch = self.manifold, self.schedule.switch_time
        t = per_row(space, t, x if x.ndim >= x1.ndim else x1)
        late = per_point(space, self.schedule.log_snr(t)[1]) * space.offset(x, x1)
        early = self.first_stage.velocity(x, x1, t.masked_fill(t >= switch, 0))
        return torch.where(per_point(space, t < switch), early, late)

    def sample_rows(self, x0: Tensor, x1: Tensor | Kernels, t: Tensor) -> PathSample:
        """A kernel takes the blur into its own variance, so that rows of a wide one hardly move.

        That keeps the marginal field, and spares such rows a target of pure noise. A kernel of
        bandwidth 0 is not blurred.
        """
        space, switch = self.manifold, self.schedule.switch_time
        if isinstance(x1, Tensor):
            zeros = x0.new_zeros(len(x0), 1)
            x1 = Kernels(space, x1.double(), zeros, zeros + self.last_noise)
        times = t[:, None] if t.ndim == 1 else t
        early = times < switch
        x, u = (x0.new_empty(*times.shape, *space.point_shape) for _ in range(2))
        late = (~early).nonzero().unbind(1)
        x[late], u[late] = (part.to(x) for part in self._blurred(x1, late[0], times[late]))
        rows, valid = early.any(1).nonzero()[:, 0], None
        if len(rows):
            ends = self._blurred(x1, rows, t.new_full(rows.shape, switch))[0]
            first = self.first_stage.sample_rows(x0[rows], ends, times[rows] * early[rows])
            x[early], u[early] = first.x_t[early[rows]], first.u_t[early[rows]]
            if first.valid is not None:
                valid = (~early).index_put((rows,), first.valid | ~early[rows]).view(t.shape)
        shape = (*t.shape, *space.point_shape)
        return PathSample(x.view(shape), u.view(shape), valid)

    def _on(self, element: Manifold) -> Path:
        return BlurPath(element, self.schedule, self.scale)

    def _blurred(self, kernels: Kernels, rows: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
        """Points at shift + √(bandwidth² − last noise² + σ²)·ε, and their velocities."""
        space, kernels = self.manifold, kernels.map(lambda part: part.index_select(0, rows))
        log_snr, rate = self.schedule.log_snr(t.double())
        level, own = self.scale * torch.exp(-log_snr), kernels.bandwidths
        variance = level.square().to(own)[:, None] * (own > 0)
        spread = ((own.square() - self.last_noise**2).clamp_min(0) + variance).sqrt()
        noise = torch.randn(len(rows), space.dim, **options(own))
        v = kernels.tangent(kernels.shifts + spread * noise)
        shrinking = kernels.tangent(variance / spread.masked_fill(own == 0, 1) * noise)
        x = space.exp(kernels.centres, v)
        u = space.offset(x, space.exp(kernels.centres, v - _STEP * shrinking)) / _STEP
        if not space.is_smooth:
            rate = rate * (space.norm(x, u) <= _JUMP * level)
        return x, u * per_point(space, rate)
