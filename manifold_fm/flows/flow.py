"""A field and a base, as a distribution that can be sampled and scored."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from ..distributions import Base, Standard
from ..manifolds.base import Manifold
from ..manifolds.charts import Chart
from ..solvers.integrate import Field
from .charted import ChartedBase, ChartedField
from .model import Model, copy_of
from .solve import Solve
from .views import FlowDistribution, Sampler


class Flow(Model):
    """The law at t = 1 of dx/dt = field(x, t), started from `base` at t = 0.

    log p(x_1) = log base(x_0) − ∫ div field dt, per unit of Riemannian volume. `field` is any
    callable, and the default base is `Standard(manifold)`.

    Every solve takes the `steps`, `rtol`, `atol` and `method` of `integrate`. On a conditional
    flow, `guidance` w follows v(x, t, None) + w·(v(x, t, c) − v(x, t, None)), and a likelihood
    with the same w is that of the guided samples. A base that depends on the label is guided too.

    After training, `path` and `coupling` are those that it learned with, and `history` holds
    the losses.
    """

    def __init__(self, manifold: Manifold, field: Field, base: Base | None = None):
        super().__init__(manifold, field, Standard(manifold) if base is None else base)

    def sample(
        self,
        n: int,
        *,
        condition: Any = None,
        generator: torch.Generator | None = None,
        guidance: float = 1.0,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        differentiable: bool = False,
        **accuracy: Any,
    ) -> Tensor:
        """n points, of shape (n, *point_shape)."""
        solve = Solve(self, guidance, accuracy, generator=generator)
        return solve.draw(n, condition, dtype, differentiable)[0].to(device)

    def sample_and_log_prob(
        self,
        n: int,
        *,
        condition: Any = None,
        generator: torch.Generator | None = None,
        guidance: float = 1.0,
        probes: int | None = None,
        differentiable: bool = False,
        **accuracy: Any,
    ) -> tuple[Tensor, Tensor]:
        """n points and their log densities, (n, *point_shape) and (n,), from one solve."""
        solve = Solve(self, guidance, accuracy, True, probes, generator)
        return solve.draw(n, condition, None, differentiable)

    def log_prob(
        self,
        x: Any,
        *,
        condition: Any = None,
        guidance: float = 1.0,
        probes: int | None = None,
        generator: torch.Generator | None = None,
        differentiable: bool | None = None,
        **accuracy: Any,
    ) -> Tensor:
        """The log density at (..., *point_shape) points, of shape (...).

        It is exact unless `probes` asks for Hutchinson's unbiased estimate, which costs that many
        derivatives in place of `dim`. It is detached unless x requires a gradient or
        `differentiable` is true.
        """
        solve = Solve(self, guidance, accuracy, True, probes, generator)
        return solve.carry(x, condition, 1.0, 0.0, differentiable)

    def transport(
        self,
        x: Any,
        t0: float = 0.0,
        t1: float = 1.0,
        *,
        condition: Any = None,
        guidance: float = 1.0,
        differentiable: bool | None = None,
        **accuracy: Any,
    ) -> Tensor:
        """Where the flow takes (..., *point_shape) points between t0 and t1."""
        if not (0 <= t0 <= 1 and 0 <= t1 <= 1):
            raise ValueError(f"A flow runs over t in [0, 1], but t0 = {t0} and t1 = {t1}.")
        return Solve(self, guidance, accuracy).carry(x, condition, t0, t1, differentiable)

    def distribution(self, condition: Any = None, **options: Any) -> FlowDistribution:
        """The flow as a torch `Distribution`, with `sample`, `rsample`, `log_prob` and `mode`.

        Its batch shape is that of the conditions, so m of them give samples of shape
        (n, m, *point_shape). As in torch, `rsample` and `log_prob` carry the weights' gradients.
        `options`, such as `guidance` or `rtol`, go to every solve.
        """
        return FlowDistribution(self, condition, options)

    def mode(self, condition: Any = None, **options: Any) -> Tensor:
        """The point of highest density: (*point_shape), or (m, *point_shape) for m conditions.

        It climbs `log_prob` from the best four of 256 fixed draws, so it can miss a spike that
        holds under a hundredth of the mass. `options` are those of `distribution`.
        """
        return self.distribution(condition, **options).mode

    def sampler(self, steps: int = 8, *, method: str = "rk4", guidance: float = 1.0) -> nn.Module:
        """A frozen copy of the flow as a module (noise[, condition]) ↦ points, for `torch.export`.

        `noise`, (n, *point_shape), is drawn from `base`, and moved by `steps` equal steps. It
        checks nothing: pass one condition per row, with a text label as its place in
        `label_names`, and a table as one vector. A mesh and a geomstats space compute in NumPy,
        and cannot be exported.
        """
        frozen = copy_of(self).requires_grad_(False)
        return Sampler(frozen, guidance, {"steps": steps, "method": method}).eval()


def through_chart(chart: Chart | None, space: Manifold, field: Any, base: Base) -> Flow:
    """The flow of a field and base on a chart's `space`, seen on the chart's manifold."""
    if chart is None:
        return Flow(space, field, base)
    return Flow(chart.manifold, ChartedField(chart, field), ChartedBase(chart, base))
