"""Conditions as people hold them: text, categories, and tables or dicts that mix them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._inputs import refuse_non_finite, refuse_rows
from .conditions import as_numbers, boxed

_TIMES = {"M": "datetime64[us]", "m": "timedelta64[us]"}
_MISSING = ("nan", "None", "<NA>", "NaT")
# A column with more labels than this, and one for nearly every row, holds no classes.
_MOST_LONE_LABELS = 1000


class Column(NamedTuple):
    """One named part of a condition, with the `shape` that it has in one row.

    `kind` is "label", "integer", "float", or the NumPy type of a time. A label's code is its place
    in `labels`. On a chain, the shape of a part that each element has starts with −1.
    """

    name: str
    shape: tuple[int, ...]
    kind: str
    labels: list[str]


def as_columns(entries: Iterable[Sequence[Any]] | None) -> list[Column]:
    """New columns, from others or from the lists that a file holds."""
    return [Column(name, tuple(s), kind, list(texts)) for name, s, kind, texts in entries or ()]


def places(columns: Sequence[Column]) -> Iterator[tuple[Column, slice]]:
    """Each column, with its stretch of the one vector that a row of a table is read into."""
    start = 0
    for column in columns:
        yield column, slice(start, start := start + math.prod(column.shape))


def label_counts(columns: Sequence[Column]) -> dict[int, int]:
    """The places in that vector that hold a label's code, each with its number of labels."""
    spans = ((range(at.start, at.stop), len(c.labels)) for c, at in places(columns) if c.labels)
    return {place: count for span, count in spans for place in span}


