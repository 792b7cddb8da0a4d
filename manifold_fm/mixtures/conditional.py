"""Mixtures whose parameters a network reads from a condition (Bishop, 1994)."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._modes import CPU, evaluating, exact_arithmetic, wants_gradient, with_float64
from ..distributions import Distribution
from ..fields.conditions import Encoded, as_observations
from ..fields.embeddings import Encoder, Features
from ..fields.names import ConditionNames
from ..manifolds.base import Manifold
from ..manifolds.charts import Chart
from ..manifolds.shapes import batch_shape
from .classes import ClassMixture, Generator, GivenClasses

LOG_NORMAL = math.log(math.tau) / 2
# How fast the last layer's biases and weights learn, and the share of that for the weights of
# deviations. At equal rates, a component widens to cover its errors before its mean has moved.
_BIAS_GAIN, _WEIGHT_GAIN, SPREAD_GAIN = 3.0, 0.7, 0.2
# A component this many nats behind the best adds nothing, and its exp would be a slow denormal.
_NEGLIGIBLE = 40.0
MOST_LOG_PRECISION = 14.0
_BLOCK_NUMBERS = 2**19


class ConditionalMixture(Distribution, nn.Module):
    """p(x | c) = (1 − `share`)·q(x | c) + `share`·p(x), where the network gives q in `chart`.

    The `marginal` p(x) is the law without a condition. It also keeps a point far from the
    network's components from scoring without bound. The last layer, `head`, has the shape
    (parameters of a component, components, inputs).
    """

    def __init__(
        self,
        marginal: Distribution,
        share: float,
        chart: Chart | None,
        embedding: Features | Encoder,
        head_shape: tuple[int, int, int],
    ):
        nn.Module.__init__(self)
        self.manifold, self.marginal, self.share = marginal.manifold, marginal, share
        self.chart, self.embedding, self.shape = chart, embedding, embedding.shape
        self.space: Manifold = self.manifold if chart is None else chart.space
        self.head = nn.Parameter(torch.zeros(head_shape, dtype=torch.float32))
        self.bias = nn.Parameter(torch.zeros(head_shape[:2], dtype=torch.float32))

    @abstractmethod
    def centres(self, condition: Tensor) -> Tensor:
        """What the geometry needs of (n, *shape) conditions, as (n, k) float64 numbers."""

    @abstractmethod
    def coordinates(self, z: Tensor, centres: Tensor) -> Sequence[Tensor]:
        """What `density` needs of n points of `space`. No weight affects it."""

    @abstractmethod
    def density(self, summary: Tensor, head: Tensor, *coordinates: Tensor) -> Tensor:
        """log q in `space`, of shape (n,), with these weights in the last layer."""

    @abstractmethod
    def _points(self, summary: Tensor, centres: Tensor, generator: Generator) -> Tensor:
        """One point of q in `space` for each row."""

    def encode(self, condition: Tensor) -> Tensor:
        """All that the law needs of (n, *shape) conditions, as (n, k) float64 numbers."""
        centres = self.centres(condition.to(with_float64(self.head.device)))
        return torch.cat([self.embedding.encode(condition).to(centres.device).double(), centres], 1)

    def given(self, condition: Any, guidance: float = 1.0) -> Distribution:
        """The law for one condition, or for one in each row. `guidance` acts as on labels."""
        if condition is None:
            return self
        if not isinstance(condition, Encoded):
            if not isinstance(condition, Tensor):
                condition = ConditionNames(columns=self.embedding.columns).read(condition)
            rows = max(1, condition.numel() // math.prod(self.shape))
            with evaluating(self), exact_arithmetic(CPU, wants_gradient(None, condition)):
                condition = Encoded(
                    self.encode(as_observations(condition, [rows], self.shape).table)
                )
        if guidance == 1:
            return _GivenRows(self, condition.summary)
        distinct, index = condition.summary.detach().unique(dim=0, return_inverse=True)
        return GivenClasses(_Observed(self, distinct), index, guidance)

    def own_log_prob(self, x: Tensor, encoded: Tensor) -> Tensor:
        """log q on the manifold, at n float64 points, given as many encoded conditions."""
        logs = []
        for points, rows in zip(x.split(self._block), encoded.split(self._block), strict=True):
            z = points if self.chart is None else self.chart.encode(points)
            summary, centres = self._parted(rows)
            log_q = self.density(summary, self.head, *self.coordinates(z, centres))
            logs.append(log_q if self.chart is None else log_q - self.chart.log_det(z))
        return torch.cat(logs)

    def own_draw(self, encoded: Tensor, generator: Generator) -> Tensor:
        """One float64 point of q on the manifold for each encoded condition."""
        blocks = encoded.split(self._block)
        z = torch.cat([self._points(*self._parted(rows), generator) for rows in blocks])
        return z if self.chart is None else self.chart.decode(z)

    @property
    def _block(self) -> int:
        return max(64, _BLOCK_NUMBERS // self.bias.numel())

    def _parted(self, encoded: Tensor) -> tuple[Tensor, Tensor]:
        width = self.embedding.summary_width
        return encoded[:, :width].to(self.head), encoded[:, width:]

    @staticmethod
    def _outputs(weights: Tensor, bias: Tensor, inputs: Tensor) -> Tensor:
        """(..., components, n) outputs of the last layer. Rows go last, where kernels are fast."""
        flat = weights.flatten(0, -2), inputs.T
        out = torch.addmm(
            bias.reshape(-1, 1),
            *flat,
            beta=_BIAS_GAIN,
            alpha=_WEIGHT_GAIN * inputs.shape[1] ** -0.5,
        )
        return out.view(*bias.shape, len(inputs))

    def _draw(self, n: int, generator: Generator, dtype: torch.dtype, device: Any) -> Tensor:
        return self.marginal._draw(n, generator, dtype, device)

    def _log_prob(self, x: Tensor) -> Tensor:
        return self.marginal._log_prob(x)


def log_sum(logs: Tensor, axis: int) -> Tensor:
    """The log of the sum of the components' densities."""
    return logs.clamp_min(logs.detach().amax(axis, keepdim=True) - _NEGLIGIBLE).logsumexp(axis)


