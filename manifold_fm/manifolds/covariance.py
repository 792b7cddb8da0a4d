"""Covariances whose variances are measured on rows that did not choose the axes.

Sample eigenvalues are too extreme when the rows are few for the dimension, and held-out ones are
not: Abadir, Distaso and Žikeš, "Design-free estimation of variance matrices" (2014).
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

# Of the rows' spread. Finer than this, float32 networks and data show only their rounding.
_FINEST = 1e-7
# Beyond this dimension, axes count as independent.
_MOST_FULL_DIM = 300


def effective_count(weights: Tensor) -> float:
    """(Σw)² / Σw²: how many equally weighted rows would give as good a mean."""
    return float(weights.sum().square() / weights.square().sum())


def fold_scatters(centred: Tensor, weights: Tensor, folds: int) -> Tensor:
    """(..., 2, folds + 1, d, d) sums of weighted squares, for (..., n, d) rows of weighted mean 0.

    Entry [0, f] is the scatter of the rows outside fold f, and [1, f] that of the fold about
    their mean. A fold is a run of neighbouring rows, and the last is empty.
    """
    size = -(-weights.shape[-1] // folds)
    missing = size * (folds + 1) - weights.shape[-1]
    x = pad(centred, (0, 0, 0, missing)).unflatten(-2, (folds + 1, size))
    w = pad(weights, (0, missing)).unflatten(-1, (folds + 1, size, 1))
    weighted, inside = x * w, w.sum(-2, keepdim=True)
    squares, sums = weighted.mT @ x, w.mT @ x
    outside = inside.sum(-3, keepdim=True) - inside
    shift = sums / outside.masked_fill(outside < 1e-9 * inside, torch.inf)
    outer = shift.mT @ shift
    rest = squares.sum(-3, keepdim=True) - squares - outside * outer
    return torch.stack([rest, squares + (2 * outside + inside) * outer], -4)


def held_out_spectrum(scatters: Tensor) -> tuple[Tensor, Tensor]:
    """Each fold's axes, (..., folds + 1, d, d), and the held-out squares along them, (..., d)."""
    axes = torch.linalg.eigh(scatters[..., 0, :, :, :]).eigenvectors
    squares = ((scatters[..., 1, :, :, :] @ axes) * axes).sum((-3, -2))
    return axes, _rising(squares)


def shrunk(variances: Tensor, count: Tensor | float) -> Tensor:
    """(..., d) variances of `count` rows, drawn together by as much as chance would part them."""
    count = torch.as_tensor(count).to(variances)[..., None]
    # A few rows can line up by chance, and many cannot.
    least = variances.mean(-1, keepdim=True) * torch.exp(-count / 2)
    logs = torch.maximum(variances, least).clamp_min(1e-300).log()
    middle = logs.mean(-1, keepdim=True)
    spread = (logs - middle).square().mean(-1, keepdim=True)
    kept = (1 - 2 / (count * spread)).clamp_min(0)
    return (middle + kept * (logs - middle) + (1 - kept) * spread / 2).exp()


def is_near(offsets: Tensor) -> Tensor:
    """Which of (n, dim) offsets are not far longer than most."""
    sizes = offsets.norm(dim=1)
    return sizes <= 10 * sizes.nanquantile(0.8)


def error_root(offsets: Tensor, spread: float) -> Tensor:
    """A Cholesky root of the offsets' second moments, which no few far rows decide."""
    offsets = offsets[is_near(offsets)]
    count, dim = offsets.shape
    variances = offsets.square().mean(0)
    variances = variances + 1e-6 * variances.mean() * (count <= dim) + (_FINEST * spread) ** 2
    if dim > min(_MOST_FULL_DIM, count):
        return variances.sqrt()
    moments = (offsets.T @ offsets / count).diagonal_scatter(variances)
    return torch.linalg.cholesky(moments.lerp(variances.diag(), max(1e-10, (dim / count) ** 2)))


def _rising(values: Tensor) -> Tensor:
    """Isotonic regression on the last axis. Neighbouring eigenvalues share most of their noise."""
    index = torch.arange(values.shape[-1], device=values.device)
    lengths = index - index[:, None] + 1
    means = (values[..., None, :] * (lengths > 0)).cumsum(-1) / lengths
    lowest = means.masked_fill(lengths <= 0, torch.inf).flip(-1).cummin(-1).values.flip(-1)
    return lowest.masked_fill(lengths <= 0, -torch.inf).amax(-2)
