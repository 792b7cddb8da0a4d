"""Training rows, held in memory or streamed from a `DataLoader`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from .._inputs import as_tensor, as_weights
from ..fields.conditions import as_condition
from ..flows.files import digest
from ..manifolds.base import Manifold


@dataclass
class Rows:
    """Points (n, *point_shape), each with an optional condition, weight and paired source."""

    points: Tensor
    condition: Tensor | None = None
    weights: Tensor | None = None
    source: Tensor | None = None

    @classmethod
    def of(
        cls, manifold: Manifold, name: str, points: Any, condition: Any = None, weights: Any = None
    ) -> Rows:
        """Validated rows from users' input."""
        points = manifold.as_points(points, name).detach()
        batch = manifold.batch_shape(points)
        if len(batch) != 1 or not len(points):
            raise ValueError(
                f"{name} has shape {tuple(points.shape)}. Pass one or more rows, each one point: "
                f"(n, {', '.join(map(str, manifold.point_shape))})."
            )
        if condition is not None:
            condition = as_tensor(condition, "condition").detach()
            if condition.shape[:1] != batch:
                raise ValueError(
                    f"The condition has shape {tuple(condition.shape)}, but {name} has "
                    f"{len(points)} rows. Pass one label or feature vector per row."
                )
            condition = as_condition(condition, batch)
        weights = None if weights is None else as_weights(weights, len(points))
        return cls(points, condition, weights).map(lambda part: part.to(points.device).clone())

    def __len__(self) -> int:
        return len(self.points)

    def __getitem__(self, index: Tensor | slice) -> Rows:
        return self.map(lambda part: part[index])

    @property
    def labels(self) -> Tensor | None:
        """The condition, of shape (n,), if it is one integer per row."""
        condition = self.condition
        if condition is None or condition.is_floating_point() or condition.numel() != len(self):
            return None
        return condition.flatten()

    def distinct(self) -> Rows:
        """Each row once, with the total weight of its copies."""
        parts = [part for part in (self.points, self.condition, self.source) if part is not None]
        # Adding 0 turns −0 into 0, so that equal rows have equal bytes.
        flat = torch.cat([part.reshape(len(self), -1).double() + 0 for part in parts], 1).numpy()
        whole = flat.view(np.dtype((np.void, flat.shape[1] * 8)))[:, 0]
        _, first, group = np.unique(whole, return_index=True, return_inverse=True)
        weights = np.bincount(group, None if self.weights is None else self.weights.numpy())
        return replace(self[torch.from_numpy(first)], weights=torch.from_numpy(weights).double())

    def parts(self) -> list[Tensor | None]:
        """The four fields, in order."""
        return [self.points, self.condition, self.weights, self.source]

    def map(self, function: Callable[[Tensor], Tensor]) -> Rows:
        """The same rows, with `function` applied to each part that they have."""
        return Rows(
            function(self.points), *(p if p is None else function(p) for p in self.parts()[1:])
        )

    @classmethod
    def join(cls, pieces: list[Rows]) -> Rows:
        """The rows of all pieces, which have the same parts."""
        columns: Any = zip(*(piece.parts() for piece in pieces), strict=True)
        joined: Any = (None if column[0] is None else torch.cat(column) for column in columns)
        return cls(*joined)

    @cached_property
    def _cumulative(self) -> Tensor | None:
        return None if self.weights is None else self.weights.cumsum(0) / self.weights.sum()

    def choose(self, n: int) -> Tensor:
        """n row numbers, drawn by weight with replacement."""
        if self._cumulative is None:
            return torch.randint(len(self), (n,), device=self.points.device)
        draws = torch.rand(n, dtype=torch.float64, device=self.points.device)
        return torch.searchsorted(self._cumulative, draws, right=True).clamp_max(len(self) - 1)

    def draw(self, n: int) -> Rows:
        """n rows, drawn by weight with replacement."""
        return self[self.choose(n)]

    def identity(self) -> str:
        """A digest of the rows."""
        return digest("", {str(i): p for i, p in enumerate(self.parts()) if p is not None})


class Stream:
    """Rows from a loader of `points` or `(points, condition)` batches, epoch after epoch."""

    def __init__(self, manifold: Manifold, loader: DataLoader):
        self.manifold, self.loader = manifold, loader
        self.epochs = 0
        self.batches = self._batches()
        self.pending: list[Rows] = []

    def _batches(self) -> Iterator[Rows]:
        while True:
            number = -1
            for number, batch in enumerate(self.loader):
                parts = batch if isinstance(batch, list | tuple) else [batch]
                yield Rows.of(self.manifold, f"data, batch {number}", *parts[:2])
            if number < 0:
                raise ValueError("The DataLoader gave no batch. It must be able to start again.")
            self.epochs += 1

    def draw(self, n: int) -> Rows:
        """The next n rows, shuffled among themselves."""
        count = sum(map(len, self.pending))
        while count < n:
            self.pending.append(next(self.batches))
            count += len(self.pending[-1])
        rows = Rows.join(self.pending)
        self.pending = [rows[n:]]
        return rows[torch.randperm(n, device=rows.points.device)]

    def preview(self, n: int) -> tuple[Rows, Stream | None]:
        """The first n rows or so, and this stream, or None if those rows are all that it has."""
        pieces: list[Rows] = []
        count = 0
        while count < n:
            piece = next(self.batches)
            if self.epochs:
                return Rows.join(pieces), None
            pieces.append(piece)
            count += len(piece)
        self.pending = pieces
        return Rows.join(pieces), self

    def identity(self) -> str:
        """What can be known of the rows without reading them."""
        return f"{type(self.loader.dataset).__name__}{self.loader.batch_size}"
