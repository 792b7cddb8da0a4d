"""One request to a flow: its chunks, chart, condition and solver."""

import math
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor

from .._modes import CPU, evaluating, exact_arithmetic, wants_gradient, with_float64
from ..distributions import Base, base_given, check_count
from ..fields.conditions import Encoded, Observations
from ..fields.element_field import ElementField
from ..fields.multiscale import MultiScaleField
from ..manifolds.base import Manifold
from ..manifolds.shapes import batch_shape
from ..solvers.divergence import rademacher, velocity_and_divergence
from ..solvers.field import Field, evaluate, length_scale_of, on_device
from ..solvers.runge_kutta import LOOSE_TOLERANCE, TOLERANCE, Accuracy, Solver
from .charted import dtype_taken
from .model import Model

PerRow = Tensor | Observations | None


class Solve:
    """One request to a flow, run in chunks so that working memory stays flat."""

    def __init__(
        self,
        flow: Model,
        guidance: float,
        accuracy: dict[str, Any],
        with_density: bool = False,
        probes: int | None = None,
        generator: torch.Generator | None = None,
    ):
        if not math.isfinite(guidance):
            raise ValueError(f"guidance must be finite, but it is {guidance}.")
        known = [option.name for option in fields(Accuracy)]
        if unknown := sorted(accuracy.keys() - known):
            raise TypeError(
                f"{unknown[0]!r} is not an argument of this method. Beside those in its signature, "
                f"it takes {', '.join(known)}."
            )
        self.flow, self.guidance, self.with_density = flow, guidance, with_density
        self.probes, self.generator = probes, generator
        self.chart, self.space, self.field, self.base = flow._unwrapped()
        tolerance = LOOSE_TOLERANCE if with_density or not self.space.is_smooth else TOLERANCE
        self.accuracy = Accuracy(**{"rtol": tolerance, "atol": tolerance, **accuracy})
        self.encodes = flow._reader is not None
        self.call = on_device(self._field, flow.device)
        self.field_is_zero = (
            isinstance(self.field, MultiScaleField | ElementField) and self.field.is_zero
        )

    @property
    def derivatives(self) -> int:
        """How many tangents a row needs at once."""
        return (self.probes or self.space.dim) if self.with_density else 1

    def draw(
        self, n: int, condition: Any, dtype: torch.dtype | None, differentiable: bool
    ) -> tuple[Tensor, Tensor]:
        """n points, and their log densities if those are wanted."""
        check_count(n, self.flow.manifold, dtype or self.flow.dtype)
        with exact_arithmetic(with_float64(self.flow.device or CPU), differentiable):
            condition = self.flow._solver_condition(condition, (n,), self.guidance)
        return self.draw_rows(n, condition, dtype or self.flow.dtype, differentiable)

    def draw_rows(
        self, n: int, condition: PerRow, dtype: torch.dtype, differentiable: bool
    ) -> tuple[Tensor, Tensor]:
        """The same for a checked condition in each row."""
        flow, home = self.flow, self.flow.device or getattr(self.base, "device", None)
        device = home and with_float64(torch.device(home))
        with evaluating(flow), exact_arithmetic(device or CPU, differentiable):
            points = torch.empty(n, *flow.manifold.point_shape, dtype=dtype, device=device)
            log_probs = points.new_empty(n if self.with_density else 0)
            for rows in flow._chunks(n, points.device, self.derivatives):
                base = self._base(condition, rows)
                count, taken = rows.stop - rows.start, dtype_taken(self.field, dtype)
                z = base.sample(count, generator=self.generator, dtype=taken, device=points.device)
                end, integral = self._run(z, condition, rows, 0.0, 1.0)
                points[rows] = self.decode(end, dtype)
                if self.with_density:
                    log_probs[rows] = base.log_prob(z) - integral - self._log_det(end)
        return points.to(home), log_probs.to(home)

    def carry(
        self, x: Any, condition: Any, t0: float, t1: float, differentiable: bool | None
    ) -> Tensor:
        """The log density of x, or else x moved from t0 to t1."""
        manifold, differentiable = self.flow.manifold, wants_gradient(differentiable, x, condition)
        with exact_arithmetic(
            with_float64(x.device) if isinstance(x, Tensor) else CPU, differentiable
        ):
            x = manifold.as_points(x, "x")
            batch = batch_shape(manifold, x)
            condition = self.flow._solver_condition(condition, batch, self.guidance)
            flat = x.reshape(batch.numel(), *manifold.point_shape)
            result = self.carry_rows(flat, condition, t0, t1, differentiable)
            return result.reshape(batch if self.with_density else x.shape)

    def carry_rows(
        self, x: Tensor, condition: PerRow, t0: float, t1: float, differentiable: bool
    ) -> Tensor:
        """The same for checked points and conditions, one in each row."""
        flow, device = self.flow, with_float64(self.flow.device or x.device)
        with evaluating(flow), exact_arithmetic(device, differentiable):
            result = x.new_empty(len(x) if self.with_density else x.shape)
            for rows in flow._chunks(len(x), device, self.derivatives):
                z = self.encode(x[rows].to(device, copy=True))
                end, integral = self._run(z, condition, rows, t0, t1)
                if self.with_density:
                    start = self._base(condition, rows).log_prob(end)
                    result[rows] = (start + integral - self._log_det(z)).to(result)
                else:
                    result[rows] = self.decode(end, x.dtype).to(result)
            return result

    def _base(self, condition: PerRow, rows: slice) -> Base:
        given = None if condition is None else self.flow._as_given(condition[rows])
        return base_given(self.base, given, self.guidance)

    def _field(self, z: Tensor, t: Tensor, *condition: Tensor | None) -> Tensor:
        return self.field(
            z, t, *(c if c is None or not self.encodes else Encoded(c) for c in condition)
        )

    def encode(self, x: Tensor) -> Tensor:
        """Points of the manifold as the field takes them."""
        dtype = dtype_taken(self.field, x.dtype)
        x = self.flow.manifold.project(x.to(dtype if self.chart is None else torch.float64))
        return x if self.chart is None else self.chart.encode(x).to(dtype)

    def decode(self, z: Tensor, dtype: torch.dtype) -> Tensor:
        """The inverse of `encode`."""
        x = z if self.chart is None else self.chart.decode(z.double())
        return self.flow.manifold.project(x.to(dtype))

    def _log_det(self, z: Tensor) -> Tensor | float:
        return 0.0 if self.chart is None else self.chart.log_det(z.double())

    def _run(
        self, z: Tensor, condition: PerRow, rows: slice, t0: float, t1: float
    ) -> tuple[Tensor, Tensor]:
        per_row: list[Tensor] = []
        if self.probes is not None:
            per_row.append(rademacher(self.space, z, self.probes, self.generator))
        if self.field_is_zero and not torch.is_grad_enabled():
            return z, z.new_zeros(len(z))
        if condition is not None:
            per_row.append(as_taken(condition[rows], z).clone())
        return self.solver(rows.start)(z, t0, t1, *per_row)

    def solver(self, first_row: int = 0) -> Solver:
        """The solver for a chunk of rows."""
        scale = length_scale_of(self.field)
        return Solver(self.space, self._dynamics, self.accuracy, scale, True, first_row)

    def _dynamics(self, z: Tensor, t: Tensor, *per_row: Tensor) -> tuple[Tensor, Tensor | None]:
        signs = None if self.probes is None else per_row[0]
        condition: Sequence[Tensor] = per_row if signs is None else per_row[1:]
        return self._motion(self.space, self.call, z, t, signs, condition)

    def _motion(
        self,
        space: Manifold,
        call: Field,
        z: Tensor,
        t: Tensor,
        signs: Tensor | None,
        condition: Sequence[Any],
    ) -> tuple[Tensor, Tensor | None]:
        """The guided velocity, and its divergence if the density is wanted."""

        def field(z: Tensor, t: Tensor) -> Tensor:
            if self.guidance == 0:
                return call(z, t, None)
            v = call(z, t, *condition)
            return v if self.guidance == 1 else torch.lerp(call(z, t, None), v, self.guidance)

        if self.with_density:
            return velocity_and_divergence(space, field, z, t, signs)
        return evaluate(space, field, z, t), None


def as_taken(condition: Tensor, points: Tensor) -> Tensor:
    """The condition on the device of the points, and in their dtype unless it is of integers."""
    dtype = points.dtype if condition.is_floating_point() else condition.dtype
    return condition.to(points.device).to(dtype)
