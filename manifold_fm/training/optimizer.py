"""AdamW with a running average of the weights."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

_AVERAGE_EVERY = 4
_AVERAGE_POWER = 12


class AveragedAdamW:
    """Calls torch's fused kernel directly: `torch.optim` takes seconds to import its compiler.

    The average weighs step s by s^12, so it always spans about the last tenth of training.
    """

    def __init__(self, parameters: Sequence[Tensor], weight_decay: float):
        self.parameters, self.weight_decay = list(parameters), weight_decay
        self.means = [torch.zeros_like(p) for p in parameters]
        self.squares = [torch.zeros_like(p) for p in parameters]
        self.averages = [p.detach().clone() for p in parameters]
        self.count = torch.zeros((), dtype=torch.float32, device=parameters[0].device)

    @torch.no_grad()
    def step(self, gradients: Sequence[Tensor], learning_rate: Tensor) -> None:
        """One update. The learning rate is a tensor so that a CUDA graph can change it."""
        self.count += 1
        gradients = [
            g if g.stride() == p.stride() else torch.empty_like(p).copy_(g)
            for g, p in zip(gradients, self.parameters, strict=True)
        ]
        torch._fused_adamw_(
            self.parameters,
            gradients,
            self.means,
            self.squares,
            [],
            [self.count] * len(gradients),
            lr=learning_rate,
            beta1=0.9,
            beta2=0.99,
            weight_decay=self.weight_decay,
            eps=1e-12,
            amsgrad=False,
            maximize=False,
        )

    @torch.no_grad()
    def average(self, step: int, last: bool = False) -> None:
        """Fold the weights after `step` steps into the average."""
        if last or step % _AVERAGE_EVERY == 0:
            kept = max(0.0, 1 - _AVERAGE_EVERY / max(step, 1)) ** (_AVERAGE_POWER + 1)
            torch._foreach_lerp_(self.averages, self.parameters, 1 - kept)

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Put the averages in place of the weights for a while."""
        current = [p.detach().clone() for p in self.parameters]
        with torch.no_grad():
            torch._foreach_copy_(self.parameters, self.averages)
        try:
            yield
        finally:
            with torch.no_grad():
                torch._foreach_copy_(self.parameters, current)

    def tensors(self) -> dict[str, Tensor]:
        """The optimiser's whole state, by name."""
        state = [self.count, *self.means, *self.squares, *self.averages]
        return {f"optimizer/{index}": tensor for index, tensor in enumerate(state)}