class ConditionNames:
    """The text `labels` of a model, and the `columns` of the table that it was fitted to.

    A table of one column is read as that column alone would be, with its text in `labels`.
    """

    grows = False
    """Whether new labels are added, as in training, or refused."""

    def __init__(self, labels: Iterable[str] = (), columns: Iterable[Sequence[Any]] | None = None):
        self.labels, self.columns = list(labels), as_columns(columns)

    @property
    def has_text(self) -> bool:
        """Whether any condition is coded."""
        return any(labels for _, labels in self._texts())

    def copy(self) -> ConditionNames:
        """Equal names, which do not grow."""
        return ConditionNames(self.labels, self.columns)

    @contextmanager
    def growing(self) -> Iterator[None]:
        """Add new labels for a while."""
        self.grows = True
        try:
            yield
        finally:
            self.grows = False

    def read(self, condition: Any) -> Tensor:
        """Users' conditions as int64 or as floats. A table's rows become vectors, (..., k)."""
        table = self._as_table(condition)
        if table is not None and self.grows and not (self.columns or self.labels):
            self.columns = _columns_of(table)
        if table is not None and self.columns:
            return self._read_table(table)
        if len(self.columns) == 1 and self.columns[0].shape and not isinstance(condition, Mapping):
            return self._read_table({self.columns[0].name: condition})
        if isinstance(condition, Mapping) or any(column.labels for column in self.columns):
            wanted = f"a dict or table of {self._names}" if self.columns else "an array"
            raise ValueError(f"This flow takes its condition as {wanted}, as it was trained.")
        return self.read_plain(condition, "condition")

    def join(self, others: Sequence[ConditionNames]) -> None:
        """Take the labels of all the `others`, in their order."""
        for (_, ours), *theirs in zip(*(n._texts() for n in (self, *others)), strict=True):
            ours[:] = dict.fromkeys(chain(*(labels for _, labels in theirs)))

    def recoded(self, condition: Tensor, old: ConditionNames) -> Tensor:
        """Conditions that were coded by the `old` names, as these names code them."""
        condition = condition.clone()
        for (place, ours), (_, theirs) in zip(self._texts(), old._texts(), strict=True):
            if theirs:
                codes = _codes(np.array(theirs), ours, False, "condition").to(condition)
                condition[..., place] = codes[condition[..., place].long()]
        return condition

    def _texts(self) -> list[tuple[slice, list[str]]]:
        return [(slice(None), self.labels), *((at, c.labels) for c, at in places(self.columns))]

    @property
    def _names(self) -> list[str]:
        return [column.name for column in self.columns]

    def _as_table(self, condition: Any) -> dict[str, Any] | None:
        """The values of each column, for a condition that has columns."""
        if isinstance(condition, Mapping):
            return {str(name): values for name, values in condition.items()}
        names = getattr(getattr(condition, "dtype", None), "names", None)
        names = list(getattr(condition, "columns", names or ()))
        if names:
            unique = len(set(map(str, names))) == len(names)
            return {str(name): condition[name] for name in names} if unique else None
        if isinstance(condition, list | tuple) and condition and isinstance(condition[0], Mapping):
            keys = dict.fromkeys(chain(*condition))
            return {str(key): [record.get(key) for record in condition] for key in keys}
        if hasattr(condition, "to_dict") and len(condition) == len(self.columns) > 1:
            row = self._as_table(condition.to_dict())  # One row of a table, as a Series.
            if row is not None and row.keys() == set(self._names):
                return row
        entries = boxed(condition)
        if entries is None or not entries.ndim or not _is_text(entries).any():
            return None
        if not self.columns and entries.ndim == 2 and entries.shape[1] > 1:
            return {str(place): column for place, column in enumerate(entries.T)}
        fits = entries.shape[-1] == len(self.columns) > 1
        return dict(zip(self._names, np.moveaxis(entries, -1, 0), strict=True)) if fits else None

    def read_plain(self, condition: Any, name: str) -> Tensor:
        """Numbers, or text as its codes, where there are no columns."""
        entries = boxed(
            _as_text(condition, name) if _has_named_categories(condition) else condition
        )
        if entries is not None and (is_text := _is_text(entries)).any():
            problem = (
                "is not text as the other labels are, and likely missing. Drop it or give it a "
                "label."
            )
            refuse_rows(is_text.logical_not(), name, problem)
            return _codes(entries.astype(str), self.labels, self.grows, name)
        if self.labels and not self.grows:
            # The number 1 must not be taken for the code of the label "2".
            raise ValueError(
                f"{name} is not one of the training labels {self.labels[:20]}. Pass text."
            )
        return as_numbers(condition, name)

    def _read_table(self, table: dict[str, Any]) -> Tensor:
        if table.keys() != set(self._names):
            raise ValueError(
                f"condition has the columns {list(table)}, but this flow takes {self._names}."
            )
        parts = [self._read_column(column, table[column.name]) for column in self.columns]
        try:
            batch = torch.broadcast_shapes(*(part.shape[:-1] for part in parts))
        except RuntimeError:
            rows = {c.name: tuple(p.shape[:-1]) for c, p in zip(self.columns, parts, strict=True)}
            raise ValueError(
                f"The condition's columns have different numbers of rows: {rows}."
            ) from None
        pairs = zip(self.columns, parts, strict=True)
        dtypes = {part.dtype for column, part in pairs if column.kind != "label"} or {torch.long}
        dtype = dtypes.pop() if dtypes in ({torch.long}, {torch.float32}) else torch.float64
        device = next((part.device for part in parts if not part.is_cpu), None)
        return torch.cat([part.to(device, dtype).expand(*batch, -1) for part in parts], -1)

    def _read_column(self, column: Column, values: Any) -> Tensor:
        """(..., size) numbers."""
        name, values = f"condition[{column.name!r}]", stacked(values)
        if column.kind == "label":
            part = _codes(_as_text(values, name), column.labels, self.grows, name)
        elif column.kind in _TIMES.values():
            times = np.asarray(values, dtype=column.kind)
            part = torch.as_tensor((times - np.zeros((), column.kind)) / np.timedelta64(1, "s"))
        elif len(self.columns) == 1:
            part = self.read_plain(values, name)
        else:
            part = as_numbers(values, name)
        batch = part.shape[: max(0, part.ndim - len(column.shape))]
        if part.shape[len(batch) :] != column.shape:
            raise ValueError(
                f"{name} has shape {tuple(part.shape)}, but one row of it has shape {column.shape}."
            )
        refuse_non_finite(part, name, len(column.shape))
        return part.reshape(*batch, math.prod(column.shape))


