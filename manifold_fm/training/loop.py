"""The optimisation loop: learning rate, averaging, validation, checkpoints and progress."""

from __future__ import annotations

import copy
import json
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from itertools import chain
from time import monotonic
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.swa_utils import AveragedModel

from .._modes import evaluating
from .._random import stream
from ..flows import files
from ..flows.model import Model
from .run import Run

_VALIDATIONS = 20
_RESUMED = ("step", "block", "done", "history", "best", "fingerprint")
# The average weighs step s by s^12, so it always spans about the last tenth of training.
_AVERAGE_EVERY, _AVERAGE_POWER = 4, 12
# Batches are drawn in blocks, which keeps small geometry calls out of the steps.
_BLOCK_STEPS, _BLOCK_ROWS, _BLOCK_NUMBERS = 64, 2**15, 2**20
# A point takes as much memory as so many numbers of a condition, which need no geometry.
_CONDITION_NUMBERS = 4


class Progress(NamedTuple):
    """What a callback is given after each step. It may return True to end training.

    `share` is how much of the budget is spent, and `flow` has the weights of this step.
    """

    step: int
    share: float
    loss: Tensor
    flow: Any


Callback = Callable[[Progress], bool | None]


class Objective(Protocol):
    """What a loop minimises. `blocks` enlarges its blocks, for draws with a high fixed cost."""

    batch_size: int
    blocks: int

    def examples(self, n: int) -> Sequence[Tensor]:
        """Tensors of n rows each."""

    def loss(self, *examples: Tensor) -> Tensor:
        """The mean loss of some of those rows."""


def empty_history() -> dict[str, Any]:
    """The history of a model before its first step."""
    return {key: [] for key in ("step", "loss", "validation_step", "validation_loss")}


