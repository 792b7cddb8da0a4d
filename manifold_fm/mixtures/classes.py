"""Laws with a closed-form density for each class, and guidance between those."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .._inputs import as_tensor, refuse_rows
from ..distributions import Distribution
from ..manifolds.base import Manifold
from ..manifolds.shapes import batch_shape, per_point

Generator = torch.Generator | None

_CAP_DRAWS = 2**10
# A tilt is capped where this share of the draws exceed it, so at least as many are accepted.
_CAPPED_SHARE = 0.05


class ClassMixture(Distribution):
    """Σ_c shares[c] · p(x | c), for the sorted `labels`, or one class where those are None."""

    normaliser_draws = 2**17
    """For a density under strong guidance, which is then good to about 0.3%."""

    def __init__(self, manifold: Manifold, labels: Tensor | None, shares: Tensor):
        self.manifold, self.labels, self.shares = manifold, labels, shares
        self._tilts: dict[tuple[int, float, int], tuple[float, float]] = {}

    @abstractmethod
    def _class_draw(self, index: int, n: int, generator: Generator, device: Any) -> Tensor: ...

    @abstractmethod
    def _class_log_prob(self, index: int, x: Tensor) -> Tensor: ...

    def given(self, condition: Any, guidance: float = 1.0) -> Distribution:
        """The law of one label, or of one label for each row.

        A `guidance` w from 0 to 1 mixes it with the law of all classes. Any other w gives
        p(x) · p(c | x)^w, normalised, and flattened where the densest twentieth of the draws lie.
        """
        if self.labels is None or condition is None:
            return self
        labels = as_tensor(condition, "condition").flatten().cpu()
        unseen = ~torch.isin(labels, self.labels)
        refuse_rows(unseen, "condition", "is not one of the training labels.")
        return GivenClasses(
            self, torch.searchsorted(self.labels, labels.long().contiguous()), guidance
        )

    def _draw(self, n: int, generator: Generator, dtype: torch.dtype, device: Any) -> Tensor:
        index = choose(self.shares, n, generator, device)
        return GivenClasses(self, index, 1.0)._draw(n, generator, dtype, device)

    def _log_prob(self, x: Tensor) -> Tensor:
        flat = x.double().reshape(-1, *self.manifold.point_shape)
        total = flat.new_full((len(flat),), -math.inf)
        for index, share in enumerate(self.shares.tolist()):
            total = total.logaddexp(math.log(share) + self._class_log_prob(index, flat))
        return total.reshape(batch_shape(self.manifold, x)).to(x.dtype)

    def _guided_draw(
        self, index: int, w: float, n: int, generator: Generator, device: Any
    ) -> Tensor:
        def uniform(count: int) -> Tensor:
            return torch.rand(count, generator=generator, dtype=torch.float64, device=device)

        if w == 1:
            return self._class_draw(index, n, generator, device)
        if 0 <= w < 1:
            own, other = (self._proposals(index, side, n, generator, device) for side in (1, 0))
            return torch.where(per_point(self.manifold, uniform(n) < w), own, other)
        kept: list[Tensor] = []
        cap, log_rate = self._tilt_limits(index, w, _CAP_DRAWS)
        while (missing := n - sum(map(len, kept))) > 0:
            count = math.ceil(missing / math.exp(log_rate))
            x = self._proposals(index, w, count, generator, device)
            kept.append(x[uniform(len(x)).log() < self._log_tilt(index, w, x)[1] - cap])
        return torch.cat(kept)[:n]

    def _guided_log_prob(self, index: int, w: float, x: Tensor) -> Tensor:
        if w == 1:
            return self._class_log_prob(index, x)
        if 0 <= w < 1:
            logs = torch.stack([self._class_log_prob(index, x), self._log_prob(x)], 1)
            return (logs + x.new_tensor([w, 1 - w]).log()).logsumexp(1)
        log_proposal, log_tilt = self._log_tilt(index, w, x)
        cap, log_rate = self._tilt_limits(index, w, self.normaliser_draws)
        return log_proposal + (log_tilt - cap).clamp_max(0) - log_rate

    def _proposals(self, index: int, w: float, n: int, generator: Generator, device: Any) -> Tensor:
        if w > 0:
            return self._class_draw(index, n, generator, device)
        return self._draw(n, generator, torch.float64, device)

    def _log_tilt(self, index: int, w: float, x: Tensor) -> tuple[Tensor, Tensor]:
        """The log density of `_proposals`, and the log of the guided density's ratio to it."""
        own, pooled = self._class_log_prob(index, x), self._log_prob(x)
        return (own, (w - 1) * (own - pooled)) if w > 0 else (pooled, w * (own - pooled))

    def _tilt_limits(self, index: int, w: float, draws: int) -> tuple[float, float]:
        """The cap of the log tilt, and the log of the acceptance rate under it, by fixed draws."""
        if (index, w, draws) not in self._tilts:
            with torch.no_grad():
                x = self._proposals(index, w, draws, torch.Generator().manual_seed(draws), "cpu")
                logs = self._log_tilt(index, w, x)[1]
            if draws == _CAP_DRAWS:
                cap = float(logs.quantile(1 - _CAPPED_SHARE))
            else:
                cap = self._tilt_limits(index, w, _CAP_DRAWS)[0]
            self._tilts[index, w, draws] = cap, float((logs - cap).clamp_max(0).exp().mean().log())
        return self._tilts[index, w, draws]


