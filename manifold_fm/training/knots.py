"""The times at which a teacher's paths are recorded, between which a flow map jumps."""

from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..fields.jumps import JUMPS

_KNOTS = sorted({Fraction(i + side, k) for k, i in JUMPS for side in (0, 1)})
SPANS = [[_KNOTS.index(Fraction(i + side, k)) for side in (0, 1)] for k, i in JUMPS]
"""The knots at which each of the `JUMPS` starts and ends."""
LOOSE: dict[str, Any] = {"rtol": 1e-2, "atol": 1e-2, "method": "bosh3"}
"""The accuracy of a teacher's solves."""


def knot_times(stretches: Callable[[list[float]], Tensor]) -> list[float]:
    """Knots divide the distance travelled evenly, since a flow's own time can be far from even.

    `stretches(times)` gives the mean distance that paths cover between each time and the next.
    """
    grid = torch.linspace(0, 1, 17, dtype=torch.float64)
    travelled = stretches(grid.tolist()).cumsum(0).cpu() + 1e-9
    way = (torch.cat([grid[:1], travelled / travelled[-1]]) + grid) / 2
    return np.interp([float(knot) for knot in _KNOTS], way.numpy(), grid.numpy()).tolist()
