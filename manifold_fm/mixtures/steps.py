"""An element of a chain as coordinates of unit scale, given the two elements before it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ..fields.embeddings import squashed
from ..manifolds.chain import AnyLength
from ..manifolds.masks import where
from ..manifolds.rigid import along_body_axes, seen_from
from ..manifolds.wrapping import unwrap, wrap

View = Literal["absolute", "step", "body"]
"""Offsets are from one centre, from the last element, or from that along its own axes."""


class Outlook(NamedTuple):
    """What is known before each of n elements, at these `places` in their rows."""

    places: Tensor
    origins: Tensor
    past: Tensor


@dataclass(eq=False)
class Offsets:
    """Normal coordinates u of an element, at the `centre` or at the element before it."""

    space: AnyLength
    view: View
    centre: Tensor

    def outlook(self, before: Tensor, last: Tensor, places: Tensor) -> Outlook:
        """The past is an earlier element's offset, the last element's features, and its change."""
        element, centre = self.space.element, self.centre.to(last).expand_as(last)
        before, is_absolute = where(places > 1, before, last), self.view == "absolute"
        outlook = Outlook(places, centre if is_absolute else where(places > 0, last, centre), last)
        # The step back is in the axes of the next step, as the last step itself is not.
        past = [self.offset(outlook, last if is_absolute else before)[0]]
        past += [] if self.space.rigid else [element.features(last)]
        return outlook._replace(past=torch.cat([*past, seen_from(element, before, last)], 1))

    def along(self, z: Tensor, places: Tensor) -> Outlook:
        """The outlooks of all elements of some rows, which come one after another."""
        index = torch.arange(len(z), device=z.device)
        return self.outlook(z[(index - 2).clamp_min(0)], z[(index - 1).clamp_min(0)], places)

    def offset(self, outlook: Outlook, z: Tensor) -> tuple[Tensor, Tensor]:
        """u, (n, dim), and the log of its volume's stretch."""
        u, stretch = unwrap(self.space.element, outlook.origins, z)
        return self._turned(outlook, u, False), stretch

    def point(self, outlook: Outlook, u: Tensor) -> Tensor:
        """The inverse of `offset`."""
        return wrap(self.space.element, outlook.origins, self._turned(outlook, u, True))

    def _turned(self, outlook: Outlook, u: Tensor, undo: bool) -> Tensor:
        if self.view != "body":
            return u
        return along_body_axes(self.space.element, outlook.origins, u, undo)


@dataclass(eq=False)
class Steps:
    """y = root⁻¹ · (u − [1, past] · trend), with the past less its `mean`, over its `spread`.

    The first elements have less of a past, so each has its own of the `trends`, (S, 1 + F, dim),
    and of the lower triangular `roots`, (S, dim, dim). The last serves all later elements.
    """

    offsets: Offsets
    mean: Tensor
    spread: Tensor
    trends: Tensor
    roots: Tensor

    def stage(self, places: Tensor) -> Tensor:
        """Which trend and root each place has."""
        return places.clamp_max(len(self.roots) - 1)

    def inputs(self, outlook: Outlook, last_y: Tensor) -> Tensor:
        """What a network reads of the past, (n, F + dim)."""
        inputs = squashed(torch.cat([self.standard(outlook), last_y], 1))
        return where(outlook.places > 0, inputs, 0)

    def encode(self, outlook: Outlook, z: Tensor) -> tuple[Tensor, Tensor]:
        """y, and log |det dz/dy|."""
        u, stretch = self.offsets.offset(outlook, z)
        log_dets = self.roots.diagonal(0, 1, 2).log().sum(1).to(z)
        return self.whitened(outlook, u), stretch + log_dets[self.stage(outlook.places)]

    def whitened(self, outlook: Outlook, u: Tensor) -> Tensor:
        """y, from u."""
        return self._times(u - self._expected(outlook), self._inverses.mT, outlook)

    def decode(self, outlook: Outlook, y: Tensor) -> Tensor:
        """The inverse of `encode`."""
        u = self._expected(outlook) + self._times(y, self.roots.mT, outlook)
        return self.offsets.point(outlook, u)

    @cached_property
    def _inverses(self) -> Tensor:
        eye = torch.eye(self.roots.shape[1]).to(self.roots)
        return torch.linalg.solve_triangular(self.roots, eye, upper=False)

    def standard(self, outlook: Outlook) -> Tensor:
        """The past at unit scale."""
        return (outlook.past - self.mean.to(outlook.past)) / self.spread.to(outlook.past)

    def _expected(self, outlook: Outlook) -> Tensor:
        regressors = torch.nn.functional.pad(self.standard(outlook), (1, 0), value=1.0)
        return self._times(regressors, self.trends, outlook)

    def _times(self, rows: Tensor, matrices: Tensor, outlook: Outlook) -> Tensor:
        products = rows @ matrices.to(rows)
        return products.take_along_dim(self.stage(outlook.places)[None, :, None], 0)[0]
