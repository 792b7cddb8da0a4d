"""The normal laws that a Gaussian flow passes through."""

import math
from typing import Any

import torch
from torch import Tensor

from .._inputs import as_floats, refuse_non_finite
from ..distributions import Distribution
from ..manifolds.base import safe_sqrt
from ..manifolds.euclidean import Euclidean
from .modes import Modes

_LARGEST_DENSE_DIM = 2**14


def as_vectors(values: Any, dim: int, name: str) -> Tensor:
    """Users' input as finite points of shape (..., dim). It works under `vmap` too."""
    x = as_floats(values, name)
    if x.shape[-1:] != (dim,):
        raise ValueError(f"{name} has shape {tuple(x.shape)}. Pass points of shape (..., {dim}).")
    refuse_non_finite(torch.func.debug_unwrap(x), name, 1)
    return x


class Gaussian(Distribution):
    """A batch of normal laws on R^d, as `GaussianFlow` returns them. One serves as a flow's base.

    `mean` has shape (..., d), and n samples (n, ..., d). A singular law can be sampled, but has no
    density or score.
    """

    def __init__(self, modes: Modes, mean: Tensor, variances: Tensor, dtype: torch.dtype):
        self.manifold, self.mean = Euclidean(modes.dim), mean.to(dtype)
        self.dtype, self.device = dtype, mean.device
        self._modes, self._mean, self._variances = modes, mean, variances

    @property
    def covariance(self) -> Tensor:
        """The dense (..., d, d) covariance, over the batch axes of the time alone."""
        modes, variances = self._modes, self._variances
        if modes.dim > _LARGEST_DENSE_DIM:
            raise ValueError(
                f"A dense covariance in {modes.dim} dimensions is too large to form. "
                "Use sample, log_prob, score or transport, which never need it."
            )
        root = self._colour(
            torch.eye(modes.dim, dtype=variances.dtype, device=variances.device),
            variances[..., None, :],
        )
        return (root.mT @ root).to(self.dtype)

    def log_prob(self, x: Any) -> Tensor:  # type: ignore[override]
        """log N(x; μ, Σ), of shape (...)."""
        x, coordinates, variances = self._standardise(x)
        terms = coordinates.square() / variances
        terms = terms + self._modes.multiplicity.to(terms) * (2 * math.pi * variances).log()
        return (-terms.sum(-1) / 2 - self._modes.log_det).to(x.dtype)

    def score(self, x: Any) -> Tensor:
        """∇ log N(x; μ, Σ) = −Σ⁻¹(x − μ), of shape (..., d)."""
        x, coordinates, variances = self._standardise(x)
        return self._modes.decode_gradient(-coordinates / variances).to(x.dtype)

    _log_prob = log_prob

    def _draw(
        self, n: int, generator: torch.Generator | None, dtype: torch.dtype, device: Any
    ) -> Tensor:
        mean = self._mean.to(device)
        noise = torch.randn(n, *mean.shape, generator=generator, dtype=mean.dtype, device=device)
        return (mean + self._colour(noise, self._variances)).to(dtype)

    def _colour(self, noise: Tensor, variances: Tensor) -> Tensor:
        white = torch.cat(self._modes.split(noise), -1)
        return self._modes.decode(white * safe_sqrt(variances.to(noise)))

    def _standardise(self, values: Any) -> tuple[Tensor, Tensor, Tensor]:
        modes = self._modes
        x = as_vectors(values, modes.dim, "x")
        varies = modes.varies.to(self._variances.device)
        singular = varies & (self._variances == 0)
        if not modes.fills_space or torch.func.debug_unwrap(singular).any():
            raise ValueError(
                "This Gaussian has a singular covariance, so it has no density or score in "
                f"R^{modes.dim}. Keep t inside (0, 1), and give cov0 or cov1 full rank."
            )
        wide = x.double()
        # Coordinates that do not vary hold only rounding error, and count for no dimension.
        coordinates = modes.encode(wide - self._mean.to(wide)) * varies.to(wide)
        return x, coordinates, torch.where(varies, self._variances, 1).to(wide)
