"""The conditional flow matching loss."""

from typing import Any

from torch import Tensor

from ..fields.conditions import as_condition
from ..manifolds.base import Manifold
from ..paths.base import Path
from ..solvers.integrate import Field, evaluate


def cfm_loss(
    field: Field, path: Path, x0: Tensor, x1: Tensor, t: Tensor | float, condition: Any = None
) -> Tensor:
    """The mean of ‖field(x_t, t) − u_t‖²_g over a batch of (..., *point_shape) pairs: a scalar.

    Pairs whose simulated path stalled are left out of the mean.
    """
    manifold, sample = path.manifold, path.sample(x0, x1, t)
    batch = manifold.batch_shape(sample.x_t)
    conditions = []
    if condition is not None:
        condition = as_condition(condition, batch).to(x1.device)
        conditions.append(condition.reshape(*batch, *condition.shape[1:]))
    t = manifold.per_row(t, sample.x_t).expand(batch)
    errors = squared_errors(manifold, field, sample.x_t, t, sample.u_t, *conditions)
    return (errors if sample.valid is None else errors[sample.valid]).mean()


def squared_errors(
    manifold: Manifold, field: Field, x: Tensor, t: Tensor, target: Tensor, *condition: Tensor
) -> Tensor:
    """‖field(x, t) − target‖²_g, of shape (...)."""
    error = evaluate(manifold, field, x, t, *condition) - target
    return manifold.metric(x, error, error)
