"""A conditional mixture of normal laws that each keep to their own part of a space."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..distributions import Distribution
from ..fields.embeddings import Encoder, Features
from ..manifolds.charts import Chart
from ..manifolds.wrapping import unwrap, wrap
from .classes import Generator
from .conditional import (
    LOG_NORMAL,
    MOST_LOG_PRECISION,
    SPREAD_GAIN,
    ConditionalMixture,
    log_sum,
    noise_like,
    pick,
)


class AnchoredMixture(ConditionalMixture):
    """q(x | c) = Σ_k π_k(c) · N(y_k; m_k(c), Σ_k(c)), for y_k = unwrap(anchors[k], x) / scales[k].

    Modes that trade places as the condition turns, like the poses of a symmetric object, have no
    continuous numbering. Here each is taken up by whichever anchor it passes.
    """

    def __init__(
        self,
        marginal: Distribution,
        share: float,
        chart: Chart | None,
        embedding: Features | Encoder,
        anchors: Tensor,
        scales: Tensor,
    ):
        count, dim = scales.shape
        outputs = 1 + 2 * dim + dim * (dim - 1) // 2
        super().__init__(marginal, share, chart, embedding, (outputs, count, embedding.width))
        self.anchors, self.scales = anchors, scales

    def centres(self, condition: Tensor) -> Tensor:
        return condition.new_empty(len(condition), 0, dtype=torch.float64)

    def coordinates(self, z: Tensor, centres: Tensor) -> Sequence[Tensor]:
        """The (n, dim, K) coordinates y, and the (n, K) logs of their volume's stretch."""
        scales = self.scales.to(z)[:, None]
        y, stretch = unwrap(self.space, self.anchors.to(z)[:, None], z[None])
        return (y / scales).permute(1, 2, 0), (stretch + scales.log().sum(-1)).T

    def density(self, summary: Tensor, head: Tensor, *coordinates: Tensor) -> Tensor:
        y, stretch = coordinates
        logits, means, log_precisions, slopes = (p.to(y) for p in self._parts(summary, head))
        offsets = y.permute(1, 2, 0).contiguous() - means
        later, earlier = self._pairs(y.device)
        sheared = offsets.index_add(0, later, slopes * offsets.index_select(0, earlier))
        z = sheared * log_precisions.exp()
        logs = torch.addcmul(log_precisions, z, z, value=-0.5).sum(0) - stretch.T
        return log_sum(logs + logits[0].log_softmax(0), 0) - self.space.dim * LOG_NORMAL

    def _points(self, summary: Tensor, centres: Tensor, generator: Generator) -> Tensor:
        parts, dim = [p.to(centres.device) for p in self._parts(summary, self.head)], self.space.dim
        k = pick(parts[0], 1, generator)
        means, log_precisions, slopes = (p.take_along_dim(k, 1)[:, 0].T.double() for p in parts[1:])
        shear = means.new_zeros(len(means), dim, dim)
        later, earlier = self._pairs(k.device)
        shear[:, later, earlier] = slopes
        sheared = (noise_like(means, torch.randn, generator) / log_precisions.exp())[..., None]
        offsets = torch.linalg.solve_triangular(shear, sheared, upper=False, unitriangular=True)
        anchors, scales = (part.to(means)[k[0, 0]] for part in (self.anchors, self.scales))
        return wrap(self.space, anchors, (means + offsets[..., 0]) * scales)

    def _pairs(self, device: torch.device) -> Sequence[Tensor]:
        return torch.tril_indices(self.space.dim, self.space.dim, -1, device=device).unbind()

    def _parts(self, summary: Tensor, head: Tensor) -> Sequence[Tensor]:
        """Logits, means, and the log diagonal and the rest of a precision's root: (·, K, n)."""
        dim = self.space.dim
        weights = torch.cat([head[: 1 + dim], SPREAD_GAIN * head[1 + dim :]])
        out = self._outputs(weights, self.bias, self.embedding.outer(summary))
        logits, means, logs, slopes = out.split([1, dim, dim, len(out) - 1 - 2 * dim])
        return logits, means, logs.clamp(-MOST_LOG_PRECISION, MOST_LOG_PRECISION), slopes