@dataclass
class Loop:
    """Minimises the `objective`, and leaves the best averaged weights in `model`.

    `score()` judges the model on validation rows; lower is better. `identity` tells this run's
    data from another's. `replay` draws again the blocks before a checkpoint, for data that comes in
    an order of its own. `users_code` says that a step may draw from torch's global generators.
    `trained` holds the weights, if the model's field does not.
    """

    model: Model
    objective: Objective
    run: Run
    optimizer: Optimizer
    lr_schedule: Callable[[float], float] | LRScheduler | None = None
    average: bool = True
    patience: int | None = None
    score: Callable[[], float] | None = None
    callback: Callback | None = None
    identity: str = ""
    replay: bool = False
    users_code: bool = False
    trained: nn.Module | None = None

    def __call__(self) -> None:
        self.field = self.model.field if self.trained is None else self.trained
        self.ranks = self.run.ranks
        self.weights = nn.ParameterList(p for p in self.field.parameters() if p.requires_grad)
        self.ranks.share(chain(self.model.parameters(), self.model.buffers()))
        self.averaged = AveragedModel(self.weights, multi_avg_fn=self._fold_into_average)
        self.rates = [float(group["lr"]) for group in self.optimizer.param_groups]
        self.best = copy.deepcopy(self.field.state_dict())
        self.history = self.model.history = empty_history()
        self.step, self.block, self.done, self.scoring_seconds = 0, 0, 0.0, 0.0
        try:
            with evaluating(self.model, training=True):
                if self.run.saved is not None:
                    self._resume(self.run.saved)
                self._train()
        except KeyboardInterrupt:
            self.history["interrupted"] = True
            warnings.warn(
                f"Training was interrupted at step {self.step}. This is the best model so far.",
                stacklevel=4,
            )
            if not self.history["validation_step"][1:] and self.step:
                self._keep_candidate()
        finally:
            self.field.load_state_dict(self.best)
            self.optimizer.zero_grad()
            self._scale_rates(1.0)
            del self.averaged  # It refers back to this loop, which would keep all copies alive.

    def _train(self) -> None:
        from tqdm.auto import tqdm

        run, history = self.run, self.history
        if self.score is not None and not history["validation_step"]:
            self._validate()
        self.resumed_at, self.clock_started = self.done, monotonic()
        written = -math.inf
        with tqdm(
            total=1.0,
            initial=self.done,
            desc=run.title,
            leave=not run.title,
            disable=not run.progress or self.ranks.rank > 0,
            bar_format="{desc}{percentage:3.0f}%|{bar}| {elapsed}, {remaining} left{postfix}",
        ) as bar:
            self._advance()
            while self.done < 1:
                self._train_block()
                # Closer together at first, where a network can overfit a small data set.
                due = (len(history["validation_step"]) / _VALIDATIONS) ** 2
                if self.done >= 1 or self.score is not None and self.done >= due:
                    self._validate()
                if self.done >= 1 or monotonic() - written >= run.checkpoint_seconds:
                    self._write_checkpoint()
                    written = monotonic()
                bar.set_postfix_str(f"step {self.step}, loss {history['loss'][-1]:.4g}", False)
                bar.update(min(self.done, 1) - bar.n)

    def _advance(self) -> None:
        """Update the share of the budget that is spent: of the steps or of the time."""
        done = 0.0
        if self.run.steps is not None:
            done = self.step / self.run.steps if self.run.steps else 1.0
        if self.run.max_seconds is not None:
            spent = monotonic() - self.clock_started
            # The last validation and the return have to fit in as well.
            left = self.run.seconds_left - 1.3 * self.scoring_seconds - self.run.max_seconds / 100
            left -= self.run.reserve
            share = spent / (spent + left) if left > 0 else 1.0
            if self.step < self.run.fewest_steps:
                share = min(share, self.step / self.run.fewest_steps)
            done = self.ranks.agree(max(done, self.resumed_at + (1 - self.resumed_at) * share))
        self.done = min(1.0, max(self.done, done))

    def _stream(self, *position: int) -> AbstractContextManager[None]:
        device = self.weights[0].device if self.users_code else None
        return stream(self.run.root, *position, users_code_on=device)

    def _draw_block(self, block: int) -> list[Sequence[Tensor]]:
        size = self.objective.batch_size
        numbers = abs(math.prod(self.model.manifold.point_shape))
        numbers += math.prod(self.model.condition_shape or ()) // _CONDITION_NUMBERS
        rows = min(_BLOCK_ROWS, _BLOCK_NUMBERS // numbers)
        # Short blocks at first, since the budget may be small.
        steps = min(_BLOCK_STEPS, max(1, rows // size), 2 << min(block, 6))
        steps = min(steps * self.objective.blocks, self.run.steps or _BLOCK_ROWS)
        with torch.no_grad():
            tensors = self.objective.examples(steps * size)
        if block == 0 and self.run.checkpoint is not None:
            self.fingerprint = self.ranks.agree(self._fingerprint(tensors))
        return list(zip(*(tensor.split(size) for tensor in tensors), strict=True))

    def _train_block(self) -> None:
        losses, first = [], self.step
        with self._stream(0, self.ranks.rank, self.block):
            for batch in self._draw_block(self.block):
                losses.append(self._update(batch))
                self.step += 1
                self._advance()
                if self.callback is not None:
                    stop = self.callback(Progress(self.step, self.done, losses[-1], self.model))
                    self.done = 1.0 if True in self.ranks.gather(stop is True) else self.done
                if self.average and (self.done >= 1 or self.step % _AVERAGE_EVERY == 0):
                    self.averaged.update_parameters(self.weights)
                if self.done >= 1:
                    break
        self.block += 1
        (values,) = self.ranks.mean([torch.stack(losses)])
        if not values.isfinite().all():
            step = first + 1 + int((~values.isfinite()).nonzero()[0])
            raise RuntimeError(
                f"The loss is not finite at step {step}. Lower the learning rate, and check that "
                "the field is finite on the data for t in [0, 1). The model keeps its best weights."
            )
        self.history["step"].append(self.step)
        self.history["loss"].append(float(values.mean()))
        if self.score is None and self.block % 16 == 0:
            self._validate()

    def _update(self, batch: Sequence[Tensor]) -> Tensor:
        losses = []

        def closure() -> Any:
            self.optimizer.zero_grad()
            with torch.enable_grad():
                (loss := self.objective.loss(*batch)).backward()
            if self.ranks.size > 1:
                found = [torch.zeros_like(p) if p.grad is None else p.grad for p in self.weights]
                for weight, gradient in zip(self.weights, self.ranks.mean(found), strict=True):
                    weight.grad = gradient
            losses.append(loss.detach())
            return losses[-1]

        if callable(self.lr_schedule):
            self._scale_rates(self.lr_schedule(self.done))
        self.optimizer.step(closure)
        if isinstance(self.lr_schedule, LRScheduler):
            self.lr_schedule.step()
        return losses[0]

    def _scale_rates(self, factor: float) -> None:
        groups = self.optimizer.param_groups if callable(self.lr_schedule) else []
        for group, rate in zip(groups, self.rates, strict=False):
            group["lr"] = rate * factor

    def _fold_into_average(self, averages: Any, weights: Any, _: Any) -> None:
        kept = max(0.0, 1 - _AVERAGE_EVERY / self.step) ** (_AVERAGE_POWER + 1)
        for average, weight in zip(averages, weights, strict=True):
            average.lerp_(weight, 1 - kept)

    @contextmanager
    def _holding(self, state: dict[str, Any] | None) -> Iterator[None]:
        """Put a `state` of the field in place for a while, or else the candidate for the best."""
        current = copy.deepcopy(self.field.state_dict())
        if state is not None:
            self.field.load_state_dict(state)
        elif self.averaged.n_averaged:
            self.weights.load_state_dict(self.averaged.module.state_dict())
        try:
            yield
        finally:
            self.field.load_state_dict(current)

    def _keep_candidate(self) -> None:
        with self._holding(None):
            self.best = copy.deepcopy(self.field.state_dict())

    def _validate(self) -> None:
        """Keep the current weights if they are the best, and stop when patience runs out."""
        scores, started = self.history["validation_loss"], monotonic()
        if self.score is not None:
            with self._holding(None), evaluating(self.model), torch.no_grad(), self._stream(1):
                scores.append(self.ranks.agree(self.score()))
            self.history["validation_step"].append(self.step)
            if not math.isfinite(scores[-1]):
                raise RuntimeError(
                    f"The validation loss is not finite at step {self.step}. Check that the "
                    "field is finite on the validation rows, and lower the learning rate."
                )
        if self.score is None or scores[-1] <= min(scores):
            self._keep_candidate()
        self.scoring_seconds = max(self.scoring_seconds, monotonic() - started)
        # Early validations are close together, and the learning rate is still rising.
        settled = self.patience is not None and len(scores) > 1 and self.done > 0.15
        # Starting weights that were annealed can lead for long, so they do not start the count.
        if settled and len(scores) - scores.index(min(scores[1:]), 1) > (self.patience or 0):
            self.done = 1.0

    def _fingerprint(self, examples: Sequence[Tensor]) -> str:
        """A digest of the run. Its first examples show the path, base, coupling and loss weight."""
        schedule: Any = self.lr_schedule
        if callable(schedule):
            schedule = [schedule(tenths / 10) for tenths in range(10)]
        elif schedule is not None:
            schedule = [type(schedule), json.dumps(schedule.state_dict(), default=lambda _: "")]
        groups = [{**group, "params": 0, "fused": 0} for group in self.optimizer.param_groups]
        shapes = [weight.shape for weight in self.weights]
        settings = self.identity, self.run.steps, self.run.root, self.average, self.patience
        parts = {str(place): tensor for place, tensor in enumerate(examples)}
        return files.digest(f"{settings}{type(self.optimizer)}{groups}{shapes}{schedule}", parts)

    def _write_checkpoint(self) -> None:
        if self.run.checkpoint is None or self.ranks.rank:
            return
        state = {key: getattr(self, key) for key in _RESUMED}
        state["weights"] = copy.deepcopy(self.field.state_dict())
        state["average"] = self.averaged.state_dict()
        state["optimizer"] = self.optimizer.state_dict()["state"]
        with self._holding(self.best if self.score else None):
            self.run.write_checkpoint(self.model, state)

    def _resume(self, state: dict[str, Any]) -> None:
        for block in range(state["block"] if self.replay and state["done"] < 1 else 1):
            with self._stream(0, self.ranks.rank, block):
                self._draw_block(block)
            if state["fingerprint"] != self.fingerprint:
                self.run.refuse_checkpoint()
        vars(self).update({key: state[key] for key in _RESUMED})
        self.model.history = self.history
        self.field.load_state_dict(state["weights"])
        self.averaged.load_state_dict(state["average"])
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state["optimizer"]})
        if isinstance(self.lr_schedule, LRScheduler):
            with warnings.catch_warnings(action="ignore"):  # It expects a step of the optimiser.
                for _ in range(self.step):
                    self.lr_schedule.step()
