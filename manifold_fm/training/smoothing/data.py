"""Smoothed rows as training data."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..._random import options
from ...distributions import Base
from ...paths.base import Kernels
from ..rows.rows import Rows
from ..tuning import Tuning
from .shares import Smoothing

# Reading a row from a loader costs more than a step on it, so each is drawn this often.
DRAWS_PER_READ = 4


class SmoothedBatch(NamedTuple):
    """A `Batch` of kernels."""

    points: Kernels
    condition: Tensor | None
    source: None = None


class SmoothedRows:
    """Rows in memory, with the kernels of a `Smoothing` shrunk to `share` of their size.

    Some draws are several times wider, which keeps a network from learning lonely rows by heart.
    The variances `padding`, of shape (dim,) or (), are added to every round kernel, and no kernel
    is narrower than `floor`. `mixture` are draws of the starting mixture, weighted by their share
    of all draws, and `noise` is the law of the background component.
    """

    floor = 0.0

    def __init__(
        self,
        smoothing: Smoothing,
        share: float,
        padding: Tensor,
        mixture: Rows | None,
        noise: Base,
        tuning: Tuning,
    ):
        self.candidates, shares = smoothing.kernels, smoothing.shares
        self.manifold, rows = self.candidates.manifold, self.candidates.rows.balanced()
        self.share, self.padding, self.tuning = share, padding.float(), tuning
        weights = rows.mass * (1 - smoothing.mixture_shares).clamp_min(1e-9)[rows.classes]
        self.rows, self.mixture = Rows(rows.points, rows.condition, weights), mixture
        self.noise, self.noise_shares = noise, shares.background[rows.classes]
        groups = shares.kernels.shape[1]
        self.group = rows.classes * groups + self.candidates.groups(groups)
        # Group g's shares fill [g, g + 1), so that one search serves all groups.
        self.edges = shares.kernels.flatten().cumsum(0)

    def __repr__(self) -> str:
        return f"SmoothedRows({len(self.rows):,} rows, least bandwidth {self.floor:.3g})"

    def survey(self) -> tuple[Rows, Tensor]:
        """Some rows, and the (rows, dim) or (rows, 1) bandwidths of a whole kernel for each."""
        index = self.rows.choose(1024)
        return self.rows[index], self._kernels(self.rows.points[index], index, True).bandwidths

    def draw(self, n: int, blur: float = 0.0) -> SmoothedBatch:
        """n kernels, with the floor raised to `blur`."""
        index = self.rows.choose(n)
        return self.around(self.rows.map(lambda part: part.index_select(0, index)), index, blur)

    def around(self, rows: Rows, index: Tensor, blur: float = 0.0) -> SmoothedBatch:
        """`rows`, which this changes, each with a kernel of the known row that `index` names."""
        n, kernels = len(rows), self._kernels(rows.points, index)
        is_noise = torch.rand(n, **options(self.edges)) < self.noise_shares[index]
        replaced = is_noise
        if self.mixture is not None:
            mixed = torch.rand(n, **options(self.edges)) < self.mixture.mass.sum()
            is_noise, replaced = is_noise & ~mixed, is_noise | mixed
            others = self.mixture.draw(int(mixed.sum()))
            rows.points[mixed] = others.points
            if rows.condition is not None and others.condition is not None:
                rows.condition[mixed] = others.condition
        rows.points[is_noise] = self.noise.sample(int(is_noise.sum()), **options(rows.points))
        variances = (kernels.bandwidths.square() * ~replaced[:, None] - self.floor**2).clamp_min(0)
        # The background is as wide as the base already, and needs no blur.
        kernels.bandwidths = (variances + max(blur, self.floor) ** 2).sqrt() * ~is_noise[:, None]
        kernels.shifts *= ~replaced[:, None]
        return SmoothedBatch(kernels, rows.condition)

    def bare(self, rows: Rows) -> SmoothedBatch:
        """`rows`, with no more than the floor."""
        zeros = torch.zeros(len(rows), 1, dtype=torch.float32)
        kernels = Kernels(self.manifold, rows.points, zeros, zeros + self.floor)
        return SmoothedBatch(kernels, rows.condition)

    def _kernels(self, centres: Tensor, index: Tensor, whole: bool = False) -> Kernels:
        known, tuning, n = self.candidates, self.tuning, len(index)
        round_count, shaped_count = known.bandwidths.shape[1], known.axes.shape[1]
        place = self.group[index] + torch.rand(n, **options(self.edges))
        kernel = torch.searchsorted(self.edges, place) % (round_count + shaped_count)
        wider = torch.rand(n, 1, **options(self.padding)) < tuning.wider_draws
        share = self.share * (1 + (tuning.wider_factor - 1) * wider)
        share = (torch.ones_like(share) if whole else share.clamp_max(1)).float()
        width = share * known.bandwidths[index, kernel.clamp_max(round_count - 1), None]
        width = (width.square() + self.padding).sqrt()
        if not shaped_count:
            return Kernels(self.manifold, centres, torch.zeros_like(width), width)
        which = index * shaped_count + (kernel - round_count).clamp_min(0)
        shift, spread, axes = (
            p.flatten(0, 1).index_select(0, which)
            for p in (known.shifts, known.spreads, known.axes)
        )
        shaped = kernel[:, None] >= round_count
        # A shift towards the neighbours' mean offsets the spreading that a kernel causes. That
        # grows with the kernel's variance, so the shift shrinks by the square of the share.
        bandwidths = torch.where(shaped, share * spread, width)
        return Kernels(self.manifold, centres, share**2 * shift * shaped, bandwidths, axes)


@dataclass
class ValidationRows:
    """Held-out rows, with no more smoothing than the floor of the training rows."""

    like: SmoothedRows
    rows: Rows

    def __repr__(self) -> str:
        return f"ValidationRows({len(self.rows):,} rows)"

    def draw(self, n: int) -> SmoothedBatch:
        """n kernels."""
        return self.like.bare(self.rows.draw(n))


class SmoothedLoader:
    """Rows that `read(n)` keeps bringing, with the classes balanced as they are in `like`.

    With `smooth`, each takes a kernel of the nearest row of `like`. Without, the rows are too many
    to learn by heart, and get only the floor.
    """

    def __init__(self, like: SmoothedRows, read: Callable[[int], Rows | None], smooth: bool):
        self.like, self.read, self.smooth, self.draws_left = like, read, smooth, 0
        self.rows, self.nearest = like.rows, torch.arange(len(like.rows))

    def __repr__(self) -> str:
        return f"SmoothedLoader({self.like!r})"

    def draw(self, n: int) -> SmoothedBatch:
        """n kernels."""
        if self.draws_left < n and (fresh := self.read(-(-n // DRAWS_PER_READ))):
            known = self.like.candidates
            self.nearest = known.counterparts(fresh, self.smooth)
            boosts = known.rows.batch_shares / known.rows.class_shares
            self.rows = replace(fresh, weights=boosts[known.rows.classes[self.nearest]])
            self.draws_left = DRAWS_PER_READ * len(fresh)
        self.draws_left -= n
        index = self.rows.choose(n)
        rows = self.rows[index]
        return self.like.around(rows, self.nearest[index]) if self.smooth else self.like.bare(rows)