def pick(logits: Tensor, axis: int, generator: Generator) -> Tensor:
    """A component for each row, drawn by its logit along `axis`, which is kept with length 1."""
    edges = logits.detach().double().softmax(axis).cumsum(axis)
    draws = noise_like(edges.narrow(axis, 0, 1), torch.rand, generator)
    return (draws > edges).sum(axis, keepdim=True).clamp_max(logits.shape[axis] - 1)


def noise_like(like: Tensor, sampler: Any, generator: Generator) -> Tensor:
    """Draws of `torch.rand` or `torch.randn`, from a generator on any device."""
    device = like.device if generator is None else generator.device
    return sampler(like.shape, generator=generator, dtype=like.dtype, device=device).to(like.device)


class _GivenRows(Distribution):
    """A `ConditionalMixture` with an encoded condition for each row, or one for all."""

    def __init__(self, law: ConditionalMixture, encoded: Tensor):
        self.manifold, self.law = law.manifold, law
        self.encoded = encoded.to(with_float64(law.head.device))

    def sample(self, n: int, **options: Any) -> Tensor:  # type: ignore[override]
        with exact_arithmetic(CPU, wants_gradient(None, self.encoded)):
            return super().sample(n, **options)

    def log_prob(self, x: Any, **options: Any) -> Tensor:
        with exact_arithmetic(CPU, wants_gradient(None, self.encoded, x)):
            return super().log_prob(x, **options)

    def _rows(self, n: int) -> Tensor:
        if len(self.encoded) not in (1, n):
            raise ValueError(
                f"There are {len(self.encoded)} conditions for {n} rows. Pass 1 or {n}."
            )
        return self.encoded.expand(n, -1)

    def _draw(self, n: int, generator: Generator, dtype: torch.dtype, device: Any) -> Tensor:
        x = self.law.own_draw(self._rows(n), generator).to(device)
        rows = (noise_like(x.new_empty(n), torch.rand, generator) < self.law.share).nonzero()[:, 0]
        if len(rows):
            x = x.index_copy(0, rows, self.law._draw(len(rows), generator, x.dtype, device).to(x))
        return self.manifold.project(x.to(dtype))

    def _log_prob(self, x: Tensor) -> Tensor:
        law, flat = self.law, x.reshape(-1, *self.manifold.point_shape).to(self.encoded)
        own = law.own_log_prob(flat, self._rows(len(flat))).nan_to_num(-math.inf)
        logs = own + math.log1p(-law.share), law._log_prob(flat) + math.log(law.share)
        return torch.logaddexp(*logs).reshape(batch_shape(self.manifold, x)).to(x)


class _Observed(ClassMixture):
    """Each of some encoded conditions as a class, so that it is guided as a label is."""

    normaliser_draws = 2**15  # Conditions are many, where labels are few.

    def __init__(self, law: ConditionalMixture, encoded: Tensor):
        super().__init__(law.manifold, None, encoded.new_ones(len(encoded)))
        self.law, self.encoded = law, encoded

    def _class_draw(self, index: int, n: int, generator: Generator, device: Any) -> Tensor:
        given = _GivenRows(self.law, self.encoded[index, None])
        return given._draw(n, generator, torch.float64, device)

    def _class_log_prob(self, index: int, x: Tensor) -> Tensor:
        return _GivenRows(self.law, self.encoded[index, None])._log_prob(x)

    def _draw(self, n: int, generator: Generator, dtype: torch.dtype, device: Any) -> Tensor:
        return self.law._draw(n, generator, dtype, device)

    def _log_prob(self, x: Tensor) -> Tensor:
        return self.law._log_prob(x)
