"""The default neural field on chains and clouds."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from ..manifolds.chain import AnyLength
from ..manifolds.masks import as_mask, centred, filled, masked_mean, times_for, where
from ..manifolds.noise import some_points
from ..manifolds.rigid import in_frame, is_body, rotation_and_position, seen_from, turned
from ..manifolds.shapes import flatten, per_point
from ..schedules import NoiseSchedule, Straight
from .element_conditions import map_condition
from .embeddings import Conditioning, squashed
from .layers import Dense, trains_in_bfloat16
from .neighbours import Places, each, from_neighbour, neighbour_layers

_OFFSETS = (-1, 1, -2, 2, -3, 3)
_SNR_FREQUENCIES = (0.3, 0.6, 1.2, 2.4, 4.8)
_PAIR_WIDTH = 32


class ElementField(nn.Module):
    """A field on a `Chain` or a `Cloud` whose weights are the same for every element.

    On a chain, an element sees its six nearest neighbours relative to itself, and each of the
    `layers` doubles the reach. On a cloud it sees all others in that way if `pairs` is true, at a
    cost of L². Every layer sees the row's mean, and all else costs in proportion to L. The field
    commutes with reordering a cloud, and with rigid motion if the space is `rigid`.

    `encoder(condition)` gives (n, L, width), (n, 1, width) or (n, width), as
    `nn.Embedding(tokens, width)` does. `schedule`, `speed` and `needs_recipe` are those of
    `MultiScaleField`. `length` is that of a sample for which nothing else gives one.
    """

    solve_dtype = torch.float64
    mixed_precision = True

    def __init__(
        self,
        manifold: AnyLength,
        encoder: nn.Module | None = None,
        width: int = 96,
        layers: int = 5,
        pairs: bool = True,
        schedule: NoiseSchedule | None = None,
        speed: float = 1.0,
        length: int | None = None,
        needs_recipe: bool = False,
    ):
        super().__init__()
        if not isinstance(manifold, AnyLength):
            raise ValueError(f"ElementField needs a Chain or a Cloud, not {manifold!r}.")
        self.manifold, self.encoder, self.width, self.layers = manifold, encoder, width, layers
        self.pairs, self.schedule, self.speed = pairs, schedule or Straight(3.0), speed
        self.length, self.needs_recipe = length, needs_recipe
        element = manifold.element
        with torch.device("cpu"):
            features = element.features(some_points(element)).shape[1]
        neighbours = len(_OFFSETS) + 2 if manifold.is_ordered else 2
        self.first = Dense((1 + neighbours) * features + 2 * len(_SNR_FREQUENCIES) + 4, width)
        self.places = Places(width) if manifold.is_ordered else None
        self.messages = _Messages(features, width) if pairs and not manifold.is_ordered else None
        self.hidden = neighbour_layers(width, layers, manifold.is_ordered, pools=True)
        self.last = Dense(width, math.prod(element.point_shape))
        nn.init.zeros_(self.last.weight)
        nn.init.zeros_(self.last.bias)

    @property
    def is_zero(self) -> bool:
        """Whether the field is still 0 everywhere, so that a flow is its base."""
        return not (self.last.weight.any() or self.last.bias.any())

    def length_scale(self, t: Tensor) -> Tensor:
        """The size of the detail that the field resolves at time t."""
        return self.speed * torch.exp(-self.schedule.log_snr(t)[0])

    def forward(
        self,
        x: Tensor,
        t: Tensor | float,
        condition: Any = None,
        *,
        mask: Tensor | None = None,
        keep: Tensor | None = None,
    ) -> Tensor:
        """The velocity at (..., L, *element.point_shape) rows, for t of shape (...) or (..., L).

        It is 0 outside `mask`. `keep` marks the elements that are given, as in inpainting.
        """
        space, element, shape = self.manifold, self.manifold.element, x.shape
        mask = as_mask(space, mask, x)
        has_one_time = (t := times_for(space, t, x)).ndim < mask.ndim
        flags = mask, mask & False if keep is None else keep & mask, where(mask, t, 0)
        mask, kept, t = (part.reshape(-1, part.shape[-1]) for part in flags)
        x = filled(x.reshape(*mask.shape, *element.point_shape), mask)

        log_snr, rate = self.schedule.log_snr(t)
        inputs = self._inputs(x, log_snr, mask, kept).to(self.last.weight)
        mixed = self.mixed_precision and inputs.dtype == torch.float32
        mixed = mixed and trains_in_bfloat16(self, inputs)
        h = each(self.first, inputs)
        if self.places is not None:
            h = h + self.places(mask.cumsum(1) - 1, mask.sum(1, keepdim=True).clamp_min(1))
        if condition is not None and self.encoder is not None:
            if not isinstance(self.encoder, Conditioning):  # That keeps float64's digits.
                condition = map_condition(
                    lambda c: c.to(h) if c.is_floating_point() else c, condition
                )
            h = h + where(mask, self.encoder(condition).view(len(h), -1, self.width), 0)
        h = silu(h)
        if self.messages is not None:
            h = h + self.messages(seen_from(element, x[:, :, None], x[:, None]), h, mask)
        for layer in self.hidden:
            h = layer(h, mask, mixed)

        v = each(self.last, h).to(x).view(x.shape)
        if is_body(element):
            v = turned(element, v, rotation_and_position(element, x)[0])
        v = element.to_tangent(x, v) * per_point(element, self.speed * rate * torch.exp(-log_snr))
        v = centred(space, v, mask) if has_one_time and keep is None else v
        return where(mask, v, 0).view(shape)

    def _inputs(self, x: Tensor, log_snr: Tensor, mask: Tensor, kept: Tensor) -> Tensor:
        space, element, own = self.manifold, self.manifold.element, x
        if space.rigid:
            centre = masked_mean(flatten(element, x), where(kept.any(1), kept, mask))
            own = in_frame(element, x, centre.unflatten(-1, element.point_shape))
        views = [element.features(own)]
        if space.is_ordered:
            places = (
                torch.arange(x.shape[1], device=x.device)[:, None] + x.new_tensor(_OFFSETS).long()
            )
            exists = torch.stack([from_neighbour(mask, offset) for offset in _OFFSETS], -1)
            others = x[:, places.clamp(0, x.shape[1] - 1)]
            near = seen_from(element, x[:, :, None], others) - seen_from(element, x, x)[:, :, None]
            near = where(exists, near, 0)
            # On a smooth curve, neighbours differ by little more than the noise.
            views += [near.flatten(2), near[:, :, :2].flatten(2) * log_snr.exp()[..., None]]
        else:
            # A cloud may be small beside the range of its places.
            apart = views[0] - masked_mean(views[0], mask)
            views += [apart, apart * log_snr.exp()[..., None]]
        phases = log_snr[..., None] * x.new_tensor(_SNR_FREQUENCIES)
        sparseness = mask.sum(1, keepdim=True).clamp_min(1).to(x).rsqrt().expand_as(log_snr)
        numbers = log_snr / self.schedule.last, log_snr > self.schedule.switch, kept, sparseness
        parts = squashed(torch.cat(views, -1)), phases.sin(), phases.cos()
        return torch.cat([*parts, torch.stack([number.to(x) for number in numbers], -1)], -1)


class _Messages(nn.Module):
    """The mean over a cloud of a small network of each pair of elements."""

    def __init__(self, features: int, width: int):
        super().__init__()
        self.relative, self.ends = Dense(features + 1, _PAIR_WIDTH), Dense(width, 2 * _PAIR_WIDTH)
        self.hidden, self.last = Dense(_PAIR_WIDTH, _PAIR_WIDTH), Dense(_PAIR_WIDTH, width)

    def forward(self, relative: Tensor, h: Tensor, mask: Tensor) -> Tensor:
        relative = relative.to(h)
        gaps = relative - relative.diagonal(0, 1, 2).mT[:, :, None]
        closeness = (gaps.square().sum(-1, keepdim=True) + 0.01).log()
        own, other = each(self.ends, h).chunk(2, -1)
        pair = (
            each(self.relative, torch.cat([gaps, closeness], -1)) + own[:, :, None] + other[:, None]
        )
        pair = silu(each(self.hidden, silu(pair)))
        # Unlike the mean, this keeps the say of a few close neighbours in a large cloud.
        total = masked_mean(pair, mask[:, None])[:, :, 0] * mask.sum(1).to(h).sqrt()[:, None, None]
        return each(self.last, total)
