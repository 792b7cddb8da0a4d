"""Rows from a function that simulates them."""

import math
from collections.abc import Callable
from time import monotonic
from typing import Any

import torch

from ..._inputs import refuse_rows
from ...fields.names import ConditionNames
from ...manifolds.base import Manifold
from .rows import Rows

_SET_UP_ROWS, _VALIDATION_SHARE = 5000, 0.2
_FIRST_CALL, _LARGEST_CALL, _FEWEST_SIMULATIONS = 64, 4096, 10
_POOL_NUMBERS = 2**24
# Under a time limit, a slow simulator gets this share of the time.
_TIME_SHARE = 0.5


class Simulator:
    """Rows from simulate(n) ↦ `points` or `(points, condition)`, of which it asks `most` at most.

    A simulation may be dear, so the rows go into a pool from which they are drawn again.
    """

    fits = repeats = False
    seconds = 0.0
    pool: Rows

    def __init__(self, manifold: Manifold, simulate: Callable[[int], Any], names: ConditionNames):
        self.manifold, self.simulate, self.names = manifold, simulate, names
        self.most, self.asked, self.calls, self.is_timed = math.inf, 0, 0, False
        self.started, self.spent = monotonic(), 0.0

    def limit(self, most: int | None, ranks: int, is_timed: bool) -> None:
        """Share `most` simulations among the ranks, and say whether the clock counts too."""
        if most is not None and (
            not hasattr(most, "__index__") or most < _FEWEST_SIMULATIONS * ranks
        ):
            raise ValueError(
                f"max_simulations must be an integer of {_FEWEST_SIMULATIONS * ranks} or more, "
                f"but it is {most!r}."
            )
        self.most, self.is_timed = math.inf if most is None else most // ranks, is_timed

    def draw(self, n: int) -> Rows:
        """n new rows."""
        pieces = [self._call(min(n, _LARGEST_CALL))]
        while (missing := n - sum(map(len, pieces))) > 0:
            pieces.append(self._call(min(missing, _LARGEST_CALL)))
        return Rows.join(pieces)[:n]

    def survey(self, deadline: float) -> Rows:
        """The first few thousand rows, for set-up."""
        self.surveyed = Rows.join(self._simulated(_SET_UP_ROWS, deadline, _FIRST_CALL))
        return self.surveyed

    def hold_out(self) -> tuple[Rows, Rows | None]:
        """The surveyed rows as training and validation rows."""
        rows = self.surveyed.shuffled()
        is_held = torch.arange(len(rows)) < _VALIDATION_SHARE * len(rows)
        if rows.labels is not None:
            is_held &= torch.isin(rows.labels, rows.labels[~is_held]).cpu()
        return (rows[~is_held], rows[is_held]) if is_held.sum() >= 2 else (rows, None)

    def fresh(self, n: int) -> Rows:
        """Up to n new rows, and enough from the pool to make 2n."""
        allowed = _TIME_SHARE * (monotonic() - self.started) - self.spent
        deadline = monotonic() + allowed if self.is_timed else math.inf
        new = self._simulated(n, deadline, 0)
        old = self.pool.draw(2 * n - min(n, sum(map(len, new))))
        if new:
            rows = Rows.join(new).map(torch.Tensor.cpu)
            if rows.labels is not None and self.surveyed.labels is not None:
                problem = "has a label that the first rows lacked. Simulate every label often."
                refuse_rows(
                    ~torch.isin(rows.labels, self.surveyed.labels), "The simulator", problem
                )
            numbers = sum(part[0].numel() for part in rows.parts() if part is not None)
            kept = self.most if self.most < math.inf else max(n, _POOL_NUMBERS // numbers)
            self.pool = Rows.join([rows, self.pool[: int(kept)]])
            return Rows.join([rows, old])
        return old

    def keep(self, rows: Rows) -> None:
        """Start the pool with the training rows of set-up."""
        self.pool = self.surveyed = Rows(rows.points, rows.condition).map(torch.Tensor.cpu)

    def restart(self) -> None:
        """A simulator has no order."""

    def identity(self) -> str:
        """What can be known of the rows without simulating them."""
        return f"simulator{self.most}"

    def _simulated(self, n: int, deadline: float, fewest: int) -> list[Rows]:
        """Calls for up to n rows, and for `fewest` however late it is."""
        pieces, end = [], min(self.most, self.asked + n)
        while self.asked < end:
            size = min(end - self.asked, max(_FIRST_CALL, self.asked), _LARGEST_CALL)
            if deadline < math.inf and self.spent:
                affordable = (deadline - monotonic()) * self.asked / self.spent
                size = min(size, max(affordable, fewest - self.asked))
            if size < 1:
                break
            pieces.append(self._call(int(size)))
        return pieces

    def _call(self, n: int) -> Rows:
        started, self.calls = monotonic(), self.calls + 1
        result = self.simulate(n)
        self.asked, self.spent = self.asked + n, self.spent + monotonic() - started
        parts = result if isinstance(result, tuple) else (result,)
        if result is None or isinstance(result, dict) or not 1 <= len(parts) <= 2:
            raise ValueError(
                f"The simulator returned {result!r:.60}. It must return n points, or the tuple "
                "(points, condition)."
            )
        name = f"The simulator's call {self.calls}"
        # A copy, since a simulator may fill the same arrays again.
        rows = Rows.of(self.manifold, name, self.names, *parts).map(torch.clone)
        shape = None if rows.condition is None else rows.condition.shape[1:]
        if self.calls > 1 and shape != self.shape:
            raise ValueError(
                f"{name} gave conditions of shape {shape}, and the first {self.shape}."
            )
        self.shape: torch.Size | None = shape
        return rows
