"""How the library calls a field."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor

from .._modes import with_float64
from ..manifolds.base import Manifold

Field = Callable[..., Tensor]
"""field(x, t) or field(x, t, condition): x is (..., *point_shape) and t has x's batch shape."""


@runtime_checkable
class ScaledField(Protocol):
    """A field that tells a solver the size of its detail, by which `atol` is multiplied."""

    def length_scale(self, t: Tensor) -> Tensor:
        """That size at each time t."""


def length_scale_of(field: Field) -> Callable[[Tensor], Tensor] | None:
    """The field's `length_scale`, if it has one."""
    return field.length_scale if isinstance(field, ScaledField) else None


def takes(field: Field, keyword: str) -> bool:
    """Whether the field has an argument of this name."""
    try:
        inspect.signature(getattr(field, "forward", field)).bind_partial(**{keyword: None})
    except (TypeError, ValueError):
        return False
    return True


def told(field: Field, **flags: Tensor | None) -> Field:
    """The field, given those of the flags that it has an argument for."""
    wanted = {name: flag for name, flag in flags.items() if flag is not None and takes(field, name)}
    return partial(field, **wanted) if wanted else field


def on_device(field: Field, device: torch.device | None) -> Field:
    """`field`, which lives on `device`, as a function of tensors that need float64 elsewhere."""
    if device is None or with_float64(device) == device:
        return field

    def moved(part: Any) -> Any:
        if isinstance(part, Mapping):
            return {name: moved(value) for name, value in part.items()}
        narrow = part.float() if part is not None and part.is_floating_point() else part
        return None if narrow is None else narrow.to(device)

    def call(x: Tensor, *rest: Any, **flags: Tensor) -> Tensor:
        return told(field, **moved(flags))(*map(moved, (x, *rest))).to(x.device)

    return call


def evaluate(manifold: Manifold, field: Field, x: Tensor, t: Tensor, *condition: Tensor) -> Tensor:
    """The field's value as a tangent at x, with x's shape and dtype."""
    v = field(x, t, *condition)
    if v.shape != x.shape:
        if v.ndim >= x.ndim or v.shape not in ((), manifold.point_shape):
            raise ValueError(
                f"The field returned shape {tuple(v.shape)} for points of shape "
                f"{tuple(x.shape)}. It must return one velocity per point. Note that t has shape "
                f"{tuple(t.shape)}: use t[..., None] to combine it with coordinates."
            )
        v = v.expand_as(x)
    return manifold.constrain(x, v.to(x))
