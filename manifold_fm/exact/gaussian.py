"""The flow between two independent Gaussians, in closed form."""

from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._inputs import as_floats, refuse_non_finite
from ..manifolds.base import safe_sqrt
from ..paths.gaussian import GaussianPath
from .covariances import LowRank, as_covariance
from .law import Gaussian, as_vectors
from .modes import Modes
from .times import as_times


class TrajectoryParts(NamedTuple):
    """Three (..., d) terms whose sum is the point on a trajectory.

    `on_subspace` lies in the range of Σ1, and `off_subspace` is the rest, which the flow shrinks
    where there is noise. The two are orthogonal if Σ0 is isotropic.
    """

    mean: Tensor
    on_subspace: Tensor
    off_subspace: Tensor


class _Moment(NamedTuple):
    """x_t = weight0·x0 + weight1·x1 at some times. Weights are (..., 1), variances by mode."""

    weight0: Tensor
    weight1: Tensor
    rate0: Tensor
    rate1: Tensor
    mean0: Tensor
    mean1: Tensor
    variances0: Tensor
    variances1: Tensor

    @property
    def mean(self) -> Tensor:
        return self.weight0 * self.mean0 + self.weight1 * self.mean1

    @property
    def variances(self) -> Tensor:
        return self.weight0.square() * self.variances0 + self.weight1.square() * self.variances1

    def over_variances(self, numerator: Tensor) -> Tensor:
        """numerator / variances, for a numerator that is 0 wherever they are."""
        variances = self.variances
        return numerator / torch.where(variances > 0, variances, 1)

    def swapped(self) -> "_Moment":
        return _Moment(*(self[index ^ 1] for index in range(len(self))))


