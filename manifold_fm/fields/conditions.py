"""Conditions: integer class labels, or vectors of float features."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._inputs import as_tensor, refuse_non_finite, refuse_rows
from .._stored import Stored


def as_condition(
    condition: Any, batch: Sequence[int], shape: Sequence[int] | None = None
) -> Tensor:
    """One condition per row, (rows, *shape), from one per point or one that all points share."""
    condition, batch = as_tensor(condition, "condition"), tuple(batch)
    if not condition.is_floating_point():
        condition = condition.long()
    given = tuple(condition.shape)
    if shape is None:
        per_row = given[: len(batch)] == batch and bool(given)
        shared_vector = condition.is_floating_point() and len(given) == 1
        shape = given[len(batch) :] if per_row else given if shared_vector else given[1:]
    shape = tuple(shape)
    if shape == (1,) and given in ((), batch) or shape == () and given == (*batch, 1):
        condition = condition.reshape(*batch, *shape) if given else condition[None]
    try:
        condition = condition.expand((*batch, *shape)).reshape(torch.Size(batch).numel(), *shape)
    except RuntimeError:
        raise ValueError(
            f"condition has shape {given}. Pass one per point, {(*batch, *shape)}, or one for all "
            f"points, {shape}."
        ) from None
    refuse_non_finite(condition, "condition", len(shape))
    return condition


class Labels(Stored, nn.Module):
    """Embeds the sorted integer labels `values` as vectors of `width` numbers."""

    has_weights = True
    values: Tensor

    def __init__(self, values: Tensor, width: int):
        super().__init__()
        self.register_buffer("values", values, persistent=False)
        self.table = nn.Parameter(torch.zeros(len(values), width, dtype=torch.float32))

    def check(self, condition: Any, batch: Sequence[int]) -> Tensor:
        """The labels, one per row. Refuses those that training did not see."""
        labels = as_condition(condition, batch, ()).to(self.values.device)
        known = f"is not one of the training labels {self.values[:20].tolist()}."
        refuse_rows(~torch.isin(labels, self.values), "condition", known)
        return labels.long()

    def forward(self, labels: Tensor, batch: Sequence[int]) -> tuple[Tensor, Tensor]:
        """The (rows, width) embedding, and a number from 1 up for each row's label."""
        index = torch.searchsorted(self.values, labels.expand(tuple(batch)).flatten().contiguous())
        return self.table.index_select(0, index), index + 1


class Features(Stored, nn.Module):
    """Embeds (..., k) features, standardised by `mean` and `spread`, as `width` numbers."""

    has_weights = True
    mean: Tensor
    spread: Tensor

    def __init__(self, mean: Tensor, spread: Tensor, width: int):
        super().__init__()
        self.register_buffer("mean", mean, persistent=False)
        self.register_buffer("spread", spread, persistent=False)
        self.inner = nn.Linear(len(mean), 64, dtype=torch.float32)
        self.outer = nn.Linear(64, width, dtype=torch.float32)

    def check(self, condition: Any, batch: Sequence[int]) -> Tensor:
        """The features, one vector per row."""
        return as_condition(condition, batch, self.mean.shape).to(self.mean)

    def forward(self, features: Tensor, batch: Sequence[int]) -> tuple[Tensor, Tensor]:
        """The (rows, width) embedding, and zeros in place of label numbers."""
        features = features.expand(*batch, len(self.mean)).reshape(-1, len(self.mean))
        standard = ((features - self.mean) / self.spread).to(self.inner.weight.dtype)
        zeros = torch.zeros(len(features), dtype=torch.long, device=features.device)
        return self.outer(nn.functional.silu(self.inner(standard))), zeros


def embedding_for(condition: Tensor, width: int) -> Labels | Features:
    """The embedding that suits these training conditions, one per row."""
    if not condition.is_floating_point() and condition[0].numel() == 1:
        return Labels(condition.unique(), width)
    features = condition.reshape(len(condition), -1).double()
    spread = features.std(0)
    return Features(features.mean(0), torch.where(spread > 0, spread, 1), width)
