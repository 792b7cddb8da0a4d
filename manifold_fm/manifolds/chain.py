"""Any number of points of one space: in order, or without one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn, Self

from torch import Tensor

from .base import Manifold
from .charts import Chart
from .noise import some_points
from .power import Power
from .rigid import is_body, pose_factors, shifted
from .shapes import batch_shape


class AnyLength(Power):
    """What `Chain` and `Cloud` share. `point_shape` starts with −1, for any length."""

    element: Manifold
    rigid: bool
    is_ordered: bool

    def __init__(self, element: Manifold, *, rigid: bool = False):
        if isinstance(element, AnyLength):
            raise ValueError(f"An element needs a fixed size. Use Power in place of {element!r}.")
        vars(self).update(vars(Power(element, 1)))
        if rigid and not is_body(element):
            raise ValueError(
                f"Rigid motion acts on SO3() and on Product(SO3(), Euclidean(3)), not {element!r}."
            )
        del self.n
        self.element, self.rigid = element, bool(rigid)
        self._copies, self.point_shape, self.log_volume = (-1,), (-1, *element.point_shape), None

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.element!r}{', rigid=True' * self.rigid})"

    @property
    def dim(self) -> NoReturn:  # type: ignore[override]
        raise ValueError(
            f"{self!r} has no one dimension, which this call needs. For rows of one length, use "
            "`of_length`."
        )

    @property
    def is_centred(self) -> bool:
        """Whether positions count only relative to their mean."""
        return self.rigid and pose_factors(self.element) is not None

    def of_length(self, length: int) -> Power:
        """The space of the rows that have this many elements."""
        return Power(self.element, length)

    def tangent_basis(self, x: Tensor) -> Tensor:
        return sized(self, x).tangent_basis(x)

    def random_uniform(self, n: int, **options: Any) -> Tensor:  # type: ignore[override]
        raise ValueError(f"{self!r} has no one length. Use Uniform(space).sample(n, length=...).")

    def remedy(self, x: Tensor) -> str:
        return f"Pass a list of rows, each with any number of points of {self.element!r}."

    def as_points(self, values: Any, name: str = "data") -> Tensor:
        x = self.element.as_points(values, name)
        if not batch_shape(self.element, x):
            raise ValueError(f"{name} is one element. {self.remedy(x)}")
        return x

    def _with_factors(self, factors: Sequence[Manifold]) -> Self:
        return type(self)(factors[0], rigid=self.rigid)


class Chain(AnyLength):
    """Any number L of points of `element`, in order, of shape (..., L, *element.point_shape).

    The metric is the sum of the elements'. Rows of unequal length come as a list, or padded and
    with a `mask`. With `rigid`, on rotations or on poses, moving a whole row changes nothing: a
    density is then taken on the rows whose positions have the mean 0, in that subspace's volume.
    """

    is_ordered = True


class Cloud(AnyLength):
    """The same as `Chain`, but without an order: a density is the same for every listing."""

    is_ordered = False


class ElementChart(Chart):
    """Every element of a row in the `inner` chart. Under rigid motion, that must scale evenly."""

    manifold: AnyLength
    space: AnyLength

    def __init__(self, manifold: AnyLength, inner: Chart):
        self.manifold, self.inner = manifold, inner
        self.space = manifold._with_factors([inner.space])

    def encode(self, x: Tensor) -> Tensor:
        return self.inner.encode(x)

    def decode(self, z: Tensor) -> Tensor:
        return self.inner.decode(z)

    def log_det(self, z: Tensor, mask: Tensor | None = None) -> Tensor:
        """That of the elements inside the (..., L) mask."""
        element = self.space.element
        logs = self.inner.log_det(z).expand(batch_shape(element, z))
        total = (logs if mask is None else logs.where(mask, 0)).sum(-1)
        if not self.space.is_centred:
            return total
        start = some_points(element).to(z)[0]
        ends = map(self.decode, (start, shifted(element, start, z.new_tensor([1, 0, 0]))))
        return total - 3 * self.manifold.element.distance(*ends).log()


def sized(manifold: Manifold, x: Tensor) -> Manifold:
    """The space of fixed dimension that holds the points x."""
    if not isinstance(manifold, AnyLength):
        return manifold
    return manifold.of_length(x.shape[-len(manifold.point_shape)])


def element_of(manifold: Manifold) -> Manifold:
    """The space of the elements, where a call has named some by a mask or a length."""
    if not isinstance(manifold, Power):
        raise ValueError(
            f"`mask`, `length`, `known` and `keep` need a Chain, Cloud or Power, not {manifold!r}."
        )
    return manifold.manifold