class GaussianFlow:
    """The marginal flow of x_t = (1 − t)·x0 + t·x1, for x0 ~ N(μ0, Σ0) and x1 ~ N(μ1, Σ1).

    A mean is (d,) or one number. A covariance is one variance, (d,) variances, a (d, d) matrix or
    `LowRank`, and may be singular. Without a matrix, a point costs O(d·rank).

    With a `path`, x_t is that path's α_t·x1 + σ_t·x0 / noise_scale. For μ0 = 0 and
    Σ0 = noise_scale², `transport` then solves diffusion's probability-flow ODE.

    Points are (..., d). A time is a number or a tensor over the leading batch axes. All work is in
    float64, and results have the dtype and device of the points, or else of a tensor t.
    They are differentiable in points and times, but not in the means and covariances.
    """

    def __init__(
        self, mean0: Any, cov0: Any, mean1: Any, cov1: Any, *, path: GaussianPath | None = None
    ):
        given = {"mean0": mean0, "mean1": mean1, "cov0": cov0, "cov1": cov1}
        tensors = {
            name: value.basis if isinstance(value, LowRank) else as_floats(value, name)
            for name, value in given.items()
        }
        shaped = [value for value in tensors.values() if value.ndim] or [tensors["mean0"][None]]
        dim = len(shaped[0])
        self.dtype = reduce(torch.promote_types, [value.dtype for value in shaped])
        self.device = max((value.device for value in shaped), key=lambda at: at.type != "cpu")
        self.path = path or GaussianPath.optimal_transport(dim)
        self.manifold = self.path.manifold
        if self.manifold.dim != dim:
            raise ValueError(f"The path has {self.manifold.dim} dimensions. Build it with {dim}.")
        self._means = [_as_mean(tensors[name], dim, name) for name in ("mean0", "mean1")]
        self._means = [mean.to(self.device) for mean in self._means]
        covariances = [
            as_covariance(value if isinstance(value, LowRank) else tensors[name], dim, name)
            for name, value in (("cov0", cov0), ("cov1", cov1))
        ]
        self._modes = Modes(covariances[0], covariances[1], self.device)

    # The marginal laws

    def law(self, t: Any) -> Gaussian:
        """p_t = N(μ_t, Σ_t), with the batch shape of t."""
        now = self._at(t)
        return Gaussian(self._modes, now.mean, now.variances, self._dtype_of(t))

    @property
    def base(self) -> Gaussian:
        """p_0, so that `Flow(exact.manifold, exact.velocity, base=exact.base)` is this flow."""
        return self.law(0.0)

    def mean(self, t: Any) -> Tensor:
        """μ_t = (1 − t)·μ0 + t·μ1, of shape (..., d)."""
        return self.law(t).mean

    def covariance(self, t: Any) -> Tensor:
        """Σ_t = (1 − t)²·Σ0 + t²·Σ1, as a dense (..., d, d) matrix."""
        return self.law(t).covariance

    def sample(self, n: int, t: Any = 1.0, *, generator: torch.Generator | None = None) -> Tensor:
        """n draws from p_t, of shape (n, ..., d)."""
        return self.law(t).sample(n, generator=generator)

    def log_prob(self, x: Any, t: Any = 1.0) -> Tensor:
        """log p_t(x), of shape (...). Σ_t must have full rank."""
        x, now = self._locate(x, t)
        return Gaussian(self._modes, now.mean, now.variances, x.dtype).log_prob(x)

    def score(self, x: Any, t: Any) -> Tensor:
        """∇ log p_t(x) = −Σ_t⁻¹(x − μ_t). Σ_t must have full rank."""
        x, now = self._locate(x, t)
        return Gaussian(self._modes, now.mean, now.variances, x.dtype).score(x)

    # The motion

    def velocity(self, x: Any, t: Any) -> Tensor:
        """u_t(x) = dμ_t/dt + A_t(x − μ_t), with A_t = ½ (dΣ_t/dt) Σ_t⁺."""
        x, now = self._locate(x, t)
        drift = now.rate0 * now.mean0 + now.rate1 * now.mean1
        return (drift + self._apply(self._growth(now), x - now.mean)).to(x.dtype)

    def divergence(self, t: Any) -> Tensor:
        """div u_t = tr A_t, which is the same at every point, with the shape of t."""
        growth = self._growth(self._at(t))
        return (growth @ self._modes.multiplicity.to(growth)).to(self._dtype_of(t))

    def transport(self, x0: Any, t: Any = 1.0, *, start: Any = 0.0) -> Tensor:
        """φ_t(x0) = μ_t + Φ_t(x0 − μ_0): where the point that is x0 at time `start` is at t."""
        x0, now, moved = self._move(x0, t, start)
        return (now.mean + self._modes.decode(moved)).to(x0.dtype)

    def parts(self, x0: Any, t: Any, *, start: Any = 0.0) -> TrajectoryParts:
        """`transport`, split into the mean and the parts on and off the data's subspace."""
        x0, now, moved = self._move(x0, t, start)
        on = self._modes.decode(moved * (now.variances1 > 0))
        off = self._modes.decode(moved * (now.variances1 == 0))
        return TrajectoryParts(*(part.to(x0.dtype) for part in (now.mean.expand_as(on), on, off)))

    # The conditional laws

    def xt_given_x0(self, x0: Any, t: Any) -> Gaussian:
        """N((1 − t)·x0 + t·μ1, t²·Σ1)."""
        x0, now = self._locate(x0, t, "x0")
        return self._pinned(now.swapped(), x0)

    def xt_given_x1(self, x1: Any, t: Any) -> Gaussian:
        """N((1 − t)·μ0 + t·x1, (1 − t)²·Σ0)."""
        x1, now = self._locate(x1, t, "x1")
        return self._pinned(now, x1)

    def xt_given_both(self, x0: Any, x1: Any, t: Any) -> Gaussian:
        """The point (1 − t)·x0 + t·x1, with covariance 0."""
        dim = self._modes.dim
        x0, x1 = torch.broadcast_tensors(as_vectors(x0, dim, "x0"), as_vectors(x1, dim, "x1"))
        x1, now = self._locate(x1, t, "x1")
        return self._pinned(now._replace(mean0=x0, variances0=0 * now.variances0), x1)

    def x1_given_xt(self, x: Any, t: Any) -> Gaussian:
        """N(μ1 + t·Σ1Σ_t⁺(x − μ_t), Σ1 − t²·Σ1Σ_t⁺Σ1)."""
        x, now = self._locate(x, t)
        return self._posterior(now, x)

    def x0_given_xt(self, x: Any, t: Any) -> Gaussian:
        """N(μ0 + (1 − t)·Σ0Σ_t⁺(x − μ_t), Σ0 − (1 − t)²·Σ0Σ_t⁺Σ0)."""
        x, now = self._locate(x, t)
        return self._posterior(now.swapped(), x)

    def denoise(self, x: Any, t: Any) -> Tensor:
        """The ideal denoiser E[x1 | x_t = x], of shape (..., d)."""
        return self.x1_given_xt(x, t).mean

    def _pinned(self, now: _Moment, x1: Tensor) -> Gaussian:
        pinned = now._replace(mean1=x1, variances1=0 * now.variances1)
        return Gaussian(self._modes, pinned.mean, pinned.variances, x1.dtype)

    def _posterior(self, now: _Moment, x: Tensor) -> Gaussian:
        gain = now.over_variances(now.weight1 * now.variances1)
        # Where x_t has no variance it says nothing, and the prior stands.
        unexplained = now.over_variances(now.weight0.square() * now.variances0)
        variances = now.variances1 * torch.where(now.variances > 0, unexplained, 1)
        return Gaussian(
            self._modes, now.mean1 + self._apply(gain, x - now.mean), variances, x.dtype
        )

    def _growth(self, now: _Moment) -> Tensor:
        """The eigenvalues of A_t, by mode."""
        if _has_collapsed(now):
            raise ValueError(
                "The field is infinite at an end where a variance is 0: at t = 1 if cov1 lacks "
                "some of cov0's range, and at t = 0 the other way round. Keep t inside (0, 1), "
                "use transport to reach t = 1, or give the path a sigma_min."
            )
        return now.over_variances(
            now.weight0 * now.rate0 * now.variances0 + now.weight1 * now.rate1 * now.variances1
        )

    def _move(self, x0: Any, t: Any, start: Any) -> tuple[Tensor, _Moment, Tensor]:
        x0, now = self._locate(x0, t, "x0")
        before = self._at(start, x0, "start")
        if _has_collapsed(before):
            raise ValueError(
                "No flow map exists from this start (t = 0 by default): the law is singular there, "
                "with no variance in a direction that has some at other times, and a map cannot "
                "spread out a point. Pass a start inside (0, 1), or give that covariance full rank."
            )
        stretch = torch.where(before.variances > 0, before.over_variances(now.variances), 1)
        return x0, now, safe_sqrt(stretch) * self._modes.encode(x0 - before.mean)

    def _apply(self, gains: Tensor, y: Tensor) -> Tensor:
        return self._modes.decode(gains * self._modes.encode(y))

    def _locate(self, values: Any, t: Any, name: str = "x") -> tuple[Tensor, _Moment]:
        x = as_vectors(values, self._modes.dim, name)
        return x, self._at(t, x)

    def _at(self, t: Any, x: Tensor | None = None, name: str = "t") -> _Moment:
        if x is None:
            t = as_times(t).to(t.device if isinstance(t, Tensor) else self.device)
        else:
            t = as_times(t, x.shape[:-1], name).to(x.device)
        alpha, sigma, alpha_rate, sigma_rate = self.path.coefficients(t[..., None])
        ends = (*self._means, self._modes.variances0, self._modes.variances1)
        scale = self.path.noise_scale
        return _Moment(
            sigma / scale, alpha, sigma_rate / scale, alpha_rate, *(end.to(t) for end in ends)
        )

    def _dtype_of(self, t: Any) -> torch.dtype:
        return t.dtype if isinstance(t, Tensor) and t.is_floating_point() else self.dtype


def _has_collapsed(now: _Moment) -> bool:
    """Whether a mode that varies at other times has no variance now."""
    collapsed = (now.variances == 0) & (now.variances0 + now.variances1 > 0)
    return bool(torch.func.debug_unwrap(collapsed).any())


def _as_mean(mean: Tensor, dim: int, name: str) -> Tensor:
    if mean.shape not in ((), (dim,)):
        raise ValueError(f"{name} has shape {tuple(mean.shape)}. Pass ({dim},) or one number.")
    refuse_non_finite(mean, name)
    return mean.detach().double().expand(dim).clone()
