"""All that `fit` trains, as a record."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._modes import CPU, exact_arithmetic, with_float64
from ..couplings import Coupling
from ..distributions import Base
from ..fields.element_field import ElementField
from ..fields.multiscale import MultiScaleField, Network
from ..flows.flow import Flow, through_chart
from ..flows.model import copy_of
from ..manifolds.base import Manifold
from ..manifolds.charts import Chart
from ..paths.base import Path
from ..paths.blur import BlurPath
from ..schedules import NoiseSchedule, Straight
from .chains.rows import Chains
from .loop import Callback
from .regression import Data
from .rows.rows import Rows
from .run import Run
from .trainer import Trainer, regression_for, train


@dataclass(frozen=True)
class ScaleWeight:
    """w(t) = 1 / (dim · (scale · (λ' + floor·λ(1)) · e^−λ)²): equal say for each noise level."""

    schedule: NoiseSchedule
    scale: float
    dim: int
    floor: float

    def __call__(self, t: Tensor) -> Tensor:
        log_snr, rate = self.schedule.log_snr(t)
        size = self.scale * (rate + self.floor * self.schedule.last) * torch.exp(-log_snr)
        return 1 / (self.dim * size**2)


class Origin(NamedTuple):
    """What a recipe was made from. `adopt` tells a flow of the rows' dtype and conditions."""

    chart: Chart | None
    rows: Rows | Chains
    sources: Rows | None
    seed: int
    adopt: Callable[[Flow], Flow]


@dataclass(frozen=True, repr=False)
class Recipe:
    """The parts that `fit` trains. Make one with `make_recipe`, and vary it with `replace`.

    Args:
        chart: The coordinates of all the other parts, or None for the manifold's own.
        base: The law of x0.
        data, validation: `draw(n)` gives smoothed rows as `points`, with their `condition`.
            Rows of elements come padded, with a `mask`.
        path: Under a path with another schedule, the default field and loss weight follow it.
        field: A module on `space`, with untrained weights unless the recipe was made with `init`.
        loss_weight: A function of t that multiplies each term of the loss.
        coupling: Pairs noise with data, as points of the manifold.
        steps, batch_size, patience: The budget.
        optimizer, lr_schedule: The first makes an optimiser for the field. The second is the
            learning rate's factor, given the share of the budget that is spent.
    """

    chart: Chart | None
    base: Base
    data: Data
    validation: Data | None
    path: Path
    field: nn.Module
    loss_weight: Callable[[Tensor], Tensor] | None
    coupling: Coupling | None
    steps: int
    batch_size: int
    patience: int | None
    optimizer: Callable[[nn.Module], Optimizer]
    lr_schedule: Callable[[float], float]
    _origin: Origin

    def __post_init__(self) -> None:
        if self.chart is not self._origin.chart:
            raise ValueError("The data was smoothed in the old chart. Pass chart= to make_recipe.")
        field, weight, schedule = self.field, self.loss_weight, vars(self.path).get("schedule")
        if not isinstance(field, MultiScaleField | ElementField):
            return
        if field.needs_recipe and schedule is not field.schedule:
            field, known = copy.copy(field), isinstance(schedule, NoiseSchedule)
            field.schedule = schedule if schedule and known else Straight(field.schedule.last)
            if isinstance(field, MultiScaleField) and not isinstance(self.path, BlurPath):
                field.normals = field.shares = None
            object.__setattr__(self, "field", field)
        if isinstance(weight, ScaleWeight):
            object.__setattr__(self, "loss_weight", replace(weight, schedule=field.schedule))

    def __repr__(self) -> str:
        parts = (f"    {k}={_summary(part)},\n" for k, part in vars(self).items() if k[0] != "_")
        return f"Recipe(\n{''.join(parts)})"

    @property
    def space(self) -> Manifold:
        """The manifold of the parts: the chart's space, or else the data's."""
        return self.path.manifold

    def replace(self, *, network: Network | None = None, **parts: Any) -> Recipe:
        """The recipe with these parts. A `network` goes inside the default field."""
        if network is not None:
            if not isinstance(self.field, MultiScaleField):
                raise ValueError("Only the default field has a network. Replace the `field`.")
            kept = {id(self.field.network): network, id(self.space): self.space}
            parts["field"] = copy.deepcopy(self.field, kept)
        return replace(self, **parts)

    def flow(self) -> Flow:
        """The flow on the manifold. It shares the weights of `field`, so it follows your loop."""
        flow = through_chart(self.chart, self.space, self.field, self.base)
        flow.path, flow.coupling = self.path, self.coupling
        return self._origin.adopt(flow)

    def loss(self) -> Tensor:
        """The loss of one fresh batch, as `fit` takes it. It uses torch's global generator."""
        parts = self.data, self.path, self.coupling, self.loss_weight, self._origin.sources
        objective = regression_for(self.flow(), *parts, self.batch_size)
        with exact_arithmetic(next(self.field.parameters()).device, False):
            examples = objective.examples(self.batch_size)
        return objective.loss(*examples)

    def train(
        self,
        *,
        max_seconds: float | None = None,
        device: torch.device | str | None = None,
        progress: bool = True,
        callback: Callback | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        checkpoint_seconds: float = 30.0,
        distributed: bool = True,
    ) -> Flow:
        """Train a copy of the field, as `fit(keep="flow")` does with the same arguments."""
        seed, saving = self._origin.seed, (checkpoint, checkpoint_seconds)
        run = Run(self.steps, max_seconds, seed, progress, *saving, distributed)
        with exact_arithmetic(CPU, False):
            flow = copy_of(self.flow()).to(training_device(device, next(self.field.parameters())))
            return train_recipe(self, flow, run, callback, users_code=True)


def train_recipe(
    recipe: Recipe, flow: Flow, run: Run, callback: Callback | None, users_code: bool
) -> Flow:
    """Train `flow`, which is the recipe's or a copy of it, in place."""
    origin, field = recipe._origin, flow._unwrapped()[2]
    parts = recipe.data, recipe.path, recipe.coupling, recipe.loss_weight, origin.sources
    trainer = Trainer(flow, patience=recipe.patience, callback=callback)
    trainer.optimizer, trainer.lr_schedule = lambda _: recipe.optimizer(field), recipe.lr_schedule
    objective = regression_for(flow, *parts, recipe.batch_size)
    train(trainer, objective, recipe.validation, run, origin.rows, users_code)
    flow.history["kept"] = "flow"
    return flow.eval()


def _summary(part: Any) -> str:
    if isinstance(part, nn.Module):
        return f"{type(part).__name__}({sum(p.numel() for p in part.parameters()):,} weights)"
    if isinstance(part, partial):
        return f"{_summary(part.func)}({', '.join(f'{k}={v}' for k, v in part.keywords.items())})"
    return getattr(part, "__name__", repr(part))


def training_device(device: torch.device | str | None, data: Any) -> torch.device:
    """The device asked for, or else the data's. Under `torchrun`, "cuda" is this rank's GPU."""
    data = data[0] if isinstance(data, list | tuple) and data else data
    device = torch.device(device or (data.device if isinstance(data, Tensor) else CPU))
    if device.type != "cuda" or device.index is not None:
        return with_float64(device)
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())))
