"""The objective of a chain's mixture."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..._random import options
from ...mixtures.autoregressive import AutoregressiveMixture
from ...mixtures.chain import coordinates
from ...mixtures.recurrent import Ahead, ChainNetwork
from ..conditional.likelihood import FARTHEST, FIRST_LOG_NOISE, noisy_head, tamed_losses
from ..optimizer import default_optimizer
from ..tuning import Tuning
from .rows import Chains, Padded

_GEOMETRY_ELEMENTS = 2**14
# In deviations. Without this noise, a component would shrink on to an element that never varies.
_JITTER = 1e-3
_GUIDED_SHARE = 0.2


class Prepared:
    """What no weight affects, for each element of some rows. `rows` hold the elements' numbers."""

    def __init__(self, network: ChainNetwork, rows: Chains):
        rows, like = rows.packed(), network.first.weight
        self.z, self.places = rows.points.values, rows.points.ranks()
        self.lengths, parts = rows.lengths.repeat_interleave(rows.lengths), []
        for start in range(0, len(self.z), _GEOMETRY_ELEMENTS):
            # An element's inputs depend on the three before it.
            block = slice(early := max(0, start - 3), start + _GEOMETRY_ELEMENTS)
            found = coordinates(network.steps, self.z[block], self.places[block])
            parts.append(
                [
                    p[start - early :].nan_to_num(0).clamp(-FARTHEST, FARTHEST).to(like)
                    for p in found
                ]
            )
        self.inputs, self.y, self.stretch = map(torch.cat, zip(*parts, strict=True))
        self.places, self.lengths = self.places.to(like.device), self.lengths.to(like.device)
        self.rows = rows.holding(torch.arange(len(self.z)))
        self.counts = self.places >= network.steps.offsets.space.rigid


class ChainLikelihood(nn.Module):
    """−mean log p of an element given its past, in pieces of rows, as in `Likelihood`.

    The guide learns from the same states, with a later element of the piece as the one to keep.
    """

    blocks = 1

    def __init__(
        self, network: ChainNetwork, data: Prepared, pieces: Chains, batch_size: int, tuning: Tuning
    ):
        super().__init__()
        self.network, self.data, self.pieces, self.tuning = network, data, pieces, tuning
        self.batch_size, self.count = batch_size, pieces.size
        self.log_noise = nn.Parameter(torch.full_like(network.law.head, FIRST_LOG_NOISE))

    def optimizer(self) -> Optimizer:
        """AdamW, with more decay for fewer elements."""
        tuning, mixtures = self.tuning, (self.network.law, self.network.guide)
        heads = [self.log_noise, *(part for law in mixtures for part in (law.head, law.bias))]
        decay = min(1.0, tuning.chain_prior_elements / self.count)
        return default_optimizer(self, tuning.chain_rate, decay, undecayed=heads)

    def examples(self, n: int) -> list[Tensor]:
        """Batches differ in shape, so each step draws its own."""
        return [torch.arange(n)]

    def loss(self, *examples: Tensor) -> Tensor:
        """The variational bound for one element, and the guide's loss."""
        network, data = self.network, self.data
        batch = self.pieces.choose(len(examples[0])).padded(data.y)
        states, context = self._states(data, batch)
        counts = batch.mask & data.counts[batch.points]
        head, cost = noisy_head(network.law.head, self.log_noise)
        total = self._losses(network.law, head, states[counts], batch.points[counts])
        total = total + self._guide_losses(batch, counts, states.detach(), context.detach())
        return (
            total / (len(counts) * self.pieces.mean_length)
            + self.tuning.head_penalty * cost / self.count
        )

    def scorer(self, data: Prepared, rows: Chains) -> Callable[[], float]:
        """A function that gives the NLL of one element of these rows, by the current weights."""
        network, batches = self.network, rows.batches(4 * self.tuning.chain_batch)

        def total(part: Chains) -> float:
            batch = part.padded(data.y)
            counts = batch.mask & data.counts[batch.points]
            states, index = self._states(data, batch)[0][counts], batch.points[counts]
            logs = network.log_probs(network.law, states, data.y[index], data.places[index])
            losses = data.stretch[index] - torch.logaddexp(*logs)
            return float(losses @ part.weights.to(losses).repeat_interleave(counts.sum(1)))

        return lambda: sum(map(total, batches)) / float(rows.weights.sum() * rows.mean_length)

    def _states(self, data: Prepared, batch: Padded) -> tuple[Tensor, Tensor]:
        network, index = self.network, batch.points
        context = network.context(network.encoder and network.encoder(batch.condition), batch.mask)
        seen = data.inputs[index], data.places[index], data.lengths[index]
        return network.states(*seen, context, None)[0], context

    def _losses(
        self, law: AutoregressiveMixture, head: Tensor, states: Tensor, index: Tensor
    ) -> Tensor:
        if not len(index):
            return states.new_zeros(())
        y = self.data.y[index]
        y = y + _JITTER * torch.randn(y.shape, **options(y))
        return tamed_losses(self.network.own_log_prob(law, states, y, head), y.shape[1]).sum()

    def _guide_losses(
        self, batch: Padded, counts: Tensor, states: Tensor, context: Tensor
    ) -> Tensor:
        network, data, mask = self.network, self.data, batch.mask
        left, (chosen, far, paired) = (
            mask.sum(1, keepdim=True) - mask.cumsum(1),
            torch.rand(3, *mask.shape, **options(states)),
        )
        row, place = (counts & (left > 0) & (chosen < _GUIDED_SHARE)).nonzero().unbind(1)
        index, left = batch.points[row, place], left[row, place]
        # Gaps are even in their logarithm, since the nearest kept elements say the most.
        gap = (left + 1).pow(far[row, place]).long().clamp_min(1).minimum(left)
        is_pair = (paired[row, place] < 0.5) & (gap < left)
        places, steps = data.places[index], (-2, -1, gap, gap + is_pair)
        before, last, *kept = (
            data.z[(index + k).clamp_min(0).cpu()].to(index.device) for k in steps
        )
        outlook = network.steps.offsets.outlook(before, last, places)
        sight = (
            network.sight(outlook, last, Ahead(gap, kept[0], kept[1], is_pair))
            .nan_to_num(0)
            .to(states)
        )
        inputs = torch.cat([states[row, place], context[row, place + gap], sight], 1)
        return self._losses(network.guide, network.guide.head, inputs, index)
