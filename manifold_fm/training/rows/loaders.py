"""Rows from a `DataLoader`, epoch after epoch."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from time import monotonic
from typing import Any, Protocol, runtime_checkable

import torch
from torch.utils.data import DataLoader, IterableDataset, SequentialSampler

from ...fields.names import ConditionNames
from ...manifolds.base import Manifold
from .rows import Rows

_MOST_NUMBERS = 2**25
# A loader without a length may be endless, so less of it is read before training.
_MOST_ROWS, _MOST_UNSIZED_ROWS = 2**21, 2**18
# A sampler that draws at random needs several epochs to show its rows and their weights.
_MOST_EPOCHS, _ENOUGH_ROWS = 16, 2**16
# Two stretches differ if their means do by this many deviations, and by far more than chance.
_DRIFT, _DRIFT_ERRORS = 0.3, 12.0
_SHUFFLE = "Shuffle it, as DataLoader(..., shuffle=True) does."


@runtime_checkable
class _Reshuffled(Protocol):
    def set_epoch(self, epoch: int) -> None: ...


class Stream:
    """Rows from a loader of `points` or `(points, condition)` batches."""

    def __init__(self, manifold: Manifold, loader: DataLoader, names: ConditionNames):
        self.manifold, self.loader, self.names = manifold, loader, names
        self.sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
        self.batches, self.epochs = self._batches(), 0
        self.pending: list[Rows] = []
        self.fits = False
        """Whether a whole epoch was read within the limits, and can be held in memory."""
        self.repeats = False
        """Whether every epoch has the same rows."""
        self.seconds = 0.0
        """How long the last `fresh` rows took to read, or before those, the first epoch."""

    def _batches(self) -> Iterator[Rows | None]:
        """The batches, with None after each epoch."""
        while True:
            if isinstance(self.sampler, _Reshuffled):
                self.sampler.set_epoch(self.epochs)
            number, self.epochs = -1, self.epochs + 1
            for number, batch in enumerate(self.loader):
                yield Rows.of(self.manifold, f"data, batch {number}", self.names, *_parts(batch))
            if number < 0:
                raise ValueError("The DataLoader gave no batch. It must be able to start again.")
            yield None

    def keep(self, rows: Rows) -> None:
        """Take the rows of set-up as those with which later ones are compared."""
        self.surveyed = rows

    def restart(self) -> None:
        """Begin again, so that what follows does not depend on how much was read before."""
        self.batches, self.epochs, self.pending = self._batches(), 0, []

    def draw(self, n: int) -> Rows:
        """n of the next batches' rows, which are shuffled among themselves."""
        count = sum(map(len, self.pending))
        while count < n:
            if (batch := next(self.batches)) is not None:
                self.pending.append(batch)
                count += len(batch)
        rows = Rows.join(self.pending).shuffled()
        self.pending = [rows[n:]]
        return rows[:n]

    def epoch(self, most: float = math.inf, deadline: float = math.inf) -> tuple[Rows, bool]:
        """The rest of this epoch, or as much as the limits allow, and whether it ended."""
        pieces, count = [], 0
        while (batch := next(self.batches)) is not None:
            pieces.append(batch)
            count += len(batch)
            if count > most or count > 1 and monotonic() > deadline:
                break
        return Rows.join(pieces), batch is None

    def survey(self, deadline: float) -> Rows:
        """Rows that stand for all that the loader gives. Refuses one for which none can."""
        dataset, size = self.loader.dataset, math.prod(self.manifold.point_shape)
        most = _MOST_ROWS if hasattr(dataset, "__len__") else _MOST_UNSIZED_ROWS
        started = monotonic()
        first, self.fits = self.epoch(min(most, _MOST_NUMBERS // size), deadline)
        self.surveyed, self.seconds = first, self.fits * (monotonic() - started)
        if not self.fits:
            if not isinstance(dataset, IterableDataset) and isinstance(
                self.sampler, SequentialSampler
            ):
                raise ValueError(
                    f"Only the first {len(first):,} rows of the DataLoader could be read in the "
                    f"set-up's share of time and memory, and it gives its rows in order. {_SHUFFLE}"
                )
            self._refuse_drift(first[: len(first) // 2], first[len(first) // 2 :])
            return first
        epochs = [first]
        while len(epochs) < _MOST_EPOCHS and len(epochs) * len(first) < _ENOUGH_ROWS:
            rows, ended = self.epoch(deadline=deadline)
            if not ended:
                self.batches = self._batches()
            self.repeats = torch.equal(*(part.hashes().sort().values for part in (rows, first)))
            if self.repeats or not ended:
                break
            epochs.append(rows)
        self.surveyed = rows = Rows.join(epochs)
        return rows if len(epochs) == 1 else replace(rows, weights=rows.mass / len(epochs))

    def fresh(self, n: int) -> Rows:
        """About n further rows: whole epochs where those fit, so that order is no matter."""
        started = monotonic()
        if self.fits:
            epochs = [self.epoch()[0]]
            while not self.repeats and len(epochs) < _MOST_EPOCHS and sum(map(len, epochs)) < n:
                epochs.append(self.epoch()[0])
            rows = Rows.join(epochs)
        else:
            rows = self.draw(n)
            self._refuse_drift(self.surveyed, rows)
        self.seconds = monotonic() - started
        if rows.labels is not None and self.surveyed.labels is not None:
            unseen = rows.labels[~torch.isin(rows.labels, self.surveyed.labels)]
            if len(unseen):
                label = self.names.labels[int(unseen[0])] if self.names.labels else int(unseen[0])
                raise ValueError(
                    f"The label {label!r} is not among the first {len(self.surveyed):,} rows of "
                    f"the DataLoader, from which the classes were taken. {_SHUFFLE}"
                )
        return rows

    def _refuse_drift(self, earlier: Rows, later: Rows) -> None:
        """Compare ranks, which no tail can sway. Each rank's deviation is 1/√12."""
        a, b = (
            self.manifold.features(rows.shuffled().points[:2048])[:, :64].T
            for rows in (earlier, later)
        )
        if min(a.shape[1], b.shape[1]) < 256:
            return
        a, b = a.sort().values.contiguous(), b.contiguous()
        ranks = (torch.searchsorted(a, b) + torch.searchsorted(a, b, right=True)) / (2 * a.shape[1])
        shift = float((ranks.mean(1) - 0.5).abs().max()) * math.sqrt(12)
        if shift > max(_DRIFT, _DRIFT_ERRORS * math.sqrt(1 / a.shape[1] + 1 / b.shape[1])):
            raise ValueError(
                "The DataLoader's later rows differ from its earlier ones, as in a sorted file, "
                f"and it is too long to be held whole. {_SHUFFLE}"
            )

    def identity(self) -> str:
        """What can be known of the rows without reading them."""
        return f"{type(self.loader.dataset).__name__}{self.loader.batch_size}"


def _parts(batch: Any) -> list[Any]:
    if isinstance(batch, Mapping):
        raise ValueError(
            f"The DataLoader's batches are dicts with the keys {list(batch)}. Give it a "
            "`collate_fn` that returns points, or (points, condition)."
        )
    parts = list(batch) if isinstance(batch, list | tuple) else [batch]
    if len(parts) > 2:
        raise ValueError(
            f"The DataLoader's batches have {len(parts)} items, and only points and one condition "
            "can be used. Join further conditions into one, and weigh rows by the sampler."
        )
    return parts
