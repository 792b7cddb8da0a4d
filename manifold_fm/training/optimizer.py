"""AdamW, or Muon for chosen matrices, with a running average of the weights."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from .precision import has_fast_bfloat16

_AVERAGE_EVERY = 4
_AVERAGE_POWER = 12


class AveragedAdamW:
    """Calls torch's fused kernel directly: `torch.optim` takes seconds to import its compiler.

    The average weighs step s by s^12, so it always spans about the last tenth of training.
    `matrices` move along their orthogonalised momentum instead (Muon), so that weak directions
    learn as fast as strong ones.
    """

    def __init__(
        self, parameters: Sequence[Tensor], weight_decay: float, matrices: Sequence[Tensor] = ()
    ):
        self.is_matrix = [any(p is matrix for matrix in matrices) for p in parameters]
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
        plain = []
        for is_matrix, *state in zip(
            self.is_matrix, self.parameters, gradients, self.means, self.squares, strict=True
        ):
            if not is_matrix:
                plain.append(state)
                continue
            weight, gradient, mean, _ = state
            update = _orthogonalised(gradient.lerp(mean.lerp_(gradient, 0.05), 0.95))
            weight -= learning_rate * update.add_(weight, alpha=self.weight_decay)
        parameters, gradients, means, squares = zip(*plain, strict=True)
        torch._fused_adamw_(
            parameters,
            gradients,
            means,
            squares,
            [],
            [self.count] * len(plain),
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


def _orthogonalised(matrix: Tensor) -> Tensor:
    """The matrix with all singular values near one size, by Newton-Schulz, at Adam's usual RMS."""
    tall = len(matrix) > matrix.shape[1]
    x = matrix.T if tall else matrix
    x = x / (x.norm() + 1e-20)
    x = x.bfloat16() if has_fast_bfloat16(x.device) else x
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return (x.T if tall else x).to(matrix.dtype) * (0.2 * max(matrix.shape) ** 0.5)
