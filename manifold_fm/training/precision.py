"""bfloat16 for a network's hidden layers, and for nothing else."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_NARROWEST = 64
_ACTIVATIONS = {
    functional.silu,
    functional.relu,
    functional.gelu,
    functional.elu,
    functional.selu,
    functional.dropout,
    torch.relu,
    torch.tanh,
    torch.sigmoid,
    Tensor.add,
    Tensor.mul,
}


@cache
def has_fast_bfloat16(device: torch.device) -> bool:
    """Whether this device multiplies bfloat16 matrices in hardware."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def call_with_hidden_bfloat16(
    module: nn.Module, function: Callable, x: Tensor, *rest: Tensor
) -> Tensor:
    """Call a module's `function`, with bfloat16 hidden layers if it is training and they pay."""
    if not (module.training and has_fast_bfloat16(x.device)):
        return function(x, *rest)
    with _HiddenBfloat16(getattr(module, "bounded_inputs", False)):
        return function(x, *rest)


class _HiddenBfloat16(TorchFunctionMode):
    """Within one call of a field, runs wide linear layers and their activations in bfloat16.

    Autocast would also round the coordinates and Fourier phases that a network starts from, to
    three digits. Here the first linear layer and every other operation get float32.
    """

    def __init__(self, bounded_inputs: bool = False):
        super().__init__()
        self.past_inputs = bounded_inputs

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is functional.linear and not kwargs:
            hidden, self.past_inputs = self.past_inputs, True
            if hidden and args[1].dtype == torch.float32 and min(args[1].shape) >= _NARROWEST:
                return func(*(None if arg is None else arg.bfloat16() for arg in args))
        elif func in _ACTIVATIONS and not kwargs.get("inplace"):
            return func(*args, **kwargs)
        return func(*map(_widen, args), **{key: _widen(arg) for key, arg in kwargs.items()})


def _widen(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_widen, value))
    return value.float() if isinstance(value, Tensor) and value.dtype == torch.bfloat16 else value
