"""A network that crosses a whole stretch of a flow in one call."""

from typing import Any

import torch
from torch import Tensor, nn

from ..manifolds.base import Manifold
from ..manifolds.charts import Chart
from ..manifolds.shapes import per_point
from ..solvers.field import Field
from .conditions import Encoded
from .embeddings import Embedding, Labels
from .network import ResidualNetwork

MOST_STEPS = 4
JUMPS = [(steps, index) for steps in range(1, MOST_STEPS + 1) for index in range(steps)]
"""Jump (k, i) goes from i/k to (i + 1)/k of the way along the flow."""
# The noise level whose detail the network sees: finer cells would each get too few paths.
_LOG_SNR = 2.5


class Jumps(nn.Module):
    """X(x) = exp(y, a · log(y, x) + v), for a destination y, number a and tangent v that it gives.

    A flow draws whole regions to a point. Naming the point is far easier than naming the
    displacement, which has to cancel x exactly. Points are those of `chart.space`, if given.
    """

    def __init__(
        self,
        space: Manifold,
        network: ResidualNetwork,
        anchor: Tensor,
        size: float,
        conditioning: Labels | Embedding | None,
        chart: Chart | None,
    ):
        super().__init__()
        self.space, self.network, self.size = space, network, size
        self.anchor, self.conditioning, self.chart = anchor, conditioning, chart
        self.table = nn.Parameter(torch.zeros(len(JUMPS), network.width, dtype=torch.float32))

    @torch.no_grad()
    def stand_still(self) -> None:
        """Make every jump of an untrained network land where it starts: a = 1 and v = 0."""
        self.network.last.bias[0] = 1

    def forward(self, x: Tensor, jump: Tensor, condition: Tensor | Encoded | None = None) -> Tensor:
        """Where (n, *point_shape) points land, after the jumps with these numbers in `JUMPS`."""
        return self.land(x, self.aim(x, jump, condition))[0]

    def aim(self, x: Tensor, jump: Tensor, condition: Tensor | Encoded | None = None) -> Tensor:
        """The network's output."""
        embedding, grid_index = self.table.index_select(0, jump), jump
        if self.conditioning is not None:
            extra, label = self.conditioning(condition, (len(x),))
            embedding, grid_index = embedding + extra, jump + len(JUMPS) * label
        log_snr = torch.full_like(jump, _LOG_SNR, dtype=x.dtype)
        return self.network(self.space.features(x), log_snr, jump == 0, embedding, grid_index)

    def land(self, x: Tensor, output: Tensor) -> tuple[Tensor, Tensor]:
        """The landing points and the destinations that the network's output stands for."""
        space, output = self.space, output.to(x)
        aim, v = (self.size * part.reshape(x.shape) for part in output[:, 1:].chunk(2, 1))
        y = space.project(self.anchor.to(x) + aim)
        v = per_point(space, output[:, 0]) * space.log(y, x) + space.to_tangent(y, v)
        return space.exp(y, v), y


def element_jump(
    space: Manifold, field: Field, x: Tensor, jump: Tensor, condition: Any, mask: Tensor
) -> Tensor:
    """Where padded rows land, for a field that gives the move, and reads the jump as its time."""
    return space.exp(x, field(x, jump.to(x) / len(JUMPS), condition, mask=mask))
