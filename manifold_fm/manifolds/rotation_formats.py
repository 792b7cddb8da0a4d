"""Conversions between rotation matrices and the other forms in which users hold rotations."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from .._inputs import as_floats, refuse_non_finite, refuse_rows

if TYPE_CHECKING:
    from scipy.spatial.transform import Rotation


def is_scipy_rotation(values: Any) -> bool:
    """Whether `values` is a SciPy `Rotation`, without the cost of importing SciPy."""
    module = sys.modules.get("scipy.spatial.transform")
    return module is not None and isinstance(values, module.Rotation)


class RotationFormats:
    """The converters of `SO3`. They keep batch shape, dtype and device, but carry no gradient."""

    if TYPE_CHECKING:

        def as_points(self, values: Any, name: str = "data") -> Tensor: ...

    def from_quaternion(self, quaternions: Any, order: str = "xyzw") -> Tensor:
        """(..., 4) unit quaternions as (..., 3, 3) matrices.

        `order` is "xyzw" (scalar last, as in SciPy and ROS) or "wxyz" (scalar first).
        """
        first = _is_scalar_first(order)
        rows = _as_rows(quaternions, "quaternions", 4)
        refuse_rows(
            (rows.norm(dim=-1) - 1).abs() > 0.02,
            "quaternions",
            "does not have length 1. Check the columns, or divide each row by its length.",
        )
        return _to_matrices(rows, lambda scipy, q: scipy.from_quat(q, scalar_first=first))

    def to_quaternion(self, x: Any, order: str = "xyzw") -> Tensor:
        """(..., 3, 3) matrices as (..., 4) unit quaternions with w ≥ 0, in the given `order`."""
        first = _is_scalar_first(order)
        return self._export(x, lambda r: r.as_quat(canonical=True, scalar_first=first))

    def from_rotation_vector(self, vectors: Any, degrees: bool = False) -> Tensor:
        """(..., 3) vectors, each an axis times an angle, as (..., 3, 3) matrices."""
        rows = _as_angles(vectors, "rotation vectors", 3, degrees)
        return _to_matrices(rows, lambda scipy, v: scipy.from_rotvec(v, degrees=degrees))

    def to_rotation_vector(self, x: Any, degrees: bool = False) -> Tensor:
        """(..., 3, 3) matrices as (..., 3) vectors, each an axis times an angle in [0, π]."""
        return self._export(x, lambda r: r.as_rotvec(degrees=degrees))

    def from_euler(self, sequence: str, angles: Any, degrees: bool = False) -> Tensor:
        """(..., len(sequence)) Euler angles as (..., 3, 3) matrices.

        As in SciPy, "xyz" turns about fixed axes and "ZXZ" (Bunge's angles) about moving ones.
        """
        _check_sequence(sequence)
        rows = _as_angles(angles, "angles", len(sequence), degrees)
        return _to_matrices(rows, lambda scipy, a: scipy.from_euler(sequence, a, degrees=degrees))

    def to_euler(self, sequence: str, x: Any, degrees: bool = False) -> Tensor:
        """(..., 3, 3) matrices as (..., 3) Euler angles, for a `sequence` of three axes."""
        _check_sequence(sequence)
        return self._export(x, lambda r: r.as_euler(sequence, degrees=degrees))

    def from_scipy(self, rotation: Rotation) -> Tensor:
        """A SciPy `Rotation` as float64 matrices of shape (..., 3, 3)."""
        return self.as_points(rotation, "rotation")

    def to_scipy(self, x: Any) -> Rotation:
        """One matrix, or (n, 3, 3) matrices, as a SciPy `Rotation`."""
        return _scipy().from_matrix(_as_array(self.as_points(x, "rotations")))

    def _export(self, x: Any, convert: Callable[[Rotation], np.ndarray]) -> Tensor:
        x = self.as_points(x, "rotations")
        rows = convert(_scipy().from_matrix(_as_array(x).reshape(-1, 3, 3)))
        return torch.from_numpy(rows).reshape(*x.shape[:-2], rows.shape[-1]).to(x)


def _scipy() -> type[Rotation]:
    from scipy.spatial.transform import Rotation

    return Rotation


def _as_array(values: Tensor) -> np.ndarray:
    return values.detach().double().cpu().numpy()


def _to_matrices(rows: Tensor, read: Callable[[type[Rotation], np.ndarray], Rotation]) -> Tensor:
    matrices = read(_scipy(), _as_array(rows).reshape(-1, rows.shape[-1])).as_matrix()
    return torch.from_numpy(matrices).reshape(*rows.shape[:-1], 3, 3).to(rows)


def _is_scalar_first(order: str) -> bool:
    if order not in ("xyzw", "wxyz"):
        raise ValueError(f'order is {order!r}. Pass "xyzw" (scalar last) or "wxyz" (scalar first).')
    return order == "wxyz"


def _check_sequence(sequence: str) -> None:
    if not isinstance(sequence, str):
        raise ValueError('The first argument names the axes, such as "xyz" or "ZXZ".')


def _as_rows(values: Any, name: str, width: int) -> Tensor:
    rows = as_floats(values, name)
    if rows.shape[-1:] != (width,):
        raise ValueError(f"{name} has shape {tuple(rows.shape)}. Pass shape (..., {width}).")
    refuse_non_finite(rows, name, 1)
    return rows


def _as_angles(values: Any, name: str, width: int, degrees: bool) -> Tensor:
    rows = _as_rows(values, name, width)
    if not degrees:
        refuse_rows(
            (rows.abs() > 2 * math.pi + 0.01).any(-1),
            name,
            "lies beyond ±2π, so it is likely in degrees. Pass degrees=True, or wrap the angles.",
        )
    return rows
