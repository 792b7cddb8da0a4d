"""A point that is linear in a condition, up to the projection onto its space."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..manifolds.base import Manifold
from ..manifolds.lifting import nearest_point


@dataclass(eq=False)
class Trend:
    """project([s, e, 1] · weights), for the flat condition s, standardised by `mean` and `spread`.

    A feature past its `limits` is a stray code, and counts as 0. e holds the indicators of the
    labels at `label_places`. With `lifted`, the product gives the cosines and sines of angles in
    place of the angles.
    """

    space: Manifold
    mean: Tensor
    spread: Tensor
    limits: Tensor
    weights: Tensor
    lifted: bool
    label_places: Sequence[int] = ()
    label_counts: Sequence[int] = ()

    def design(self, condition: Tensor) -> Tensor:
        """The rows [s, e, 1], in float64."""
        flat = condition.reshape(-1, len(self.mean)).double()
        s = (flat - self.mean.to(flat)) / self.spread.to(flat)
        labels = zip(self.label_places, self.label_counts, strict=True)
        e = [flat[:, at, None] == torch.arange(count).to(flat) for at, count in labels]
        return torch.cat(
            [s.where(s.abs() <= self.limits.to(s), 0), *e, torch.ones_like(s[:, :1])], 1
        )

    def point(self, prediction: Tensor) -> Tensor:
        """The points that (n, outputs) products stand for."""
        if self.lifted:
            return nearest_point(self.space, prediction)
        return self.space.project(prediction.unflatten(-1, self.space.point_shape))

    def __call__(self, condition: Tensor) -> Tensor:
        design = self.design(condition)
        return self.point(design @ self.weights.to(design))
