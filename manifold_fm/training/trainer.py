"""Conditional flow matching, for any field, path and coupling."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from .._modes import CPU, exact_arithmetic
from ..couplings import Coupling, Independent
from ..distributions import Standard
from ..fields.element_field import ElementField
from ..fields.multiscale import MultiScaleField
from ..fields.network import ResidualNetwork
from ..flows.charted import ChartedField
from ..flows.element_solve import takes_condition
from ..flows.flow import Flow
from ..flows.model import refuse_mismatch
from ..manifolds.chain import AnyLength
from ..paths.base import Path
from ..paths.premetric import default_path
from ..solvers.field import Field, takes
from .chains.regression import ElementRegression
from .chains.rows import Chains
from .loop import Callback, Loop
from .optimizer import default_optimizer, warm_hold_decay
from .regression import Data, Regression
from .rows.inputs import read_inputs
from .rows.loaders import Stream
from .rows.rows import Rows
from .rows.simulator import Simulator
from .run import Run
from .smoothing.data import SmoothedLoader, SmoothedRows

T = TypeVar("T")
_DEFAULT_STEPS = 2000


@dataclass
class Trainer:
    """Trains `flow.field`, in place, on E‖v(x_t, t) − u_t‖²_g with t uniform on [0, 1).

    Args:
        path: By default the one that the flow has learned, or else the linear schedule.
        coupling: Pairs noise with data, in groups of 256.
        learning_rate, weight_decay: Those of the default optimiser, AdamW.
        loss_weight: A function of t that multiplies each term.
        average: Return a running average of the weights over about the last tenth of the run.
        patience: Stop after so many of the 20 validations bring no gain.
        precision: Under "auto" your field runs as written, and the library's own networks use
            bfloat16 where the hardware has it. "float32" never does, and "bfloat16" runs the field
            under `torch.autocast`.
        optimizer: A torch optimiser, or a function that makes one from the field's parameters.
        lr_schedule: A torch scheduler, which is stepped after each step, or a function from the
            share of the budget that is spent to a factor of the learning rate. By default that
            warms up, holds and falls to 0, and your own optimiser keeps its rate.
        callback: Called with a `Progress` after each step.
    """

    flow: Flow
    path: Path | None = None
    coupling: Coupling | None = None
    batch_size: int = 1024
    learning_rate: float = 3e-3
    weight_decay: float = 0.0
    loss_weight: Callable[[Tensor], Tensor] | None = None
    average: bool = True
    patience: int | None = None
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    optimizer: Optimizer | Callable[[Iterator[nn.Parameter]], Optimizer] | None = None
    lr_schedule: Callable[[float], float] | LRScheduler | None = None
    callback: Callback | None = None

    def __post_init__(self) -> None:
        field = self.flow.field
        if not isinstance(field, nn.Module) or not any(p.requires_grad for p in field.parameters()):
            raise ValueError("The flow's field has no weights to train. Make it an nn.Module.")
        if self.precision not in ("auto", "float32", "bfloat16"):
            raise ValueError(
                f"precision must be 'auto', 'float32' or 'bfloat16', not {self.precision!r}."
            )
        if self.batch_size < 1 or not 0 < self.learning_rate < math.inf:
            raise ValueError("batch_size and learning_rate must be positive.")
        schedule = self.lr_schedule
        if isinstance(schedule, LRScheduler) and schedule.optimizer is not self.optimizer:
            raise ValueError("With a scheduler, pass the `optimizer` that it was made for.")

    def fit(
        self,
        data: Any,
        *,
        validation: Any = None,
        condition: Any = None,
        validation_condition: Any = None,
        weights: Any = None,
        source: Any = None,
        source_condition: Any = None,
        steps: int | None = None,
        max_seconds: float | None = None,
        seed: int | None = None,
        progress: bool = True,
        checkpoint: str | os.PathLike[str] | None = None,
        checkpoint_seconds: float = 30.0,
        distributed: bool = True,
    ) -> Flow:
        """Train on (n, *point_shape) rows, a `DataLoader` or a simulator, and return the flow.

        The arguments mean what they do in `fit`. The budget defaults to 2,000 steps. With
        `validation`, the weights with the lowest loss on it are kept.
        """
        if steps is None and max_seconds is None:
            steps = _DEFAULT_STEPS
        run = Run(steps, max_seconds, seed, progress, checkpoint, checkpoint_seconds, distributed)
        flow, names = self.flow, self.flow._names
        refuse_fitted(flow.field)
        path = self.path or learned(flow.path, "path") or default_path(flow.manifold)
        if path.base is not None and type(flow.base) is Standard:
            flow.base = path.base
        given = (data, condition, weights), (validation, validation_condition)
        with exact_arithmetic(CPU, False), names.growing():
            if isinstance(flow.manifold, AnyLength):
                self._fit_elements(flow.manifold, path, run, *given, source)
                return flow
            start = source, source_condition
            rows, held, sources = read_inputs(flow.manifold, names, self.coupling, *given, start)
            if isinstance(rows, Rows):
                rows = run.ranks.pooled(rows, names, names.copy())
            elif (
                run.ranks.size > 1 and rows.draw(1) and names.has_text
            ):  # Ranks must code text alike.
                run.ranks.pooled(rows.survey(math.inf), names, names.copy())
                rows.restart()
                names.grows = False
            parts = rows, path, self.coupling, self.loss_weight, sources, self.batch_size
            train(self, Regression(flow, *parts, self.precision == "bfloat16"), held, run, rows)
        return flow

    def _fit_elements(
        self, space: AnyLength, path: Path, run: Run, data: tuple, validation: tuple, source: Any
    ) -> None:
        if source is not None:
            raise ValueError(f"`source` needs points of one shape, and not {space!r}.")
        flow, held = self.flow, None
        equal_lengths = not takes(flow.field, "mask")
        rows = replace(Chains.of(space, "data", flow._names, *data), equal_lengths=equal_lengths)
        refuse_mismatch(data[1], *takes_condition(flow.field), 1.0)
        if validation[0] is not None:
            flow._names.grows = False
            held = replace(
                Chains.of(space, "validation", flow._names, *validation),
                equal_lengths=equal_lengths,
            )
        parts = rows, path, self.coupling, self.loss_weight, None, self.batch_size
        train(self, ElementRegression(flow, *parts, self.precision == "bfloat16"), held, run, rows)


def regression_for(flow: Flow, *parts: Any) -> Regression:
    """The objective that suits the flow's space."""
    return (ElementRegression if isinstance(flow.manifold, AnyLength) else Regression)(flow, *parts)


