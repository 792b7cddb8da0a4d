"""The conditional path of the geodesic distance, in closed form."""

from collections.abc import Callable, Sequence
from typing import Any, cast

from torch import Tensor

from ..manifolds.base import Manifold
from ..manifolds.power import Power
from ..manifolds.product import Product
from ..manifolds.shapes import per_point, per_row
from ..schedules import as_schedule
from .base import Path, PathSample

Kappa = Callable[[Tensor], Tensor]


class GeodesicPath(Path):
    """x_t = exp_{x1}(κ(t) · log_{x1} x0), and u_t(x | x1) = −(d log κ/dt) · log_x x1.

    The schedule is `Linear()` by default. `sample` never divides by κ, so it is finite at t = 1.
    On a product, or on rows of one, `schedule` may be a list with one for each factor.
    Chen and Lipman, "Flow Matching on General Geometries" (2023, arXiv 2302.03660).
    """

    def __init__(self, manifold: Manifold, schedule: Kappa | Sequence[Kappa] | None = None):
        if not manifold.has_geodesics:
            raise ValueError(
                f"{manifold!r} has no closed-form geodesics. "
                "Use PremetricPath(manifold, manifold.premetric)."
            )
        self.manifold = manifold
        if not isinstance(schedule, Sequence):
            self.schedule: Any = as_schedule(schedule)
            return
        self.schedule, space = tuple(map(as_schedule, schedule)), manifold
        while isinstance(space, Power):
            space = space.manifold
        if not isinstance(space, Product) or len(space.factors) != len(schedule):
            raise ValueError(
                f"{len(schedule)} schedules need a product of as many factors, not {manifold!r}."
            )

    def sample(self, x0: Tensor, x1: Tensor, t: Tensor | float, *, mask: Any = None) -> PathSample:
        if mask is not None or self._goes_by_element(t, x0, x1):
            return self._sample_elements(x0, x1, t, mask)
        t = per_row(self.manifold, t, x0 if x0.ndim >= x1.ndim else x1)
        if isinstance(self.schedule, tuple):
            return PathSample(*self._by_factor(lambda p, *ends: p.sample(*ends, t)[:2], x0, x1))
        return PathSample(*self.manifold.geodesic(x1, x0, *self.schedule.with_rate(t)))

    def velocity(self, x: Tensor, x1: Tensor, t: Tensor | float, *, mask: Any = None) -> Tensor:
        if mask is not None or self._goes_by_element(t, x, x1):
            return self._element_velocity(x, x1, t, mask)
        t = per_row(self.manifold, t, x if x.ndim >= x1.ndim else x1)
        if isinstance(self.schedule, tuple):
            return self._by_factor(lambda p, *ends: [p.velocity(*ends, t)], x, x1)[0]
        kappa, rate = self.schedule.with_rate(t)
        return per_point(self.manifold, -rate / kappa) * self.manifold.log(x, x1)

    def _on(self, element: Manifold) -> Path:
        return GeodesicPath(element, self.schedule)

    def _goes_by_element(self, t: Tensor | float, x: Tensor, y: Tensor) -> bool:
        if isinstance(self.schedule, tuple):
            return isinstance(self.manifold, Power)
        return super()._goes_by_element(t, x, y)

    def _by_factor(
        self, compute: Callable[..., Sequence[Tensor]], x: Tensor, y: Tensor
    ) -> list[Tensor]:
        """The results of compute(a factor's path, its part of x, its part of y), joined."""
        space = cast(Product, self.manifold)
        paths = map(GeodesicPath, space.factors, self.schedule)
        results = map(compute, paths, space._split(x), space._split(y))
        return [space._join(parts) for parts in zip(*results, strict=True)]
