"""The conditions of chains and clouds: one for each element, one for each row, or some of each."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from .._inputs import refuse_rows
from ..manifolds.masks import filled
from ..manifolds.ragged import Ragged, depth, is_boxed, refuse_other_lengths
from .conditions import as_condition
from .names import Column, ConditionNames, stacked

Conditions = dict[str, Ragged | Tensor]
"""Each part by its name: `Ragged` if each element has one, and otherwise (n, ...)."""

_ONLY = "condition"
# With more rows than this, text that differs in every one of them is no class.
_FEW_ROWS = 20


def learn_columns(condition: Any, lengths: Tensor, has_encoder: bool = False) -> list[Column]:
    """The parts of a condition for rows of these lengths. One that has them is per element."""
    columns = []
    for key, values in _parts(condition).items():
        name, names = _title(key), ConditionNames()
        per_element = _is_per_element(values, lengths, name, has_encoder)
        with names.growing():
            if per_element:
                values = _spelled(values)
                entries = Ragged.read(values, depth(values) - 2, name, names.read_plain).values
            else:
                entries = names.read_plain(stacked(values), name)
        kind = "label" if names.labels else "float" if entries.is_floating_point() else "integer"
        shape = (-1,) * per_element + tuple(entries.shape[1:])
        columns.append(Column(key, shape, kind, names.labels))
    is_table = sum(not is_elementwise(column) for column in columns) > 1
    # As in any table, whole numbers beside other columns are quantities.
    return [
        c._replace(kind="float")
        if is_table and c.kind == "integer" and not is_elementwise(c)
        else c
        for c in columns
    ]


def guess_columns(condition: Any, n: int, lengths: Tensor | None) -> list[Column]:
    """The parts of a condition for a field that nothing has trained, from this call alone."""
    columns = []
    for key, values in _parts(condition).items():
        axes = depth(values)
        has_rows = axes > (lengths is None) and len(values) == n
        per_element = axes > 0 and lengths is None
        if lengths is not None and axes:
            per_element = (
                _is_per_element(values, lengths, _title(key), True)
                if has_rows
                else bool((lengths == len(values)).all())
            )
        for _ in range(has_rows + per_element):
            values = next(iter(values), 0)
        shape = (-1,) * per_element + tuple(ConditionNames().read_plain(values, key).shape)
        columns.append(Column(key, shape, "integer", []))
    return columns


def is_elementwise(column: Column) -> bool:
    """Whether each element has this part."""
    return column.shape[:1] == (-1,)


def read_conditions(
    columns: list[Column],
    condition: Any,
    n: int,
    lengths: Tensor | None,
    real: Ragged | None = None,
    known: Mapping[str, Tensor] | None = None,
) -> tuple[Conditions, Tensor | None]:
    """The condition of n rows, and their lengths if those were given or it gives them.

    Only the `real` elements' entries are looked at. `known` has the labels that some parts take.
    """
    parts = _parts(condition)
    if len(columns) == 1 and _ONLY in parts:
        parts = {columns[0].name: condition}
    if parts.keys() != {column.name for column in columns}:
        wanted = [column.name for column in columns]
        raise ValueError(f"condition has the parts {list(parts)}, but this flow takes {wanted}.")
    found: Conditions = {}
    for column in columns:
        name, values = _title(column.name), parts[column.name]
        labels, names = (known or {}).get(column.name), ConditionNames(column.labels)
        unseen = "is not one of the training labels. If these are quantities, train on floats."
        if not is_elementwise(column):
            part = names.read_plain(stacked(values), name).cpu()
            part = _of_kind(as_condition(part, (n,), column.shape), column)
            if labels is not None:
                refuse_rows(~torch.isin(part.flatten(), labels), name, unseen)
            found[column.name] = part
            continue
        if isinstance(values, str) or all(len(label) == 1 for label in column.labels or [""]):
            values = _spelled(values, lengths)
        rows = Ragged.read(values, len(column.shape) - 1, name, names.read_plain)
        if rows.values.shape[1:] != column.shape[1:]:
            raise ValueError(
                f"{name}: row 0 has entries of shape {tuple(rows.values.shape[1:])}, but this "
                f"flow takes one of shape {column.shape[1:]} for each element."
            )
        rows = rows.repeated(n, name) if lengths is None else rows.fitted(lengths, name)
        rows, lengths = rows.holding(_of_kind(rows.values.cpu(), column)), rows.lengths
        if real is not None:
            rows = Ragged.of_lengths(filled(rows.flat(), real.flat().cpu()), lengths, rows.batch)
        rows.refuse(~rows.values.isfinite(), name, "holds NaN or infinity. Drop or fill it.")
        if labels is not None:
            rows.refuse(~torch.isin(rows.values, labels), name, f"has a token that {unseen}")
        found[column.name] = rows
    return found, lengths


def rows_of(conditions: Conditions, rows: Tensor) -> Conditions:
    """The conditions of some rows."""
    return {name: part[rows] for name, part in conditions.items()}


def as_taken_by_field(conditions: Conditions, like: Tensor) -> Tensor | dict[str, Tensor] | None:
    """Padded tensors, with floats as in `like`: one by itself, and several as a dict."""
    parts = {}
    for name, part in conditions.items():
        part = part.padded() if isinstance(part, Ragged) else part
        parts[name] = part.to(like) if part.is_floating_point() else part.to(like.device)
    return parts if len(parts) > 1 else next(iter(parts.values()), None)


def map_condition(function: Callable[[Any], Tensor], condition: Any) -> Any:
    """The function of each part of a condition that is as a field takes it."""
    if isinstance(condition, Mapping):
        return {name: function(part) for name, part in condition.items()}
    return None if condition is None else function(condition)


def _of_kind(values: Tensor, column: Column) -> Tensor:
    return values.double() if column.kind == "float" and not values.is_floating_point() else values


def _title(key: str) -> str:
    return key if key == _ONLY else f"condition[{key!r}]"


def _parts(condition: Any) -> dict[str, Any]:
    if isinstance(condition, Mapping) or hasattr(condition, "columns"):
        return {str(name): condition[name] for name in condition.keys()}  # noqa: SIM118
    return {} if condition is None else {_ONLY: condition}


def _spelled(values: Any, lengths: Tensor | None = None) -> Any:
    """A sequence such as "GATTACA", or one for each row, as lists of letters."""
    if isinstance(values, str):
        return list(values)
    if not _are_texts(values):
        return values
    may_be_one_row = lengths is None or (lengths > 1).any()
    is_one_row = may_be_one_row and all(len(value) == 1 for value in values)
    return values if is_one_row else [list(value) for value in values]


def _is_per_element(values: Any, lengths: Tensor, name: str, has_encoder: bool) -> bool:
    axes = depth(values)
    if not axes or len(values) != len(lengths):
        raise ValueError(
            f"{name} has {len(values) if axes else 'no'} rows for {len(lengths)}, so row "
            f"{min(len(values), len(lengths)) if axes else 0} has no match. Pass one for each, "
            "and several parts as a dict."
        )
    if axes == 1 and not _are_texts(values):
        return False
    sizes = torch.tensor([len(v) for v in values] if is_boxed(values) else [values.shape[1]])
    excess = sizes - lengths
    if axes == 1:
        # Text is a sequence if its length follows the row's, or if no two rows share it.
        is_usual = excess == excess.median()
        follows = (lengths != lengths[0]).any() and is_usual.double().mean() > 0.5
        is_unique = len(set(values)) >= max(_FEW_ROWS, 0.9 * len(lengths))
        if not (follows or is_unique or not excess.any() and (lengths > 1).any()):
            return False
    elif excess.any() and (sizes == sizes[0]).all():
        with (names := ConditionNames()).growing():
            first = names.read_plain(next(iter(values)), name)
        if has_encoder or first.is_floating_point() and first.ndim == 1:
            return False
    refuse_other_lengths(sizes.expand_as(lengths), lengths, name)
    return True


def _are_texts(values: Any) -> bool:
    return is_boxed(values) and all(isinstance(value, str) for value in values)
