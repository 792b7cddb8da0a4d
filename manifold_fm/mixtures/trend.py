"""A point that is linear in a condition, up to the projection onto its space."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..manifolds.base import Manifold
from ..manifolds.lifting import nearest_point


@dataclass(eq=False)
class Trend:
    """project([s, 1] · weights), for the flat condition s, standardised by `mean` and `spread`.

    A feature past its `limits` is a stray code, and counts as 0. With `lifted`, the product gives
    the cosines and sines of angles in place of the angles.
    """

    space: Manifold
    mean: Tensor
    spread: Tensor
    limits: Tensor
    weights: Tensor
    lifted: bool

    def design(self, condition: Tensor) -> Tensor:
        """The (n, k + 1) rows [s, 1], in float64."""
        s = condition.reshape(-1, len(self.mean)).double()
        s = (s - self.mean.to(s)) / self.spread.to(s)
        return torch.nn.functional.pad(s.where(s.abs() <= self.limits.to(s), 0), (0, 1), value=1)

    def point(self, prediction: Tensor) -> Tensor:
        """The points that (n, outputs) products stand for."""
        if self.lifted:
            return nearest_point(self.space, prediction)
        return self.space.project(prediction.unflatten(-1, self.space.point_shape))

    def __call__(self, condition: Tensor) -> Tensor:
        design = self.design(condition)
        return self.point(design @ self.weights.to(design))
