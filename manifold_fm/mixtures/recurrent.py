"""The network that gives each element of a chain a mixture, given the elements before it."""

from __future__ import annotations

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from .._random import generator as stream_generator
from .._random import options
from ..fields.embeddings import Conditioning, Features, squashed
from ..fields.layers import Dense, trains_in_bfloat16
from ..fields.neighbours import Places, each, nearness, neighbour_layers
from ..manifolds.euclidean import Euclidean
from ..manifolds.masks import where
from .autoregressive import AutoregressiveMixture
from .classes import Generator
from .conditional import noise_like
from .normal import NormalMixture, Normals
from .steps import Outlook, Steps

# (Deviation, weight) of the background, whose tails keep a stray element's score within bounds.
_TAILS = ((1.0, 0.9), (2.0, 0.0999), (10.0, 9.9e-5), (100.0, 9.9e-7), (1e4, 1e-8))
_CONTEXT_LAYERS = 3

State = tuple[Tensor, Tensor]


class Ahead(NamedTuple):
    """The next kept element, `gap` places on, and the one after it if that `is_pair`."""

    gap: Tensor
    point: Tensor
    following: Tensor
    is_pair: Tensor


class ChainNetwork(nn.Module):
    """p(y_i | y_1 … y_i−1, c) for the coordinates y of `steps`: a mixture on an LSTM's state.

    Convolutions read a condition on both sides of an element. A `guide` is a second mixture, which
    also sees the next element that is to be kept. Each mixture has a wide background, with one of
    the `shares` for each of the steps' stages.
    """

    dropout = 0.0

    def __init__(
        self,
        steps: Steps,
        encoder: Conditioning | None,
        shares: Tensor,
        width: int,
        components: int,
        head_width: int,
    ):
        super().__init__()
        self.steps, self.encoder, self.shares = steps, encoder, shares
        self.width, self.components, self.head_width = width, components, head_width
        dim, past = steps.roots.shape[1], len(steps.mean)
        self.first, self.places = Dense(past + dim, width), Places(width)
        reads_elements = encoder is not None and any(encoder.per_element)
        self.around = neighbour_layers(width, _CONTEXT_LAYERS * reads_elements, True, pools=False)
        self.memory = _Memory(width)
        self.law = self._mixture(2 * width, dim)
        self.guide = self._mixture(3 * width + past + 3 * dim + 6, dim)

    def _mixture(self, inputs: int, dim: int) -> AutoregressiveMixture:
        with torch.device("cpu"):
            space, tails = Euclidean(dim), torch.tensor(_TAILS, dtype=torch.float64)
            zeros, ones = tails.new_zeros(len(tails), dim), tails.new_ones(max(dim, inputs))
        normals = Normals(space, zeros, zeros, zeros + tails[:, :1])
        background = NormalMixture(None, ones[:1], [normals], [], [tails[:, 1]])
        reader = Features(
            0 * ones[:inputs], ones[:inputs], self.head_width, None, None, self.width, 1
        )
        sizes = self.components, max(self.head_width, min(8 * dim, 256)), 1
        return AutoregressiveMixture(background, 0.0, None, reader, zeros[0], ones[:dim], *sizes)

    def context(self, embedded: Tensor | None, mask: Tensor) -> Tensor:
        """What each of the (n, L) elements is told of the encoder's output, (n, L, width)."""
        if embedded is None:
            return self.first.weight.new_zeros(()).expand(*mask.shape, self.width)
        h = self._dropped(embedded.expand(*mask.shape, -1))
        for layer in self.around:
            h = layer(h, mask.to(h.device), self._is_mixed)
        return self._dropped(h) if self.around else h

    def states(
        self, inputs: Tensor, places: Tensor, lengths: Tensor, context: Tensor, state: State | None
    ) -> tuple[Tensor, State]:
        """The (n, L, 2·width) states before some elements, and the memory after the last."""
        where_in_row = self.places(places.to(context.device), lengths.to(context.device))
        h = silu(each(self.first, inputs.to(context)) + where_in_row + context)
        with torch.autocast(h.device.type, torch.bfloat16, self._is_mixed, cache_enabled=False):
            remembered, state = self.memory(h, state)
        return self._dropped(torch.cat([h, remembered], -1)), state

    def sight(self, outlook: Outlook, last: Tensor, ahead: Ahead) -> Tensor:
        """What the guide sees of the way to the next kept element."""
        steps, offsets = self.steps, self.steps.offsets
        ways = (ahead.gap + 1).to(last)[:, None]
        pace = steps.whitened(outlook, offsets.offset(outlook, ahead.point)[0] / ways)
        # The kept element is described as the past would be just after it, or after its pair.
        pair = (
            where(ahead.is_pair, ahead.point, last),
            where(ahead.is_pair, ahead.following, ahead.point),
        )
        there = offsets.outlook(*pair, torch.full_like(ahead.gap, 2))
        views = [pace, pace * ways.sqrt(), pace / ways.sqrt(), steps.standard(there)]
        numbers = nearness(ahead.gap - 1, last), ahead.is_pair[:, None].to(last), 1 / ways
        return torch.cat([squashed(torch.cat(views, 1)), *numbers], 1)

    def own_log_prob(
        self, mixture: AutoregressiveMixture, states: Tensor, y: Tensor, head: Tensor
    ) -> Tensor:
        """The log density of (n, dim) coordinates under this last layer, without the background."""
        summary = mixture.embedding.summarise(states)
        return mixture.density(summary, head, *mixture.coordinates(y, torch.zeros_like(y)))

    def log_probs(
        self, mixture: AutoregressiveMixture, states: Tensor, y: Tensor, places: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The mixture's and the background's parts of the log density, each (n,)."""
        share, own = self._share(places, y), self.own_log_prob(mixture, states, y, mixture.head)
        return own.nan_to_num(-math.inf) + (-share).log1p(), mixture._log_prob(y) + share.log()

    def draw(
        self, mixture: AutoregressiveMixture, states: Tensor, places: Tensor, generator: Generator
    ) -> Tensor:
        """Float64 coordinates, one row for each state."""
        centres = places.new_zeros(len(states), mixture.space.dim, dtype=torch.float64)
        y = mixture._points(mixture.embedding.summarise(states), centres, generator)
        rows = (noise_like(y[:, 0], torch.rand, generator) < self._share(places, y)).nonzero()[:, 0]
        if not len(rows):
            return y
        return y.index_copy(0, rows, mixture._draw(len(rows), generator, y.dtype, y.device))

    @property
    def _is_mixed(self) -> bool:
        weight = self.first.weight
        return weight.dtype == torch.float32 and trains_in_bfloat16(self, weight)

    def _share(self, places: Tensor, like: Tensor) -> Tensor:
        return self.shares.to(like)[self.steps.stage(places)]

    def _dropped(self, h: Tensor) -> Tensor:
        if not self.training or not self.dropout:
            return h
        return h * (torch.rand(h.shape, **options(h)) >= self.dropout).to(h).div_(1 - self.dropout)


class _Memory(nn.LSTM):
    """One float32 layer, with starting weights from the current stream."""

    def __init__(self, width: int):
        super().__init__(width, width, batch_first=True, dtype=torch.float32)

    def reset_parameters(self) -> None:
        bound = self.hidden_size**-0.5
        for weights in self.parameters():
            if not weights.is_meta:
                nn.init.uniform_(weights, -bound, bound, stream_generator(weights.device))

    def train(self, mode: bool = True) -> Self:
        # The mode changes no number, but cuDNN gives gradients only in training.
        return super().train(True)
