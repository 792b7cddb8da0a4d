"""What every conditional path offers."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from torch import Tensor

from ..manifolds.base import Manifold


class PathSample(NamedTuple):
    """A point on a conditional path and its velocity, each (..., *point_shape).

    `valid`, of shape (...), is False where a simulated path stalled, and None if none can.
    """

    x_t: Tensor
    u_t: Tensor
    valid: Tensor | None = None


class Path(ABC):
    """A way from noise x0 at t = 0 to data x1 at t = 1.

    t is a number or a tensor over the leading batch axes.
    """

    manifold: Manifold
    times_per_pair: int = 1
    """How many times k the trainer draws for each pair, as t of shape (n, k) with points of
    shape (n, 1, *point_shape). A path that must be simulated asks for many."""

    @abstractmethod
    def sample(self, x0: Tensor, x1: Tensor, t: Tensor | float) -> PathSample:
        """The point x_t on the way from x0 to x1, and u_t = dx_t/dt."""

    @abstractmethod
    def velocity(self, x: Tensor, x1: Tensor, t: Tensor | float) -> Tensor:
        """The conditional field u_t(x | x1)."""
