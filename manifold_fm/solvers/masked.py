"""Fields on padded rows, of which only some elements move."""

from typing import Any

from torch import Tensor

from ..manifolds.base import Manifold
from ..manifolds.chain import AnyLength
from ..manifolds.masks import as_mask, centred, filled, is_centred, where
from .field import Field, evaluate, told


def restricted(manifold: Manifold, field: Field, mask: Tensor, keep: Tensor | None) -> Field:
    """The field with 0 for padding and kept elements. Under rigid motion, it moves no centre."""
    field, moves = told(field, mask=mask, keep=keep), mask if keep is None else mask & ~keep

    def velocity(x: Tensor, t: Tensor, *condition: Any) -> Tensor:
        v = where(moves, evaluate(manifold, field, x, t, *condition), 0)
        if not is_centred(manifold):
            return v
        free = centred(manifold, v, mask)
        return where(moves, free if keep is None else where(keep.any(-1), v, free), 0)

    return velocity


def unpadded(
    manifold: Manifold, field: Field, x: Tensor, mask: Any, keep: Any = None
) -> tuple[Field, Tensor, Tensor | None]:
    """The `restricted` field, x with points for padding, and which move, from users' flags."""
    if mask is None and keep is None and not isinstance(manifold, AnyLength):
        return field, x, None
    keep = None if keep is None else as_mask(manifold, keep, x, "keep")
    mask = as_mask(manifold, mask, x)
    keep = None if keep is None else keep & mask
    moves = mask if keep is None else mask & ~keep
    return restricted(manifold, field, mask, keep), filled(x, mask), moves
