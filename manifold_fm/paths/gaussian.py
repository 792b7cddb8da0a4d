"""Gaussian conditional paths in R^d: optimal transport with a floor, and VE and VP diffusion."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, Self, get_args

import torch
from torch import Tensor

from ..distributions import WrappedNormal
from ..manifolds.euclidean import Euclidean
from ..manifolds.shapes import per_row
from .base import Path, PathSample

Coefficients = tuple[Tensor, Tensor, Tensor, Tensor]
Prediction = Literal["velocity", "score", "data", "noise"]


class GaussianPath(Path):
    """x_t = α_t·x1 + σ_t·ε in R^dim, with ε = x0 / noise_scale standard normal.

    `coefficients(t)` returns α, σ, dα/dt and dσ/dt, each with the shape of t. Noise is at t = 0,
    the reverse of diffusion's time. Its `base` is N(0, noise_scale²·I).
    Lipman et al., "Flow Matching for Generative Modeling" (2023, arXiv 2210.02747).
    """

    def __init__(
        self, dim: int, coefficients: Callable[[Tensor], Coefficients], noise_scale: float = 1.0
    ):
        if not hasattr(dim, "__index__") or dim < 1:
            raise ValueError(f"A Gaussian path lives in R^d. Pass the integer d, not {dim!r}.")
        if not 0 < noise_scale < math.inf:
            raise ValueError(f"noise_scale must be positive, but it is {noise_scale}.")
        self.manifold = Euclidean(dim)
        self.coefficients, self.noise_scale = coefficients, noise_scale
        self.base = WrappedNormal(self.manifold, torch.zeros(dim), noise_scale)

    @classmethod
    def optimal_transport(cls, dim: int, sigma_min: float = 0.0) -> Self:
        """α = t and σ = 1 − (1 − sigma_min)·t, from the base N(0, I)."""
        if not 0 <= sigma_min < 1:
            raise ValueError(f"sigma_min must lie in [0, 1), but it is {sigma_min}.")
        return cls(dim, Family("optimal_transport", [sigma_min]))

    @classmethod
    def variance_exploding(cls, dim: int, sigma_min: float = 0.01, sigma_max: float = 50.0) -> Self:
        """α = 1 and σ = sigma_max^(1−t) · sigma_min^t, from the base N(0, sigma_max²·I).

        The base leaves out the data, so sigma_max must be far larger than they are.
        """
        if not 0 < sigma_min < sigma_max < math.inf:
            raise ValueError(f"Need 0 < sigma_min < sigma_max, but got {sigma_min}, {sigma_max}.")
        return cls(dim, Family("variance_exploding", [sigma_min, sigma_max]), sigma_max)

    @classmethod
    def variance_preserving(
        cls, dim: int, beta_min: float = 0.1, beta_max: float = 20.0, time_min: float = 1e-3
    ) -> Self:
        """α = exp(−½∫β) and σ = √(1 − α²), from the base N(0, I).

        β rises linearly over diffusion time s in [0, 1]. The path runs from s = 1 down to
        `time_min`, since dσ/ds is infinite at 0. The base leaves out α_0·x1 (α_0 = 0.0066).
        """
        if not (0 < beta_min <= beta_max < math.inf and 0 < time_min < 1):
            raise ValueError(
                "Need 0 < beta_min ≤ beta_max and 0 < time_min < 1, "
                f"but got {beta_min}, {beta_max} and {time_min}."
            )
        return cls(dim, Family("variance_preserving", [beta_min, beta_max, time_min]))

    def sample(self, x0: Tensor, x1: Tensor, t: Tensor | float, *, mask: Any = None) -> PathSample:
        if mask is not None:
            return self._sample_elements(x0, x1, t, mask)
        alpha, sigma, alpha_rate, sigma_rate = self._at(t, x0 if x0.ndim >= x1.ndim else x1)
        noise = x0 / self.noise_scale
        return PathSample(alpha * x1 + sigma * noise, alpha_rate * x1 + sigma_rate * noise)

    def velocity(self, x: Tensor, x1: Tensor, t: Tensor | float, *, mask: Any = None) -> Tensor:
        if mask is not None:
            return self._element_velocity(x, x1, t, mask)
        alpha, sigma, alpha_rate, sigma_rate = self._at(t, x if x.ndim >= x1.ndim else x1)
        return alpha_rate * x1 + sigma_rate / sigma * (x - alpha * x1)

    def convert(
        self, value: Tensor, x: Tensor, t: Tensor | float, source: Prediction, target: Prediction
    ) -> Tensor:
        """A `source` prediction at (x, t), of shape (..., dim), as a `target` prediction.

        With data = E[x1 | x] and noise = E[ε | x]: x = α·data + σ·noise,
        velocity = α'·data + σ'·noise and score = −noise / σ. Raises `ValueError` where
        α = 0 or σ = 0 leaves the target undetermined.
        """
        if not {source, target} <= set(get_args(Prediction)):
            raise ValueError(f"Choose from {get_args(Prediction)}, not {source!r} and {target!r}.")
        if source == target:
            return value
        alpha, sigma, alpha_rate, sigma_rate = self._at(t, x if x.ndim >= value.ndim else value)

        def divide(numerator: Tensor, denominator: Tensor) -> Tensor:
            if (torch.func.debug_unwrap(denominator) == 0).any():
                raise ValueError(
                    f"The {source} does not determine the {target} where α or σ is 0. "
                    "Keep t inside (0, 1), or predict the velocity."
                )
            return numerator / denominator

        if source == "velocity":
            determinant = alpha * sigma_rate - sigma * alpha_rate
            data = divide(sigma_rate * x - sigma * value, determinant)
            noise = divide(alpha * value - alpha_rate * x, determinant)
        elif source == "data":
            data, noise = value, divide(x - alpha * value, sigma)
        else:
            noise = value if source == "noise" else -sigma * value
        if target in ("noise", "score"):
            return noise if target == "noise" else divide(-noise, sigma)
        if source in ("noise", "score"):
            data = divide(x - sigma * noise, alpha)
        return data if target == "data" else alpha_rate * data + sigma_rate * noise

    def _at(self, t: Tensor | float, x: Tensor) -> Coefficients:
        return self.coefficients(per_row(self.manifold, t, x)[..., None])


@dataclass
class Family:
    """The coefficients of one of the named paths, in a form that can be saved."""

    name: str
    parameters: list[float]

    def __call__(self, t: Tensor) -> Coefficients:
        known: Any = (_optimal_transport, _variance_exploding, _variance_preserving)
        return {f.__name__[1:]: f for f in known}[self.name](*self.parameters, t)


def _optimal_transport(sigma_min: float, t: Tensor) -> Coefficients:
    one = torch.ones_like(t)
    return t, 1 - t + sigma_min * t, one, (sigma_min - 1) * one


def _variance_exploding(sigma_min: float, sigma_max: float, t: Tensor) -> Coefficients:
    decay = math.log(sigma_min / sigma_max)
    sigma = sigma_max * torch.exp(decay * t)
    return torch.ones_like(t), sigma, torch.zeros_like(t), decay * sigma


def _variance_preserving(
    beta_min: float, beta_max: float, time_min: float, t: Tensor
) -> Coefficients:
    s = time_min + (1 - time_min) * (1 - t)
    beta = beta_min + (beta_max - beta_min) * s
    integral = (beta_min + beta) * s / 2
    alpha, sigma = torch.exp(-integral / 2), (-torch.expm1(-integral)).sqrt()
    alpha_rate = (1 - time_min) * beta / 2 * alpha
    return alpha, sigma, alpha_rate, -alpha * alpha_rate / sigma
