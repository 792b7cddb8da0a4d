"""A conditional law that gives each coordinate a mixture, given the coordinates before it."""

import math
from collections.abc import Iterable, Sequence
from typing import cast

import torch
from torch import Tensor
from torch.nn.functional import linear, silu

from ..distributions import Distribution
from ..fields.embeddings import Encoder, Features, squashed
from ..fields.layers import Dense, hidden_layers
from ..manifolds.charts import Chart
from ..manifolds.noise import some_points
from ..manifolds.shapes import flatten
from ..manifolds.torus import wrapped_angles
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
from .trend import Trend

# A sample takes one pass for each stage. Beyond so many coordinates, neighbours share a stage.
_MOST_STAGES = 32
_VIEWS = 4
# Untrained, the components lie at this share of a normal law's quantiles, and add up to about it.
_FIRST_MEANS, _FIRST_DEVIATION = 0.85, 0.55


class AutoregressiveMixture(ConditionalMixture):
    """q(x | c) = Π_i Σ_k π_ik · N(y_i; m_ik, s_ik²), where π, m and s depend on c and y_1 … y_i−1.

    y = root⁻¹ · unwrap(centre, x), for a lower triangular `root`, (dim, dim), or a diagonal one,
    (dim,). The `centre` is a point, or a `Trend` of the condition. Masks on the weights of one
    network keep the order (Germain et al., 2015; Uria et al., 2013).
    """

    def __init__(
        self,
        marginal: Distribution,
        share: float,
        chart: Chart | None,
        embedding: Features | Encoder,
        centre: Tensor | Trend,
        root: Tensor,
        components: int,
        width: int,
        layers: int,
    ):
        dim, space = len(root), marginal.manifold if chart is None else chart.space
        shape = 3 * dim, components, embedding.width + width
        super().__init__(marginal, share, chart, embedding, shape)
        self.centre, self.root, self.components = centre, root, components
        self.width, self.layers, self.stages = width, layers, min(dim, _MOST_STAGES)
        with torch.device("cpu"):
            features = space.features(some_points(space)).shape[1]
        self.context = Dense(embedding.summary_width + features, width)
        self.first, self.hidden = Dense(_VIEWS * dim, width), hidden_layers(width, layers)

    def centres(self, condition: Tensor) -> Tensor:
        if isinstance(self.centre, Trend):
            return flatten(self.space, self.centre(condition))
        return self.centre.to(condition.device).flatten().expand(len(condition), -1)

    def coordinates(self, z: Tensor, centres: Tensor) -> Sequence[Tensor]:
        """y, the log of its volume's stretch, its `_views`, and the centres' features."""
        centres, root = centres.unflatten(1, self.space.point_shape), self.root.to(z)
        u, stretch = unwrap(self.space, centres, z)
        if root.ndim == 1:
            y, diagonal = u / root, root
        else:
            y = torch.linalg.solve_triangular(root.T, u, upper=True, left=False)
            diagonal = root.diagonal()
        features = squashed(self.space.features(centres))
        return y, stretch + diagonal.log().sum(), self._views(y, u), features

    def density(self, summary: Tensor, head: Tensor, *coordinates: Tensor) -> Tensor:
        y, stretch, views, features = coordinates
        inputs = self._inputs(*self._context(summary, features), views)
        logits, means, log_precisions = self._parts(head, inputs, slice(None), y)
        z = (y.T[:, None] - means) * log_precisions.exp()
        logs = torch.addcmul(logits.log_softmax(1) + log_precisions, z, z, value=-0.5)
        return log_sum(logs, 1).sum(0) - stretch - self.space.dim * LOG_NORMAL

    def _points(self, summary: Tensor, centres: Tensor, generator: Generator) -> Tensor:
        centres, root = centres.unflatten(1, self.space.point_shape), self.root.to(centres)
        context = self._context(summary, squashed(self.space.features(centres)))
        y = u = centres.new_zeros(len(centres), self.space.dim)
        ends = self._stages(self.space.dim).cpu().bincount().cumsum(0).tolist()
        for start, end in zip([0, *ends], ends, strict=False):
            inputs = self._inputs(*context, self._views(y, u))
            logits, *rest = self._parts(self.head, inputs, slice(start, end), y)
            k = pick(logits, 1, generator)
            mean, log_precision = (part.take_along_dim(k, 1)[:, 0].T for part in rest)
            drawn = mean + noise_like(mean, torch.randn, generator) / log_precision.exp()
            y = torch.cat([y[:, :start], drawn, y[:, end:]], 1)
            u = y * root if root.ndim == 1 else y @ root.T
        return wrap(self.space, centres, u)

    def _views(self, y: Tensor, u: Tensor) -> Tensor:
        """Each coordinate whitened, scaled alone, and as an angle, which closes a torus's seam."""
        root, angles = self.root.to(u), wrapped_angles(u)
        scaled = u / (root if root.ndim == 1 else root.norm(dim=1))
        circle = math.sqrt(2) * torch.cat([angles.cos(), angles.sin()], 1)
        return torch.cat([squashed(torch.cat([y, scaled], 1)), circle], 1)

    def _stages(self, count: int) -> Tensor:
        """The stage of each of so many coordinates or hidden units."""
        return torch.arange(count, device=self.head.device) * self.stages // count

    def _context(self, summary: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
        both = torch.cat([summary, features.to(summary)], 1)
        return self.embedding.outer(summary), self.context(both)

    def _inputs(self, embedding: Tensor, context: Tensor, views: Tensor) -> Tensor:
        """The head's inputs. A hidden unit sees the coordinates of the stages before its own."""
        units = self._stages(self.width)
        before = units[:, None] > self._stages(self.space.dim).repeat(_VIEWS)
        h = silu(context + linear(views.to(context), self.first.weight * before, self.first.bias))
        no_later = units[:, None] >= units
        for layer in cast(Iterable[Dense], self.hidden):
            h = h + silu(linear(h, layer.weight * no_later, layer.bias))
        return torch.cat([embedding, h], 1)

    def _parts(self, head: Tensor, inputs: Tensor, axes: slice, like: Tensor) -> Sequence[Tensor]:
        """The logits, means and log precisions of some coordinates, each (axes, components, n)."""
        units = torch.nn.functional.pad(self._stages(self.width), (self.embedding.width, 0))
        seen = self._stages(self.space.dim)[axes, None, None] >= units
        gains = head.new_tensor([1, 1, SPREAD_GAIN]).view(3, 1, 1, 1) * seen
        weights, bias = (part.unflatten(0, (3, -1))[:, axes] for part in (head, self.bias))
        logits, means, logs = self._outputs(weights * gains, bias, inputs).to(like)
        levels = (torch.arange(self.components).to(like)[:, None] + 0.5) / self.components
        logs = (logs - math.log(_FIRST_DEVIATION)).clamp(-MOST_LOG_PRECISION, MOST_LOG_PRECISION)
        return logits, means + _FIRST_MEANS * torch.special.ndtri(levels), logs
