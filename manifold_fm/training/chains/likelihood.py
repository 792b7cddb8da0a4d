"""The objectives of a chain's mixture and of its guide."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..._modes import evaluating
from ..._random import options
from ...mixtures.autoregressive import AutoregressiveMixture
from ...mixtures.chain import coordinates
from ...mixtures.recurrent import Ahead, ChainNetwork
from ..conditional.likelihood import FARTHEST, FIRST_LOG_NOISE, noisy_head, tamed_losses
from ..optimizer import default_optimizer
from ..tuning import Tuning
from .rows import Chains, Padded

_GEOMETRY_ELEMENTS, _SCORED_ELEMENTS = 2**14, 2**12
# In deviations. Without this noise, a component would shrink on to an element that never varies.
_JITTER = 1e-3


@dataclass
class Prepared:
    """What no weight affects, for each element of some rows. `rows` hold the elements' numbers."""

    rows: Chains
    z: Tensor
    places: Tensor
    lengths: Tensor
    inputs: Tensor
    y: Tensor
    stretch: Tensor

    @classmethod
    def of(cls, network: ChainNetwork, rows: Chains) -> Self:
        """The elements of these rows, on the network's device."""
        rows, like, parts = rows.packed(), network.first.weight, []
        z, places = rows.points.values, rows.points.ranks()
        for start in range(0, len(z), _GEOMETRY_ELEMENTS):
            # An element's inputs depend on the three before it.
            block = slice(early := max(0, start - 3), start + _GEOMETRY_ELEMENTS)
            found = (
                p[start - early :] for p in coordinates(network.steps, z[block], places[block])
            )
            parts.append([p.nan_to_num(0).clamp(-FARTHEST, FARTHEST).to(like) for p in found])
        counts = (p.to(like.device) for p in (places, rows.lengths.repeat_interleave(rows.lengths)))
        columns: Any = *counts, *map(torch.cat, zip(*parts, strict=True))
        return cls(rows.holding(torch.arange(len(z))), z, *columns)


class ChainLikelihood(nn.Module):
    """−mean log p of an element given its past, in pieces of rows, as in `Likelihood`."""

    blocks = 1

    def __init__(self, network: ChainNetwork, data: Prepared, batch_size: int, tuning: Tuning):
        super().__init__()
        self.network, self.data, self.tuning = network, data, tuning
        self.batch_size, self.count = batch_size, data.rows.size
        self.like = data.y.new_empty(0, dtype=torch.float64)  # Features keep their digits.
        self.log_noise = nn.Parameter(torch.full_like(self.law.head, FIRST_LOG_NOISE))

    @property
    def law(self) -> AutoregressiveMixture:
        """The mixture that learns."""
        return self.network.law

    def optimizer(self, rate: float) -> Optimizer:
        """AdamW, with more decay for fewer elements."""
        decay = min(1.0, self.tuning.chain_prior_elements / self.count)
        learner = self.network if self.law is self.network.law else self.law
        weights = nn.ModuleList([learner, nn.ParameterList([self.log_noise])])
        return default_optimizer(
            weights, rate, decay, [self.log_noise, self.law.head, self.law.bias]
        )

    def examples(self, n: int) -> list[Tensor]:
        """Batches differ in shape, so each step draws its own."""
        return [torch.arange(n)]

    def loss(self, *examples: Tensor) -> Tensor:
        """The variational bound for one element."""
        batch = self.data.rows.choose(len(examples[0])).padded(self.like)
        inputs, counts = self._inputs(self.data, batch)
        head, cost = noisy_head(self.law.head, self.log_noise)
        total, y = self.tuning.head_penalty * cost / self.count, self.data.y[batch.points[counts]]
        if not len(y):
            return total
        y = y + _JITTER * torch.randn(y.shape, **options(y))
        losses = tamed_losses(self.network.own_log_prob(self.law, inputs, y, head), y.shape[1])
        return total + losses.sum() / (len(counts) * self.data.rows.mean_length)

    def scorer(self, data: Prepared) -> Callable[[], float]:
        """A function that gives the NLL of one element of these rows, by the current weights."""
        rows, batches = data.rows, data.rows.batches(_SCORED_ELEMENTS)

        def total(part: Chains) -> float:
            batch = part.padded(self.like)
            inputs, counts = self._inputs(data, batch)
            if not len(index := batch.points[counts]):
                return 0.0
            logs = self.network.log_probs(self.law, inputs, data.y[index], data.places[index])
            losses = data.stretch[index] - torch.logaddexp(*logs)
            return float(losses @ part.weights.to(losses).repeat_interleave(counts.sum(1)))

        return lambda: sum(map(total, batches)) / float(rows.weights.sum() * rows.mean_length)

    def _inputs(self, data: Prepared, batch: Padded) -> tuple[Tensor, Tensor]:
        """What the mixture reads, for the elements that count, and the (n, L) mask of those."""
        counts = self._counts(data, batch)
        return self._states(data, batch)[0][counts], counts

    def _counts(self, data: Prepared, batch: Padded) -> Tensor:
        """Under rigid motion, the first element is not the network's to predict."""
        return batch.mask & (data.places[batch.points] >= self.network.steps.offsets.space.rigid)

    def _states(self, data: Prepared, batch: Padded) -> tuple[Tensor, Tensor]:
        network, index = self.network, batch.points
        embedded = None if network.encoder is None else network.encoder(batch.condition)
        context = network.context(embedded, batch.mask)
        seen = data.inputs[index], data.places[index], data.lengths[index]
        return network.states(*seen, context, None)[0], context


class GuideLikelihood(ChainLikelihood):
    """The same for the guide alone, with a later element of the piece as the one to keep."""

    @property
    def law(self) -> AutoregressiveMixture:
        return self.network.guide

    def _inputs(self, data: Prepared, batch: Padded) -> tuple[Tensor, Tensor]:
        network, mask = self.network, batch.mask
        with torch.no_grad(), evaluating(network):
            states, context = self._states(data, batch)
        left = mask.sum(1, keepdim=True) - mask.cumsum(1)
        counts = self._counts(data, batch) & (left > 0)
        (row, place), index, left = counts.nonzero().unbind(1), batch.points[counts], left[counts]
        if not len(index):
            return states[counts], counts
        far, paired = torch.rand(2, len(index), **options(states))
        # Gaps are even in their logarithm, since the nearest kept elements say the most.
        gap = (left + 1).pow(far).long().clamp_min(1).minimum(left)
        is_pair = (paired < 0.5) & (gap < left)
        before, last, kept, following = (
            data.z[(index + k).clamp_min(0).cpu()].to(index.device)
            for k in (-2, -1, gap, gap + is_pair)
        )
        outlook = network.steps.offsets.outlook(before, last, data.places[index])
        sight = network.sight(outlook, last, Ahead(gap, kept, following, is_pair)).nan_to_num(0)
        return torch.cat([states[counts], context[row, place + gap], sight.to(states)], 1), counts
