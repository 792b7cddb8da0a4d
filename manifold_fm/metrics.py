"""Figures for judging a model."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._inputs import as_levels
from .couplings import OptimalTransport, assignment
from .flows.flow import Flow
from .manifolds.base import Manifold
from .manifolds.chain import sized

__all__ = ["nll", "coverage", "squared_mmd", "wasserstein", "memorisation"]
__all__ += ["Estimate", "Coverage", "Memorisation"]
_MOST_TRANSPORTED = 10_000
_LEVELS = tuple(step / 20 for step in range(1, 20))
# With few conditions, each gets a share of the first number of draws.
_DRAWS_IN_ALL, _FEWEST_DRAWS, _CHUNK_DRAWS = 20_000, 63, 2**16
_TIE = 1e-6
# A rank needs less accuracy than a likelihood.
_RANKING = {"rtol": 1e-3, "atol": 1e-3}


class Estimate(NamedTuple):
    """A mean over rows, and its standard error."""

    mean: float
    standard_error: float


class Coverage(NamedTuple):
    """The share of the points, `covered`, that lie in the densest region of each of the `levels`.

    A calibrated model covers each level to within about two `standard_error`s, and one that is too
    sure of itself covers less. `credibility` is the level of the smallest region that holds each
    point.
    """

    levels: Tensor
    covered: Tensor
    standard_error: Tensor
    credibility: Tensor


class Memorisation(NamedTuple):
    """How near samples lie to the training rows, beside held-out rows.

    `closer` is the chance that a sample is nearer to its nearest training row than a held-out
    row is to its own: about ½ or less for a sound model, and near 1 for one that copies.
    """

    closer: float
    sample_median: float
    held_out_median: float


def nll(flow: Any, x: Any, **options: Any) -> Estimate:
    """−mean log p(x) in nats, over two or more points. `options` go to `log_prob`."""
    values = -flow.log_prob(x, **options).detach().double().flatten()
    if len(values) < 2:
        raise ValueError("A standard error needs at least 2 points.")
    return Estimate(float(values.mean()), float(values.std()) / math.sqrt(len(values)))


def coverage(
    flow: Flow,
    x: Any,
    *,
    condition: Any = None,
    levels: Any = _LEVELS,
    draws: int | None = None,
    generator: torch.Generator | None = None,
    **options: Any,
) -> Coverage:
    """How often the flow's credible regions hold n true points, each given its own condition.

    With k of a condition's `draws` denser than its point, the point's credibility is
    (k + u) / (draws + 1), for a uniform u. That is uniform on [0, 1] under a calibrated model,
    however few the draws, which are 63 or more by default. `options` go to `Flow.distribution`.
    Hermans et al., "A Trust Crisis in Simulation-Based Inference?" (2021).
    """
    x = _samples(flow.manifold, 2, x=x)[0]
    levels = as_levels(levels)
    law = flow.distribution(condition, **_RANKING | options)
    count = law.batch_shape.numel()
    if count not in (1, len(x)):
        raise ValueError(f"There are {count} conditions for {len(x)} points. Pass 1 or {len(x)}.")
    draws = max(_FEWEST_DRAWS, _DRAWS_IN_ALL // count) if draws is None else draws
    if not hasattr(draws, "__index__") or draws < 1:
        raise ValueError(f"draws must be a positive integer, but it is {draws!r}.")
    with torch.no_grad():
        shape = law.batch_shape if count > 1 else (len(x), *law.batch_shape)
        own = law.log_prob(x.view(*shape, *law.event_shape)).flatten().cpu()
    denser, tied = torch.zeros(len(x)).double(), torch.zeros(len(x)).double()
    for chunk in torch.arange(draws).split(max(1, _CHUNK_DRAWS // count)):
        logs = law.sample_and_log_prob((len(chunk),), generator)[1].cpu()
        logs = logs.double().view(len(chunk), count).T.sort().values.contiguous()
        # Rounding must not break a tie, as under a uniform law.
        near = own.view(count, -1) + own.new_tensor([-_TIE, _TIE]).view(2, 1, 1)
        below, through = (torch.searchsorted(logs, edge).flatten() for edge in near)
        denser, tied = denser + len(chunk) - through, tied + through - below
    device = None if generator is None else generator.device
    uniform = torch.rand(len(x), generator=generator, dtype=torch.float64, device=device).cpu()
    credibility = (denser + uniform * (tied + 1)) / (draws + 1)
    covered = (credibility <= levels[:, None]).double().mean(1)
    return Coverage(levels, covered, (levels * (1 - levels) / len(x)).sqrt(), credibility)


def squared_mmd(manifold: Manifold, x: Any, y: Any, width: float) -> float:
    """The unbiased estimate of MMD² between two samples, which can fall just below 0.

    The kernel is exp(−‖f(x) − f(y)‖² / (2·width²)) with f = `manifold.features`. It is positive
    definite, which a Gaussian of the geodesic distance is not. Gretton et al., "A Kernel Two-Sample
    Test" (2012).
    """
    if not 0 < width < math.inf:
        raise ValueError(f"width must be positive, but it is {width}.")
    a, b = (manifold.features(rows) / width for rows in _samples(manifold, 2, x=x, y=y))
    a, b = a - a.mean(0), b - a.mean(0)

    def total(p: Tensor, q: Tensor) -> float:
        blocks = p.split(max(1, 2**20 // len(q)))
        return sum(
            float(torch.cdist(block, q).square_().div_(-2).clamp_min_(-100).exp_().sum())
            for block in blocks
        )

    n, m = len(a), len(b)
    within = (total(a, a) - n) / (n * (n - 1)) + (total(b, b) - m) / (m * (m - 1))
    return within - 2 * total(a, b) / (n * m)


def wasserstein(manifold: Manifold, x: Any, y: Any, p: float = 2.0) -> float:
    """The exact p-Wasserstein distance between two samples of equal size, up to 10,000 each."""
    x, y = _samples(manifold, 1, x=x, y=y)
    if len(x) != len(y) or len(x) > _MOST_TRANSPORTED or p < 1:
        raise ValueError(
            f"The Wasserstein distance needs p ≥ 1 and two samples of one size, at most "
            f"{_MOST_TRANSPORTED}, but they have {len(x)} and {len(y)} rows. Take a random subset."
        )
    cost = OptimalTransport(manifold).cost(x, y) ** (p / 2)
    return float(cost.gather(1, assignment(cost)[:, None]).mean() ** (1 / p))


def memorisation(manifold: Manifold, samples: Any, train: Any, held_out: Any) -> Memorisation:
    """Compare the distances to the nearest training row, of samples and of held-out rows."""
    samples, train, held_out = _samples(
        manifold, 1, samples=samples, train=train, held_out=held_out
    )

    def gaps(points: Tensor) -> Tensor:
        blocks = points.split(max(1, 2**22 // len(train)))
        return torch.cat([manifold.pairwise_distance(block, train).amin(1) for block in blocks])

    ours, fresh = gaps(samples), gaps(held_out).sort().values
    below = (torch.searchsorted(fresh, ours) + torch.searchsorted(fresh, ours, right=True)).double()
    closer = 1 - float(below.mean()) / (2 * len(fresh))
    return Memorisation(closer, float(ours.median()), float(fresh.median()))


def _samples(manifold: Manifold, fewest: int, **named: Any) -> list[Tensor]:
    result: list[Tensor] = []
    for name, values in named.items():
        points = manifold.as_points(values, name).detach()
        manifold = sized(manifold, points)  # The next sample must have the same length.
        points = points.reshape(-1, *manifold.point_shape)
        if len(points) < fewest:
            raise ValueError(f"{name} has {len(points)} rows, and needs at least {fewest}.")
        result.append(points.to(result[0] if result else torch.float64))
    return result
