"""Layers that share their weights between the elements of a row."""

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, layer_norm, pad, silu

from ..manifolds.masks import masked_mean
from .layers import Dense

# The first so many places have a vector of their own, as the joints of a skeleton need.
_OWN_PLACES = 32
# In elements: how far the nearness of an end is felt.
_REACHES = (1.0, 3.0, 10.0, 30.0)
_MOST_LAYERS = 16


def each(layer: nn.Module, x: Tensor, bfloat16: bool = False) -> Tensor:
    """A `Dense` layer on (..., k) vectors."""
    return layer(x.reshape(-1, x.shape[-1]), bfloat16).view(*x.shape[:-1], -1)


def from_neighbour(x: Tensor, offset: int) -> Tensor:
    """Entry i + offset of (n, L, ...) rows in place i, and 0 beyond their ends."""
    offset = max(-x.shape[1], min(offset, x.shape[1]))
    return pad(x, (0, 0) * (x.ndim - 2) + (-offset, offset))


def nearness(distances: Tensor, like: Tensor) -> Tensor:
    """Bounded features of (...) counts of elements, so that no length is out of range."""
    return (distances[..., None].to(like) / -like.new_tensor(_REACHES)).clamp_min(-30).exp()


class Places(nn.Module):
    """Embeds where an element lies in a row of some length."""

    def __init__(self, width: int):
        super().__init__()
        self.ends = Dense(2 * len(_REACHES) + 1, width)
        self.table = nn.Parameter(torch.zeros(_OWN_PLACES + 1, width, dtype=torch.float32))

    def forward(self, places: Tensor, lengths: Tensor) -> Tensor:
        like, after = self.table, (lengths - 1 - places).clamp_min(0)
        share = (places + 0.5) / lengths - 0.5
        parts = nearness(places, like), nearness(after, like), share[..., None].to(like)
        return each(self.ends, torch.cat(parts, -1)) + embedding(places.clamp(0, _OWN_PLACES), like)


class NeighbourLayer(nn.Module):
    """A residual block that reads the elements `spacing` places to either side, unless that is 0.

    If it `pools`, it also reads the mean of the row.
    """

    def __init__(self, width: int, spacing: int, pools: bool):
        super().__init__()
        self.spacing = spacing
        self.inner, self.outer = Dense(width, (3 if spacing else 1) * width), Dense(width, width)
        self.pooled = Dense(width, width) if pools else None

    def forward(self, h: Tensor, mask: Tensor, bfloat16: bool = False) -> Tensor:
        """(n, L, width) to the same. The padding must be finite."""
        unit = layer_norm(h, h.shape[-1:])
        mixed = each(self.inner, unit, bfloat16)
        if self.spacing:
            own, before, after = (mixed * mask[..., None].to(mixed)).chunk(3, -1)
            mixed = (
                own + from_neighbour(before, -self.spacing) + from_neighbour(after, self.spacing)
            )
        if self.pooled is not None:
            mixed = mixed + each(self.pooled, masked_mean(unit, mask)).to(mixed)
        return h + each(self.outer, silu(mixed), bfloat16)


def neighbour_layers(width: int, count: int, is_ordered: bool, pools: bool) -> nn.ModuleList:
    """In order, the spacing doubles from layer to layer, and starts again after 16."""
    if not 0 <= count <= _MOST_LAYERS:
        raise ValueError(f"layers must lie between 0 and {_MOST_LAYERS}, not {count}.")
    return nn.ModuleList(
        NeighbourLayer(width, is_ordered * 2 ** (i % 5), pools) for i in range(count)
    )
