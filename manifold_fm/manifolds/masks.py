"""Padded rows. A mask covers the leading axes of its points, and is true for the real ones."""

from typing import Any, TypeGuard

import torch
from torch import Tensor

from .._inputs import as_tensor, refuse_rows
from .base import Manifold
from .chain import AnyLength, element_of
from .power import Power
from .rigid import rotation_and_position, shifted
from .shapes import batch_shape, per_row


def as_flags(values: Any, name: str) -> Tensor:
    """Users' booleans, or their zeros and ones."""
    flags = as_tensor(values, name)
    if flags.dtype != torch.bool and not ((flags == 0) | (flags == 1)).all():
        raise ValueError(f"{name} must be true or false for each element, and no list of places.")
    return flags.bool()


def masked_space(manifold: Manifold) -> Manifold:
    """The space whose points a mask has one flag for: the element, or else the whole."""
    return manifold.manifold if isinstance(manifold, Power) else manifold


def as_mask(manifold: Manifold, mask: Any, x: Tensor, name: str = "mask") -> Tensor:
    """A flag for each element of x, or each point of a space without any. None means all."""
    shape = batch_shape(masked_space(manifold), x)
    if mask is None:
        return torch.ones(shape, dtype=torch.bool, device=x.device)
    mask = as_flags(mask, name).to(x.device)
    if mask.shape not in (shape, shape[-1:] if isinstance(manifold, Power) else shape):
        raise ValueError(
            f"{name} has shape {tuple(mask.shape)}, which does not fit row 0. Pass one flag for "
            f"each element: {tuple(shape)}."
        )
    return mask.expand(shape)


def refuse_empty(lengths: Tensor, name: str) -> None:
    """Refuse a row without elements."""
    refuse_rows(lengths < 1, name, "is empty. Drop it: a row needs at least one element.")


def where(mask: Tensor, x: Tensor, other: Tensor | float) -> Tensor:
    """x where the mask is true."""
    other = other if isinstance(other, Tensor) else x.new_full((), other)
    x = x[(..., *(None,) * (mask.ndim - x.ndim))]
    return torch.where(mask[(..., *(None,) * (x.ndim - mask.ndim))], x, other)


def filled(x: Tensor, mask: Tensor) -> Tensor:
    """x with a real entry in place of its padding, so that no formula meets a NaN."""
    first = mask.flatten().int().argmax()[None]
    entries = x.detach().reshape(mask.numel(), *x.shape[mask.ndim :])
    return where(mask, x, entries.index_select(0, first)[0])


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """The (..., 1, k) mean of each row's real (..., L, k) values. The others must be finite."""
    count = mask.sum(-1).clamp_min(1)[..., None, None]
    return mask[..., None, :].to(values) @ values / count


def is_centred(manifold: Manifold) -> TypeGuard[AnyLength]:
    """Whether the space is one of rows whose positions count only relative to their mean."""
    return isinstance(manifold, AnyLength) and manifold.is_centred


def centred(manifold: Manifold, x: Tensor, mask: Tensor, keep: Tensor | None = None) -> Tensor:
    """Under rigid motion, x less each row's mean position: that of any elements that it keeps."""
    if not is_centred(manifold):
        return x
    mask = mask if keep is None else where(keep.any(-1), keep, mask)
    positions = rotation_and_position(manifold.element, x)[1]
    return shifted(manifold.element, x, -masked_mean(positions, mask))


def is_per_element(manifold: Manifold, t: Tensor | float, x: Tensor) -> bool:
    """Whether t has a time for each element of the rows x."""
    if not isinstance(t, Tensor) or not isinstance(manifold, Power):
        return False
    axes = len(batch_shape(manifold, x))
    return t.shape == x.shape[: axes + 1] and (axes > 0 or isinstance(manifold, AnyLength))


def times_for(manifold: Manifold, t: Tensor | float, x: Tensor) -> Tensor:
    """t as a field gets it: one for each point, or else one for each element."""
    space = element_of(manifold) if is_per_element(manifold, t, x) else manifold
    return per_row(space, t, x).expand(batch_shape(space, x))
