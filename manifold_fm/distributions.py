"""Base distributions. Densities are per unit of Riemannian volume."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from ._inputs import as_floats, refuse_oversized
from ._modes import with_float64
from .manifolds.base import Manifold
from .manifolds.chain import AnyLength, element_of
from .manifolds.masks import centred, is_centred, masked_space, where
from .manifolds.noise import has_standard, random_standard, standard_log_prob
from .manifolds.ragged import mask_of, read_lengths, read_rows
from .manifolds.rigid import unit_of_position
from .manifolds.shapes import batch_shape, per_point

_BISECTIONS = 22


class Base(Protocol):
    """What a flow starts from: any law with these two methods."""

    def sample(
        self, n: int, *, generator: Any = None, dtype: Any = None, device: Any = None
    ) -> Tensor:
        """n points, of shape (n, *point_shape)."""

    def log_prob(self, x: Tensor) -> Tensor:
        """The log density per unit of Riemannian volume, of shape (...)."""


class Distribution:
    """A `Base` that checks its input, and may depend on a condition.

    A subclass writes `_draw` and `_log_prob`, or on chains `_draw_rows` and `_log_prob_rows`.
    """

    manifold: Manifold
    dtype: torch.dtype | None = None
    device: torch.device | None = None

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.manifold!r})"

    def sample(
        self,
        n: int,
        *,
        generator: torch.Generator | None = None,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        length: int | None = None,
        mask: Any = None,
    ) -> Tensor:
        """n points, of shape (n, *point_shape). Rows of elements take a `length` or a `mask`."""
        device = device or (mask.device if isinstance(mask, Tensor) else None)
        device = device or self.device or (generator.device if generator else None)
        dtype = dtype or self.dtype or torch.get_default_dtype()
        check_count(n, self.manifold, dtype)
        home = generator.device if generator else device and with_float64(torch.device(device))
        if mask is None and length is None and not isinstance(self.manifold, AnyLength):
            return self._draw(n, generator, dtype, home).to(device)
        mask = _mask_for(self.manifold, n, length, mask).to(home)
        return self._draw_rows(mask, generator, dtype).to(device)

    def log_prob(self, x: Any, *, mask: Any = None) -> Tensor:
        """The log density at (..., *point_shape) points, of shape (...).

        Rows of elements may come as a list, or with a `mask`, (..., L), of the elements that count.
        """
        if mask is not None or isinstance(self.manifold, AnyLength):
            rows, real = read_rows(self.manifold, x, mask, "x")
            x, home = rows.padded(), with_float64(rows.values.device)
            mask = mask_of(rows.lengths, real)
            logs = self._log_prob_rows(x.to(home), mask.to(home)).to(x.device)
            return logs if rows.batch is None else logs.view(rows.batch)
        points = self.manifold.as_points(x, "x")
        return self._log_prob(points.to(with_float64(points.device))).to(points.device)

    def given(self, condition: Any, guidance: float = 1.0) -> Distribution:
        """The law for one condition, or for one in each row. Most laws ignore it."""
        return self

    def _draw_rows(
        self, mask: Tensor, generator: torch.Generator | None, dtype: torch.dtype
    ) -> Tensor:
        """A padded row for each row of the (n, L) mask. By default, elements are independent."""
        space, n = self.manifold, len(mask)
        if not isinstance(space, AnyLength):
            return self._draw(n, generator, dtype, mask.device)
        x = self._elements()[0]._draw(mask.numel(), generator, dtype, mask.device)
        return centred(space, x.unflatten(0, mask.shape), mask)

    def _log_prob_rows(self, x: Tensor, mask: Tensor) -> Tensor:
        """The (n,) log densities of padded rows."""
        laws, x = self._elements(), centred(self.manifold, x, mask)
        logs = torch.cat(
            [law._log_prob(part) for law, part in zip(laws, x.chunk(len(laws), 1), strict=True)], 1
        )
        total, space = where(mask, logs, 0).sum(1), self.manifold
        if not is_centred(space):
            return total
        # Centring takes away three axes of a standard normal law, each of some length.
        return total + 3 * math.log(math.sqrt(math.tau) * unit_of_position(space.element))

    def _elements(self) -> list[Distribution]:
        """The law of each element of a row, or one for all."""
        raise ValueError(f"{self!r} takes no mask. Fit a flow on Chain(element) for that.")

    def _draw(
        self, n: int, generator: torch.Generator | None, dtype: torch.dtype, device: Any
    ) -> Tensor:
        raise NotImplementedError

    def _log_prob(self, x: Tensor) -> Tensor:
        raise NotImplementedError


def check_count(n: int, manifold: Manifold, dtype: torch.dtype) -> None:
    """Refuse a number of samples that is not a whole number of 0 or more, or is beyond memory."""
    if not hasattr(n, "__index__") or n < 0:
        raise ValueError(f"n must be an integer of 0 or more, but it is {n!r}.")
    refuse_oversized(int(n) * abs(math.prod(manifold.point_shape)), dtype, f"{n:,} samples")


def _mask_for(manifold: Manifold, n: int, length: Any, mask: Any) -> Tensor:
    lengths, real = read_lengths(manifold, n, length, mask)
    if lengths is None:
        raise ValueError(
            f"Pass `length`, or a `mask`, to say how long the rows of {manifold!r} are."
        )
    return mask_of(lengths, real)


def base_given(base: Base, condition: Any, guidance: float = 1.0) -> Base:
    """Where a flow starts under `condition`, for a base of ours or of the user's."""
    return base.given(condition, guidance) if isinstance(base, Distribution) else base


