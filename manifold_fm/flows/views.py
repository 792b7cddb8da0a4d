"""A flow in the forms that other torch code expects."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._modes import CPU, exact_arithmetic, with_float64
from ..distributions import check_count
from ..fields.conditions import Observations
from ..fields.multiscale import MultiScaleField
from ..manifolds.shapes import batch_shape
from .mode import densest
from .model import Model
from .solve import Solve, as_taken

# A solve's graph takes megabytes for each row, so gradients are taken for so many at a time.
_GRAPH_ROWS = 128
# A mode that holds a hundredth of the mass is seldom missed by so many draws.
_MODE_DRAWS, _MODE_NUMBERS = 256, 2**22


class Sampler(nn.Module):
    """Equal steps of a flow, with no branch that reads the data."""

    def __init__(self, flow: Model, guidance: float, accuracy: dict[str, Any]):
        super().__init__()
        self.flow, self.solve = flow, Solve(flow, guidance, accuracy)

    def forward(self, noise: Tensor, condition: Tensor | None = None) -> Tensor:
        if condition is None:
            self.flow._checked_condition(None, (), self.solve.guidance)
        if self.solve.field_is_zero:
            return noise.clone()
        z = self.solve.encode(noise.to(with_float64(noise.device)))
        if condition is not None and (reader := self.flow._reader) is not None:
            condition = reader.encode(condition.reshape(-1, *reader.shape))
        rows = [] if condition is None else [as_taken(condition, z)]
        end = self.solve.solver().fixed(z, 0.0, 1.0, *rows)[0]
        return self.solve.decode(end, noise.dtype).to(noise)


class FlowDistribution(torch.distributions.Distribution):
    """What `Flow.distribution` returns."""

    has_rsample = True
    arg_constraints: dict[str, Any] = {}

    def __init__(self, flow: Model, condition: Any, options: dict[str, Any]):
        self.flow, self.accuracy = flow, dict(options)
        self.guidance, batch = self.accuracy.pop("guidance", 1.0), torch.Size()
        if condition is not None:
            given, shape = flow._names.read(condition), flow.condition_shape
            rank = int(given.is_floating_point()) if shape is None else len(shape)
            # One number for each row needs no axis of its own.
            rank -= tuple(shape or ()) == (1,) and given.shape[-1:] != (1,)
            batch = given.shape[: max(0, given.ndim - rank)]
        self.condition = flow._checked_condition(condition, batch, self.guidance)
        super().__init__(batch, torch.Size(flow.manifold.point_shape), validate_args=False)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        with torch.no_grad():
            return self.rsample(sample_shape)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        flow, batch = self.flow, torch.Size((*sample_shape, *self.batch_shape))
        check_count(batch.numel(), flow.manifold, flow.dtype)
        solve, condition = Solve(flow, self.guidance, self.accuracy), self._conditions(batch)
        points = solve.draw_rows(batch.numel(), condition, flow.dtype, torch.is_grad_enabled())[0]
        return points.view(batch + self.event_shape)

    def log_prob(self, value: Any) -> Tensor:
        flow, solve = self.flow, Solve(self.flow, self.guidance, self.accuracy, True)
        x = flow.manifold.as_points(value, "x")
        batch = torch.broadcast_shapes(batch_shape(flow.manifold, x), self.batch_shape)
        x = x.expand(batch + self.event_shape).reshape(-1, *self.event_shape)
        given = self._conditions(batch)
        rows = x, None if given is None else given[:]
        if isinstance(solve.field, MultiScaleField) and solve.field.needs_recipe:
            return _Rescored.apply(solve, *rows, *flow.parameters()).view(batch)
        return solve.carry_rows(*rows, 1.0, 0.0, torch.is_grad_enabled()).view(batch)

    def sample_and_log_prob(
        self, sample_shape: Sequence[int] = (), generator: torch.Generator | None = None
    ) -> tuple[Tensor, Tensor]:
        """Detached points and their log densities, from one solve."""
        flow, batch = self.flow, torch.Size((*sample_shape, *self.batch_shape))
        check_count(batch.numel(), flow.manifold, flow.dtype)
        solve = Solve(flow, self.guidance, self.accuracy, True, generator=generator)
        with torch.no_grad():
            x, logs = solve.draw_rows(batch.numel(), self._conditions(batch), flow.dtype, False)
        return x.view(batch + self.event_shape), logs.view(batch)

    @property
    def mode(self) -> Tensor:
        """The densest point for each condition, of shape (*batch_shape, *point_shape)."""
        flow, count = self.flow, self.batch_shape.numel()
        device = with_float64(flow.device or CPU)
        source = torch.Generator(device).manual_seed(0)
        solve = Solve(flow, self.guidance, self.accuracy, True, generator=source)
        chart = solve.chart or getattr(flow._reader, "chart", None)
        space, modes = flow.manifold if chart is None else chart.space, []
        with exact_arithmetic(device, False):
            given = self._conditions(self.batch_shape)

            def of(laws: Tensor, times: int) -> Observations | None:
                return given and Observations(given.table, laws.cpu().repeat_interleave(times))

            def log_prob(z: Tensor, laws: Tensor) -> Tensor:
                x = z.flatten(0, 1) if chart is None else chart.decode(z.flatten(0, 1))
                rows = of(laws + first, z.shape[1])
                return solve.carry_rows(x, rows, 1.0, 0.0, False).view(z.shape[:2])

            size = max(1, _MODE_NUMBERS // (_MODE_DRAWS * self.event_shape.numel() * space.dim))
            for first in range(0, count, size):
                laws = torch.arange(first, min(count, first + size))
                rows = len(laws) * _MODE_DRAWS, of(laws, _MODE_DRAWS)
                x, logs = (part.to(device) for part in solve.draw_rows(*rows, torch.float64, False))
                z = (x if chart is None else chart.encode(x)).unflatten(0, (len(laws), -1))
                z = densest(space, log_prob, z, logs.view(len(laws), -1))
                modes.append(z if chart is None else chart.decode(z))
            x = torch.cat(modes) if modes else torch.empty(0, *self.event_shape)
            x = flow.manifold.project(x.to(flow.dtype))
            return x.view(self.batch_shape + self.event_shape).to(flow.device)

    def _conditions(self, batch: torch.Size) -> Observations | None:
        """They are encoded at each call, since the weights may have changed."""
        with exact_arithmetic(with_float64(self.flow.device or CPU), torch.is_grad_enabled()):
            count = self.batch_shape.numel()
            given = self.flow._solver_condition(self.condition, (count,), self.guidance, True)
        index = torch.arange(count).view(self.batch_shape).expand(batch).flatten()
        return None if given is None else Observations(given[:], index)


class _Rescored(torch.autograd.Function):
    """Log densities that keep no graph, and are solved again if a gradient is asked for."""

    @staticmethod
    def forward(
        ctx: Any, solve: Solve, x: Tensor, condition: Tensor | None, *weights: Tensor
    ) -> Tensor:
        ctx.solve = solve
        ctx.save_for_backward(x, condition, *weights)
        return solve.carry_rows(x, condition, 1.0, 0.0, False)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Any:
        needed, (x, condition, *weights) = ctx.needs_input_grad[1:], ctx.saved_tensors
        # Either may itself depend on the weights, and that path is the caller's to follow.
        x = x.detach().requires_grad_(needed[0])
        condition = condition if condition is None else condition.detach().requires_grad_(needed[1])
        saved: list[Any] = [x, condition, *weights]
        inputs = [part for part, need in zip(saved, needed, strict=True) if need]
        totals = [torch.zeros_like(part) for part in inputs]
        for rows in torch.arange(len(x)).split(_GRAPH_ROWS):
            with torch.enable_grad():
                given = None if condition is None else condition[rows]
                scores = ctx.solve.carry_rows(x[rows], given, 1.0, 0.0, True)
            parts = torch.autograd.grad(scores, inputs, gradient[rows], materialize_grads=True)
            totals = [total + part for total, part in zip(totals, parts, strict=True)]
        return None, *(totals.pop(0) if need else None for need in needed)
