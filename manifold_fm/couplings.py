"""Couplings: which noise point goes with which data point in a batch."""

import math
from collections.abc import Iterable
from typing import Any, Protocol

import torch
from torch import Tensor

from ._random import generator
from .fields.conditions import as_condition
from .manifolds.base import Manifold
from .manifolds.chain import sized

_MOST_ROUNDS = 1000


class Coupling(Protocol):
    """Chooses which noise point goes with each data point."""

    def pair(self, x0: Tensor, x1: Tensor, condition: Any = None) -> Tensor:
        """x0, of shape (n, *point_shape), reordered so that row i goes with x1[i]."""


class Independent:
    """Noise and data are drawn apart. This is the default."""

    def pair(self, x0: Tensor, x1: Tensor, condition: Any = None) -> Tensor:
        """x0 as it is."""
        return x0


class Paired(Independent):
    """Row i of `source` goes with row i of the data."""


class OptimalTransport:
    """The pairing that minimises Σ d(x0, x1)² in geodesic distance, within each batch.

    Tong et al., "Improving and generalizing flow-based generative models with minibatch optimal
    transport" (2023).
    """

    def __init__(self, manifold: Manifold):
        self.manifold = manifold

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.manifold!r})"

    def pair(self, x0: Tensor, x1: Tensor, condition: Any = None) -> Tensor:
        """x0, of shape (n, *point_shape), permuted so that row i goes with x1[i].

        Noise moves only among rows with equal conditions, so each condition sees the whole base.
        """
        if x0.shape != x1.shape or x0.shape[1:] != tuple(sized(self.manifold, x0).point_shape):
            raise ValueError(
                f"x0 and x1 must both hold n points of {self.manifold!r}, but they have shapes "
                f"{tuple(x0.shape)} and {tuple(x1.shape)}."
            )
        order = torch.arange(len(x0), device=x0.device)
        groups = [order.clone()]
        if condition is not None and len(x0):
            condition = as_condition(condition, (len(x0),)).to(x0.device)
            _, group, sizes = condition.unique(dim=0, return_inverse=True, return_counts=True)
            groups = list(group.argsort(stable=True).split(sizes.tolist()))
        with torch.no_grad(), torch.autocast(x0.device.type, enabled=False):
            for rows in groups:
                if len(rows) > 1:
                    order[rows] = rows[self._assign(self.cost(x1[rows], x0[rows]))]
        return x0[order]

    def cost(self, x: Tensor, y: Tensor) -> Tensor:
        """The (n, m) squared distances."""
        cost = self.manifold.pairwise_distance(x, y).square()
        if not cost.sum().isfinite():
            raise ValueError("The points to pair hold NaN or infinity. Drop those rows.")
        return cost

    def _assign(self, cost: Tensor) -> Tensor:
        return assignment(cost)


class EntropicTransport(OptimalTransport):
    """A random pairing after the plan that minimises ⟨P, d²⟩ − regularisation · entropy(P).

    `pair` takes the best permutation under log P plus Gumbel noise, so no point is repeated.
    """

    def __init__(self, manifold: Manifold, regularisation: float = 0.05):
        if not 0 < regularisation < math.inf:
            raise ValueError(f"regularisation must be positive, but it is {regularisation}.")
        super().__init__(manifold)
        self.regularisation = regularisation

    def plan(self, x0: Tensor, x1: Tensor) -> Tensor:
        """The (n, m) plan P, with uniform marginals and total 1."""
        cost, final = self.cost(x0, x1).double(), self.regularisation
        # Starting blurred and sharpening converges where a small regularisation alone crawls.
        widest = float(cost.max())
        blurs = (max(final, widest / 2**count) for count in range(_MOST_ROUNDS))
        columns = _sinkhorn(cost, blurs, 1e-8 * final)
        return (((columns - cost) / final).softmax(1) / len(cost)).to(x0.dtype)

    def _assign(self, cost: Tensor) -> Tensor:
        # log P is −cost/regularisation plus row and column terms, which no permutation feels.
        waits = torch.empty_like(cost).exponential_(generator=generator(cost.device))
        gumbel = -waits.clamp_min(1e-30).log()
        return assignment(cost - self.regularisation * gumbel)


def assignment(cost: Tensor) -> Tensor:
    """For each row of a square cost matrix, its column in the cheapest one-to-one matching."""
    from scipy.optimize import linear_sum_assignment

    reduced = cost.double()
    if len(cost) >= 64:
        # Constants on rows and columns leave the answer alone, and good ones shorten the search.
        spread = float(cost.std()) + 1e-30
        blurs = (spread / 3**count for count in range(1, 6))
        reduced = reduced - _sinkhorn(cost.float(), blurs, 0).double()
    return torch.from_numpy(linear_sum_assignment(reduced.cpu().numpy())[1]).to(cost.device)


def _sinkhorn(cost: Tensor, blurs: Iterable[float], tolerance: float) -> Tensor:
    """The columns' dual variables, after ten Sinkhorn iterations at each regularisation.

    Each round takes the duals so far into its kernel, so that nothing underflows.
    """
    columns, lowest = cost.new_zeros(cost.shape[1]), math.log(torch.finfo(cost.dtype).tiny) / 3
    before = math.inf
    for blur in blurs:
        reduced = cost - columns
        kernel = reduced.sub_(reduced.amin(1, keepdim=True)).div_(-blur).clamp_min_(lowest).exp_()
        scaling = torch.ones_like(columns)
        for _ in range(10):
            scaling = len(cost) / len(columns) / ((1 / (kernel @ scaling)) @ kernel)
        change = blur * scaling.log()
        columns += change
        if blur == before and change.abs().max() < tolerance:
            break
        before = blur
    return columns.nan_to_num(0, 0, 0)
