"""The densest point of a law, from its density alone."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..manifolds.base import Manifold

_STARTS, _MOST_ROUNDS = 4, 30
# In nats. A round that gains less moved the point by under a twentieth of a deviation.
_LEAST_GAIN = 1e-3
# In deviations: wide enough that a solver's error does not show in the differences.
_PROBE = 0.25
_STEP_SIZES = (0.0, 1 / 64, 1 / 16, 1 / 4, 1 / 2, 1.0, 2.0, 4.0, 16.0)

LogProb = Callable[[Tensor, Tensor], Tensor]
"""(n, k, *point_shape) points, and the (n,) numbers of their laws ↦ (n, k) log densities."""


def densest(space: Manifold, log_prob: LogProb, draws: Tensor, logs: Tensor) -> Tensor:
    """For each of m laws, the highest summit that a climb from its best draws reaches.

    `draws` is (m, k, *point_shape), with the log densities `logs`. The climb is by conjugate
    gradients, from differences, so that each round takes two batched calls and no derivative.
    """
    count, shape = len(draws), space.point_shape
    heights, best = logs.nan_to_num(-torch.inf).topk(_STARTS, 1)
    laws = torch.arange(count, device=draws.device).repeat_interleave(_STARTS)
    x, heights = draws[laws, best.flatten()], heights.flatten()
    others = draws[laws, :64]
    gaps = space.norm(x[:, None], space.offset(x[:, None], others))
    widths = (gaps.kthvalue(4).values / space.dim**0.5).clamp_min(1e-12)[:, None]
    widths = widths.repeat(1, space.dim)
    directions, slopes = torch.zeros_like(widths), torch.zeros_like(widths)
    axes, sizes = torch.eye(space.dim).to(x), x.new_tensor(_STEP_SIZES)[:, None]
    live = torch.arange(len(x), device=x.device)

    def tried(moves: Tensor) -> tuple[Tensor, Tensor]:
        here = x[live, None].expand(*moves.shape[:2], *shape)
        points = space.project(space.exp(here, space.from_coordinates(here, moves)))
        return points, log_prob(points, laws[live]).nan_to_num(-1e30, -1e30, -1e30)

    for _ in range(_MOST_ROUNDS):
        width, height = widths[live], heights[live, None]
        probes = _PROBE * width[:, None] * axes
        ahead, behind = tried(torch.cat([probes, -probes], 1))[1].chunk(2, 1)
        slope = (ahead - behind) / (2 * _PROBE * width)
        bend = ((2 * height - ahead - behind) / _PROBE**2).clamp(1 / 4, 64)
        widths[live] = width = width / bend.sqrt()
        earlier = (width * slopes[live]).square().sum(1, keepdim=True)
        kept = (width.square() * slope * (slope - slopes[live])).sum(1, keepdim=True) / earlier
        direction = width.square() * slope + kept.nan_to_num(0, 0, 0).clamp(0, 4) * directions[live]
        directions[live], slopes[live] = direction, slope
        reach = (direction / width).norm(dim=1, keepdim=True).clamp_min(space.dim) / space.dim
        points, values = tried(sizes * (direction / reach)[:, None])
        values, place = values.max(1)
        x[live], heights[live] = points[torch.arange(len(live)), place], values
        # While a width is still changing, the probes say little of the slope.
        live = live[(values - height[:, 0] > _LEAST_GAIN) | (bend > 4).any(1)]
        if not len(live):
            break
    return x.view(count, _STARTS, *shape)[torch.arange(count), heights.view(count, -1).argmax(1)]
