"""The flow matching objective on rows of elements."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._modes import with_float64
from ..._random import generator, options
from ...couplings import Independent
from ...fields.element_conditions import map_condition
from ...fields.element_field import ElementField
from ...flows.charted import dtype_taken
from ...flows.solve import as_taken
from ...solvers.field import on_device, takes
from ..loss import cfm_loss
from ..regression import Data, Regression
from .rows import Chains

# The shares of the batches that learn to fill in elements, and to do without their condition.
_INPAINTING_SHARE, _UNCONDITIONAL_SHARE = 0.25, 0.1
_VALIDATION_BATCHES = 24


class ElementRegression(Regression):
    """Batches differ in shape, so each step draws its own. The loss is that of one element.

    A field that takes `keep` also learns to fill in elements.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.coupling is not None and type(self.coupling) is not Independent:
            raise ValueError("Rows of unequal length cannot be paired. Leave out `coupling`.")
        self.blocks = 1

    def examples(self, n: int) -> list[Tensor]:
        return [torch.arange(n)]

    def loss(self, *examples: Tensor) -> Tensor:
        return self._loss(self.data, len(examples[0]), self.field.training)

    def scorer(self, data: Data, draws: float) -> Callable[[], float]:
        count = int(max(2, min(_VALIDATION_BATCHES, draws / self.batch_size / 100)))
        return lambda: (
            sum(float(self._loss(data, self.batch_size, False)) for _ in range(count)) / count
        )

    def _loss(self, data: Any, n: int, varied: bool) -> Tensor:
        weight, batch = next(self.field.parameters()), data.draw(n)
        like = torch.empty(0, dtype=weight.dtype, device=with_float64(weight.device))
        x1, mask = batch.points.to(like), batch.mask.to(like.device)
        condition = map_condition(
            partial(as_taken, points=like.to(dtype_taken(self.field, like.dtype))), batch.condition
        )
        with torch.no_grad():
            x0 = self.base.sample(len(mask), mask=mask, **options(like))  # type: ignore[call-arg]
        t, keep = torch.rand(len(mask), **options(like)), None
        chance = float(torch.rand((), generator=generator())) if varied else 1
        if chance < _INPAINTING_SHARE and takes(self.field, "keep"):
            keep = _kept(mask)
        elif varied and chance > 1 - _UNCONDITIONAL_SHARE and isinstance(self.field, ElementField):
            condition = None
        scale: Any = 1 / (data.mean_length if isinstance(data, Chains) else 1)
        scale = scale * self.loss_weight(t) if self.loss_weight else scale
        field = on_device(self.field, weight.device)
        torch.clear_autocast_cache()
        with torch.autocast(weight.device.type, torch.bfloat16) if self.autocast else nullcontext():
            return cfm_loss(
                field, self.path, x0, x1, t, condition, weight=scale, mask=mask, keep=keep
            )


def _kept(mask: Tensor) -> Tensor:
    """In each row, a stretch, or all but a stretch, or scattered elements."""
    like = mask.new_empty(0, dtype=torch.float32)
    first, last, kind = torch.rand(3, len(mask), 1, **options(like))
    places = (mask.cumsum(1) - 0.5) / mask.sum(1, keepdim=True)
    stretch = (places > first) ^ (places > last) ^ (kind < 0.4)
    return torch.where(kind > 0.7, torch.rand(mask.shape, **options(like)) < first, stretch)
