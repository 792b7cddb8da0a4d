"""Faster float32 linear layers on the CPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_NARROWEST = 128
_FEWEST_ROWS = 768


def with_fast_linears(field: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`field`, with its wide linear layers run as 1 × 1 convolutions on large CPU batches.

    The result is the same to rounding. Convolutions go to oneDNN and matrix products to MKL,
    which is half as fast on AMD processors.
    """
    layers = field.modules() if isinstance(field, nn.Module) else ()
    if not any(isinstance(layer, nn.Linear) and _is_wide(layer.weight) for layer in layers):
        return field

    def call(x: Tensor, *rest: Any) -> Tensor:
        if len(x) < _FEWEST_ROWS:
            return field(x, *rest)
        with _AsConvolutions():
            return field(x, *rest)

    return call


def _is_wide(weight: Tensor) -> bool:
    return weight.is_cpu and weight.dtype == torch.float32 and min(weight.shape) >= _NARROWEST


class _AsConvolutions(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if func is not functional.linear or kwargs or args[0].ndim != 2 or not _is_wide(args[1]):
            return func(*args, **kwargs or {})
        x, weight, *bias = args
        image = x.reshape(1, len(x), 1, -1).permute(0, 3, 1, 2)
        out = functional.conv2d(image, weight.reshape(*weight.shape, 1, 1), *bias)
        return out.permute(0, 2, 3, 1).reshape(len(x), -1)
