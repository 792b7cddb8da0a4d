"""Training conditional mixtures: a short round for each, and longer ones for the best."""

from __future__ import annotations

import copy
import math
from dataclasses import asdict, dataclass, field
from time import monotonic
from typing import Any

import torch
from torch import Tensor

from ..._modes import evaluating, exact_arithmetic, with_float64
from ..._random import stream
from ...flows.flow import Flow
from ...mixtures.conditional import ConditionalMixture
from ..loop import Callback, Loop, Progress, empty_history
from ..optimizer import default_optimizer, warm_hold_decay
from ..problem import Problem
from ..rows.rows import Rows
from .candidates import LEAST_SHARE, candidates_for
from .likelihood import Likelihood

_HELD_ROWS, _LARGEST_GRADIENT = 2000, 5.0
_FIRST_EPOCHS, _FEWEST_FIRST_STEPS = 4, 100
# The first round's share of the steps, or of the time for all candidates together.
_FIRST_SHARE = 0.3
# With fewer steps or seconds, only the likeliest candidate is trained.
_FEWEST_RACED_STEPS, _LEAST_RACED_SECONDS = 100, 3.0
# In nats: a round that gains less is the last.
_LEAST_GAIN = 0.002
# A held-out row counts as no worse than this many nats, and 2 a dimension, below the marginal.
_WORST_LOSS = 7.0
_SHARES = (LEAST_SHARE, 0.003, 0.03, 0.2, 0.5, 0.9, 0.999)


@dataclass
class Standing:
    """Where a race stands after its last whole round, which is all that a checkpoint needs."""

    identity: str
    scores: list[float] = field(default_factory=list)
    weights: dict[int, Any] = field(default_factory=dict)
    history: dict[str, Any] = field(default_factory=empty_history)
    steps: int = 0
    is_over: bool = False
    was_stopped: bool = False


