"""Rows of unequal length, from the lists and padded arrays in which users hold them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._inputs import as_floats, as_tensor, refuse_oversized, refuse_rows
from .base import Manifold
from .chain import AnyLength, element_of
from .masks import as_flags, refuse_empty, where
from .noise import some_points
from .rotation_formats import is_scipy_rotation


@dataclass
class Ragged:
    """Row i is values[starts[i] : starts[i] + lengths[i]]. Rows may share their values.

    `batch` is the shape that the rows came in, and None for a list.
    """

    values: Tensor
    starts: Tensor
    lengths: Tensor
    batch: torch.Size | None = None

    @classmethod
    def of_lengths(cls, values: Tensor, lengths: Tensor, batch: torch.Size | None = None) -> Ragged:
        """Rows that lie one after another."""
        return cls(values, lengths.cumsum(0) - lengths, lengths, batch)

    @classmethod
    def read(
        cls, values: Any, rank: int, name: str, convert: Callable[[Any, str], Tensor]
    ) -> Ragged:
        """From one row, an array of rows or a list of them, whose entries have `rank` axes."""
        if is_boxed(values) and depth(values) > rank + 1:
            rows = [convert(row, f"{name}, row {i}") for i, row in enumerate(values)]
            refuse_empty(torch.tensor([row.numel() for row in rows]), name)
            for i, row in enumerate(rows):
                if row.ndim != rank + 1 or row.shape[1:] != rows[0].shape[1:]:
                    raise ValueError(
                        f"{name}: row {i} has shape {tuple(row.shape)}, and row 0 has "
                        f"{tuple(rows[0].shape)}. Rows may differ only in their length."
                    )
            lengths = torch.tensor([len(row) for row in rows])
            return cls.of_lengths(torch.cat(rows), lengths)
        x = convert(values, name)
        if x.ndim <= rank:
            raise ValueError(
                f"{name} has shape {tuple(x.shape)}, and so row 0 has no elements. Pass a list of "
                "rows, or one array of them."
            )
        batch, length = x.shape[: x.ndim - rank - 1], x.shape[x.ndim - rank - 1]
        lengths = torch.full((batch.numel(),), length)
        refuse_empty(lengths, name)
        return cls.of_lengths(x.flatten(0, len(batch)), lengths, batch)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, rows: Tensor) -> Ragged:
        return Ragged(self.values, self.starts[rows], self.lengths[rows])

    def holding(self, values: Tensor) -> Ragged:
        """The same rows of other values."""
        return replace(self, values=values)

    def repeated(self, n: int, name: str) -> Ragged:
        """n rows: these, or n times the only one."""
        if len(self) not in (1, n):
            raise ValueError(
                f"{name} has {len(self)} rows for {n}, so row {min(n, len(self))} has no match. "
                "Pass one for each row, or one for all."
            )
        return replace(self, starts=self.starts.expand(n), lengths=self.lengths.expand(n))

    def fitted(self, lengths: Tensor, name: str) -> Ragged:
        """The `repeated` rows, which must have these lengths."""
        rows = self.repeated(len(lengths), name)
        refuse_other_lengths(rows.lengths, lengths, name)
        return rows

    def places(self) -> tuple[Tensor, Tensor]:
        """(n, L) places in `values`, which repeat a row's last, and the mask of the real ones."""
        mask = mask_of(self.lengths)
        return self.starts[:, None] + mask.cumsum(1) - 1, mask

    def padded(self) -> Tensor:
        """The rows as one tensor, (n, L, ...)."""
        return self.values[self.places()[0].to(self.values.device)]

    def ranks(self) -> Tensor:
        """Each element's place in its row, row after row."""
        firsts = (self.lengths.cumsum(0) - self.lengths).repeat_interleave(self.lengths)
        return torch.arange(len(firsts)) - firsts

    def flat(self) -> Tensor:
        """All elements, row after row."""
        places = self.starts.repeat_interleave(self.lengths) + self.ranks()
        return self.values[places.to(self.values.device)]

    def refuse(self, bad: Tensor, name: str, problem: str) -> None:
        """Name the first row that holds an entry of `values` for which `bad` is true."""
        counts = torch.nn.functional.pad(bad.reshape(len(bad), -1).any(1).cpu().cumsum(0), (1, 0))
        refuse_rows(counts[self.starts + self.lengths] > counts[self.starts], name, problem)


def mask_of(lengths: Tensor, real: Ragged | None = None) -> Tensor:
    """The (n, L) mask of padded rows, on the CPU, without any elements that are not `real`."""
    inside = torch.arange(int(lengths.max()) if len(lengths) else 1) < lengths[:, None]
    return inside if real is None else inside & real.padded().cpu()