def train(
    trainer: Trainer,
    objective: Regression,
    held: Data | None,
    run: Run,
    rows: Rows | Stream | Simulator | Chains,
    users_code: bool = True,
) -> None:
    """Minimise the objective, which was made from `rows`, as the trainer says."""
    flow, optimizer, schedule = trainer.flow, trainer.optimizer, trainer.lr_schedule
    flow.path = objective.path
    flow.coupling = None if type(objective.coupling) is Independent else objective.coupling
    for network in flow.modules():
        if isinstance(network, ResidualNetwork | ElementField):
            network.mixed_precision = trainer.precision == "auto"
    with exact_arithmetic(next(flow.field.parameters()).device, True):
        if optimizer is None:
            optimizer = default_optimizer(flow.field, trainer.learning_rate, trainer.weight_decay)
            schedule = schedule or warm_hold_decay
        elif not isinstance(optimizer, Optimizer):
            optimizer = optimizer(flow.field.parameters())
        loop = Loop(flow, objective, run, optimizer, schedule, trainer.average, trainer.patience)
        if held is not None:
            # Smoothed rows judge between models that are nearly equal, which takes many draws.
            draws = math.inf if isinstance(held, SmoothedRows) else run.draws(objective.batch_size)
            loop.score = objective.scorer(held, draws)
        loop.callback, loop.users_code = trainer.callback, users_code
        loop.identity = "" if run.checkpoint is None else rows.identity()
        loop.replay = isinstance(objective.data, Stream | SmoothedLoader)
        loop()
    flow.history["stalled"] = objective.stalled
    if objective.stalled > objective.drawn / 100:
        warnings.warn(
            f"{objective.stalled / objective.drawn:.1%} of the paths stalled at a spurious minimum "
            "of the premetric and were left out, which biases the density. On a mesh, use more "
            "eigenpairs.",
            stacklevel=3,
        )


def refuse_fitted(field: Field | None) -> None:
    """Refuse a field from `fit`, which training on any other loss would damage."""
    if (
        isinstance(field, ChartedField)
        or isinstance(field, MultiScaleField | ElementField)
        and field.needs_recipe
    ):
        raise ValueError(
            "This field was made by `fit`, for a path and a loss of its own. To train it further, "
            "call fit(data, manifold, init=flow)."
        )


def learned(part: T | Literal["own"] | None, name: str) -> T | None:
    """A flow's `path` or `coupling`. Refuses one that its file could not hold."""
    if isinstance(part, str):
        raise ValueError(f"This flow learned with your own {name}. Pass it again, as {name}=...")
    return part