def _columns_of(table: dict[str, Any]) -> list[Column]:
    """The columns of a table that has a row for each point."""
    if not table:
        raise ValueError("condition has no columns. Leave it out, or give it some.")
    columns = []
    for key, values in table.items():
        name, values = f"condition[{key!r}]", stacked(values)
        dtype, entries = getattr(values, "dtype", None), boxed(values)
        is_category = str(dtype).lower().startswith("categor")
        is_text = torch.zeros(()) if entries is None else _is_text(entries)
        if is_category and len(table) > 1 or is_text.any() or _has_named_categories(values):
            texts = _as_text(values, name)
            if not is_category:
                problem = "is a number among text. Make the whole column numbers, or text."
                refuse_rows(~is_text, name, problem)
            if len(np.unique(texts)) > max(_MOST_LONE_LABELS, 0.9 * texts.size):
                raise ValueError(
                    f"{name} has another label in nearly every row. If those are numbers, convert "
                    "them. If they only name the rows, leave the column out."
                )
            shape, kind = texts.shape, "label" if len(table) > 1 else "integer"
        elif getattr(dtype, "kind", None) in _TIMES:
            shape, kind = np.shape(values), _TIMES[values.dtype.kind]
        else:
            numbers = as_numbers(values, name)
            shape, kind = numbers.shape, "float" if numbers.is_floating_point() else "integer"
        if not shape:
            raise ValueError(f"{name} is one value. Pass one for each row of the data.")
        columns.append(Column(key, tuple(shape[1:]), kind, []))
    return columns


def stacked(values: Any) -> Any:
    """A table's column that holds an array in each cell, as a list of those."""
    is_boxed = getattr(getattr(values, "dtype", None), "kind", None) == "O" and np.ndim(values) == 1
    return list(values) if is_boxed and np.ndim(next(iter(values), 0)) else values


def _has_named_categories(values: Any) -> bool:
    """Whether these are pandas categories other than numbers, such as the bins of `pandas.cut`."""
    categories = getattr(getattr(values, "dtype", None), "categories", None)
    return categories is not None and categories.dtype.kind not in "biuf"


def _is_text(entries: np.ndarray) -> Tensor:
    found = {issubclass(kind, str | bytes) for kind in set(map(type, entries.flat))}
    if len(found) < 2:
        return torch.full(entries.shape, True in found)
    flags = [isinstance(entry, str | bytes) for entry in entries.flat]
    return torch.tensor(flags, dtype=torch.bool).view(entries.shape)


def _as_text(values: Any, name: str) -> np.ndarray:
    """Labels of any type as text, in which 4 and 4.0 are the same."""
    entries = np.asarray(values.tolist() if isinstance(values, Tensor) else values, dtype=object)
    if _is_text(entries).all():
        return entries.astype(str)
    whole = [
        int(e) if isinstance(e, float | np.floating) and e % 1 == 0 else e for e in entries.flat
    ]
    texts = np.array([e.decode() if isinstance(e, bytes) else str(e) for e in whole], dtype=str)
    texts = texts.reshape(entries.shape)
    missing = torch.as_tensor(np.isin(texts, _MISSING)) & ~_is_text(entries)
    refuse_rows(missing, name, "is missing. Drop such rows, or give them a label.")
    return texts


def _codes(texts: np.ndarray, labels: list[str], grows: bool, name: str) -> Tensor:
    """The place of each text in `labels`, which take in new ones if they grow."""
    found, index = np.unique(texts, return_inverse=True)
    known = set(labels)
    new = [text for text in found.tolist() if text not in known]
    if new and not grows:
        advice = f"the training labels {labels[:20]}" if labels else "the numbers that it takes"
        raise ValueError(f"{name}: {new[0]!r} is not one of {advice}.")
    labels.extend(new)
    place = {text: code for code, text in enumerate(labels)}
    table = torch.tensor([place[text] for text in found.tolist()], dtype=torch.long)
    return table[torch.as_tensor(index)].reshape(texts.shape)