class Race:
    """Each round warms up and anneals, and goes on from the best weights so far.

    So the rounds find how long the rows can be trained on, and any round ends in a good model.
    """

    def __init__(self, problem: Problem, laws: list[ConditionalMixture], callback: Callback | None):
        self.problem, self.run, self.callback = problem, problem.run, callback
        tuning = self.tuning = problem.parts.tuning
        self.batch_size = problem.parts.batch_size or tuning.likelihood_batch
        self.objectives = [Likelihood(law, problem, self.batch_size) for law in laws]
        self.held = problem.holdout.held and problem.holdout.held.thinned(_HELD_ROWS)
        if self.held is not None:
            self.marginal_logs = laws[0].marginal._log_prob(self.held.points)
        self.most = tuning.most_likelihood_steps * (
            tuning.extra_draws if self.run.max_seconds else 1
        )
        self.most = self.most if self.run.steps is None else self.run.steps
        first = max(_FEWEST_FIRST_STEPS, _FIRST_EPOCHS * problem.supply / self.batch_size)
        self.first = min(first, tuning.first_round)
        if self.run.steps is not None:
            self.first = _FIRST_SHARE * self.most if len(laws) > 1 else self.most

    @classmethod
    def of(cls, problem: Problem, device: torch.device, callback: Callback | None) -> Race | None:
        """The race for a problem with features, or None where no conditional mixture exists."""
        run, earlier = problem.run, problem.earlier_mixture
        if isinstance(earlier, ConditionalMixture):
            laws = [copy.deepcopy(earlier, {id(earlier.manifold): earlier.manifold})]
        elif (candidates := run.ranks.agree(candidates_for(problem))) is None:
            return None
        else:
            few_steps = run.steps is not None and run.steps < _FEWEST_RACED_STEPS
            if few_steps or (run.max_seconds or math.inf) < _LEAST_RACED_SECONDS:
                del candidates.makers[1:]
            with stream(run.root, 4, users_code_on=device if problem.encoder else None):
                laws = candidates.build(problem)
        return cls(problem, [law.to(device) for law in laws], callback)

    def __call__(self, share: float) -> Flow:
        """The best mixture that this share of the time allows, as a flow whose field is 0."""
        run, count, deadline = self.run, len(self.objectives), self.run.deadline(share)
        rows, parts = self.problem.tidy.rows, self.problem.parts
        identity = run.checkpoint and f"{rows.identity()}{run.steps}{run.root}{parts.tuning}"
        self.standing = standing = Standing(identity or "")
        if run.saved is not None:
            if run.saved.get("race", {}).get("identity") != identity:
                run.refuse_checkpoint()
            self.standing = standing = Standing(**run.saved["race"])
            for index, weights in standing.weights.items():
                self.objectives[index].load_state_dict(weights)
        while not standing.is_over:
            number = len(standing.scores)
            end = deadline
            if count > 1 and number < count:
                end = run.deadline(share * _FIRST_SHARE / count)
            self._round(number, end)
            is_late = run.ranks.agree(deadline - monotonic() < 0.03 * (run.max_seconds or 0))
            standing.is_over = standing.was_stopped or is_late or self._has_settled()
            standing.weights = {self._leader: self.objectives[self._leader].state_dict()}
            run.saved = None
        flow = self._flow(self._leader)
        self._choose_share(self.objectives[self._leader].law)
        flow.history |= standing.history
        run.notes = {"race": asdict(standing)}
        if run.saved is None or "step" not in run.saved:
            run.write_checkpoint(flow, {})
            run.saved = None
        return flow.eval()

    @property
    def _leader(self) -> int:
        scores = self.standing.scores[: len(self.objectives)]
        return scores.index(min(scores))

    def _steps(self, number: int) -> int:
        later = number + 1 - len(self.objectives)
        if later <= 0:
            return int(self.first)
        left, growth = self.most - self.standing.steps, self.tuning.round_growth
        steps = self.first * growth**later
        return int(left if steps * (1 + growth) > left else steps)

    def _has_settled(self) -> bool:
        scores, count = self.standing.scores, len(self.objectives)
        if len(scores) < count:
            return False
        no_gain = len(scores) > count and scores[-1] > min(scores[:-1]) - _LEAST_GAIN
        return self.held is None or no_gain or self._steps(len(scores)) < 1

    def _flow(self, index: int) -> Flow:
        law = self.objectives[index].law
        return self.problem.at_rest(law).to(law.head.device)

    def _round(self, number: int, deadline: float) -> None:
        standing, problem, count = self.standing, self.problem, len(self.objectives)
        index = number if number < count else self._leader
        before = 0 if number < count else standing.steps
        objective, flow = self.objectives[index], self._flow(index)
        run = self.run.stage(number, f"mixture, round {number + 1} ", self._steps(number), deadline)
        run.notes, run.fewest_steps = {"race": asdict(standing)}, run.fewest_steps * (number == 0)
        objective.restart()
        if objective.streams and problem.loader is not None:
            problem.loader.restart()

        def report(progress: Progress) -> bool:
            step = before + progress.step
            seen = progress._replace(step=step, share=step / self.most)
            standing.was_stopped = bool(self.callback and self.callback(seen) is True)
            return standing.was_stopped

        with exact_arithmetic(objective.law.head.device, True):
            optimizer = default_optimizer(objective, self.tuning.likelihood_rate, 0.0)
            loop = Loop(flow, objective, run, optimizer, warm_hold_decay)
            loop.trained, loop.largest_gradient = objective, _LARGEST_GRADIENT
            loop.score = None if self.held is None else lambda: self._score(objective.law)
            loop.callback, loop.users_code = self.callback and report, problem.runs_users_code
            loop.identity, loop.replay = standing.identity, objective.streams
            loop()
        history = flow.history
        standing.was_stopped = True in run.ranks.gather(
            standing.was_stopped or "interrupted" in history
        )
        standing.scores.append(min(history["validation_loss"], default=0.0))
        if index == self._leader:
            earlier = standing.history if before else empty_history()
            for key in ("step", "validation_step"):
                history[key] = [before + step for step in history[key]]
            standing.history = history | {
                key: earlier[key] + history[key] for key in empty_history()
            }
            standing.steps = before + loop.step

    def _gains(self, law: ConditionalMixture, held: Rows) -> Tensor:
        """log q(x | c) − log p(x) for each held-out row."""
        assert held.condition is not None
        with evaluating(law), torch.no_grad():
            rows = torch.cat([law.encode(block) for block in held.condition.split(self.batch_size)])
            logs = law.own_log_prob(held.points.to(with_float64(rows.device)), rows).cpu()
        return (logs - self.marginal_logs).nan_to_num(-math.inf)

    def _score(self, law: ConditionalMixture) -> float:
        assert self.held is not None
        gains = self._gains(law, self.held)
        gains = gains.logaddexp(gains.new_tensor(-_WORST_LOSS - 2 * law.space.dim))
        logs = (gains + self.marginal_logs).nan_to_num(0, 0, 0)
        return -float(logs @ self.held.mass / self.held.mass.sum())

    def _choose_share(self, law: ConditionalMixture) -> None:
        """Give the marginal a real share only where the held-out rows clearly ask for one."""
        if self.held is None:
            return
        gains, shares = self._gains(law, self.held)[:, None], self.marginal_logs.new_tensor(_SHARES)
        logs = torch.logaddexp(gains + (-shares).log1p(), shares.log())
        weights, leads = self.held.mass / self.held.mass.sum(), logs - logs[:, :1]
        means = weights @ leads
        errors = (weights[:, None] * (leads - means)).norm(dim=0)
        law.share = _SHARES[int((means - 2 * errors).argmax())]
