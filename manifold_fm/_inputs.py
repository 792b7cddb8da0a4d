"""Users' arrays as tensors, and errors that name the row."""

import importlib
import os
from collections.abc import Iterable, Mapping, Sequence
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
    if isinstance(values, torch.utils.data.Dataset):  # NumPy would read it as nested tuples.
        raise ValueError(f"{name} is a Dataset. Pass an array, or give `fit` a DataLoader over it.")
    try:
        array = np.ma.asarray(values)
        if array.dtype.kind not in "biufc" or np.ma.is_masked(array):
            array = array.astype(np.float64).filled(np.nan)
        return torch.from_numpy(np.array(array, dtype=array.dtype.newbyteorder("="), order="C"))
    except (TypeError, ValueError):
        raise ValueError(f"{name} {_why_not_numbers(values)}") from None


def _why_not_numbers(values: Any) -> str:
    """What keeps `values` from being an array of numbers, and the remedy."""
    kind = type(values).__name__
    if isinstance(values, Mapping):
        return "is a dict. Stack its values as the columns of one array, with a row for each point."
    if isinstance(values, str | os.PathLike):
        return f"is the text {str(values)[:60]!r}. If it names a file, read that and pass its rows."
    if callable(values):
        return "is a function. Call it, and pass the rows that it returns."
    if hasattr(values, "toarray"):
        return "is a sparse matrix. Convert it with `toarray`."
    if not isinstance(values, Sequence) and not hasattr(values, "__array__"):
        advice = "Collect its rows in a list." if isinstance(values, Iterable) else ""
        return f"is a {kind}, and not an array, list or table of numbers. {advice}".strip()
    if hasattr(values, "columns"):
        others = [name for name, dtype in values.dtypes.items() if dtype.kind not in "biufc"]
        if others:
            return f"has the non-numeric columns {others}. Select the numeric columns."
        return "has missing values. Drop or fill those rows."
    sizes = [
        len(row) if hasattr(row, "__len__") and not isinstance(row, str) else 1 for row in values
    ]
    for row, size in enumerate(sizes):
        if size != sizes[0]:
            return (
                f"is ragged: row {row} has {size} entries and row 0 has {sizes[0]}. "
                "Give all rows one length. `fit` takes other rows on a Chain or a Cloud."
            )
    for row, entries in enumerate(values):
        try:
            np.asarray(entries, dtype=np.float64)
        except (TypeError, ValueError):
            return f"has an entry that is no number in row {row}: {entries!r:.60}. Mend or drop it."
    return "has rows of different shapes. Give all rows one shape."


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
    if values.sum().isfinite():
        return
    bad = ~values.isfinite()
    refuse_rows(
        bad.flatten(-point_ndim).any(-1) if point_ndim else bad,
        name,
        "holds NaN or infinity, likely a missing value. Drop or fill such rows.",
    )


def as_weights(weights: Any, rows: int) -> Tensor:
    """One float64 weight per row. None gives each row a weight of 1."""
    if weights is None:
        return torch.ones(rows, dtype=torch.float64)
    weights = as_floats(weights, "weights").detach().cpu().double()
    if weights.shape != (rows,):
        raise ValueError(f"weights has shape {tuple(weights.shape)}. Pass one per row: ({rows},).")
    refuse_non_finite(weights, "weights")
    refuse_rows(weights < 0, "weights", "is negative. Weights must be 0 or more.")
    if not weights.any():
        raise ValueError("All weights are 0. Give at least one row a positive weight.")
    return weights


def as_levels(levels: Any) -> Tensor:
    """The probabilities of credible regions, as a float64 vector."""
    values = as_floats(levels, "levels").detach().cpu().double().flatten()
    if not ((values > 0) & (values < 1)).all():
        raise ValueError(f"levels must lie strictly between 0 and 1, as 0.9 does, not {levels!r}.")
    return values


def refuse_oversized(numbers: int, dtype: torch.dtype, request: str) -> None:
    """Refuse, before any work, a result of so many numbers that memory cannot hold it."""
    if not hasattr(os, "sysconf"):  # Windows refuses such an allocation at once by itself.
        return
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if numbers * dtype.itemsize > memory:
        raise ValueError(
            f"{request} would take {numbers * dtype.itemsize / 1e9:,.0f} GB, and this machine has "
            f"{memory / 1e9:,.0f} GB of memory. Ask for less at a time."
        )


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"This needs {error.name}. Install the '{extra}' extra: "
            f'pip install ".[{extra}]" in a checkout of manifold_fm.'
        ) from error
