"""The coordinates in which a chain's next element is easiest to predict."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._random import dither, permutation
from ...manifolds.chain import AnyLength
from ...manifolds.charts import storable_mean
from ...manifolds.covariance import error_root, is_near
from ...manifolds.rigid import pose_factors
from ...manifolds.wrapping import unwrap
from ...mixtures.steps import Offsets, Steps, View
from .rows import Chains

_SURVEYED_NUMBERS, _MOST_ELEMENTS, _ENTROPY_ELEMENTS = 2**21, 30_000, 1500
# In nats a dimension. A network can make up for less, and the simpler view smears no modes.
_CLEAR_LEAD = 0.15
# The first elements get scales of their own from so many rows more than they have dimensions.
_FEWEST_ROWS = 20
_ROWS_PER_REGRESSOR = 5
# The chart has unit scale, so a feature that varies by less is constant.
_ROUNDING = 1e-9
# Rows are near if they could lie in one of so many modes, which so many anchors show.
_MODES, _ANCHORS = 16, 128
# An element that never varies, as a common start, gets this many times the usual finest scale.
_LEAST_SPREAD = 100.0


def choose_steps(space: AnyLength, rows: Chains) -> Steps:
    """Offsets from one centre, or steps, or steps less a linear trend: that of least entropy."""
    element = space.element
    most = min(_MOST_ELEMENTS, _SURVEYED_NUMBERS // math.prod(element.point_shape))
    firsts = rows.points.values[rows.points.starts[permutation(len(rows))[:most]]]
    some = rows.thinned(most).points
    z, places = (part[:most] for part in (some.flat(), some.ranks()))
    centre = storable_mean(element, z[permutation(len(z))])
    views: list[View] = (
        ["absolute", "step", "body"] if pose_factors(element) else ["absolute", "step"]
    )
    best, least = None, math.inf
    for view in views[-1:] if space.rigid else views:
        for steps in _candidates(Offsets(space, view, centre), z, places, firsts):
            entropy = _entropy(steps, z, places)
            if best is None or entropy < least - _CLEAR_LEAD * element.dim:
                best, least = steps, entropy
    assert best is not None
    return best


def _candidates(offsets: Offsets, z: Tensor, places: Tensor, firsts: Tensor) -> Iterator[Steps]:
    element, outlook = offsets.space.element, offsets.along(z, places)
    u, dim = offsets.offset(outlook, z)[0], element.dim
    later = places > min(1, int(places.max()) - 1)
    low, mean, high = outlook.past[later].quantile(z.new_tensor([0.05, 0.5, 0.95]), 0)
    spread = (high - low) / 3.3
    spread = spread.where(spread > _ROUNDING, 1.0)
    absolute = unwrap(element, offsets.centre, z)[0]
    least = _LEAST_SPREAD * (float(absolute.norm(dim=1).median()) or 1.0)

    def fitted(u: Tensor, past: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """A trend, which is constant without a past, and the root of its errors."""
        near, trend = is_near(u - u.median(0).values), u.new_zeros(1 + len(mean), dim)
        if past is None:
            trend[0] = u[near].mean(0)
            errors = u - trend[0]
        else:
            regressors = pad((past - mean) / spread, (1, 0), value=1.0)
            near &= is_near(regressors)
            trend = _ridge(regressors[near], u[near])
            errors = u - regressors @ trend
        root = _local_root(errors, least)
        trend[0] += root @ dither(trend[0]) / len(u)
        return trend, root

    def steps(*stages: tuple[Tensor, Tensor]) -> Steps:
        trends, roots = map(torch.stack, zip(*stages, strict=True))
        return Steps(offsets, mean, spread, trends, roots)

    if offsets.view == "absolute":
        yield steps(fitted(u))
        return
    enough, is_step = _FEWEST_ROWS + dim, places > 0
    first = fitted(
        unwrap(element, offsets.centre, firsts)[0] if len(firsts) >= enough else absolute
    )
    step = fitted(u[is_step]) if is_step.sum() > 1 else first
    yield steps(first, step)
    if (places > 1).sum() >= _ROWS_PER_REGRESSOR * (1 + len(mean)):
        yield steps(first, step, fitted(u[later], outlook.past[later]))


def _local_root(errors: Tensor, spread: float) -> Tensor:
    """A triangular root that removes only the correlations which hold between near rows.

    Those between modes are the network's to explain, and it would first have to undo their removal.
    """

    def root_of(rows: Tensor) -> Tensor:
        root = error_root(rows, spread)
        return root.diag() if root.ndim == 1 else root

    some = errors[permutation(len(errors))[: _ANCHORS * max(_MODES, errors.shape[1])]]
    scaled = some / root_of(errors).norm(dim=1)
    gaps = torch.cdist(scaled, scaled[:_ANCHORS])
    near = gaps.kthvalue(1 + gaps.shape[1] // _MODES).indices
    slopes = root_of(some - some[near] if len(some) > 4 * _MODES else some)
    slopes = slopes / slopes.diagonal()
    rest = torch.linalg.solve_triangular(slopes, errors.T, upper=False).T
    return slopes * root_of(rest).norm(dim=1)


def _ridge(regressors: Tensor, targets: Tensor) -> Tensor:
    """Least squares, with only so much ridge that equal regressors share their weight."""
    gram = regressors.T @ regressors
    ridge = 1e-9 * len(regressors) * torch.eye(len(gram)).to(gram)
    return torch.linalg.solve(gram + ridge, regressors.T @ targets)


def _entropy(steps: Steps, z: Tensor, places: Tensor) -> float:
    """That of a later element, up to a constant, by Kozachenko and Leonenko's estimate."""
    y, stretch = steps.encode(steps.offsets.along(z, places), z)
    later = (places > min(1, int(places.max()) - 1)).nonzero()[:, 0]
    later = later[:: max(1, len(later) // _ENTROPY_ELEMENTS)]
    gaps = torch.cdist(y[later], y[later]).kthvalue(min(4, len(later)), 1).values
    return float((y.shape[1] * gaps.clamp(1e-2, 1e2).log() + stretch[later]).nanmean())