class GivenClasses(Distribution):
    """A `ClassMixture` with a class for each row, or one for all."""

    def __init__(self, law: ClassMixture, index: Tensor, guidance: float):
        self.manifold, self.law, self.index, self.guidance = law.manifold, law, index, guidance

    def _classes(self, n: int) -> Iterator[tuple[int, Tensor]]:
        if len(self.index) not in (1, n):
            raise ValueError(f"There are {len(self.index)} labels for {n} rows. Pass 1 or {n}.")
        return groups(self.index.cpu().expand(n))

    def _draw(self, n: int, generator: Generator, dtype: torch.dtype, device: Any) -> Tensor:
        x = torch.empty(n, *self.manifold.point_shape, dtype=dtype, device=device)
        for index, rows in self._classes(n):
            drawn = self.law._guided_draw(index, self.guidance, len(rows), generator, device)
            x[rows] = drawn.to(x)
        return self.manifold.project(x)

    def _log_prob(self, x: Tensor) -> Tensor:
        flat = x.double().reshape(-1, *self.manifold.point_shape)
        logs = flat.new_empty(len(flat))
        for index, rows in self._classes(len(flat)):
            logs[rows] = self.law._guided_log_prob(index, self.guidance, flat[rows])
        return logs.reshape(batch_shape(self.manifold, x)).to(x.dtype)


class Guided(Distribution, nn.Module):
    """`law`, whose classes are always taken at one `guidance`."""

    def __init__(self, law: Distribution, guidance: float):
        nn.Module.__init__(self)
        self.manifold, self.law, self.guidance = law.manifold, law, guidance

    def given(self, condition: Any, guidance: float = 1.0) -> Distribution:
        return self.law.given(condition, self.guidance)

    def _draw(self, n: int, generator: Generator, dtype: torch.dtype, device: Any) -> Tensor:
        return self.law._draw(n, generator, dtype, device)

    def _log_prob(self, x: Tensor) -> Tensor:
        return self.law._log_prob(x)


def choose(weights: Tensor, n: int, generator: Generator, device: Any) -> Tensor:
    """n indices, drawn by weight with replacement."""
    draws = torch.rand(n, generator=generator, dtype=torch.float64, device=device)
    edges = weights.to(draws).cumsum(0)
    return torch.searchsorted(edges[:-1], draws * edges[-1], right=True)


def groups(index: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Each value of an integer vector, in rising order, with the places that hold it."""
    ordered, places = index.sort(stable=True)
    values, counts = ordered.unique_consecutive(return_counts=True)
    return zip(values.tolist(), places.split(counts.tolist()), strict=False)
