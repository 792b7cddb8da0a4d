"""A field and a base, as a distribution that can be sampled and scored."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from ..distributions import Base, Standard
from ..manifolds.base import Manifold
from ..manifolds.charts import Chart
from ..solvers.field import Field
from .charted import ChartedBase, ChartedField
from .element_solve import ElementSolve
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

    On a `Chain` or a `Cloud`, rows come as a list of (L_i, *element.point_shape), or as one tensor,
    which may have a `mask`, (..., L). A condition has an entry for each element, or one for each
    row, or is a dict of such parts.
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
        length: Any = None,
        mask: Any = None,
        known: Any = None,
        keep: Any = None,
        particles: int = 64,
        **accuracy: Any,
    ) -> Any:
        """n points, of shape (n, *point_shape).

        Rows of elements get their lengths from `length`, `mask`, `known` or the condition, and are
        a list if that is one. Where `keep`, (L,) or one for each row, is true, they hold the
        `known` elements. A fitted chain draws the others from so many weighted `particles`.
        """
        if not self._has_elements(length, mask, known, keep):
            solve = Solve(self, guidance, accuracy, generator=generator)
            return solve.draw(n, condition, dtype, differentiable)[0].to(device)
        rows = ElementSolve(self, guidance, accuracy, generator=generator).draw_elements(
            n, condition, dtype, differentiable, length, mask, known, keep, particles
        )[0]
        return [row.to(device) for row in rows] if isinstance(rows, list) else rows.to(device)

    def sample_and_log_prob(
        self,
        n: int,
        *,
        condition: Any = None,
        generator: torch.Generator | None = None,
        guidance: float = 1.0,
        probes: int | None = None,
        differentiable: bool = False,
        length: Any = None,
        mask: Any = None,
        **accuracy: Any,
    ) -> tuple[Any, Tensor]:
        """n points and their log densities, (n, *point_shape) and (n,), from one solve."""
        request = self, guidance, accuracy, True, probes, generator
        if self._has_elements(length, mask):
            return ElementSolve(*request).draw_elements(
                n, condition, None, differentiable, length, mask
            )
        return Solve(*request).draw(n, condition, None, differentiable)

    def log_prob(
        self,
        x: Any,
        *,
        condition: Any = None,
        guidance: float = 1.0,
        probes: int | None = None,
        generator: torch.Generator | None = None,
        differentiable: bool | None = None,
        mask: Any = None,
        **accuracy: Any,
    ) -> Tensor:
        """The log density at (..., *point_shape) points, of shape (...).

        It is exact unless `probes` asks for Hutchinson's unbiased estimate, which costs that many
        derivatives in place of `dim`. It is detached unless x requires a gradient or
        `differentiable` is true.
        """
        request = self, guidance, accuracy, True, probes, generator
        if self._has_elements(mask):
            return ElementSolve(*request).carry_elements(
                x, condition, 1.0, 0.0, differentiable, mask
            )
        return Solve(*request).carry(x, condition, 1.0, 0.0, differentiable)

    def transport(
        self,
        x: Any,
        t0: float = 0.0,
        t1: float = 1.0,
        *,
        condition: Any = None,
        guidance: float = 1.0,
        differentiable: bool | None = None,
        mask: Any = None,
        keep: Any = None,
        **accuracy: Any,
    ) -> Any:
        """Where the flow takes (..., *point_shape) points between t0 and t1.

        Elements outside `mask` or inside `keep` stay as they are.
        """
        if not (0 <= t0 <= 1 and 0 <= t1 <= 1):
            raise ValueError(f"A flow runs over t in [0, 1], but t0 = {t0} and t1 = {t1}.")
        if self._has_elements(mask, keep):
            solve = ElementSolve(self, guidance, accuracy)
            return solve.carry_elements(x, condition, t0, t1, differentiable, mask, keep)
        return Solve(self, guidance, accuracy).carry(x, condition, t0, t1, differentiable)

    def distribution(self, condition: Any = None, **options: Any) -> FlowDistribution:
        """The flow as a torch `Distribution`, with `sample`, `rsample`, `log_prob` and `mode`.

        Its batch shape is that of the conditions, so m of them give samples of shape
        (n, m, *point_shape). As in torch, `rsample` and `log_prob` carry the weights' gradients.
        `options`, such as `guidance` or `rtol`, go to every solve.
        """
        self._need_one_shape("distribution")
        return FlowDistribution(self, condition, options)

    def mode(self, condition: Any = None, **options: Any) -> Tensor:
        """The point of highest density: (*point_shape), or (m, *point_shape) for m conditions.

        It climbs `log_prob` from the best four of 256 fixed draws, so it can miss a spike that
        holds under a hundredth of the mass. `options` are those of `distribution`.
        """
        self._need_one_shape("mode")
        return self.distribution(condition, **options).mode

    def sampler(self, steps: int = 8, *, method: str = "rk4", guidance: float = 1.0) -> nn.Module:
        """A frozen copy of the flow as a module (noise[, condition]) ↦ points, for `torch.export`.

        `noise`, (n, *point_shape), is drawn from `base`, and moved by `steps` equal steps. It
        checks nothing: pass one condition per row, with a text label as its place in
        `label_names`, and a table as one vector. A mesh and a geomstats space compute in NumPy,
        and cannot be exported.
        """
        self._need_one_shape("sampler")
        frozen = copy_of(self).requires_grad_(False)
        return Sampler(frozen, guidance, {"steps": steps, "method": method}).eval()

    def _need_one_shape(self, method: str) -> None:
        if self._has_elements():
            raise ValueError(
                f"`{method}` needs points of one shape. On {self.manifold!r}, call `sample` and "
                "`log_prob`, or fit on its `of_length`."
            )


def through_chart(chart: Chart | None, space: Manifold, field: Any, base: Base) -> Flow:
    """The flow of a field and base on a chart's `space`, seen on the chart's manifold."""
    if chart is None:
        return Flow(space, field, base)
    return Flow(chart.manifold, ChartedField(chart, field), ChartedBase(chart, base))
