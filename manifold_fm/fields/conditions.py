"""Conditions as tensors: integer labels or float features, with one for each row."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._inputs import as_tensor, refuse_non_finite


@dataclass
class Encoded:
    """(n, k) summaries of conditions, which a field or a base takes in place of the conditions."""

    summary: Tensor


@dataclass
class Observations:
    """Row i has the condition `table[index[i]]`, so that rows which share one hold no copy."""

    table: Tensor
    index: Tensor

    def __getitem__(self, rows: slice | Tensor) -> Tensor:
        return self.table[self.index[rows].to(self.table.device)]


def boxed(condition: Any) -> np.ndarray | None:
    """The entries of a condition that may hold text or other objects, and otherwise None."""
    if isinstance(condition, Tensor) or not np.iterable(condition):
        return None
    if getattr(getattr(condition, "dtype", None), "kind", "O") not in "OUST":
        return None
    if isinstance(condition, list | tuple) and condition and isinstance(condition[0], Tensor):
        return None
    return np.asarray(condition, dtype=object)


def as_numbers(condition: Any, name: str = "condition") -> Tensor:
    """Users' numbers as int64 or as floats. A complex number becomes two."""
    entries = boxed(condition)
    kinds = set() if entries is None else set(map(type, entries.flat))
    if entries is not None and kinds and all(issubclass(k, Integral | np.bool_) for k in kinds):
        condition = entries.astype(np.int64)
    condition = as_tensor(condition, name)
    if condition.is_complex():
        return torch.view_as_real(condition.resolve_conj())
    return condition if condition.is_floating_point() else condition.long()


def as_condition(
    condition: Any, batch: Sequence[int], shape: Sequence[int] | None = None
) -> Tensor:
    """One condition per row, (rows, *shape), from one per point or one that all points share."""
    condition, shape = _shaped(condition, tuple(batch), shape)
    condition = condition.expand((*batch, *shape)).reshape(torch.Size(batch).numel(), *shape)
    refuse_non_finite(condition, "condition", len(shape))
    return condition


def as_observations(condition: Any, batch: Sequence[int], shape: Sequence[int]) -> Observations:
    """The same, with each condition that was given held once."""
    condition, shape = _shaped(condition, tuple(batch), shape)
    own = condition.shape[: condition.ndim - len(shape)]
    index = torch.arange(own.numel()).view(own).expand(tuple(batch)).flatten()
    return Observations(as_condition(condition, own, shape), index)


def _shaped(
    condition: Any, batch: tuple[int, ...], shape: Sequence[int] | None
) -> tuple[Tensor, tuple[int, ...]]:
    """The condition, which broadcasts to (*batch, *shape), and that shape of one row."""
    condition = as_numbers(condition)
    given = tuple(condition.shape)
    if shape is None:
        per_row = given[: len(batch)] == batch and bool(given)
        shared_vector = condition.is_floating_point() and len(given) == 1
        shape = given[len(batch) :] if per_row else given if shared_vector else given[1:]
    shape = tuple(shape)
    if shape == (1,) and given in ((), batch) or shape == () and given == (*batch, 1):
        condition = condition.reshape(*batch, *shape) if given else condition[None]
    # Rows may broadcast. Features may not, or one would be copied into the place of several.
    leading = condition.shape[: max(0, condition.ndim - len(shape))]
    pairs = zip(reversed(leading), reversed(batch), strict=False)
    fits = len(leading) <= len(batch) and all(size in (1, wanted) for size, wanted in pairs)
    if not fits or condition.shape[len(leading) :] != shape:
        raise ValueError(
            f"condition has shape {given}. Pass one per point, {(*batch, *shape)}, or one for all "
            f"points, {shape}."
        )
    return condition, shape


def are_labels(condition: Tensor) -> bool:
    """Whether conditions, one per row, are one integer each."""
    return not condition.is_floating_point() and condition.numel() == len(condition)
