"""The conditional path of any premetric, by simulation."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._modes import exact_arithmetic
from ..manifolds.base import Manifold, safe_sqrt
from ..manifolds.shapes import batch_shape, flatten, per_point, per_row
from ..schedules import as_schedule
from .base import Path, PathSample
from .geodesic import GeodesicPath

_MAX_STEPS = 4000
_CHUNK = 4096
_PATIENCE, _KICKS = 4, 6
"""After this many attempts that gain nothing, a path is kicked. After so many kicks it stalls."""
_LANDING_STEPS, _LANDING_ERROR = 12, 1e-3


class _Slope(NamedTuple):
    """The premetric at some points: d, ‖∇d‖, and −∇d/‖∇d‖, which is 0 where ∇d is."""

    level: Tensor
    steepness: Tensor
    downhill: Tensor

    def rows(self, index: Tensor) -> "_Slope":
        return _Slope(*(part[index] for part in self))


class PremetricPath(Path):
    """u_t(x | x1) = (d log κ/dt) · d · ∇d/‖∇d‖², whose flow has d(x_t, x1) = κ(t) · d(x0, x1).

    `premetric(x, y)` maps points to their batch shape, and ∇ is its Riemannian gradient in x.
    On a chain or a cloud it is one between elements.
    The schedule is `Linear()` by default. `tolerance` bounds the error of a simulation step, as
    a share of the way left. It is 1e-4 by default, and 3e-2 on a space with creases.
    Chen and Lipman, "Flow Matching on General Geometries" (2023, arXiv 2302.03660).
    """

    times_per_pair = 32

    def __init__(
        self,
        manifold: Manifold,
        premetric: Callable[[Tensor, Tensor], Tensor] | None = None,
        schedule: Callable[[Tensor], Tensor] | None = None,
        *,
        tolerance: float | None = None,
    ):
        if tolerance is None:
            tolerance = 1e-4 if manifold.is_smooth else 3e-2
        if not 0 < tolerance < 1:
            raise ValueError(f"tolerance must lie strictly between 0 and 1, but it is {tolerance}.")
        self.manifold, self.premetric = manifold, premetric or manifold.premetric
        self.schedule, self.tolerance = as_schedule(schedule), tolerance

    @property
    def own_premetric(self) -> Callable[[Tensor, Tensor], Tensor] | None:
        """The premetric, unless it is the manifold's."""
        return None if self.premetric == self.manifold.premetric else self.premetric

    def velocity(self, x: Tensor, x1: Tensor, t: Tensor | float, *, mask: Any = None) -> Tensor:
        """The conditional field u_t(x | x1). It is 0 at x1, and wherever ∇d vanishes."""
        if mask is not None or self._goes_by_element(t, x, x1):
            return self._element_velocity(x, x1, t, mask)
        x, x1 = torch.broadcast_tensors(x, x1)
        kappa, rate = self.schedule.with_rate(per_row(self.manifold, t, x))
        with torch.inference_mode(False), torch.autocast(x.device.type, enabled=False):
            # The copies are ordinary tensors, which autograd may keep.
            level, backward = torch.func.vjp(lambda z: self.premetric(z, x1.clone()), x.clone())[:2]
            (differential,) = backward(torch.ones_like(level))
            slope = self._slope(x, level, differential)
        return self._descent(slope, _ratio(-rate * level, kappa))

    def sample(self, x0: Tensor, x1: Tensor, t: Tensor | float, *, mask: Any = None) -> PathSample:
        """The point x_t, u_t there, and `valid`, False where the path stalled before time t.

        Each pair is simulated once, however many times t it broadcasts with. A stalled path
        stays at the local minimum that caught it, with u_t = 0. The results are detached.
        """
        if mask is not None or self._goes_by_element(t, x0, x1):
            return self._sample_elements(x0, x1, t, mask)
        space = self.manifold
        x0, x1 = torch.broadcast_tensors(x0, x1)
        kappa, rate = self.schedule.with_rate(per_row(space, t, x0))
        pairs = batch_shape(space, x0)
        pair = torch.arange(math.prod(pairs), device=x0.device).reshape(pairs)
        pair, kappa, rate = torch.broadcast_tensors(pair, kappa, rate)
        if not pair.numel():
            empty = x0.new_empty(*pair.shape, *space.point_shape)
            return PathSample(empty, empty.clone(), pair.bool())
        by_pair = pair.flatten().argsort(stable=True).reshape(math.prod(pairs), -1)
        starts, ends = (part.reshape(-1, *space.point_shape) for part in (x0, x1))
        with exact_arithmetic(x0.device, False):
            results = self._simulate(starts, ends, kappa.flatten()[by_pair])
        place = by_pair.flatten().argsort().reshape(pair.shape)
        x_t, per_kappa, valid = (result[place] for result in results)
        return PathSample(x_t, per_point(space, rate.detach()) * per_kappa, valid)

    def _on(self, element: Manifold) -> Path:
        return PremetricPath(element, self.own_premetric, self.schedule, tolerance=self.tolerance)

    def _simulate(self, x0: Tensor, x1: Tensor, kappa: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """x_t, dx_t/dκ and validity, in n·k rows, for n pairs with (n, k) values of κ."""
        space, times = self.manifold, kappa.shape[1]
        slope = self._survey(x0, x1)
        first = slope.level.repeat_interleave(times)
        origin, move, level, valid = self._descend(x0, x1, slope, kappa * slope.level[:, None])
        x1 = x1.repeat_interleave(times, 0)
        x, slope = self._land(space.exp(origin, move), x1, level, valid)
        excess = (slope.level - level).abs()
        blurred = self._unresolved(x, self._descent(slope, excess), 64 * torch.finfo(x.dtype).eps)
        valid &= (excess <= _LANDING_ERROR * level) | (blurred & (slope.steepness > 0))
        velocity = self._descent(slope, -first * valid)

        # So close to x1 that rounding hides the gradient, the rest of the way is straight.
        share = _ratio(kappa.flatten() * first, level)
        rows = (valid & (share < 1)).nonzero()[:, 0]
        if len(rows):
            back = per_point(space, share[rows]) * space.offset(x1[rows], x[rows])
            x[rows] = space.exp(x1[rows], back)
            velocity[rows] = space.to_tangent(x[rows], velocity[rows])
        return x, velocity, valid

    def _descend(
        self, x: Tensor, x1: Tensor, slope: _Slope, wanted: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Follow −∇d past the (n, k) wanted levels, by Heun steps of each row's own length.

        The steps are in arc length, as the speed in time is unbounded near a critical point.
        Returns, in n·k rows, a point and a move from it to about the level, the level, which is
        higher if the path ended early, and whether the path got that far or else to x1.
        """
        space, times = self.manifold, wanted.shape[1]
        eps = torch.finfo(x.dtype).eps
        origin = x[:, None].repeat_interleave(times, 1)
        move, level = torch.zeros_like(origin), wanted.clone()
        pending = wanted < slope.level[:, None]
        valid = slope.level.isfinite()[:, None].repeat(1, times)

        rows = torch.arange(len(x), device=x.device)
        floor, lowest = math.sqrt(eps) * slope.level, slope.level
        length, idle = torch.full_like(lowest, math.inf), torch.zeros_like(rows)
        for attempt in range(_MAX_STEPS + 1):
            direct = space.offset(x, x1)
            arrived = (slope.level <= floor) | self._unresolved(x, direct, 64 * eps)
            stalled = (idle >= _PATIENCE * (_KICKS + 2)) | (attempt == _MAX_STEPS)
            done = arrived | stalled | ~pending[rows].any(1)
            if done.any():
                row, time = (pending[rows] & done[:, None]).nonzero().unbind(1)
                at = rows[row], time
                origin[at], level[at], valid[at] = x[row], slope.level[row], arrived[row]
                if done.all():
                    break
                keep = (~done).nonzero()[:, 0]
                rows, x, x1, direct, floor, lowest, length, idle = (
                    part[keep] for part in (rows, x, x1, direct, floor, lowest, length, idle)
                )
                slope = slope.rows(keep)

            gap = space.norm(x, direct)
            way = torch.minimum(gap, slope.level / slope.steepness)
            length = torch.minimum(length, way * (0.75 if attempt else math.sqrt(self.tolerance)))
            # A path that starts on a summit sets off straight for x1.
            heading = slope.downhill + per_point(space, _ratio(slope.steepness == 0, gap)) * direct
            straight, bend, error = self._heun(x, x1, heading, length)
            error = (error / (self.tolerance * way)).nan_to_num(math.inf)

            # Flat faces leave small pits near each saddle. Ever longer kicks get out of them.
            stuck = (idle % _PATIENCE == 0) & (idle > 0) & (idle <= _PATIENCE * _KICKS)
            if stuck.any():
                # Across a thin plate the gap is far shorter than the way round.
                far = torch.maximum(gap, slope.level)
                size = (self.tolerance * far * 2 * 1.7 ** (idle // _PATIENCE).to(gap))[stuck]
                straight[stuck] = per_point(space, size) * self._any_direction(x[stuck], attempt)
                bend[stuck], error[stuck], length[stuck] = 0, 1, size / 2

            end = space.exp(x, straight + bend)
            after = self._survey(end, x1)
            accepted = (error <= 1) & after.level.isfinite()
            passed = pending[rows] & (wanted[rows] >= after.level[:, None]) & accepted[:, None]
            row, time = passed.nonzero().unbind(1)
            at, drop = (rows[row], time), (slope.level - after.level)[row]
            share = _share_of_step(
                (slope.level[row] - wanted[at]) / drop, (length * slope.steepness)[row] / drop
            )
            origin[at], pending[at] = x[row], False
            share = per_point(space, share)
            move[at] = share * (straight[row] + share * bend[row])

            gained = accepted & (after.level < lowest)
            gained &= space.norm(x, straight + bend) > self.tolerance * way / 2
            idle, lowest = (idle + 1) * ~gained, torch.where(gained, after.level, lowest)
            length = length * (0.8 * error.rsqrt()).clamp(0.2, 4)
            x = torch.where(per_point(space, accepted), end, x)
            slope = _Slope(
                torch.where(accepted, after.level, slope.level),
                torch.where(accepted, after.steepness, slope.steepness),
                torch.where(per_point(space, accepted), after.downhill, slope.downhill),
            )
        return origin.flatten(0, 1), move.flatten(0, 1), level.flatten(), valid.flatten()

    def _heun(
        self, x: Tensor, x1: Tensor, heading: Tensor, length: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The step s ↦ s·straight + s²·bend from x, and a bound on its error."""
        space = self.manifold
        straight = per_point(space, length) * heading
        trial = space.exp(x, straight)
        # A step back along the slope there misses x by twice the bend, and along a geodesic by 0.
        back = space.exp(trial, per_point(space, -length) * self._survey(trial, x1).downhill)
        bend = space.offset(x, back) / -2
        rounding = self._unresolved(x, bend, 4 * torch.finfo(x.dtype).eps)
        return straight, bend, 2 * space.norm(x, bend).masked_fill(rounding, 0)

    def _land(self, x: Tensor, x1: Tensor, level: Tensor, valid: Tensor) -> tuple[Tensor, _Slope]:
        """Move the valid x along ∇d onto `level` by Newton's method, halving steps that fail."""
        space, eps = self.manifold, torch.finfo(x.dtype).eps
        slope = self._survey(x, x1)
        rows = valid.nonzero()[:, 0]
        damping = torch.ones_like(level)
        for _ in range(_LANDING_STEPS):
            excess = slope.level[rows] - level[rows]
            step = self._descent(slope.rows(rows), damping[rows] * excess)
            off = (excess.abs() > eps**0.65 * level[rows]) & ~self._unresolved(x[rows], step, eps)
            rows, excess, step = rows[off], excess[off], step[off]
            if not len(rows):
                break
            moved = space.exp(x[rows], step)
            after = self._survey(moved, x1[rows])
            better = (after.level - level[rows]).abs() < excess.abs()
            damping[rows] = torch.where(better, 1, damping[rows] / 4)
            for whole, part in zip((x, *slope), (moved, *after), strict=True):
                whole[rows[better]] = part[better]
        return x, slope

    def _any_direction(self, x: Tensor, index: int) -> Tensor:
        """Unit tangents that vary with `index`, and use no random state."""
        generator = torch.Generator().manual_seed(index)
        draw = torch.randn(self.manifold.dim, generator=generator, device="cpu").to(x)
        return self.manifold.from_coordinates(x, draw / draw.norm())

    def _survey(self, x: Tensor, x1: Tensor) -> _Slope:
        """The detached slope at x. Plain autograd costs less than `torch.func`."""
        if len(x) > _CHUNK:
            slopes = map(self._survey, x.split(_CHUNK), x1.split(_CHUNK))
            return _Slope(*map(torch.cat, zip(*slopes, strict=True)))
        with torch.inference_mode(False), torch.enable_grad():
            point = x.detach().clone().requires_grad_()
            level = self.premetric(point, x1.detach().clone())
            (differential,) = torch.autograd.grad(level.sum(), point)
        return self._slope(x, level.detach(), differential)

    def _slope(self, x: Tensor, level: Tensor, differential: Tensor) -> _Slope:
        space = self.manifold
        if level.shape != batch_shape(space, x):
            raise ValueError(
                f"The premetric returned shape {tuple(level.shape)} for points of shape "
                f"{tuple(x.shape)}. It must return one number per pair of points."
            )
        basis = space.tangent_basis(x)
        # A root has no derivative at x1, and an arccosine none at the antipode.
        rates = flatten(space, basis * differential.nan_to_num(0, 0, 0)).sum(-1)
        steepness = safe_sqrt(rates.square().sum(0))
        downhill = (per_point(space, _ratio(-rates, steepness)) * basis).sum(0)
        return _Slope(level, steepness, downhill)

    def _descent(self, slope: _Slope, drop: Tensor) -> Tensor:
        """The shortest tangent that lowers d by `drop`, to first order."""
        return per_point(self.manifold, _ratio(drop, slope.steepness)) * slope.downhill

    def _unresolved(self, x: Tensor, v: Tensor, precision: float) -> Tensor:
        """Whether the move v is lost in coordinates of this relative precision."""
        size, change = (flatten(self.manifold, part).abs().amax(-1) for part in (x, v))
        return change <= precision * size


def default_path(manifold: Manifold, schedule: Callable[[Tensor], Tensor] | None = None) -> Path:
    """Geodesics where they have a closed form, and the space's premetric where not."""
    if manifold.has_geodesics:
        return GeodesicPath(manifold, schedule)
    return PremetricPath(manifold, None, schedule)


def _ratio(top: Tensor, bottom: Tensor) -> Tensor:
    """top / bottom, and 0 where bottom is 0."""
    return top / bottom.masked_fill(bottom == 0, math.inf)


def _share_of_step(share_of_drop: Tensor, initial_rate: Tensor) -> Tensor:
    """The s in [0, 1] with r·s + (1 − r)·s² = share_of_drop, for the initial rate r."""
    root = safe_sqrt(initial_rate.square() + 4 * (1 - initial_rate) * share_of_drop)
    return _ratio(2 * share_of_drop, initial_rate + root).clamp(0, 1)
