"""Forward-mode derivatives of forward-mode rules."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def differentiable_rule(rule: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """rule(*tensors), for use inside the `jvp` of an `autograd.Function`.

    Plain operations there are hidden from an outer `jvp`, which then silently takes them for
    constants. A call of another `Function` is seen.
    """
    return _Rule.apply(rule, *tensors)


class _Rule(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(rule: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        return rule(*tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.rule = inputs[0]
        ctx.save_for_backward(*inputs[1:])
        ctx.save_for_forward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return None, *torch.func.vjp(ctx.rule, *ctx.saved_tensors)[1](gradients[0])

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        rule, count = ctx.rule, len(tangents) - 1

        def derivative(*both: Tensor) -> Tensor:
            # `jvp` cannot write tangents onto broadcast views.
            primals = tuple(tensor.contiguous() for tensor in both[:count])
            return torch.func.jvp(rule, primals, both[count:])[1]

        return _Rule.apply(derivative, *ctx.saved_tensors, *tangents[1:])
