"""Table look-ups in NumPy, as a step that torch's transforms treat as a constant."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor


def on_host(function: Callable[..., Sequence[np.ndarray]], *points: Tensor) -> tuple[Tensor, ...]:
    """Call `function` on (..., 3) tensors as (n, 3) arrays, which it must not change.

    Its results, of n rows each, come back with the tensors' batch shape and on their device.
    """
    return _OnHost.apply(function, *torch.broadcast_tensors(*(part.detach() for part in points)))


class _OnHost(torch.autograd.Function):
    @staticmethod
    def forward(*inputs: Any) -> tuple[Tensor, ...]:
        function, *points = inputs
        batch, device = points[0].shape[:-1], points[0].device
        results = function(*(part.reshape(-1, 3).contiguous().numpy(force=True) for part in points))
        return tuple(
            torch.from_numpy(result).reshape(batch + result.shape[1:]).to(device)
            for result in results
        )

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """The inputs are detached, so there is no derivative to prepare."""

    @staticmethod
    def vmap(info: Any, in_dims: Any, *inputs: Any) -> tuple[tuple[Tensor, ...], int]:
        function, *points = inputs
        points = [
            part if axis is None else part.movedim(axis, 0)
            for part, axis in zip(points, in_dims[1:], strict=True)
        ]
        return on_host(function, *points), 0
