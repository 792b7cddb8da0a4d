"""The examples that a flow is trained on: points of its paths, with their velocities."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Protocol

import torch
from torch import Tensor

from .._modes import with_float64
from .._random import options, permutation
from ..couplings import Coupling
from ..distributions import base_given
from ..flows.charted import dtype_taken
from ..flows.model import Model
from ..flows.solve import as_taken
from ..paths.base import Kernels, Path
from ..solvers.field import on_device
from .loss import squared_errors
from .rows.rows import Rows

_PAIRING_GROUP = 256
_VALIDATION_NUMBERS, _VALIDATION_ROWS = 2**21, 2**15
# One validation row for so many training draws, and for so many more for each number in a point.
_DRAWS_PER_CHECK, _DRAWS_PER_CHECKED_NUMBER = 100, 10


class Batch(Protocol):
    """n rows of training data."""

    @property
    def points(self) -> Tensor | Kernels:
        """Where the paths end: (n, *point_shape) points, or a kernel for each row."""

    @property
    def condition(self) -> Tensor | None:
        """The rows' conditions, if they have any."""

    @property
    def source(self) -> Tensor | None:
        """Where the paths start, if each row comes with that."""


class Data(Protocol):
    """What a flow is trained on."""

    def draw(self, n: int) -> Batch:
        """n random rows."""


@dataclass
class Regression:
    """The `Objective` of a flow: examples from its base, `data`, `path` and `coupling`.

    All but the coupling are in the flow's chart, if it has one. `sources` are rows that stand in
    for the base. With `autocast`, the field runs in bfloat16.
    """

    flow: Model
    data: Data
    path: Path
    coupling: Coupling | None = None
    loss_weight: Callable[[Tensor], Tensor] | None = None
    sources: Rows | None = None
    batch_size: int = _PAIRING_GROUP
    autocast: bool = False

    def __post_init__(self) -> None:
        self.chart, self.space, self.field, self.base = self.flow._unwrapped()
        self.blocks, self.drawn, self.stalled = 4 if self.path.times_per_pair > 1 else 1, 0, 0

    def examples(self, n: int) -> list[Tensor]:
        """x_t, t, u_t, a weight and any condition, with n rows each."""
        weight, times = next(self.field.parameters()), self.path.times_per_pair
        like = torch.empty(0, dtype=weight.dtype, device=with_float64(weight.device))
        count = -(-n // times)
        batch = self.data.draw(count)
        x0, x1, condition = self._starts(batch, count, like), batch.points, batch.condition
        x1 = x1.map(lambda part: part.to(like.device)) if isinstance(x1, Kernels) else x1.to(like)
        if self.coupling is not None and batch.source is None:
            x1 = x1.draw().to(like) if isinstance(x1, Kernels) else x1
            x0 = self._paired(self.coupling, x0, x1, condition)
        t = torch.rand(count, times, **options(like)).squeeze(1)
        sample, t = self.path.sample_rows(x0, x1, t), t.flatten()
        x_t, u_t = (part.reshape(-1, *x0.shape[1:]) for part in sample[:2])
        examples = [x_t, t, u_t, self.loss_weight(t) if self.loss_weight else torch.ones_like(t)]
        condition = None if condition is None else condition.repeat_interleave(times, 0)
        condition = self.flow._checked_condition(condition, (len(t),), coded=True)
        if condition is not None:
            self.flow.condition_shape = tuple(condition.shape[1:])
            examples.append(as_taken(condition, like.to(dtype_taken(self.field, like.dtype))))
        if times == 1 and sample.valid is None:
            return examples
        order = permutation(len(t), like.device)
        if sample.valid is not None:
            order = order[sample.valid.flatten()[order]]
            self.drawn, self.stalled = self.drawn + len(t), self.stalled + len(t) - len(order)
            if not len(order):
                raise RuntimeError("Every path stalled. The premetric needs a nonzero gradient.")
        return [part[order[torch.arange(n, device=like.device) % len(order)]] for part in examples]

    def loss(self, *examples: Tensor) -> Tensor:
        """The weighted mean of the squared errors."""
        (x, t, u, weight, *condition), device = examples, next(self.field.parameters()).device
        field = on_device(self.field, device)
        # An autocast clears its cached weights only when no other is open, and ours stays open.
        torch.clear_autocast_cache()
        with torch.autocast(device.type, torch.bfloat16) if self.autocast else nullcontext():
            return (squared_errors(self.space, field, x, t, u, *condition) * weight).mean()

    def scorer(self, data: Data, draws: float) -> Callable[[], float]:
        """The loss on fixed examples of `data`, at a small share of the cost of so many `draws`."""
        size = math.prod(self.space.point_shape)
        count = self.batch_size + draws / (_DRAWS_PER_CHECK + _DRAWS_PER_CHECKED_NUMBER * size)
        count = max(2, int(min(count, _VALIDATION_NUMBERS // size, _VALIDATION_ROWS)))
        examples = cache(lambda: replace(self, data=data).examples(count))

        def score() -> float:
            batches = zip(*(part.split(self.batch_size) for part in examples()), strict=True)
            return sum(float(self.loss(*batch)) * len(batch[0]) for batch in batches) / count

        return score

    def _starts(self, batch: Batch, n: int, like: Tensor) -> Tensor:
        if batch.source is not None:
            return batch.source.to(like)
        if self.sources is not None:
            return _draw_sources(self.sources, n, batch.condition).to(like)
        base = base_given(self.base, batch.condition)
        return base.sample(n, **options(like))

    def _paired(self, coupling: Coupling, x0: Tensor, x1: Tensor, condition: Any) -> Tensor:
        """x0 reordered. A coupling pairs points of the manifold, whatever the flow's chart."""
        chart, paired = self.chart, []
        starts, ends = (z if chart is None else chart.decode(z.double()) for z in (x0, x1))
        for rows in torch.arange(len(x0)).split(min(_PAIRING_GROUP, self.batch_size)):
            given = None if condition is None else condition[rows].to(x0.device)
            paired.append(coupling.pair(starts[rows], ends[rows], given))
        return torch.cat(paired) if chart is None else chart.encode(torch.cat(paired)).to(x0)


def _draw_sources(sources: Rows, n: int, condition: Tensor | None) -> Tensor:
    """A source point for each row, with the row's label where the sources have labels."""
    if sources.condition is None:
        return sources.draw(n).points
    if condition is None or sources.condition.is_floating_point():
        raise ValueError("source_condition must be integer labels, beside a `condition` of labels.")
    labels, order = sources.condition.flatten().sort(stable=True)
    wanted = condition.flatten().to(labels.device)
    first = torch.searchsorted(labels, wanted)
    count = torch.searchsorted(labels, wanted, right=True) - first
    if not count.all():
        raise ValueError(f"No source row has the label {wanted[count == 0][0].item()}.")
    return sources.points[order[first + torch.randint(2**62, (n,), **options(count)) % count]]
