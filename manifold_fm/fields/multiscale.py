"""The default neural field."""

import math
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor, nn

from .._random import options
from ..manifolds.base import Manifold
from ..manifolds.noise import some_points
from ..manifolds.shapes import batch_shape, per_point, per_row
from ..schedules import NoiseSchedule, Straight
from .conditions import Encoded
from .embeddings import Embedding, Labels
from .network import ResidualNetwork

_UNCONDITIONAL_SHARE = 0.1


class Network(Protocol):
    """A module of your own inside a `MultiScaleField`. It is written as a field is."""

    def __call__(self, x: Tensor, t: Tensor, *embedding: Tensor) -> Tensor:
        """An output of about unit size, shaped like x, (n, *point_shape), for t of shape (n,).

        A conditional flow adds the condition's (n, k) embedding, which is 0 where it is left out.
        """


class MultiScaleField(nn.Module):
    """v(x, t) = `speed` · λ'(t) · e^−λ(t) · network(x, t), for the log SNR λ of the `schedule`.

    So the `network` has outputs of unit size at every noise level, as in Karras et al. (2022,
    arXiv 2206.00364). With only a manifold, it suits the plain `Trainer`. `make_recipe` sets the
    other arguments. `conditioning` embeds a condition. A tenth of the training rows go without
    theirs, which teaches v(x, t, None) for classifier-free guidance (Ho and Salimans, 2022).

    In Euclidean space, `normals`, (1 + labels, 2, dim), may give the means and variances of all
    the data and of each label. The exact field from N(0, I) to that law is then added, and the
    network learns only how the data differs from it. With the labels' `shares`, the law of all
    the data is the mixture of theirs. `first_log_snr` is the level of detail that the default
    network sees at t = 0. `needs_recipe` says that plain training would undo what it learned.
    """

    solve_dtype = torch.float64
    dropout_weights: Tensor | None = None
    """For each label, its share of the data over its share of the training batches."""

    def __init__(
        self,
        manifold: Manifold,
        network: Network | None = None,
        schedule: NoiseSchedule | None = None,
        speed: float = 1.0,
        conditioning: Labels | Embedding | None = None,
        normals: Tensor | None = None,
        first_log_snr: float = 0.0,
        shares: Tensor | None = None,
        needs_recipe: bool = False,
    ):
        super().__init__()
        size = math.prod(manifold.point_shape)
        if network is None:
            features = manifold.features(some_points(manifold))
            network = ResidualNetwork(torch.zeros_like(features[0]), 1.0, size)
        if isinstance(network, ResidualNetwork) and network.outputs != size:
            raise ValueError(f"The network's {network.outputs} outputs do not fit {manifold!r}.")
        self.manifold, self.network, self.conditioning = manifold, network, conditioning
        self.schedule, self.speed = schedule or Straight(3.0), speed
        self.first_log_snr = first_log_snr
        self.normals, self.shares, self.needs_recipe = normals, shares, needs_recipe

    @property
    def is_zero(self) -> bool:
        """Whether the field is still 0 everywhere, so that a flow is its base."""
        if self.normals is not None or not isinstance(self.network, ResidualNetwork):
            return False
        return not (self.network.last.weight.any() or self.network.last.bias.any())

    def length_scale(self, t: Tensor) -> Tensor:
        """The size of the detail that the field resolves at time t."""
        length = self.network.length if isinstance(self.network, ResidualNetwork) else self.speed
        return length * torch.exp(-self.schedule.log_snr(t)[0])

    def forward(
        self, x: Tensor, t: Tensor | float, condition: Tensor | Encoded | None = None
    ) -> Tensor:
        """The velocity at (..., *point_shape) points, which a flow then makes tangent."""
        manifold, schedule, batch = self.manifold, self.schedule, batch_shape(self.manifold, x)
        t = per_row(manifold, t, x).expand(batch).reshape(-1)
        log_snr, rate = schedule.log_snr(t)
        points = x.reshape(-1, *manifold.point_shape)
        embedding, classes = self._embedded(condition, batch, t)
        if isinstance(self.network, ResidualNetwork):
            seen = self.first_log_snr + log_snr * (1 - self.first_log_snr / schedule.last)
            stage = log_snr > schedule.switch
            out = self.network(manifold.features(points), seen, stage, embedding, classes)
        else:
            dtype = next(self.parameters(), x).dtype
            embeddings = [] if embedding is None else [embedding]
            out = self.network(points.to(dtype), t.to(dtype), *embeddings)
        size = self.speed * rate * torch.exp(-log_snr)
        v = out.to(x.dtype).reshape(points.shape) * per_point(manifold, size)
        if not manifold.is_smooth:
            # Walls shape the coarse flow. Detail may lie right against them.
            coarse = torch.exp(schedule.switch - log_snr).clamp_max(1)
            v = v.lerp(manifold.steer(points, v), per_point(manifold, coarse))
        if self.normals is not None:
            own = None if condition is None else classes
            v = v + self._normals_field(points, t[:, None], self.normals.to(v), own)
        return v.reshape(x.shape)

    def _embedded(
        self, condition: Tensor | Encoded | None, batch: Sequence[int], t: Tensor
    ) -> tuple[Tensor | None, Tensor | None]:
        """Each row's embedding and class, which are both 0 without a condition."""
        if self.conditioning is None:
            return None, None
        if condition is None:
            zeros = torch.zeros_like(t, dtype=next(self.parameters()).dtype)
            return zeros[:, None].expand(-1, self.conditioning.width), zeros.long()
        embedding, classes = self.conditioning(condition, batch)
        if not self.training:
            return embedding, classes
        weight = 1 if self.dropout_weights is None else self.dropout_weights.to(t)[classes - 1]
        kept = torch.rand(len(t), **options(t)) >= _UNCONDITIONAL_SHARE * weight
        return embedding * kept[:, None], classes * kept

    def _normals_field(
        self, x: Tensor, t: Tensor, normals: Tensor, classes: Tensor | None
    ) -> Tensor:
        """The exact field to each row's law, where the class 0 or None means all the data."""
        own = normals[:1] if classes is None else normals.index_select(0, classes)
        v = self._normal_field(x, t, *own.unbind(1))[0]
        if self.shares is None or classes is not None and not self.training:
            return v
        rows = torch.arange(len(x), device=x.device)
        rows = rows if classes is None else rows[classes == 0]
        fields, logs = self._normal_field(x[rows, None], t[rows, None], *normals[1:].unbind(1))
        posterior = (logs.sum(-1) + self.shares.to(x).log()).softmax(-1)
        return v.index_copy(0, rows, (posterior[..., None] * fields).sum(1))

    def _normal_field(
        self, x: Tensor, t: Tensor, mean: Tensor, variance: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The field of N((1 − κ)·mean, κ² + (1 − κ)²·(variance + blur²)) along each axis, and
        that law's log density up to a constant."""
        schedule = self.schedule
        (log_snr, rate), (kappa, slope) = schedule.log_snr(t), schedule.with_rate(t)
        blur = self.speed**2 * torch.exp(-2 * log_snr.clamp_min(schedule.switch))
        blur = blur * (schedule.switch_time < 1)
        early, rest = t <= schedule.switch_time, 1 - kappa
        slope, variance = slope * early, variance + blur
        half_growth = slope * (kappa - rest * variance) - rate * blur * ~early
        offset, variance = x - rest * mean, kappa**2 + rest**2 * variance
        log_density = -(offset.square() / variance + variance.log()) / 2
        return half_growth / variance * offset - slope * mean, log_density
