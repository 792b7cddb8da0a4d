"""Which rows train, and which judge."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import torch

from ..._inputs import refuse_rows
from ...fields.conditions import as_condition
from .rows import Rows
from .tidying import Tidy, on_cpu

# Fewer validation rows than this are too few to choose the mixture's size by themselves.
_ENOUGH_VALIDATION_ROWS = 100


class Holdout(NamedTuple):
    """`rest` and `held` serve whatever is chosen by held-out likelihood.

    `held` is the user's `validation`, or a part of the tidy rows, or both.
    """

    rest: Rows
    held: Rows | None
    validation: Rows | None

    @classmethod
    def of(cls, tidy: Tidy, validation: Rows | None) -> Holdout:
        """Split the tidy rows, unless there are enough validation rows."""
        rest, held = tidy.rows.split()
        if validation is None:
            return cls(rest, held, None)
        validation = _like_training_rows(tidy, on_cpu(tidy.manifold, validation))
        if held is None or len(validation) >= _ENOUGH_VALIDATION_ROWS:
            return cls(tidy.rows, validation, validation)
        return cls(rest, Rows.join([held, validation]).shuffled(), validation)


def _like_training_rows(tidy: Tidy, validation: Rows) -> Rows:
    """The validation rows, with the parts, shapes and mean weight that the tidy rows have."""
    rows = tidy.rows
    if (validation.condition is None) != (rows.condition is None):
        raise ValueError("With `validation`, pass conditions for both it and the data, or neither.")
    if rows.condition is not None:
        condition = as_condition(validation.condition, (len(validation),), rows.condition.shape[1:])
        if rows.labels is not None:
            unseen = ~torch.isin(condition.flatten(), rows.labels)
            refuse_rows(unseen, "validation_condition", "is a label that no training row has.")
        cast = condition.to(rows.condition)
        # Training features may be whole numbers by chance, and must not round these.
        is_cut = not cast.is_floating_point() and (cast != condition).any()
        validation = replace(validation, condition=condition if is_cut else cast)
    held = tidy.alike(validation.distinct()).shuffled()
    return replace(held, weights=held.mass * (rows.mass.mean() / held.mass.mean()))
