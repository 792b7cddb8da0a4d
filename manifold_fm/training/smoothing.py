"""How much of each candidate kernel to use, chosen by held-out likelihood.

A network that can resolve single rows learns them by heart. It is trained on a kernel mixture
instead, which it may learn whole.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..manifolds.base import Manifold
from .data import Rows
from .kernels import Kernels, fixed_widths

_FOLDS = 8
_MOST_ADAPTIVE_DIM = 12
_MOST_ADAPTIVE_NUMBERS = 600_000
_ROWS_PER_GROUP = 700

Table = tuple[Tensor, Tensor]


class Shares(NamedTuple):
    """The (groups, kernels) probability of each kernel, and that of a draw from the base."""

    kernels: Tensor
    background: float


class Smoothing(NamedTuple):
    """A kernel mixture. `clustered` says that validation rows lie much farther from the training
    rows than those do from each other, as with frames of a video."""

    kernels: Kernels
    shares: Shares
    clustered: bool


def fit_smoothing(
    manifold: Manifold, base: Any, rows: Rows, held: Rows | None, queries: int, background: bool
) -> Smoothing:
    """Fit the shares to about `queries` cross-validated rows, and to the validation rows.

    `rows` are distinct and shuffled. Without `background`, the base gets next to no share.
    """
    n, fixed = len(rows), fixed_widths(manifold, rows)
    adaptive = n >= 16 and manifold.dim <= _MOST_ADAPTIVE_DIM
    adaptive &= n * manifold.dim**2 <= min(_MOST_ADAPTIVE_NUMBERS, 400 * queries)
    kernels = Kernels(manifold, rows, fixed, adaptive)
    groups = max(1, min(6, min(queries, n) // _ROWS_PER_GROUP)) if adaptive else 1

    def table(kernels: Kernels, queries: Rows) -> Table:
        log_base = base.log_prob(queries.points) - (0 if background else math.inf)
        return kernels.densities(queries, groups, log_base)

    tables, fold = [], torch.arange(n) % max(_FOLDS, n // queries)
    for number in range(min(_FOLDS, n, math.ceil(queries * _FOLDS / n))):
        rest = Kernels(manifold, rows[fold != number], fixed, adaptive)
        tables.append(table(rest, rows[fold == number]))
    shares = _maximise(tables)
    if held is not None:
        # A validation row that is also a training row would reward copying without bound.
        held = held[:queries][kernels.gaps(held[:queries]) > 1e-3 * fixed[0]]
    if held is None or len(held) < 4:
        return Smoothing(kernels, shares, False)
    validation = table(kernels, held)
    alone = _maximise([validation])
    gain = (_density(alone, validation) / _density(shares, validation)).log().sum()
    # By chance alone, the gain is at most about half the number of fitted shares.
    if gain > 10 + shares.kernels.numel() / 2:
        return Smoothing(kernels, alone, True)
    return Smoothing(kernels, _maximise([*tables, validation]), False)


def _density(shares: Shares, table: Table) -> Tensor:
    own = table[0].flatten(1) @ shares.kernels.flatten()
    return torch.lerp(own, table[1], shares.background).clamp_min(1e-200)


def _maximise(tables: list[Table]) -> Shares:
    """Expectation-maximisation, with a fraction of an imagined row for every choice."""
    densities, base = (torch.cat(column) for column in zip(*tables, strict=True))
    even = torch.full_like(densities[0], 1 / densities.shape[2])
    shares = Shares(even, 0.05)
    for _ in range(min(200, 20 + len(base))):
        inverse = 1 / _density(shares, (densities, base))
        pull = (inverse @ densities.flatten(1)).view_as(even)
        counts = (1 - shares.background) * shares.kernels * pull + 0.3 * even
        strays = shares.background * float(inverse @ base) + 0.5
        shares = Shares(counts / counts.sum(1, keepdim=True), strays / (len(base) + 1))
    return shares
