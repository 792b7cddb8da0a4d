"""What every conditional path offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._random import options
from ..distributions import Base
from ..manifolds.base import Manifold
from ..manifolds.chain import AnyLength, element_of
from ..manifolds.masks import as_mask, filled, is_per_element, where


class PathSample(NamedTuple):
    """A point on a conditional path and its velocity, each (..., *point_shape).

    `valid`, of shape (...), is False where a simulated path stalled, and None if none can.
    """

    x_t: Tensor
    u_t: Tensor
    valid: Tensor | None = None


@dataclass
class Kernels:
    """Smoothed rows: a normal law in the tangent space of each of n `centres`.

    Along the (n, dim, dim) `axes`, which are those of `tangent_basis` if None, it has the means
    `shifts` and the standard deviations `bandwidths`, each (n, dim) or (n, 1).
    """

    manifold: Manifold
    centres: Tensor
    shifts: Tensor
    bandwidths: Tensor
    axes: Tensor | None = None

    def map(self, function: Callable[[Tensor], Tensor]) -> "Kernels":
        """The kernels with `function` applied to each tensor, as for choosing rows."""
        centres, shifts, bandwidths = map(function, (self.centres, self.shifts, self.bandwidths))
        axes = None if self.axes is None else function(self.axes)
        return Kernels(self.manifold, centres, shifts, bandwidths, axes)

    def draw(self) -> Tensor:
        """One point of each kernel, (n, *point_shape)."""
        noise = torch.randn(len(self.centres), self.manifold.dim, **options(self.bandwidths))
        return self.manifold.exp(self.centres, self.tangent(self.shifts + self.bandwidths * noise))

    def tangent(self, z: Tensor) -> Tensor:
        """The tangents at the centres with (n, dim) components along the axes."""
        if self.axes is not None:
            z = torch.stack([(row * z).sum(-1) for row in self.axes.unbind(1)], 1)
        return self.manifold.from_coordinates(self.centres, z.to(self.centres))


class Path(ABC):
    """A way from noise x0 at t = 0 to data x1 at t = 1.

    A subclass sets `manifold` and writes `sample`. t is a number or a tensor over the leading
    batch axes. On rows of L elements, the library's paths also take a t and a `mask` of shape
    (..., L).
    """

    manifold: Manifold
    base: Base | None = None
    """The law that x0 must have, if the path needs a particular one."""
    times_per_pair: int = 1
    """How many times k the trainer draws for each pair, as t of shape (n, k) with points of
    shape (n, 1, *point_shape). A path that must be simulated asks for many."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.manifold!r})"

    @abstractmethod
    def sample(self, x0: Tensor, x1: Tensor, t: Tensor | float) -> PathSample:
        """The point x_t on the way from x0 to x1, and u_t = dx_t/dt."""

    def velocity(self, x: Tensor, x1: Tensor, t: Tensor | float) -> Tensor:
        """The conditional field u_t(x | x1). Training does not need it."""
        raise NotImplementedError(f"{self!r} has no conditional field in closed form.")

    def _on(self, element: Manifold) -> "Path":
        """The same path on the elements of its space."""
        raise ValueError(f"{self!r} takes one time for each row.")

    def _goes_by_element(self, t: Tensor | float, x: Tensor, y: Tensor) -> bool:
        space = self.manifold
        return isinstance(space, AnyLength) or is_per_element(
            space, t, x if x.ndim >= y.ndim else y
        )

    def _handed_on(self, x: Tensor, x1: Tensor, t: Tensor | float, mask: Any) -> tuple[Any, ...]:
        """The path that does the work, its arguments without padding, and the checked mask."""
        path = self
        if self._goes_by_element(t, x, x1):
            path = self._on(element_of(self.manifold))
        if mask is None:
            return path, (x, x1, t), None
        x, x1 = torch.broadcast_tensors(x, x1)
        mask = as_mask(self.manifold, mask, x)
        x1 = filled(x1, mask)
        t = filled(t.to(x), mask) if isinstance(t, Tensor) and t.shape == mask.shape else t
        return path, (where(mask, x, x1), x1, t), mask

    def _sample_elements(self, x0: Tensor, x1: Tensor, t: Tensor | float, mask: Any) -> PathSample:
        """`sample` with a mask or a time for each element. Padding gets the velocity 0."""
        path, arguments, mask = self._handed_on(x0, x1, t, mask)
        sample = path.sample(*arguments)
        return sample if mask is None else sample._replace(u_t=where(mask, sample.u_t, 0))

    def _element_velocity(self, x: Tensor, x1: Tensor, t: Tensor | float, mask: Any) -> Tensor:
        """The same for `velocity`."""
        path, arguments, mask = self._handed_on(x, x1, t, mask)
        v = path.velocity(*arguments)
        return v if mask is None else where(mask, v, 0)

    def sample_rows(self, x0: Tensor, x1: Tensor | Kernels, t: Tensor) -> PathSample:
        """`sample` for n rows, which may be smoothed, at t of shape (n,) or (n, k)."""
        x1 = (x1.draw() if isinstance(x1, Kernels) else x1).to(x0)
        return self.sample(x0, x1, t) if t.ndim == 1 else self.sample(x0[:, None], x1[:, None], t)
