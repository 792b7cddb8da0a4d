"""The budget, seed and checkpoint of one training run."""

import copy
import math
import os
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

import torch
from torch import Tensor

from ..flows import files
from ..flows.model import Model
from ..flows.storage import describe
from .ranks import Ranks

_DRAWS_PER_SECOND, _TYPICAL_BATCH = 400_000, 4096
# Far apart, so that no stage has the seed of a neighbouring run.
_STAGE_STRIDE = 2**40 + 15


@dataclass
class Run:
    """The limits and outputs of one training run. The clock starts when it is made.

    Training leaves the last `reserve` seconds of `max_seconds` for what comes after it. It takes
    `fewest_steps` however late it is, so that no model is left untrained. `notes` go into every
    checkpoint, and a run with a `title` is one stage of another.
    """

    steps: int | None = None
    max_seconds: float | None = None
    seed: int | None = None
    progress: bool = True
    checkpoint: str | os.PathLike[str] | None = None
    checkpoint_seconds: float = 30.0
    distributed: bool = True
    reserve: float = 0.0
    fewest_steps: int = 25
    title: str = ""
    notes: dict[str, Any] = field(default_factory=dict)
    started: float = field(default_factory=lambda: monotonic())

    def __post_init__(self) -> None:
        if self.steps is not None and (self.steps < 0 or self.steps != int(self.steps)):
            raise ValueError(f"steps must be an integer of 0 or more, but it is {self.steps}.")
        if self.max_seconds is not None and not 0 < self.max_seconds < math.inf:
            raise ValueError(f"max_seconds must be positive, but it is {self.max_seconds}.")
        self.ranks = Ranks(self.distributed)
        self.saved: dict[str, Any] | None = None
        if self.ranks.rank == 0 and self.checkpoint is not None and os.path.exists(self.checkpoint):
            _, description, tensors = files.read(self.checkpoint)
            if "training" not in description:
                raise ValueError(
                    f"{self.checkpoint} is a saved model, and no checkpoint. To go on from it, "
                    "pass init=Flow.load(path), and choose another checkpoint path."
                )
            self.saved = _with_tensors(description["training"], tensors)
        self.saved = self.ranks.agree(self.saved)
        seed = self.saved["seed"] if self.seed is None and self.saved else self.seed
        seed = int(torch.randint(2**62, ())) if seed is None else seed
        self.first_root = self.root = self.ranks.agree(int(seed))

    def stage(self, number: int, steps: int, share: float) -> "Run":
        """A part of this run with a seed of its own, for this share of the time that is left."""
        stage = copy.copy(self)
        stage.root, stage.steps = self.root + _STAGE_STRIDE * (number + 1), steps
        stage.started, stage.reserve = monotonic(), 0.0
        if self.max_seconds is not None:
            stage.max_seconds = max(1e-9, share * (self.seconds_left - self.reserve))
        return stage

    def refuse_checkpoint(self) -> None:
        """Raise the error for a checkpoint of another run."""
        raise ValueError(
            f"{self.checkpoint} belongs to a run with other data, parts, settings or seed. Repeat "
            "that call to resume it, or choose another checkpoint path."
        )

    def write_checkpoint(self, model: Model, state: dict[str, Any]) -> None:
        """Save `model`, along with the nested `state` that resumes its training."""
        if self.checkpoint is not None and self.ranks.rank == 0:
            description, tensors = describe(model._contents())
            description["training"] = _without_tensors(
                state | self.notes | {"seed": self.first_root}, tensors
            )
            files.write(self.checkpoint, description, tensors)
            self.saved = state

    def draws(self, batch_size: int = _TYPICAL_BATCH) -> float:
        """Roughly how many rows the budget lets a CPU train on. It never reads the clock."""
        by_steps = math.inf if self.steps is None else self.steps * batch_size
        return min(by_steps, (self.max_seconds or math.inf) * _DRAWS_PER_SECOND)

    def deadline(self, share: float) -> float:
        """When this share of the time that is left will have passed, on the `monotonic` clock."""
        return monotonic() + share * self.seconds_left

    @property
    def seconds_left(self) -> float:
        """The time until `max_seconds` is up."""
        return (self.max_seconds or math.inf) - (monotonic() - self.started)


def _without_tensors(value: Any, tensors: dict[str, Tensor]) -> Any:
    """Nested state as JSON, with its tensors moved to `tensors`."""
    if isinstance(value, Tensor):
        tensors[name := f"training/{len(tensors)}"] = value
        return {"tensor": name}
    if isinstance(value, list | tuple):
        return [_without_tensors(item, tensors) for item in value]
    if isinstance(value, dict):  # Its keys may be integers, which JSON would turn into text.
        return {"items": _without_tensors(list(value.items()), tensors)}
    return value


def _with_tensors(value: Any, tensors: dict[str, Tensor]) -> Any:
    if isinstance(value, list):
        return [_with_tensors(item, tensors) for item in value]
    if isinstance(value, dict) and "tensor" in value:
        return tensors[value["tensor"]]
    return dict(_with_tensors(value["items"], tensors)) if isinstance(value, dict) else value
