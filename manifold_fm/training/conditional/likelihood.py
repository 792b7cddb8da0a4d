"""The objective of a conditional mixture."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..._modes import evaluating
from ..._random import options
from ...mixtures.conditional import ConditionalMixture
from ..optimizer import default_optimizer
from ..problem import Problem
from ..rows.coordinates import encoded
from ..rows.rows import Rows
from ..rows.simulator import Simulator
from ..smoothing.data import DRAWS_PER_READ

FIRST_LOG_NOISE = -4.0
# In nats behind a batch's median, and so many more for each dimension.
_FAR_BEHIND, _FAR_PER_DIM = 20.0, 2.0
# In deviations. The square of a row that lies farther out would overflow float32.
FARTHEST = 1e6
# The lasso grows over so many steps. At once, it would silence features before they are of use.
_LASSO_STEPS = 200
_CACHED_NUMBERS, _GEOMETRY_ROWS = 2**26, 1024


def noisy_head(head: Tensor, log_noise: Tensor) -> tuple[Tensor, Tensor]:
    """A draw of a mixture's last layer, and the cost in nats of that much precision."""
    noise = log_noise.exp()
    priors = torch.addcmul(head.square(), noise, noise).mean(1)
    cost = head.shape[1] / 2 * priors.log().sum() - log_noise.sum()
    return torch.addcmul(head, noise, torch.randn(noise.shape, **options(noise))), cost


def tamed_losses(log_q: Tensor, dim: int) -> Tensor:
    """−log q, but a row far behind the others counts by its logarithm, and cannot wreck a step."""
    floor = log_q.detach().median() - _FAR_BEHIND - _FAR_PER_DIM * dim
    return (floor - log_q).clamp_min(0).log1p() - log_q.clamp_min(floor)


class Likelihood(nn.Module):
    """−mean log q(x | c), with noise in the last layer's weights and a cost for their precision.

    That is a tempered variational bound (Graves, 2011), whose prior has a variance of its own for
    each input and each kind of output (Neal, 1996). So the components' weights, means and shapes
    follow the condition only as far as the rows show that they do. A group lasso on the first
    layer silences features that say nothing.
    """

    blocks = 1
    steps: Tensor

    def __init__(self, law: ConditionalMixture, problem: Problem, batch_size: int):
        super().__init__()
        self.law, self.problem, self.batch_size = law, problem, batch_size
        self.log_noise = nn.Parameter(torch.full_like(law.head, FIRST_LOG_NOISE))
        self.register_buffer("steps", torch.zeros((), device=law.head.device))
        rest, held, validation = problem.holdout
        self.streams = problem.loader is not None and not problem.loader.repeats
        self.barred = held.hashes() if self.streams and held and not validation else None
        self.rows, self.draws_left = rest, 0
        self.cache: list[Tensor] = []
        self.known = torch.zeros(len(rest), dtype=torch.bool)

    @property
    def count(self) -> float:
        """About how many different rows it is trained on. A simulator's grow."""
        problem, loader = self.problem, self.problem.loader
        if isinstance(loader, Simulator):
            return min(problem.supply, max(len(problem.tidy.rows), loader.asked))
        return problem.supply * len(problem.holdout.rest) / len(problem.tidy.rows)

    def optimizer(self) -> Optimizer:
        """AdamW. Hidden layers decay as under a normal prior, which fewer rows outweigh less."""
        tuning, head = self.problem.parts.tuning, (self.law.head, self.law.bias, self.log_noise)
        rows = self.problem.supply if self.streams else self.count
        decay = min(1.0, tuning.prior_rows / rows)
        return default_optimizer(self, tuning.likelihood_rate, decay, undecayed=head)

    def restart(self) -> None:
        """Begin any loader again, so that a round does not depend on those before it."""
        self.rows, self.draws_left = self.problem.holdout.rest, 0
        if self.streams and self.problem.loader is not None:
            self.problem.loader.restart()

    def examples(self, n: int) -> list[Tensor]:
        """Prepared conditions, and the coordinates of their points."""
        if self.streams and self.draws_left < n:
            fresh = self.problem.fresh_rows(-(-n // DRAWS_PER_READ), self.barred)
            self.rows = fresh or self.rows
            self.draws_left = DRAWS_PER_READ * len(self.rows)
        self.draws_left -= n
        index, head = self.rows.choose(n), self.law.head
        assert self.rows.condition is not None
        condition = self.law.embedding.prepare(self.rows.condition[index]).to(head.device)
        return [condition, *(part.to(head) for part in self._coordinates(index))]

    def loss(self, *examples: Tensor) -> Tensor:
        """The bound, for each row."""
        (condition, *coordinates), law = examples, self.law
        head, cost = noisy_head(law.head, self.log_noise)
        log_q = law.density(law.embedding.summarise(condition), head, *coordinates)
        losses = tamed_losses(log_q, law.space.dim)
        tuning, first = self.problem.parts.tuning, law.embedding.inner.weight
        # The lasso's universal threshold: about the most that any of so many idle features gains.
        threshold = math.sqrt(2 * math.log(first.shape[1]) / self.count)
        lasso = tuning.feature_penalty * threshold * first.norm(dim=0).sum()
        lasso = lasso * (self.steps.add_(1) / _LASSO_STEPS).clamp_max(1)
        return losses.mean() + tuning.head_penalty * cost / self.count + lasso

    def scorer(self, rows: Rows) -> Callable[[], Tensor]:
        """A function that gives these rows' log q on the manifold, by the current weights."""
        law, size = self.law, 4 * self.batch_size
        assert rows.condition is not None
        parts = [rows.condition, *(part.to(law.head) for part in self._computed(rows))]
        stretch = 0 if law.chart is None else law.chart.log_det(encoded(law.chart, rows).points)

        @torch.no_grad()
        def log_probs() -> Tensor:
            with evaluating(law):
                blocks = zip(*(part.split(size) for part in parts), strict=True)
                logs = [law.density(law.embedding.encode(c), law.head, *y) for c, *y in blocks]
            return torch.cat(logs).cpu().double() - stretch

        return log_probs

    def _coordinates(self, index: Tensor) -> list[Tensor]:
        """The geometry costs as much as a step, so each row's is kept once it is known."""
        if not self.cache and not self.streams:
            first = self._computed(self.rows[:1])
            if len(self.rows) * sum(map(torch.numel, first)) <= _CACHED_NUMBERS:
                self.cache = [p.new_empty(len(self.rows), *p.shape[1:]) for p in first]
        wanted, places = index.unique(return_inverse=True)
        if not self.cache:
            return [part[places] for part in self._computed(self.rows[wanted])]
        if len(wanted := wanted[~self.known[wanted]]):
            for store, part in zip(self.cache, self._computed(self.rows[wanted]), strict=True):
                store[wanted] = part
            self.known[wanted] = True
        return [store.index_select(0, index) for store in self.cache]

    def _computed(self, rows: Rows) -> list[Tensor]:
        law, found = self.law, []
        dtype = torch.promote_types(law.head.dtype, torch.float32)
        for start in range(0, len(rows), _GEOMETRY_ROWS):
            part = encoded(law.chart, rows[start : start + _GEOMETRY_ROWS])
            assert part.condition is not None
            parts = law.coordinates(part.points, law.centres(part.condition))
            found.append([p.nan_to_num(0).clamp(-FARTHEST, FARTHEST).to(dtype) for p in parts])
        return [torch.cat(column) for column in zip(*found, strict=True)]
