"""The conditional flow matching loss."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..fields.conditions import as_condition, as_numbers
from ..fields.element_conditions import map_condition
from ..manifolds.base import Manifold
from ..manifolds.masks import as_mask, centred, filled, masked_space, refuse_empty, times_for, where
from ..manifolds.shapes import batch_shape, per_row
from ..paths.base import Kernels, Path
from ..solvers.field import Field, evaluate, told


def cfm_loss(
    field: Field,
    path: Path,
    x0: Tensor,
    x1: Tensor | Kernels,
    t: Tensor | float,
    condition: Any = None,
    *,
    weight: Tensor | float = 1.0,
    mask: Any = None,
    keep: Any = None,
) -> Tensor:
    """The mean of weight · ‖field(x_t, t) − u_t‖²_g over (..., *point_shape) pairs: a scalar.

    x1 may also be the smoothed rows of a recipe. `weight` is a number or has the shape of t. Pairs
    whose simulated path stalled are left out. Under `torch.autocast`, only the field is cast.

    On rows of L elements, t, `weight`, `mask` and `keep` may be (..., L). A row's term is the sum
    over its elements inside `mask`, but for those in `keep`, which stay at x1 as in inpainting. A
    field with arguments of those names is given them. On other spaces `mask` chooses points.

    Lipman et al. (2023, arXiv 2210.02747), and Chen and Lipman (2023, arXiv 2302.03660).
    """
    manifold, device = path.manifold, x0.device
    flagged = mask is not None or keep is not None
    x1 = x1.draw().to(x0) if flagged and isinstance(x1, Kernels) else x1
    if isinstance(x1, Tensor) and (flagged or path._goes_by_element(t, x0, x1)):
        return _masked_loss(field, path, x0, x1, t, condition, weight, mask, keep)
    with torch.autocast(device.type, enabled=False):
        if isinstance(x1, Kernels):
            times = per_row(manifold, t, x0).expand(len(x0))
            sample = path.sample_rows(x0, x1.map(lambda part: part.to(device)), times)
        else:
            sample = path.sample(x0, x1, t)
    batch, conditions = batch_shape(manifold, sample.x_t), []
    if condition is not None:
        condition = as_condition(condition, batch).to(device)
        conditions.append(condition.reshape(*batch, *condition.shape[1:]))
    t = per_row(manifold, t, sample.x_t).expand(batch)
    errors = squared_errors(manifold, field, sample.x_t, t, sample.u_t, *conditions)
    errors = errors * per_row(manifold, weight, sample.x_t)
    return (errors if sample.valid is None else errors[sample.valid]).mean()


def _masked_loss(
    field: Field,
    path: Path,
    x0: Tensor,
    x1: Tensor,
    t: Tensor | float,
    condition: Any,
    weight: Tensor | float,
    mask: Any,
    keep: Any,
) -> Tensor:
    manifold, (x0, x1) = path.manifold, torch.broadcast_tensors(x0, x1)
    element, mask = masked_space(manifold), as_mask(manifold, mask, x1)
    keep = None if keep is None else as_mask(manifold, keep, x1, "keep") & mask
    if element is not manifold:
        refuse_empty(mask.sum(-1), "mask")
    with torch.autocast(x0.device.type, enabled=False):
        x1, t = centred(manifold, filled(x1, mask), mask, keep), times_for(manifold, t, x1)
        t = filled(t, mask) if t.shape == mask.shape else t
        x, target, valid = path.sample(where(mask, x0, x1), x1, t)
    moves = mask if keep is None else mask & ~keep
    x = where(moves, x, x1)
    batch = None if element is manifold else batch_shape(manifold, x)
    condition = map_condition(partial(_unpadded, mask=mask, batch=batch), condition)
    conditions = [] if condition is None else [condition]
    errors = squared_errors(element, told(field, mask=mask, keep=keep), x, t, target, *conditions)
    counts = moves if valid is None else where(valid, moves, False)
    total = (where(counts, errors, 0) * where(counts, per_row(element, weight, x), 0)).sum()
    return total / (counts.sum() if batch is None else batch.numel())


def _unpadded(condition: Any, mask: Tensor, batch: torch.Size | None) -> Tensor:
    """The condition for each row, with no NaN in the padding if each element has an entry."""
    condition = as_numbers(condition).to(mask.device)
    if condition.shape[: mask.ndim] == mask.shape:
        condition = where(mask, condition, condition.nan_to_num(0, 0, 0))
    if batch is None:
        return condition
    rows = as_condition(condition, batch)
    return rows.reshape((*batch, *rows.shape[1:]))


def squared_errors(
    manifold: Manifold, field: Field, x: Tensor, t: Tensor, target: Tensor, *condition: Tensor
) -> Tensor:
    """‖field(x, t) − target‖²_g, of shape (...)."""
    v = field(x, t, *condition)
    with torch.autocast(x.device.type, enabled=False):
        error = evaluate(manifold, lambda *_: v, x, t) - target
        return manifold.metric(x, error, error)
