"""A sampler that needs one to four network calls."""

from typing import Any

import torch
from torch import Tensor

from .._modes import evaluating, exact_arithmetic, with_float64
from ..distributions import base_given, check_count
from ..fields.jumps import JUMPS, MOST_STEPS, element_jump
from ..solvers.field import on_device
from .charted import ChartedBase
from .element_solve import Chunk, ElementSolve
from .model import Model


class FlowMap(Model):
    """What `distill` returns. It has no `log_prob`: its samples only approximate the flow's."""

    _kind = "FlowMap"

    def sample(
        self,
        n: int,
        steps: int = 1,
        *,
        condition: Any = None,
        generator: torch.Generator | None = None,
        length: Any = None,
    ) -> Any:
        """n points, of shape (n, *point_shape), from `steps` network calls each.

        Rows of elements get their lengths as in `Flow.sample`.
        """
        check_count(n, self.manifold, self.dtype)
        if (steps, 0) not in JUMPS:
            raise ValueError(
                f"steps must be 1 to {MOST_STEPS}, but it is {steps}. For more, sample the flow."
            )
        if self._has_elements(length):
            solve = _Jumping(self, 1.0, {"steps": steps}, generator=generator)
            return solve.draw_elements(n, condition, None, False, length)[0]
        chart, home = self.field.chart, self.field.table.device
        device = with_float64(home)
        jump_from = on_device(lambda z, jump, c: self.field(z, jump, self._as_given(c)), home)
        base = self.base.inner if chart and isinstance(self.base, ChartedBase) else self.base
        with evaluating(self), exact_arithmetic(device, False):
            condition = self._solver_condition(condition, (n,))
            points = torch.empty(n, *self.manifold.point_shape, dtype=self.dtype, device=device)
            for rows in self._chunks(n, device):
                count = rows.stop - rows.start
                given = None if condition is None else condition[rows].to(device)
                z = base_given(base, self._as_given(given)).sample(
                    count, generator=generator, dtype=torch.float64, device=device
                )
                for index in range(int(steps)):
                    jump = torch.full((count,), JUMPS.index((steps, index)), device=device)
                    z = jump_from(z, jump, given).double()
                x = z if chart is None else chart.decode(z)
                points[rows] = self.manifold.project(x.to(self.dtype))
        return points.to(home)


class _Jumping(ElementSolve):
    def move(self, z: Tensor, chunk: Chunk, t0: float, t1: float) -> tuple[Tensor, Tensor]:
        steps, field = int(self.accuracy.steps or 1), on_device(self.field, self.flow.device)
        for index in range(steps):
            jump = torch.full((len(z),), JUMPS.index((steps, index)), device=z.device)
            z = element_jump(self.space, field, z, jump, chunk.condition, chunk.mask)
        return z, z.new_zeros(len(z))
