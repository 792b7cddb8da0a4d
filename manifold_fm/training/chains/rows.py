"""Training rows of unequal length."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from ..._inputs import as_weights
from ..._random import permutation
from ...fields.element_conditions import (
    Conditions,
    as_taken_by_field,
    learn_columns,
    read_conditions,
    rows_of,
)
from ...fields.names import ConditionNames
from ...flows.files import digest
from ...manifolds.chain import AnyLength
from ...manifolds.ragged import Ragged, read_rows
from ..rows.rows import Rows

# The rows of a batch differ in length by at most this factor, so that little of it is padding.
_LENGTH_RATIO = 1.3
_MOST_BATCH_ELEMENTS = 2**15
_HELD_SHARE, _MOST_HELD_ELEMENTS = 0.1, 30_000


class Padded(NamedTuple):
    """A `Batch` of n rows, (n, L, *element.point_shape), with the mask of the real elements."""

    points: Tensor
    mask: Tensor
    condition: Any
    source: None = None


@dataclass
class Chains:
    """Weighted rows on the CPU. Their conditions for each element lie as their points do.

    With `equal_lengths`, a batch has no padding.
    """

    points: Ragged
    conditions: Conditions
    weights: Tensor
    equal_lengths: bool = False

    @classmethod
    def of(
        cls,
        manifold: AnyLength,
        name: str,
        names: ConditionNames,
        data: Any,
        condition: Any = None,
        weights: Any = None,
        *,
        labels: Mapping[str, Tensor] | None = None,
        has_encoder: bool = False,
    ) -> Chains:
        """Validated rows from users' input. If the `names` grow, they learn its columns."""
        if isinstance(data, DataLoader) or callable(data):
            raise ValueError(f"On {manifold!r}, pass {name} as a list of rows, or as one array.")
        points = read_rows(manifold, data, None, name)[0]
        if not len(points) or points.batch is not None and len(points.batch) != 1:
            raise ValueError(f"{name} must be one or more rows. {manifold.remedy(points.values)}")
        lengths = points.lengths
        if names.grows and not names.columns:
            names.columns = learn_columns(condition, lengths, has_encoder)
        if (condition is None) == bool(names.columns):
            raise ValueError(
                f"Pass conditions for {name} if and only if the flow is trained with some."
            )
        conditions = read_conditions(names.columns, condition, len(points), lengths, None, labels)[
            0
        ]
        for key, part in conditions.items():
            conditions[key] = (
                points.holding(part.flat().detach()) if isinstance(part, Ragged) else part.detach()
            )
        rows = cls(
            points.holding(points.values.detach().cpu()),
            conditions,
            as_weights(weights, len(points)),
        )
        return rows[rows.weights.nonzero()[:, 0]]

    def __len__(self) -> int:
        return len(self.points)

    def __getitem__(self, rows: Tensor) -> Chains:
        parts = self.points[rows], rows_of(self.conditions, rows), self.weights[rows]
        return Chains(*parts, self.equal_lengths)

    @property
    def lengths(self) -> Tensor:
        """The number of elements in each row."""
        return self.points.lengths

    @property
    def size(self) -> int:
        """The number of elements in all."""
        return int(self.lengths.sum())

    @property
    def common_length(self) -> int | None:
        """The length of all rows, if they have one."""
        return int(self.lengths[0]) if (self.lengths == self.lengths[0]).all() else None

    @cached_property
    def mean_length(self) -> float:
        """That of a row that is drawn by weight."""
        return float(self.weights @ self.lengths.double() / self.weights.sum())

    def holding(self, values: Tensor) -> Chains:
        """The same rows with other values for their points."""
        return replace(self, points=self.points.holding(values))

    def packed(self) -> Chains:
        """The same rows, one after another, without the values of any others."""

        def pack(part: Any) -> Any:
            return (
                Ragged.of_lengths(part.flat(), part.lengths) if isinstance(part, Ragged) else part
            )

        conditions = {name: pack(part) for name, part in self.conditions.items()}
        return replace(self, points=pack(self.points), conditions=conditions)

    def thinned(self, elements: float) -> Chains:
        """Random rows, with about so many elements at most."""
        if self.size <= elements:
            return self
        order = permutation(len(self))
        return self[order[: max(2, int((self.lengths[order].cumsum(0) <= elements).sum()))]]

    def pieces(self, longest: int) -> Chains:
        """Each row cut into the fewest equal pieces of at most this length."""
        counts = -(-self.lengths // longest)
        rows, place = (
            self[torch.repeat_interleave(counts)],
            Ragged.of_lengths(counts, counts).ranks(),
        )
        first, end = (
            rows.lengths * (place + k) // counts.repeat_interleave(counts) for k in (0, 1)
        )

        def cut(part: Any) -> Any:
            return (
                Ragged(part.values, part.starts + first, end - first)
                if isinstance(part, Ragged)
                else part
            )

        conditions = {name: cut(part) for name, part in rows.conditions.items()}
        return replace(rows, points=cut(rows.points), conditions=conditions)

    def hashes(self) -> Tensor:
        """A number for each row, the same for rows of the same points."""
        elements, rows = Rows(self.points.flat()).hashes(), torch.repeat_interleave(self.lengths)
        return torch.zeros_like(self.lengths).index_add(
            0, rows, elements * (2 * self.points.ranks() + 1)
        )

    def split(self, fewest: int) -> tuple[Chains, Chains | None]:
        """Hold a tenth out, if there are so many different rows. Copies stay together."""
        found, group = self.hashes().unique(return_inverse=True)
        if len(found) < fewest:
            return self, None
        share = min(_HELD_SHARE, _MOST_HELD_ELEMENTS / self.size)
        held = permutation(len(found))[group] < max(1, round(share * len(found)))
        return self[(~held).nonzero()[:, 0]], self[held.nonzero()[:, 0]]

    def padded(self, like: Tensor) -> Padded:
        """All rows, on the device of `like`, and with float conditions in its dtype."""
        index, mask = self.points.places()
        points = self.points.values[index.to(self.points.values.device)].to(like.device)
        return Padded(points, mask.to(like.device), as_taken_by_field(self.conditions, like))

    def batches(self, elements: int) -> list[Chains]:
        """All rows, in batches of about so many elements."""
        groups = [self[rows] for rows in self._groups.values()]
        sizes = [max(1, elements // int(group.lengths.max())) for group in groups]
        pairs = zip(groups, sizes, strict=True)
        return [
            group[rows] for group, size in pairs for rows in torch.arange(len(group)).split(size)
        ]

    def choose(self, n: int) -> Chains:
        """n rows of about one length, drawn by weight, or fewer if they are very long."""
        rows = self._choosers[int(self._group_of[self._choosers[None].choose(1)])]
        n = max(1, min(n, _MOST_BATCH_ELEMENTS // int(self.lengths[rows.points[0]])))
        return self[rows.points[rows.choose(n)]]

    def draw(self, n: int) -> Padded:
        """The same, padded."""
        return self.choose(n).padded(self.points.values)

    def identity(self) -> str:
        """A digest of the rows."""
        parts = [self.points, *self.conditions.values(), self.lengths, self.weights]
        return digest(
            "",
            {
                str(i): p.flat() if isinstance(p, Ragged) else p.contiguous()
                for i, p in enumerate(parts)
            },
        )

    @cached_property
    def _group_of(self) -> Tensor:
        return (
            self.lengths
            if self.equal_lengths
            else (self.lengths.log() / math.log(_LENGTH_RATIO)).long()
        )

    @cached_property
    def _groups(self) -> dict[int, Tensor]:
        keys, counts = self._group_of.unique(return_counts=True)
        return dict(
            zip(
                keys.tolist(),
                self._group_of.argsort(stable=True).split(counts.tolist()),
                strict=True,
            )
        )

    @cached_property
    def _choosers(self) -> dict[int | None, Rows]:
        groups: dict[int | None, Tensor] = {
            None: torch.arange(len(self)),
        }
        groups.update(self._groups.items())
        return {key: Rows(rows, weights=self.weights[rows]) for key, rows in groups.items()}
