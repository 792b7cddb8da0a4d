"""Drawing smoothed rows, at any further blur."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..manifolds.base import Manifold
from .data import Rows, Stream
from .smoothing import Smoothing

_NUDGE = 1e-4
_WIDER_DRAWS = 0.25


class _Draw(NamedTuple):
    """Rows, each with one kernel: (n, dim) means and deviations along (n, dim, dim) axes."""

    rows: Rows
    shift: Tensor
    spread: Tensor
    axes: Tensor | None = None


class Jitter:
    """Rows moved by normal noise in their tangent spaces, never narrower than `floor`."""

    floor = 0.0
    background = 0.0

    def __init__(self, manifold: Manifold, base: Any, device: torch.device):
        self.manifold, self.base, self.device = manifold, base, device

    def _choose(self, n: int) -> _Draw:
        raise NotImplementedError

    def draw(self, n: int, blur: float = 0.0) -> Rows:
        """n smoothed rows, with the floor raised to `blur`."""
        width = torch.full((), max(blur, self.floor), dtype=torch.float32, device=self.device)
        return self._move(n, width, False)[0]

    def draw_sharpening(self, blur: Tensor) -> tuple[Rows, Tensor]:
        """A smoothed row for each `blur`, and its velocity as log(blur) falls at unit rate.

        Along each axis a row sits at shift + √(spread² − floor² + blur²)·ε, so rows of a wide
        kernel hardly move. Blur drawn apart from the kernel would give them targets of pure noise.
        """
        return self._move(len(blur), blur[:, None], True)

    def _move(self, n: int, blur: Tensor, with_velocity: bool) -> tuple[Rows, Tensor]:
        manifold, (rows, shift, spread, axes) = self.manifold, self._choose(n)
        x = rows.points

        def tangent(z: Tensor) -> Tensor:
            z = z if axes is None else torch.stack([(row * z).sum(-1) for row in axes.unbind(1)], 1)
            return manifold.from_coordinates(x, z.to(x))

        noise = torch.randn(n, manifold.dim, dtype=spread.dtype, device=x.device)
        variance = blur.to(spread).square()
        spread = ((spread.square() - self.floor**2).clamp_min(0) + variance).sqrt()
        v = tangent(shift + spread * noise)
        points = manifold.exp(x, v)
        velocity = torch.zeros_like(points)
        if with_velocity:
            ahead = manifold.exp(x, v - _NUDGE * tangent(variance / spread * noise))
            velocity = manifold.offset(points, ahead) / _NUDGE
        if with_velocity and not manifold.has_geodesics:
            # A nudged walk can pass a mesh's vertex on the other side, and so jump.
            jumped = manifold.norm(points, velocity) > 6 * blur[:, 0]
            velocity = velocity.masked_fill(manifold.per_point(jumped), 0)
        if self.background:
            draws = torch.rand(n, dtype=x.dtype, device=x.device)
            strays = (draws < self.background).nonzero()[:, 0]
            points[strays] = self.base.sample(len(strays), dtype=x.dtype, device=x.device)
            velocity[strays] = 0
        return Rows(points, rows.condition), velocity


class KernelJitter(Jitter):
    """Rows in memory, with the kernels of a `Smoothing` shrunk to `share` of their size.

    A quarter of the draws are several times wider, which keeps a network from learning lonely
    rows by heart. The variances `padding`, of shape (dim,) or (), are added to every round kernel.
    """

    def __init__(
        self, smoothing: Smoothing, share: float, padding: Tensor, base: Any, device: torch.device
    ):
        kernels, shares = smoothing.kernels, smoothing.shares
        super().__init__(kernels.manifold, base, device)
        self.share, self.wider, self.background = share, min(1, 3.5 * share), shares.background
        self.rows = kernels.rows.map(lambda part: part.to(device))
        self.widths, self.padding = kernels.widths.to(device), padding.float().to(device)
        self.shaped = [p.flatten(0, 1).to(device) for p in (kernels.shifts, kernels.spreads)]
        self.shaped.append(kernels.axes.flatten(0, 1).to(device))
        self.group = kernels.groups(len(shares.kernels)).to(device)
        # Group g's shares fill [g, g + 1), so that one search serves all groups.
        self.edges = shares.kernels.flatten().cumsum(0).to(device)

    def __len__(self) -> int:
        return len(self.rows)

    def identity(self) -> str:
        """A digest of the rows."""
        return self.rows.identity()

    def survey(self) -> tuple[Rows, Tensor]:
        """Some rows, and the (rows, dim) or (rows, 1) deviations of a whole kernel for each."""
        rows, _, spread, _ = self._choose(1024, whole=True)
        return rows.map(Tensor.cpu), spread.cpu()

    def _choose(self, n: int, whole: bool = False) -> _Draw:
        index = self.rows.choose(n)
        round_count, shaped_count = self.widths.shape[1], len(self.shaped[0]) // len(self.rows)
        place = self.group[index] + torch.rand(n, dtype=torch.float64, device=self.device)
        kernel = torch.searchsorted(self.edges, place) % (round_count + shaped_count)
        draws = torch.rand(n, 1, dtype=torch.float32, device=self.device)
        share = torch.full_like(draws, self.share).masked_fill(draws < _WIDER_DRAWS, self.wider)
        share = torch.ones_like(share) if whole else share
        width = share * self.widths[index, kernel.clamp_max(round_count - 1), None]
        width = (width.square() + self.padding).sqrt()
        rows = self.rows.map(lambda part: part.index_select(0, index))
        if not shaped_count:
            return _Draw(rows, torch.zeros_like(width), width)
        which = index * shaped_count + (kernel - round_count).clamp_min(0)
        shift, spread, axes = (part.index_select(0, which) for part in self.shaped)
        shaped = kernel[:, None] >= round_count
        spread = torch.where(shaped, share * spread, width)
        # The pull offsets a bias that goes with the variance.
        return _Draw(rows, share**2 * shift * shaped, spread, axes)


class FloorJitter(Jitter):
    """Rows, passed through `prepare`, with no more than the floor of another jitter.

    It serves validation rows, and those of a loader, which are too many to learn by heart.
    """

    def __init__(
        self, like: Jitter, rows: Rows | Stream, prepare: Callable[[Rows], Rows] = lambda rows: rows
    ):
        super().__init__(like.manifold, like.base, like.device)
        self.floor, self.rows, self.prepare = like.floor, rows, prepare
        self.identity = rows.identity

    def _choose(self, n: int) -> _Draw:
        rows = self.prepare(self.rows.draw(n)).map(lambda part: part.to(self.device))
        zeros = torch.zeros(n, 1, dtype=torch.float32, device=self.device)
        return _Draw(rows, zeros, zeros)
