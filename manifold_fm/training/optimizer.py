"""The default optimiser and learning-rate schedule."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import AdamW, Muon, Optimizer

from .._modes import has_fast_bfloat16
from ..fields.element_field import ElementField
from ..fields.embeddings import Encoder
from ..fields.network import ResidualNetwork

_WARM_UP, _DECAY = 0.03, 0.7
# A user's encoder may be deep, and stand less than the library's own layers do.
_ENCODER_RATE = 3e-3


def warm_hold_decay(progress: float) -> float:
    """The learning rate's factor: it rises over 3% of a run, and falls to 0 over the last 70%."""
    return min(1, (progress + 1e-3) / _WARM_UP, (1 - progress) / _DECAY)


def default_optimizer(
    field: nn.Module,
    learning_rate: float,
    weight_decay: float = 0.0,
    undecayed: Sequence[nn.Parameter] = (),
) -> Optimizer:
    """AdamW, and Muon (Jordan et al., 2024) for the hidden matrices of the library's networks."""
    left = {id(weight): weight for weight in field.parameters() if weight.requires_grad}

    def taken(weights: Iterable[Any]) -> list[nn.Parameter]:
        return [left.pop(id(weight)) for weight in weights if id(weight) in left]

    layers: list[nn.Module] = []
    for module in field.modules():
        if isinstance(module, ResidualNetwork | ElementField):
            layers += [module.first, *module.hidden.modules()]
    matrices = taken(layer.weight for layer in layers if isinstance(layer, nn.Linear))
    encoders = [module.encoder for module in field.modules() if isinstance(module, Encoder)]
    own, free = taken(p for encoder in encoders for p in encoder.parameters()), taken(undecayed)
    groups = [
        (list(left.values()), learning_rate, weight_decay),
        (free, learning_rate, 0.0),
        (own, min(learning_rate, _ENCODER_RATE), 0.0),
    ]
    parts: list[Optimizer] = [_adam(*group) for group in groups if group[0]]
    if matrices:
        muon = Muon if has_fast_bfloat16(matrices[0].device) else _Float32Muon
        parts.append(muon(matrices, learning_rate, weight_decay, adjust_lr_fn="match_rms_adamw"))
    return _Joint(*parts) if parts[1:] else parts[0]


def _adam(weights: list[nn.Parameter], learning_rate: float, weight_decay: float) -> AdamW:
    # The fused kernel takes the entries of a weight and of its gradient in the order of memory.
    fused = all(
        p.is_floating_point() and p.is_contiguous() and p.device.type in ("cpu", "cuda")
        for p in weights
    )
    return AdamW(weights, learning_rate, (0.9, 0.99), 1e-12, weight_decay, fused=fused)


class _Joint(Optimizer):
    """Optimisers of one group each as one optimiser, which loops and schedulers expect."""

    def __init__(self, *parts: Optimizer):
        super().__init__([part.param_groups[0] for part in parts], {})
        self.parts = parts

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"parts": self.parts}

    def step(self, closure: Any = None) -> Any:
        loss = None if closure is None else closure()
        for part, group in zip(self.parts, self.param_groups, strict=True):
            part.state, part.param_groups = self.state, [group]  # Loading replaces both.
            part.step()
        return loss


class _Float32Muon(Muon):
    """torch's Muon always works in bfloat16, which is 30 times slower on a CPU without it."""

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        (a, b, c), momentum = group["ns_coefficients"], group["momentum"]
        for weight in (p for p in group["params"] if p.grad is not None):
            state = self.state[weight]
            if "momentum_buffer" not in state:
                state["momentum_buffer"] = torch.zeros_like(weight)
            mean = state["momentum_buffer"]
            x = weight.grad.lerp(mean.lerp_(weight.grad, 1 - momentum), momentum)
            tall = len(weight) > weight.shape[1]
            x = (x.T if tall else x) / x.norm().clamp_min(group["eps"])
            for _ in range(group["ns_steps"]):
                square = x @ x.T
                x = torch.addmm(x, torch.addmm(square, square, square, beta=b, alpha=c), x, beta=a)
            weight.mul_(1 - group["lr"] * group["weight_decay"])
            weight.sub_(x.T if tall else x, alpha=0.2 * group["lr"] * max(weight.shape) ** 0.5)
