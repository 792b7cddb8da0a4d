"""The law of whole chains, in closed form."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from .._modes import evaluating, with_float64
from ..distributions import Distribution
from ..manifolds.chain import AnyLength, ElementChart
from ..manifolds.masks import centred, where
from ..manifolds.ragged import Ragged
from ..manifolds.so3 import SO3
from .classes import Generator
from .filling import Filling
from .recurrent import ChainNetwork
from .steps import Steps


class ChainMixture(Distribution, nn.Module):
    """p(x | c) = Π_i p(x_i | x_1 … x_i−1, c), by a `network` in the `chart`.

    Under rigid motion the first element has a uniform rotation, and its position is no part of x.
    """

    manifold: AnyLength

    def __init__(self, manifold: AnyLength, chart: ElementChart | None, network: ChainNetwork):
        nn.Module.__init__(self)
        self.manifold, self.chart, self.network = manifold, chart, network

    def given(self, condition: Any, guidance: float = 1.0) -> GivenChains:
        """The law under a padded condition, as a field takes it."""
        if guidance != 1:
            raise ValueError("guidance on a chain needs a flow from noise: fit with keep='flow'.")
        if (condition is None) != (self.network.encoder is None):
            raise ValueError(
                "Pass a condition, by `given`, if and only if the law was fitted to one."
            )
        return GivenChains(self, condition)

    def _draw_rows(self, mask: Tensor, generator: Generator, dtype: torch.dtype) -> Tensor:
        return self.given(None)._draw_rows(mask, generator, dtype)

    def _log_prob_rows(self, x: Tensor, mask: Tensor) -> Tensor:
        return self.given(None)._log_prob_rows(x, mask)


class GivenChains(Distribution):
    """A `ChainMixture` with a condition for each row."""

    manifold: AnyLength

    def __init__(self, law: ChainMixture, condition: Any):
        self.manifold, self.chart, self.network = law.manifold, law.chart, law.network
        self.condition, self.device = condition, with_float64(law.network.first.weight.device)

    def fill(
        self,
        mask: Tensor,
        generator: Generator,
        known: Tensor | None = None,
        keep: Tensor | None = None,
        particles: int = 1,
    ) -> Tensor:
        """Float64 rows in the shape of the (n, L) mask, given the `known` elements in `keep`."""
        index, real = _rows(mask).places()
        index, real = index.to(mask.device), real.to(mask.device)
        with evaluating(self.network):
            filling = Filling(self.network, self._context(mask, index, real), real, generator)
            if known is None or keep is None:
                z = filling()
            else:
                z = filling(self._encoded(known[mask])[index], keep[mask][index] & real, particles)
        x = z[real] if self.chart is None else self.chart.decode(z[real])
        x = x[(mask.flatten().cumsum(0) - 1).clamp_min(0).view(mask.shape)]
        free = centred(self.manifold, x, mask)
        return free if keep is None else where(keep.any(1), x, free)

    def _draw_rows(self, mask: Tensor, generator: Generator, dtype: torch.dtype) -> Tensor:
        return self.manifold.project(self.fill(mask.to(self.device), generator).to(dtype))

    def _log_prob_rows(self, x: Tensor, mask: Tensor) -> Tensor:
        network, space, mask = self.network, self.manifold, mask.to(self.device)
        rows, z = _rows(mask), self._encoded(x.to(self.device)[mask])
        index, real = (part.to(z.device) for part in rows.places())
        places, lengths = rows.ranks().to(z.device), real.sum(1, keepdim=True)
        inputs, y, stretch = coordinates(network.steps, z, places)
        with evaluating(network):
            context = self._context(mask, index, real)
            states = network.states(inputs[index], places[index], lengths, context, None)[0][real]
            logs = torch.logaddexp(*network.log_probs(network.law, states, y, places)) - stretch
        if space.rigid:
            logs = where(places > 0, logs, -SO3.log_volume)
        total = where(real, logs[index], 0).sum(1)
        if space.is_centred:  # Steps between centred positions stretch each axis by √L.
            total = total + 1.5 * lengths[:, 0].to(total).log()
        return (total if self.chart is None else total - self.chart.log_det(z[index], real)).to(x)

    def _encoded(self, x: Tensor) -> Tensor:
        x = x if x.dtype == torch.float64 else self.manifold.element.project(x.double())
        return x if self.chart is None else self.chart.encode(x)

    def _context(self, mask: Tensor, index: Tensor, real: Tensor) -> Tensor:
        """That of the real elements, which may have had padding before or between them."""
        encoder, condition = self.network.encoder, self.condition
        if encoder is None:
            return self.network.context(None, real)
        embedded = encoder(condition).expand(*mask.shape, -1)
        return self.network.context(embedded[mask][index], real)


def coordinates(steps: Steps, z: Tensor, places: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The network's inputs, y and log |det dz/dy|, for the elements of rows one after another."""
    outlook = steps.offsets.along(z, places)
    y, stretch = steps.encode(outlook, z)
    y = where(places > 0, y, 0) if steps.offsets.space.rigid else y
    return steps.inputs(outlook, y.roll(1, 0)), y, stretch


def _rows(mask: Tensor) -> Ragged:
    return Ragged.of_lengths(mask, mask.sum(1).cpu())