class Standard(Distribution):
    """Uniform on a compact space, N(0, I) on a Euclidean one, and factor by factor on products."""

    def __init__(self, manifold: Manifold):
        if not has_standard(manifold):
            raise ValueError(
                f"{manifold!r} has no standard base. Use WrappedNormal(manifold, loc, scale)."
            )
        self.manifold = manifold

    def _draw(
        self, n: int, generator: torch.Generator | None, dtype: torch.dtype, device: Any
    ) -> Tensor:
        return random_standard(self.manifold, n, generator=generator, dtype=dtype, device=device)

    def _log_prob(self, x: Tensor) -> Tensor:
        return standard_log_prob(self.manifold, x)

    def _elements(self) -> list[Distribution]:
        return [Standard(element_of(self.manifold))]


class Uniform(Standard):
    """The density 1 / volume, on a compact manifold."""

    def __init__(self, manifold: Manifold):
        if masked_space(manifold).log_volume is None:
            raise ValueError(
                f"{manifold!r} has no uniform distribution, since its volume is infinite or "
                "unknown. Use WrappedNormal(manifold, loc, scale)."
            )
        super().__init__(manifold)


class WrappedNormal(Distribution):
    """x = exp(loc, v), for a normal tangent v that is redrawn if it passes the cut locus.

    p(x) = N(log_loc x) / (acceptance rate · |det d exp|). `scale` is a standard deviation in
    geodesic length: one number, or one for each axis of `tangent_basis(loc)`. On a chain or a
    cloud, `loc` and `scale` are those of every element.
    """

    def __init__(self, manifold: Manifold, loc: Any, scale: Any):
        if not manifold.has_geodesics:
            raise ValueError(f"{manifold!r} has no closed-form log. Use Uniform(manifold).")
        self.manifold = manifold
        if isinstance(manifold, AnyLength):
            if manifold.rigid:
                raise ValueError("Rigid motion would change a wrapped normal. Use Standard(space).")
            manifold = manifold.element
        loc, scale = manifold.as_points(loc, "loc"), as_floats(scale, "scale")
        if batch_shape(manifold, loc):
            raise ValueError(f"loc must be one point, but it has shape {tuple(loc.shape)}.")
        if scale.shape not in ((), (manifold.dim,)) or not ((scale > 0) & scale.isfinite()).all():
            raise ValueError(f"scale must be one positive number, or {manifold.dim} of them.")
        self._space, self.loc, self.scale = manifold, loc, scale
        self.dtype, self.device = loc.dtype, loc.device
        self._accepted: tuple[Tensor, float] | None = None

    def _elements(self) -> list[Distribution]:
        if self._space is not self.manifold:
            return [self]
        element, (loc, scale) = element_of(self.manifold), self._parameters(self.loc.device)
        return list(map(partial(WrappedNormal, element), loc, scale.view(len(loc), -1)))

    def _parameters(self, device: Any) -> tuple[Tensor, Tensor]:
        loc = self._space.project(self.loc.to(device, torch.float64))
        return loc, as_floats(self.scale, "scale").to(loc).expand(self._space.dim)

    def _draw(
        self, n: int, generator: torch.Generator | None, dtype: torch.dtype, device: Any
    ) -> Tensor:
        manifold, (loc, scale) = self._space, self._parameters(device)
        kept: list[Tensor] = []
        while not kept or sum(map(len, kept)) < n:
            missing = n - sum(map(len, kept))
            count = min(math.ceil(missing * math.exp(-self._log_acceptance)), max(n, 2**18))
            noise = loc.new_empty(count, manifold.dim).normal_(generator=generator)
            v = manifold.from_coordinates(loc, noise * scale)
            kept.append(v if manifold.has_global_log else v[manifold.before_cut_locus(loc, v)])
        return manifold.project(manifold.exp(loc, torch.cat(kept)[:n]).to(dtype))

    def _log_prob(self, x: Tensor) -> Tensor:
        manifold, (loc, scale) = self._space, self._parameters(x.device)
        v = manifold.log(loc, manifold.project(x.double()))
        squares = (manifold.to_coordinates(loc, v) / scale).square().sum(-1)
        normal = -(squares + manifold.dim * math.log(2 * math.pi)) / 2 - scale.log().sum()
        return (normal - manifold.log_det_exp(loc, v) - self._log_acceptance).to(x.dtype)

    @property
    def _log_acceptance(self) -> float:
        if self._space.has_global_log:
            return 0.0
        loc, scale = (part.detach() for part in self._parameters("cpu"))
        key = torch.cat([loc.flatten(), scale])  # The user may have changed either.
        if self._accepted is None or not torch.equal(self._accepted[0], key):
            self._accepted = key, self._integrate_acceptance(loc, scale)
        return self._accepted[1]

    def _integrate_acceptance(self, loc: Tensor, scale: Tensor) -> float:
        """Bisects for the cut locus along quasi-random directions, and integrates radii exactly."""
        manifold, dim = self._space, self._space.dim
        sobol = torch.quasirandom.SobolEngine(dim, scramble=True, seed=0)

        def mean_rate(count: int) -> float:
            normal = torch.special.ndtri(sobol.draw(count, dtype=loc.dtype).clamp(1e-9, 1 - 1e-9))
            rays = manifold.from_coordinates(loc, torch.nn.functional.normalize(normal) * scale)
            inside, step = loc.new_zeros(count), math.sqrt(dim) + 7
            for _ in range(_BISECTIONS):
                step /= 2
                short = manifold.before_cut_locus(loc, per_point(manifold, inside + step) * rays)
                inside += step * short
            radii = inside + step / 2
            return float(torch.special.gammainc(loc.new_tensor(dim / 2), radii**2 / 2).mean())

        rate = mean_rate(128)
        for count in (128 * 2**doubling for doubling in range(7)):
            before, rate = rate, (rate + mean_rate(count)) / 2
            if abs(rate - before) <= 1e-4 * rate:
                break
        if rate < 1e-4:
            raise ValueError(
                f"scale is so wide that nearly every draw passes the cut locus of {manifold!r}. "
                "Use a smaller scale, or Uniform(manifold)."
            )
        return math.log(rate)


class SourceData(Distribution):
    """The base of a flow that starts from a data set, whose rows the model does not keep."""

    def __init__(self, manifold: Manifold):
        self.manifold = manifold

    def _refuse(self, *_: Any) -> Tensor:
        raise ValueError(
            "This flow starts from a source data set, so it has no noise to sample and no "
            "density. Call `transport` on source points."
        )

    _draw = _log_prob = _refuse  # type: ignore[assignment]
