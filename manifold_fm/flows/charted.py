"""A field and a base that are defined in a chart, seen from the manifold."""

from itertools import chain
from typing import Any, cast

import torch
from torch import Tensor, nn

from .._modes import with_float64
from ..distributions import Base, Distribution, base_given
from ..manifolds.base import derivative
from ..manifolds.chain import ElementChart
from ..manifolds.charts import Chart
from ..manifolds.masks import centred, filled, times_for
from ..solvers.field import Field, on_device, told


class ChartedField(nn.Module):
    """v(x) = d decode · inner(encode(x)). A flow solves `inner` directly, which is the same."""

    solve_dtype = torch.float64

    def __init__(self, chart: Chart, inner: nn.Module):
        super().__init__()
        self.chart, self.inner = chart, inner

    def forward(self, x: Tensor, t: Tensor | float, *condition: Any, **flags: Tensor) -> Tensor:
        x = filled(x, flags["mask"]) if flags.get("mask") is not None else x
        space, z = self.chart.space, self.chart.encode(x.to(with_float64(x.device)).double())
        t = times_for(space, t, z)
        inner = told(on_device(self.inner, x.device), **flags)
        dtype = dtype_taken(self.inner, z.dtype)
        w = space.constrain(z, inner(z.to(dtype), t.to(dtype), *condition).to(z))
        return derivative(space, lambda u: self.chart.decode(space.exp(z, u)), z, w).to(x)


class ChartedBase(Distribution, nn.Module):
    """The law of decode(z), for z drawn from `inner`."""

    def __init__(self, chart: Chart, inner: Base):
        nn.Module.__init__(self)
        self.manifold, self.chart, self.inner = chart.manifold, chart, inner

    def given(self, condition: Any, guidance: float = 1.0) -> Distribution:
        return ChartedBase(self.chart, base_given(self.inner, condition, guidance))

    def _draw(
        self, n: int, generator: torch.Generator | None, dtype: torch.dtype, device: Any
    ) -> Tensor:
        z = self.inner.sample(n, generator=generator, dtype=torch.float64, device=device)
        return self.manifold.project(self.chart.decode(z).to(dtype))

    def _log_prob(self, x: Tensor) -> Tensor:
        z = self.chart.encode(x.double())
        return (self.inner.log_prob(z) - self.chart.log_det(z)).to(x)

    def _draw_rows(
        self, mask: Tensor, generator: torch.Generator | None, dtype: torch.dtype
    ) -> Tensor:
        if not isinstance(self.chart, ElementChart):
            return super()._draw_rows(mask, generator, dtype)
        z = cast(Any, self.inner).sample(
            len(mask), generator=generator, dtype=torch.float64, mask=mask
        )
        return self.manifold.project(centred(self.manifold, self.chart.decode(z), mask).to(dtype))

    def _log_prob_rows(self, x: Tensor, mask: Tensor) -> Tensor:
        if not isinstance(self.chart, ElementChart):
            return super()._log_prob_rows(x, mask)
        z = self.chart.encode(x.double())
        return (cast(Any, self.inner).log_prob(z, mask=mask) - self.chart.log_det(z, mask)).to(x)


def first_weight(field: Field) -> Tensor | None:
    """The first floating-point parameter or buffer of a field that is a module."""
    tensors = chain(field.parameters(), field.buffers()) if isinstance(field, nn.Module) else ()
    return next((tensor for tensor in tensors if tensor.is_floating_point()), None)


def dtype_taken(field: Field, given: torch.dtype) -> torch.dtype:
    """The dtype in which a field takes its points: its `solve_dtype`, or that of its weights."""
    return getattr(field, "solve_dtype", getattr(first_weight(field), "dtype", given))
