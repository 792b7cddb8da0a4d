"""Following a field on a manifold."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from .._inputs import as_floats, refuse_oversized
from .._modes import exact_arithmetic, wants_gradient, with_float64
from ..manifolds.base import Manifold
from ..manifolds.chain import sized
from ..manifolds.masks import where
from .field import Field, evaluate, length_scale_of, on_device
from .masked import unpadded
from .runge_kutta import TOLERANCE, Accuracy, Solver


def integrate(
    manifold: Manifold,
    field: Field,
    x: Tensor,
    t0: float = 0.0,
    t1: float = 1.0,
    *,
    steps: int | None = None,
    rtol: float = TOLERANCE,
    atol: float = TOLERANCE,
    method: str | None = None,
    trajectory: bool | Sequence[float] = False,
    differentiable: bool | None = None,
    mask: Any = None,
    keep: Any = None,
) -> Tensor:
    """Solve dx/dt = field(x, t) from t0 to t1, in either direction, on the manifold throughout.

    x is (..., *point_shape), and so is the result. Each point adapts its own step size
    ("dopri5" or "bosh3"), unless `steps` fixes their number ("rk4", "midpoint" or "euler").

    `trajectory=True` adds a leading axis, of the points after each fixed step or at 33 even
    times, from t0 to t1. A sequence gives the times instead. The result is detached unless x
    requires a gradient or `differentiable` is true. A failed solve raises `RuntimeError`.

    On rows of elements, `mask` and `keep` are (..., L). Elements outside the first or inside the
    second come back as they were. A field with arguments of those names is given them.
    """
    t0, t1 = float(t0), float(t1)
    if not math.isfinite(t1 - t0):
        raise ValueError(f"t0 and t1 must be finite, but they are {t0} and {t1}.")
    Accuracy(steps, rtol, atol, method)
    x = as_floats(x, "x")
    if isinstance(trajectory, bool):
        count = (steps or 32) if trajectory else 1
        refuse_oversized(count * x.numel(), x.dtype, f"A trajectory of {count:,} steps")
        times = [t0 + (t1 - t0) * index / count for index in range(count)] + [t1]
    else:
        times = [float(time) for time in trajectory]
        if not all(min(t0, t1) <= time <= max(t0, t1) for time in times):
            raise ValueError(f"The times of a trajectory must lie between {t0} and {t1}.")
    points, scale = [], length_scale_of(field)
    with exact_arithmetic(x.device, wants_gradient(differentiable, x)):
        home, given = x.device, x.to(with_float64(x.device), copy=True)
        field, x, moves = unpadded(manifold, on_device(field, home), given, mask, keep)
        manifold = sized(manifold, x)
        for start, end in pairwise([t0, *times]):
            share = abs((end - start) / (t1 - t0)) if t0 != t1 else 1
            solver = Solver(
                manifold,
                lambda y, t: (evaluate(manifold, field, y, t), None),
                Accuracy(steps and max(1, round(steps * share)), rtol, atol, method),
                scale,
            )
            x, _ = solver(x, start, end)
            points.append(x if moves is None else where(moves, x, given))
    return (points[-1] if trajectory is False else torch.stack(points)).to(home)
