"""Schedules κ(t): the share of its starting distance that a path has left at time t."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ._stored import Stored


class Schedule(Stored):
    """κ falls from κ(0) = 1 to 0, or to a small κ_min, at t = 1.

    A subclass writes `kappa`. Any callable t ↦ κ(t) serves as a schedule too.
    """

    def __call__(self, t: Tensor | float) -> Tensor:
        """κ(t), with the shape of t."""
        return self.kappa(t if isinstance(t, Tensor) else torch.tensor(t, dtype=torch.float64))

    def kappa(self, t: Tensor) -> Tensor:
        """κ(t), elementwise."""
        raise NotImplementedError

    def with_rate(self, t: Tensor) -> tuple[Tensor, Tensor]:
        """κ(t) and dκ/dt, the latter by automatic differentiation unless overridden."""
        with torch.inference_mode(False):
            t = t.clone()
            return torch.func.jvp(self, (t,), (torch.ones_like(t),))[:2]


class Linear(Schedule):
    """κ = 1 − t."""

    def kappa(self, t: Tensor) -> Tensor:
        return 1 - t

    def with_rate(self, t: Tensor) -> tuple[Tensor, Tensor]:
        rate = t.new_full((), -1)
        return (t + rate).neg_(), rate


class Polynomial(Schedule):
    """κ = (1 − t)^power."""

    def __init__(self, power: float):
        if not 0 < power < math.inf:
            raise ValueError(f"power must be positive for κ to fall to 0, but it is {power}.")
        self.power = power

    def kappa(self, t: Tensor) -> Tensor:
        return (1 - t) ** self.power

    def with_rate(self, t: Tensor) -> tuple[Tensor, Tensor]:
        return self.kappa(t), -self.power * (1 - t) ** (self.power - 1)


class Cosine(Schedule):
    """κ = cos(πt/2)."""

    def kappa(self, t: Tensor) -> Tensor:
        # As a sine it is exactly 0 at t = 1.
        return torch.sin(math.pi / 2 * (1 - t))

    def with_rate(self, t: Tensor) -> tuple[Tensor, Tensor]:
        return self.kappa(t), -math.pi / 2 * torch.sin(math.pi / 2 * t)


class Exponential(Schedule):
    """κ = kappa_min^t, which spends equal time on each decade of distance."""

    def __init__(self, kappa_min: float):
        if not 0 < kappa_min < 1:
            raise ValueError(f"kappa_min must lie strictly between 0 and 1, but it is {kappa_min}.")
        self.kappa_min = kappa_min

    def kappa(self, t: Tensor) -> Tensor:
        return torch.exp(math.log(self.kappa_min) * t)

    def with_rate(self, t: Tensor) -> tuple[Tensor, Tensor]:
        kappa = self.kappa(t)
        return kappa, math.log(self.kappa_min) * kappa


class _Function(Schedule):
    def __init__(self, function: Callable[[Tensor], Tensor]):
        self.function = function

    def kappa(self, t: Tensor) -> Tensor:
        return self.function(t)


def as_schedule(schedule: Callable[[Tensor], Tensor] | None) -> Schedule:
    """A `Schedule` from one, from a callable t ↦ κ(t), or `Linear()` from None."""
    if schedule is None:
        return Linear()
    return schedule if isinstance(schedule, Schedule) else _Function(schedule)
