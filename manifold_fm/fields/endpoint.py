"""A field from a network that predicts where the path ends."""

from typing import Any

from torch import Tensor, nn

from ..manifolds.masks import times_for
from ..paths.base import Path
from ..solvers.field import Field, told

# The time before the end in which the pull fades, and about the share of the way that is left.
_FADE = 1e-3


class EndpointField(nn.Module):
    """v(x, t) = u_t(x | x̂1), the `path`'s conditional field to x̂1 = project(network(x, t, ...)).

    Most paths' fields have a pole at t = 1, so v is multiplied by s² / (s² + 0.001²), with
    s = 1 − t. Under the linear schedule, `cfm_loss` with weight=(1 − t)² is the endpoint's squared
    error, as in Yim et al., "Fast Protein Backbone Generation with SE(3) Flow Matching" (2023).
    """

    def __init__(self, network: Field, path: Path):
        super().__init__()
        self.network, self.path = network, path

    def forward(self, x: Tensor, t: Tensor | float, *condition: Any, **flags: Tensor) -> Tensor:
        """The velocity at (..., *point_shape) points. `mask` and `keep` go on to the network."""
        space, t = self.path.manifold, times_for(self.path.manifold, t, x)
        end = space.project(told(self.network, **flags)(x, t, *condition).to(x))
        v, left = self.path.velocity(x, end, t.clamp_max(1 - _FADE**2)), (1 - t).square()
        return v * (left / (left + _FADE**2))[(..., *(None,) * (v.ndim - t.ndim))]
