"""Covariances in the forms that users give them, checked and brought to one form."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._inputs import as_floats, refuse_non_finite, refuse_rows

_EPS64 = torch.finfo(torch.float64).eps


class LowRank:
    """The covariance basis · diag(variances) · basisᵀ, which is never formed.

    `basis` is (d, r) and `variances` is (r,) or one number. The columns need not be orthonormal
    or independent. Where they are orthonormal, `variances` are the eigenvalues.
    """

    def __init__(self, basis: Any, variances: Any):
        self.basis, self.variances = as_floats(basis, "basis"), as_floats(variances, "variances")
        if self.basis.ndim != 2 or self.variances.shape not in ((), self.basis.shape[1:]):
            raise ValueError(
                f"basis has shape {tuple(self.basis.shape)} and variances has shape "
                f"{tuple(self.variances.shape)}. Pass (d, r), one direction a column, and (r,)."
            )
        refuse_non_finite(self.basis, "basis", 1)
        _check_variances(self.variances, "variances")


class Covariance(NamedTuple):
    """Σ = diag(diagonal) + root · rootᵀ, where one term is 0, in float64 on the CPU.

    `root` is (d, rank). `directions` spans the same space, with each column scaled so that its
    rounding error is about `eps`, whatever its variance. Decisions on rank look at that alone.
    """

    diagonal: Tensor
    root: Tensor
    directions: Tensor
    eps: float


def as_covariance(value: Tensor | LowRank, dim: int, name: str) -> Covariance:
    """One variance, (dim,) variances, a (dim, dim) matrix or `LowRank`, as a `Covariance`."""
    given = value.basis if isinstance(value, LowRank) else value
    eps, wide = torch.finfo(given.dtype).eps, given.detach().cpu().double()
    if isinstance(value, LowRank) and len(wide) == dim:
        root, directions = _reduce(wide, value.variances.detach().cpu().double(), eps)
    elif isinstance(value, LowRank) or wide.shape not in ((), (dim,), (dim, dim)):
        raise ValueError(
            f"{name} has shape {tuple(wide.shape)}, but the flow has {dim} dimensions. Pass one "
            f"variance, {dim} variances, a ({dim}, {dim}) matrix or a LowRank of {dim} rows."
        )
    elif wide.ndim == 2:
        root, directions = _factorise(wide, eps, name)
    else:
        _check_variances(wide, name)
        return Covariance(wide.expand(dim), wide.new_zeros(dim, 0), wide.new_zeros(dim, 0), 0.0)
    return Covariance(wide.new_zeros(dim), root, directions, eps)


def span(directions: Tensor, eps: float, at_least: int = 0) -> Tensor:
    """An orthonormal basis of what the columns span beyond their rounding error `eps`."""
    axes, lengths, _ = torch.linalg.svd(directions, full_matrices=False)
    rank = max(at_least, int((lengths > 16 * eps + 1e-13).sum()))
    # The coordinate axes keep small coordinates apart from large ones.
    return torch.eye(rank, dtype=axes.dtype) if rank == len(axes) else axes[:, :rank]


def _check_variances(variances: Tensor, name: str) -> None:
    refuse_non_finite(variances, name)
    refuse_rows(
        variances < 0,
        name,
        "is negative, so the covariance is not positive semi-definite. Pass 0 or more.",
    )


def _reduce(basis: Tensor, variances: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """An independent root and the directions of a `LowRank`."""
    kept = (variances > 0) & basis.any(0)
    root, basis = (basis * variances.sqrt())[:, kept], basis[:, kept]
    directions = basis / basis.norm(dim=0)
    frame = span(directions, eps)
    if frame.shape[1] < root.shape[1]:
        root = frame @ torch.linalg.qr(root.mT @ frame).R.mT
    return root, directions


def _factorise(matrix: Tensor, eps: float, name: str) -> tuple[Tensor, Tensor]:
    """The root and the directions of a dense covariance."""
    refuse_non_finite(matrix, name, 1)
    largest = matrix.abs().max().sqrt().clamp_min(1e-100)
    own = torch.where(matrix.diagonal() > 0, matrix.diagonal().sqrt(), eps * largest)
    refuse_rows(
        ((matrix - matrix.mT).abs() > 3e-5 * own * own[:, None] + 4 * eps * largest**2).any(1),
        name,
        "differs from its column, so the matrix is not symmetric. Pass (C + Cᵀ) / 2.",
    )
    rounding = eps + 4 * math.sqrt(len(matrix)) * _EPS64
    # Correlations show the rank in any units. A row that is all rounding error spoils them, and
    # then the matrix is judged as it stands.
    for scale, slack in ((own, eps ** (2 / 3)), (largest.expand_as(own), 2 * rounding)):
        values, axes = torch.linalg.eigh((matrix + matrix.mT) / (2 * scale * scale[:, None]))
        if values[0] >= -slack * values[-1]:
            kept = values > max(rounding * values[-1], -4 * values[0])
            root = (scale[:, None] * axes[:, kept] * values[kept].sqrt()).flip(1)
            return root, torch.linalg.qr(root).Q * values[kept].flip(0) / values[-1]
    raise ValueError(
        f"{name} is not positive semi-definite: one eigenvalue is {values[0] * largest**2:.3g}. "
        "If that is rounding, pass LowRank(eigenvectors, eigenvalues) without such eigenvalues."
    )