def refuse_other_lengths(found: Tensor, lengths: Tensor, name: str) -> None:
    """Refuse something that should have an entry for each element, and has not."""
    for row in (found != lengths).nonzero()[:1, 0].tolist():
        raise ValueError(
            f"{name}: row {row} has length {int(found[row])}, but that row has "
            f"{int(lengths[row])} elements. Pass one entry for each element."
        )


def is_boxed(values: Any) -> bool:
    """Whether these are Python objects in a list, an array or a column."""
    kind = getattr(getattr(values, "dtype", None), "kind", "-")
    is_column = kind in "OUST" and np.ndim(values) > 0
    return is_column or isinstance(values, Sequence) and not isinstance(values, str | bytes)


def depth(values: Any) -> int:
    """The number of axes, by the first few entries. Any of those may be empty."""
    if is_scipy_rotation(values):
        return values.as_matrix().ndim
    if not is_boxed(values):
        return getattr(values, "ndim", 0)
    return 1 + max((depth(entry) for entry, _ in zip(values, range(3), strict=False)), default=0)


def read_elements(element: Manifold, values: Any, name: str) -> Ragged:
    """Rows of points of `element`, which are not checked yet."""

    def convert(row: Any, name: str) -> Tensor:
        return element.as_points(row, name) if is_scipy_rotation(row) else as_floats(row, name)

    return Ragged.read(values, len(element.point_shape), name, convert)


def read_flags(values: Any, lengths: Tensor, name: str) -> Ragged:
    """A flag for each element of rows with these lengths."""
    return Ragged.read(values, 0, name, as_flags).fitted(lengths, name)


def checked(element: Manifold, rows: Ragged, name: str, real: Ragged | None = None) -> Ragged:
    """The rows as points of `element`. Only the `real` elements are looked at."""
    if real is not None:
        flags, values = real.flat().to(rows.values.device), rows.flat()
        if values.shape[1:] == tuple(element.point_shape):
            values = where(flags, values, some_points(element)[0].to(values))
        rows = Ragged.of_lengths(values, rows.lengths, rows.batch)
    try:
        return rows.holding(element.as_points(rows.values, name))
    except ValueError:
        pass
    for row, (start, length) in enumerate(zip(rows.starts, rows.lengths, strict=True)):
        try:
            element.as_points(rows.values[start : start + length], f"{name}, row {row}")
        except ValueError as error:
            message = str(error).replace(": row ", ": element ").replace(" rows)", ")")
            raise ValueError(message) from None
    return rows.holding(element.as_points(rows.values, name))


def read_rows(
    manifold: Manifold, values: Any, mask: Any, name: str
) -> tuple[Ragged, Ragged | None]:
    """Users' rows of elements, checked, and which elements are real if there is a mask."""
    element = element_of(manifold)
    rows = values if isinstance(values, Ragged) else read_elements(element, values, name)
    real = None if mask is None else _real(read_flags(mask, rows.lengths, "mask"))
    _refuse_other_sizes(manifold, rows.lengths, name)
    return checked(element, rows, name, real), real


def read_lengths(
    manifold: Manifold, n: int, length: Any, mask: Any
) -> tuple[Tensor | None, Ragged | None]:
    """The padded lengths of n rows if anything gives them, and which elements are real."""
    element = element_of(manifold)
    lengths = None if isinstance(manifold, AnyLength) else torch.full((n,), manifold.point_shape[0])
    if length is not None:
        lengths = as_tensor(length, "length").cpu()
        if lengths.shape not in ((), (n,)) or lengths.numel() and (lengths % 1).any():
            raise ValueError(
                f"length must be one whole number, or {n} of them, not {length!r:.60}."
            )
        refuse_empty(lengths := lengths.long().expand(n), "length")
        numbers = int(lengths.sum()) * math.prod(element.point_shape)
        refuse_oversized(numbers, torch.float64, "Rows of these lengths")
    real = None
    if mask is not None:
        real = _real(Ragged.read(mask, 0, "mask", as_flags).repeated(n, "mask"))
        lengths = real.lengths if lengths is None else real.fitted(lengths, "mask").lengths
    if lengths is not None:
        _refuse_other_sizes(manifold, lengths, "length")
    return lengths, real


def _real(mask: Ragged) -> Ragged:
    refuse_empty(mask_of(mask.lengths, mask).sum(1), "mask")
    return mask


def _refuse_other_sizes(manifold: Manifold, lengths: Tensor, name: str) -> None:
    if not isinstance(manifold, AnyLength):
        refuse_other_lengths(lengths, torch.full_like(lengths, manifold.point_shape[0]), name)
