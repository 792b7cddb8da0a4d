"""What `Product` and `Power` share: a geometry that hands each operation to its factors."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .base import ROUNDING, FramedManifold, Manifold, safe_sqrt
from .charts import Chart, Whiten, Whitening, fit_chart
from .euclidean import Euclidean
from .shapes import batch_shape, flatten
from .wrapping import unwrap, wrap, wraps_once


class Composite(FramedManifold):
    """Factors with weighted metrics, each repeated over the batch axes `copies`.

    A subclass says only how a point is laid out.
    """

    def __init__(
        self, factors: Sequence[Manifold], weights: Sequence[float], copies: tuple[int, ...]
    ):
        for factor in factors:
            if not isinstance(factor, Manifold):
                raise ValueError(f"Each factor must be a manifold, like Sphere(2), not {factor!r}.")
        self.factors, self.weights, self._copies = tuple(factors), tuple(weights), copies
        count = math.prod(copies)
        self.dim = count * sum(factor.dim for factor in factors)
        self.has_geodesics = all(factor.has_geodesics for factor in factors)
        self.is_smooth = all(factor.is_smooth for factor in factors)
        self.has_global_log = all(factor.has_global_log for factor in factors)
        self.has_constant_metric = all(factor.has_constant_metric for factor in factors)
        self._log_volume_gain = count * sum(
            factor.dim / 2 * math.log(weight)
            for factor, weight in zip(factors, weights, strict=True)
        )
        volumes = [factor.log_volume for factor in factors if factor.log_volume is not None]
        if len(volumes) == len(factors):
            self.log_volume = count * sum(volumes) + self._log_volume_gain

    @abstractmethod
    def _split(self, x: Tensor) -> Sequence[Tensor]:
        """Each factor's part of x, of shape (..., *copies, *factor.point_shape)."""

    @abstractmethod
    def _join(self, parts: Sequence[Tensor]) -> Tensor:
        """The inverse of `_split`."""

    @abstractmethod
    def _with_factors(self, factors: Sequence[Manifold]) -> Composite:
        """The same layout over other factors, without weights."""

    def exp(self, x: Tensor, v: Tensor) -> Tensor:
        return self._join(self._each("exp", x, v))

    def log(self, x: Tensor, y: Tensor) -> Tensor:
        return self._join(self._each("log", x, y))

    def metric(self, x: Tensor, u: Tensor, v: Tensor) -> Tensor:
        return self._sum(self._weighted(self._each("metric", x, u, v), 1))

    def project(self, x: Tensor) -> Tensor:
        return self._join(self._each("project", x))

    def to_tangent(self, x: Tensor, v: Tensor) -> Tensor:
        return self._join(self._each("to_tangent", x, v))

    def distance(self, x: Tensor, y: Tensor) -> Tensor:
        return self._pythagoras(self._each("distance", x, y))

    def premetric(self, x: Tensor, y: Tensor) -> Tensor:
        return self._pythagoras(self._each("premetric", x, y))

    def offset(self, x: Tensor, y: Tensor) -> Tensor:
        return self._join(self._each("offset", x, y))

    def geodesic(self, x: Tensor, y: Tensor, s: Tensor, rate: Tensor) -> tuple[Tensor, Tensor]:
        if self._copies:
            s, rate = s[..., None], rate[..., None]
        points, velocities = zip(*self._each("geodesic", x, y, shared=(s, rate)), strict=True)
        return self._join(points), self._join(velocities)

    def retract(self, x: Tensor, v: Tensor) -> Tensor:
        return self._join(self._each("retract", x, v))

    def pull_back(self, x: Tensor, v: Tensor, y: Tensor, u: Tensor) -> Tensor:
        return self._join(self._each("pull_back", x, v, y, u))

    def constrain(self, x: Tensor, v: Tensor) -> Tensor:
        return self._join(self._each("constrain", x, v))

    def steer(self, x: Tensor, v: Tensor) -> Tensor:
        return self._join(self._each("steer", x, v))

    def to_coordinates(self, x: Tensor, v: Tensor) -> Tensor:
        return self._concatenate(self._weighted(self._each("to_coordinates", x, v), 0.5))

    def from_coordinates(self, x: Tensor, coordinates: Tensor) -> Tensor:
        return self._move(lambda factor, *parts: factor.from_coordinates(*parts), x, coordinates)

    def log_det_exp(self, x: Tensor, v: Tensor) -> Tensor:
        return self._sum(self._each("log_det_exp", x, v))

    def before_cut_locus(self, x: Tensor, v: Tensor) -> Tensor:
        return self._all(self._each("before_cut_locus", x, v))

    def random_uniform(self, n: int, **options: Any) -> Tensor:  # type: ignore[override]
        return self._draw(lambda factor, count: factor.random_uniform(count, **options), n)

    def features(self, x: Tensor) -> Tensor:
        return self._concatenate(self._weighted(self._each("features", x), 0.5))

    def contains(self, x: Tensor, tolerance: float = ROUNDING) -> Tensor:
        return self._all(self._each("contains", x, shared=(tolerance,)))

    def _each(
        self, method: str | Callable[..., Any], *tensors: Tensor, shared: tuple[Any, ...] = ()
    ) -> list[Any]:
        """Call a method or function of every factor on its parts of `tensors`, and `shared`."""
        rows = zip(self.factors, *map(self._split, tensors), strict=True)
        if callable(method):
            return [method(*row) for row in rows]
        return [getattr(factor, method)(*parts, *shared) for factor, *parts in rows]

    def _move(self, move: Callable[..., Tensor], x: Tensor, coordinates: Tensor) -> Tensor:
        """Join move(factor, its part of x, its block of the coordinates) over the factors."""
        blocks = self._weighted(self._blocks(coordinates), -0.5)
        return self._join(list(map(move, self.factors, self._split(x), blocks)))

    def _draw(self, draw: Callable[[Manifold, int], Tensor], n: int) -> Tensor:
        shape = (n, *self._copies)
        return self._join([draw(f, math.prod(shape)).unflatten(0, shape) for f in self.factors])

    def _weighted(self, values: Iterable[Tensor], power: float) -> list[Tensor]:
        pairs = zip(values, self.weights, strict=True)
        return [value if weight == 1 else value * weight**power for value, weight in pairs]

    def _sum(self, values: Sequence[Tensor]) -> Tensor:
        total = sum(values[1:], values[0])
        return total.sum(-1) if self._copies else total

    def _all(self, flags: Sequence[Tensor]) -> Tensor:
        return self._sum([(~flag).int() for flag in flags]) == 0

    def _pythagoras(self, lengths: Sequence[Tensor]) -> Tensor:
        return safe_sqrt(self._sum(self._weighted((length.square() for length in lengths), 1)))

    def _concatenate(self, blocks: Sequence[Tensor]) -> Tensor:
        """Blocks of shape (..., *copies, width), whose batch axes broadcast, as one vector."""
        if any(block.shape[:-1] != blocks[0].shape[:-1] for block in blocks):
            batch = torch.broadcast_tensors(*(block[..., 0] for block in blocks))[0].shape
            blocks = [block.expand(*batch, -1) for block in blocks]
        return torch.cat(list(blocks), -1).flatten(-1 - len(self._copies))

    def _blocks(self, coordinates: Tensor) -> Sequence[Tensor]:
        """(..., dim) as one (..., *copies, factor.dim) block for each factor."""
        dims = [factor.dim for factor in self.factors]
        return coordinates.unflatten(-1, (*self._copies, sum(dims))).split(dims, -1)


