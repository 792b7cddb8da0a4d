"""Users' arrays as tensors, and errors that name the row."""

import importlib
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor


def as_tensor(values: Any, name: str) -> Tensor:
    """A tensor, array, list or pandas object as a tensor of the same kind of number."""
    if isinstance(values, Tensor):
        return values
    if isinstance(values, list | tuple) and values and isinstance(values[0], Tensor):
        values = [value.detach().cpu().numpy() for value in values]
    try:
        array = np.ma.asarray(values)
        if array.dtype.kind not in "biufc" or np.ma.is_masked(array):
            array = array.astype(np.float64).filled(np.nan)
        return torch.from_numpy(np.array(array, dtype=array.dtype.newbyteorder("="), order="C"))
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{name} must be a rectangular array of numbers ({error}). "
            "Select the numeric columns and drop rows with missing values."
        ) from None


def as_floats(values: Any, name: str) -> Tensor:
    """`values` as float32 or float64. Lists and integers become float64, so no digit is lost."""
    tensor = as_tensor(values, name)
    if tensor.is_complex():
        raise ValueError(f"{name} is complex. Pass real coordinates.")
    if tensor.dtype in (torch.float32, torch.float64):
        return tensor
    return tensor.float() if tensor.is_floating_point() else tensor.double()


def refuse_rows(bad: Tensor, name: str, problem: str) -> None:
    """Raise a `ValueError` that names the first row where `bad` is true, if there is one."""
    if not bad.any():
        return
    index = bad.nonzero()[0].tolist()
    row = index[0] if len(index) == 1 else tuple(index) or 0
    raise ValueError(f"{name}: row {row} ({int(bad.sum())} of {bad.numel()} rows) {problem}")


def refuse_non_finite(values: Tensor, name: str, point_ndim: int = 0) -> None:
    """Refuse NaN and infinity in `values`, whose last `point_ndim` axes make up one row."""
    bad = ~values.isfinite()
    refuse_rows(
        bad.flatten(-point_ndim).any(-1) if point_ndim else bad,
        name,
        "holds NaN or infinity, likely a missing value. Drop or fill such rows.",
    )


def as_weights(weights: Any, rows: int) -> Tensor:
    """One float64 weight per row, summing to 1. None weighs all rows alike."""
    if weights is None:
        return torch.full((rows,), 1 / rows, dtype=torch.float64)
    weights = as_floats(weights, "weights").detach().double()
    if weights.shape != (rows,):
        raise ValueError(f"weights has shape {tuple(weights.shape)}. Pass one per row: ({rows},).")
    refuse_non_finite(weights, "weights")
    refuse_rows(weights < 0, "weights", "is negative. Weights must be 0 or more.")
    if not weights.any():
        raise ValueError("All weights are 0. Give at least one row a positive weight.")
    return weights / weights.sum()


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"This needs {error.name}. Install the '{extra}' extra: "
            f'pip install ".[{extra}]" in a checkout of manifold_fm.'
        ) from error
