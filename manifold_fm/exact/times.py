"""Users' times, checked."""

from typing import Any

import torch
from torch import Tensor

from .._inputs import as_floats, refuse_rows


def as_times(values: Any, batch: tuple[int, ...] = (), name: str = "t") -> Tensor:
    """Times in [0, 1] as float64, with axes added so that they run over `batch`'s leading axes."""
    t = as_floats(values, name).double()
    refuse_rows(
        torch.func.debug_unwrap(~((t >= 0) & (t <= 1))),
        name,
        "lies outside [0, 1]. Noise is at t = 0 and data at t = 1.",
    )
    padded = t[(..., *(None,) * (len(batch) - t.ndim))] if t.ndim else t
    sizes = zip(reversed(padded.shape), reversed(batch), strict=False)
    if any(times != points and 1 not in (times, points) for times, points in sizes):
        raise ValueError(
            f"{name} has shape {tuple(t.shape)}, but the points have batch shape {tuple(batch)}. "
            "Pass a number, or one time for each entry of the leading batch axes."
        )
    return padded