def leaves(manifold: Manifold, is_leaf: Callable[[Manifold], bool]) -> Iterator[Manifold]:
    """The outermost spaces that pass the test: the manifold, or else factors at any depth."""
    if is_leaf(manifold):
        yield manifold
    elif isinstance(manifold, Composite):
        for factor in manifold.factors:
            yield from leaves(factor, is_leaf)


wraps_once.register(Composite, lambda manifold: all(map(wraps_once, manifold.factors)))
wrap.register(Composite, lambda manifold, x, coordinates: manifold._move(wrap, x, coordinates))


@unwrap.register
def _(manifold: Composite, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    blocks, stretches = zip(*manifold._each(unwrap, x, y), strict=True)
    return manifold._concatenate(manifold._weighted(blocks, 0.5)), manifold._sum(stretches)


class FactorChart(Chart):
    """Each factor in its own chart, or as it is where that is None, with the weights removed.

    With a `whitening`, every chart is flat and the space is one `Euclidean`.
    """

    manifold: Composite

    def __init__(
        self, manifold: Composite, charts: Sequence[Chart | None], whitening: Whitening | None
    ):
        self.manifold, self.charts, self.whitening = manifold, charts, whitening
        pairs = zip(manifold.factors, charts, strict=True)
        self._charted = manifold._with_factors([chart.space if chart else f for f, chart in pairs])
        self.space = self._charted if whitening is None else Euclidean(manifold.dim)

    @classmethod
    def around(cls, manifold: Composite, points: Tensor, whiten: Whiten) -> FactorChart | None:
        """The chart that suits (n, *point_shape) points, or None if it would change nothing."""
        pairs = zip(manifold.factors, manifold._split(points), strict=True)
        charts = [
            fit_chart(f, part.movedim(0, len(manifold._copies)).reshape(-1, *f.point_shape), whiten)
            for f, part in pairs
        ]
        if not any(charts) and all(weight == 1 for weight in manifold.weights):
            return None
        apart = cls(manifold, charts, None)
        if not all(chart and isinstance(chart.space, Euclidean) for chart in charts):
            return apart
        return cls(manifold, charts, whiten(flatten(apart.space, apart.encode(points))))

    def encode(self, x: Tensor) -> Tensor:
        z = self._charted._join(self._each("encode", self.manifold._split(x)))
        return z if self.whitening is None else self.whitening.encode(flatten(self._charted, z))

    def decode(self, z: Tensor) -> Tensor:
        return self.manifold._join(self._each("decode", self._parts(z)))

    def log_det(self, z: Tensor) -> Tensor:
        pairs = zip(self.charts, self._parts(z), strict=True)
        logs = [chart.log_det(part) for chart, part in pairs if chart]
        total = z.new_full(batch_shape(self.space, z), self.manifold._log_volume_gain)
        total = total + self.manifold._sum(logs) if logs else total
        return total if self.whitening is None else total + self.whitening.log_det(z)

    def _parts(self, z: Tensor) -> Sequence[Tensor]:
        if self.whitening is None:
            return self._charted._split(z)
        return self._charted._blocks(self.whitening.decode(z))

    def _each(self, method: str, parts: Sequence[Tensor]) -> list[Tensor]:
        pairs = zip(self.charts, parts, strict=True)
        return [getattr(chart, method)(part) if chart else part for chart, part in pairs]


fit_chart.register(Composite, FactorChart.around)
