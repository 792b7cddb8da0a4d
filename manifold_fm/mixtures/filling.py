"""Drawing chains element by element, freely or between elements that are given."""

import warnings
from dataclasses import dataclass

import torch
from torch import Tensor

from ..manifolds.masks import where
from ..manifolds.rigid import from_frame, in_frame, turned
from ..manifolds.so3 import SO3
from .classes import Generator
from .conditional import noise_like
from .recurrent import Ahead, ChainNetwork, State
from .steps import Outlook

# Particles are drawn again when their weights are worth less than this share of them.
_LEAST_EFFECTIVE = 0.7


@dataclass
class Filling:
    """Sequential Monte Carlo for p(x | the kept elements), in rows of the shape of `real`.

    The guide proposes each free element that comes before a kept one, and importance weights
    correct it, so the law tends to the exact one as the particles grow in number (Doucet and
    Johansen, 2009). Without such elements, one particle is exact.
    """

    network: ChainNetwork
    context: Tensor
    real: Tensor
    generator: Generator

    def __call__(
        self, known: Tensor | None = None, keep: Tensor | None = None, particles: int = 1
    ) -> Tensor:
        """(n, L, *point_shape) rows, in the chart."""
        steps, (n, length) = self.network.steps, self.real.shape
        space, device = steps.offsets.space, self.real.device
        keep = self.real & False if keep is None else keep
        places = torch.arange(length, device=device)
        upcoming = where(keep, places[None], length).flip(1).cummin(1).values.flip(1)
        # Under rigid motion a chain is drawn freely up to its first kept element, and then moved.
        is_placed = (places > upcoming[:, :1]) | (not space.rigid)
        pinned, guided = keep & is_placed, ~keep & (upcoming < length) & is_placed
        weighed = (guided.any(1, keepdim=True) & pinned).any(0).nonzero()[:, 0].tolist()
        count = particles if weighed else 1

        rows = torch.arange(n, device=device).repeat_interleave(count)
        before = last = steps.offsets.centre.to(device).expand(
            len(rows), *space.element.point_shape
        )
        y, log_weights = last.new_zeros(len(rows), space.element.dim), last.new_zeros(len(rows))
        broken, lengths = torch.zeros_like(rows, dtype=torch.bool), self.real.sum(1, keepdim=True)
        state: State | None = None
        points, parents = [], {}
        for i in range(length):
            outlook = steps.offsets.outlook(before, last, torch.full_like(rows, i))
            seen = steps.inputs(outlook, y)[:, None], outlook.places[:, None], lengths[rows]
            states, state = self.network.states(*seen, self.context[rows, i, None], state)
            y = self.network.draw(self.network.law, states[:, 0], outlook.places, self.generator)
            if known is not None and (guided[:, i] | pinned[:, i]).any():
                given = known, keep, upcoming[rows, i].clamp_max(length - 1), rows
                y, gain, misses = self._steered(
                    outlook, states[:, 0], y, last, given, guided[rows, i], pinned[rows, i]
                )
                log_weights = log_weights + gain
                broken = broken | misses & guided[rows, i - 1] & (i > 0)
            before, last = last, steps.decode(outlook, y)
            if space.rigid and i == 0:
                turns = self._uniform_rotations(len(y))
                y, last = torch.zeros_like(y), turned(space.element, last, turns.to(device))
            points.append(last)
            if known is not None:
                here, arrives = known[rows, i], keep[rows, i] & ~is_placed[rows, i]
                if arrives.any():
                    moved = from_frame(space.element, here, in_frame(space.element, last, before))
                    before = where(arrives, moved, before)
                last = where(keep[rows, i], here, last)
            if i in weighed:
                wanted = 1 if i == weighed[-1] else count
                chosen, log_weights = self._resampled(log_weights.view(n, -1), keep[:, i], wanted)
                rows, before, last, y, broken = (p[chosen] for p in (rows, before, last, y, broken))
                state, parents[i] = (state[0][:, chosen], state[1][:, chosen]), chosen

        z = _traced(points, parents)
        if broken.any():
            warnings.warn(
                f"In {int(broken.sum())} of {n} rows, no filling that was drawn joins the kept "
                "elements as the data does. Pass more `particles`, or check that some filling can.",
                stacklevel=6,
            )
        if known is None or not space.rigid:
            return z
        first = torch.arange(n, device=device), upcoming[:, 0].clamp_max(length - 1)
        moved = from_frame(
            space.element, known[first][:, None], in_frame(space.element, z[first][:, None], z)
        )
        return where(keep.any(1, keepdim=True) & ~is_placed, moved, z)

    def _steered(
        self,
        outlook: Outlook,
        states: Tensor,
        y: Tensor,
        last: Tensor,
        given: tuple[Tensor, ...],
        guided: Tensor,
        pinned: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """y from the guide or the kept element, its log weight, and if only the background fits."""
        network, (known, keep, target, rows), places = self.network, given, outlook.places
        gain = torch.zeros_like(y[:, 0])
        if guided.any():
            after = (target + 1).clamp_max(keep.shape[1] - 1)
            is_pair = keep[rows, after] & (after > target)
            ahead = Ahead(
                (target - places).clamp_min(1), known[rows, target], known[rows, after], is_pair
            )
            sight = network.sight(outlook, last, ahead).to(states)
            inputs = torch.cat([states, self.context[rows, target], sight], 1)
            y = where(guided, network.draw(network.guide, inputs, places, self.generator), y)
            gain = where(
                guided, -torch.logaddexp(*network.log_probs(network.guide, inputs, y, places)), 0
            )
        if pinned.any():
            exact, stretch = network.steps.encode(outlook, known[rows, target])
            y, gain = where(pinned, exact, y), where(pinned, -stretch, gain)
        own, background = network.log_probs(network.law, states, y, places)
        gain = where(guided | pinned, gain + torch.logaddexp(own, background), 0)
        return y, gain.detach().nan_to_num(-1e30), pinned & (own < background)

    def _resampled(self, log_weights: Tensor, may: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """`count` particles of each row by systematic resampling, and their log weights."""
        (n, particles), weights = log_weights.shape, log_weights.softmax(1)
        order = torch.arange(count, device=weights.device)
        levels = (noise_like(weights[:, :1], torch.rand, self.generator) + order) / count
        chosen = torch.searchsorted(weights.cumsum(1), levels).clamp_max(particles - 1)
        is_uneven = weights.square().sum(1) * particles * _LEAST_EFFECTIVE > 1
        draws = may & is_uneven | (count < particles)
        chosen = (
            where(draws, chosen, order) + particles * torch.arange(n, device=order.device)[:, None]
        )
        return chosen.flatten(), where(~draws, log_weights[:, :count], 0).flatten()

    def _uniform_rotations(self, n: int) -> Tensor:
        device = self.real.device if self.generator is None else self.generator.device
        return SO3().random_uniform(n, generator=self.generator, dtype=torch.float64, device=device)


def _traced(points: list[Tensor], parents: dict[int, Tensor]) -> Tensor:
    """The whole row of each last particle, through the `parents` that it had at some places."""
    lineage, row = None, []
    for i in reversed(range(len(points))):
        if i in parents:
            lineage = parents[i] if lineage is None else parents[i][lineage]
        row.append(points[i] if lineage is None else points[i][lineage])
    return torch.stack(row[::-1], 1)
