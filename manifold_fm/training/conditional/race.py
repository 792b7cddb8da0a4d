"""Training conditional mixtures: a short heat for each candidate, and a final for the best."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ..._modes import exact_arithmetic
from ..._random import stream
from ...flows.flow import Flow
from ...mixtures.conditional import ConditionalMixture
from ..loop import Callback, Loop, Progress, empty_history
from ..optimizer import warm_hold_decay
from ..problem import Problem
from ..rows.rows import Rows
from .candidates import LEAST_SHARE, candidates_for
from .likelihood import Likelihood

_HELD_ROWS = 2000
_HEAT_EPOCHS, _FEWEST_HEAT_STEPS = 4, 100
# The most of the budget that a heat may take, and the share of the time that is left for the end.
_HEAT_SHARE, _CLOSING_SHARE = 0.25, 0.02
# With fewer steps or seconds, only the likeliest candidate is trained.
_FEWEST_RACED_STEPS, _LEAST_RACED_SECONDS = 100, 3.0
# A held-out row counts as no worse than so many nats below the marginal, and more a dimension.
_WORST_LOSS, _WORST_PER_DIM = 7.0, 2.0
# In nats. Later candidates have more weights, which pay off early and overfit late.
_CLEAR_LEAD = 0.03
_SHARES = (LEAST_SHARE, 0.003, 0.03, 0.2, 0.5, 0.9, 0.999)


@dataclass
class Standing:
    """Where a race stands after its last whole round, which is all that a checkpoint needs.

    `scores` has one entry for each round, and the other entries are the leader's.
    """

    identity: str
    scores: list[float] = field(default_factory=list)
    leader: int = 0
    weights: dict[str, Tensor] = field(default_factory=dict)
    history: dict[str, Any] = field(default_factory=empty_history)
    was_stopped: bool = False


class Race:
    """Each round anneals its learning rate, so that it ends in a good model."""

    def __init__(self, problem: Problem, laws: list[ConditionalMixture], callback: Callback | None):
        self.problem, self.run, self.callback = problem, problem.run, callback
        tuning, steps = problem.parts.tuning, problem.run.steps
        batch = problem.parts.batch_size or tuning.likelihood_batch
        self.objectives = [Likelihood(law, problem, batch) for law in laws]
        self.held = problem.holdout.held and problem.holdout.held.thinned(_HELD_ROWS)
        self.scorers: dict[int, Callable[[], Tensor]] = {}
        if self.held is not None:
            self.marginal_logs = laws[0].marginal._log_prob(self.held.points)

        epoch = problem.supply / batch
        heat = min(tuning.heat_steps, max(_FEWEST_HEAT_STEPS, _HEAT_EPOCHS * epoch))
        heat = heat if steps is None else min(heat, _HEAT_SHARE * steps)
        self.heats = [int(heat)] * len(laws) if len(laws) > 1 else []
        final = max(tuning.least_final_steps, tuning.final_epochs * epoch)
        if self.run.max_seconds is None:
            final = min(final, tuning.most_final_steps)
        else:
            final = min(2 * final, tuning.extra_draws * tuning.most_final_steps)
        final = heat if self.held is None else final  # Nothing could stop it from overfitting.
        self.final = int(final if steps is None else steps - max(self.heats, default=0))

    @classmethod
    def of(cls, problem: Problem, device: torch.device, callback: Callback | None) -> Race | None:
        """The race for a problem with features, or None where no conditional mixture exists."""
        run, earlier = problem.run, problem.earlier_mixture
        if (candidates := run.ranks.agree(candidates_for(problem))) is None:
            return None
        with stream(run.root, 4, users_code_on=None if problem.encoder is None else device):
            laws = candidates.build(problem)
        if isinstance(earlier, ConditionalMixture):
            laws.insert(0, copy.deepcopy(earlier, {id(earlier.manifold): earlier.manifold}))
            laws[0].marginal = candidates.marginal
        few_steps = run.steps is not None and run.steps < _FEWEST_RACED_STEPS
        hurried = (run.max_seconds or math.inf) < _LEAST_RACED_SECONDS
        if few_steps or hurried or problem.holdout.held is None:
            del laws[1:]
        return cls(problem, [law.to(device) for law in laws], callback)

    def __call__(self) -> Flow:
        """The best mixture, as a flow whose field is 0."""
        run, parts = self.run, self.problem.parts
        settings = run.steps, run.root, parts.batch_size, parts.tuning
        identity = f"{self.problem.tidy.rows.identity()}{settings}" if run.checkpoint else ""
        self.standing = standing = Standing(identity)
        if run.saved is not None:
            if run.saved.get("race", {}).get("identity") != identity:
                run.refuse_checkpoint()
            self.standing = standing = Standing(**run.saved["race"])
            if standing.weights:
                self.objectives[standing.leader].load_state_dict(standing.weights)
        while len(standing.scores) <= len(self.heats) and not standing.was_stopped:
            self._round(len(standing.scores))
            run.saved = None
        flow = self._flow(standing.leader)
        flow.history |= standing.history
        if self.held is not None:
            self._choose_share(self.held)
        run.notes = {"race": asdict(standing)}
        if run.saved is None or "step" not in run.saved:  # Otherwise it is the flow's, to resume.
            run.write_checkpoint(flow, {})
            run.saved = None
        return flow.eval()

    @property
    def law(self) -> ConditionalMixture:
        """The leader."""
        return self.objectives[self.standing.leader].law

    @property
    def has_rival(self) -> bool:
        """Whether a flow may beat the leader, and can be judged."""
        if self.held is None or self.standing.was_stopped:
            return False
        marginal = float(self.held.mean_and_error(self.marginal_logs)[0])
        information = -self.standing.scores[-1] - marginal
        return not information > self.problem.parts.tuning.rival_information * self.law.space.dim

    def lead_of_condition(self) -> tuple[float, float]:
        """The held-out rows' gain by their own conditions over each other's, and its error."""
        held, leader = self.held, self.standing.leader
        assert held is not None and held.condition is not None
        swapped = replace(held, condition=held.condition.roll(1, 0))
        others = self.objectives[leader].scorer(swapped)() - self.marginal_logs
        lead, error = held.mean_and_error((self._gains(leader) - others).clamp(-5, 5))
        return float(lead), float(error)

    def _flow(self, index: int) -> Flow:
        law = self.objectives[index].law
        with stream(self.run.root, 5):  # A resumed run skips rounds, which must not move the rest.
            return self.problem.at_rest(law).to(law.head.device)

    def _round(self, number: int) -> None:
        standing, problem, is_heat = self.standing, self.problem, number < len(self.heats)
        index, before = (number, 0) if is_heat else (standing.leader, max(self.heats, default=0))
        objective, flow = self.objectives[index], self._flow(index)
        if is_heat:
            # The first, an autoregressive one, may show nothing for some hundred steps.
            share = _HEAT_SHARE / (len(self.heats) if number else 1)
            run = self.run.stage(number, self.heats[number], share)
        else:
            run = self.run.stage(number, self.final, 1 - _CLOSING_SHARE)
        run.title = f"trial {number + 1} of {len(self.heats)} " if is_heat else "mixture "
        run.notes, run.fewest_steps = {"race": asdict(standing)}, run.fewest_steps * (number == 0)
        objective.restart()

        def report(progress: Progress) -> bool:
            seen = progress._replace(
                step=before + progress.step, share=progress.share * (not is_heat)
            )
            standing.was_stopped = self.callback is not None and self.callback(seen) is True
            return standing.was_stopped

        with exact_arithmetic(objective.law.head.device, True):
            loop = Loop(flow, objective, run, objective.optimizer(), warm_hold_decay)
            loop.trained, loop.users_code = objective, problem.runs_users_code
            loop.patience = None if is_heat else problem.parts.tuning.final_patience
            loop.score = None if self.held is None else lambda: self._score(index)
            loop.callback = None if self.callback is None else report
            loop.identity, loop.replay = standing.identity, objective.streams
            loop()
        history = flow.history
        stopped = standing.was_stopped or "interrupted" in history
        standing.was_stopped = True in run.ranks.gather(stopped)
        standing.scores.append(min(history["validation_loss"], default=math.inf))
        leads = standing.scores[-1] < standing.scores[standing.leader] - _CLEAR_LEAD
        if number == 0 or not is_heat or leads:
            for key in empty_history():
                values = [before + v for v in history[key]] if "step" in key else history[key]
                history[key] = values if is_heat else standing.history[key] + values
            standing.leader, standing.history = index, history
            standing.weights = dict(objective.state_dict())
        standing.history |= dict.fromkeys(history.keys() & {"interrupted"}, True)

    def _gains(self, index: int) -> Tensor:
        """log q(x | c) − log p(x) for each held-out row."""
        assert self.held is not None
        if index not in self.scorers:
            self.scorers[index] = self.objectives[index].scorer(self.held)
        return (self.scorers[index]() - self.marginal_logs).nan_to_num(-math.inf)

    def _score(self, index: int) -> float:
        assert self.held is not None
        worst = -_WORST_LOSS - _WORST_PER_DIM * self.problem.tidy.manifold.dim
        gains = self._gains(index)
        logs = (gains.logaddexp(gains.new_tensor(worst)) + self.marginal_logs).nan_to_num(0, 0, 0)
        return -float(self.held.mean_and_error(logs)[0])

    def _choose_share(self, held: Rows) -> None:
        """Give the marginal a real share only where the held-out rows clearly ask for one."""
        gains = self._gains(self.standing.leader)
        shares = gains.new_tensor(_SHARES)[:, None]
        logs = torch.logaddexp(gains + (-shares).log1p(), shares.log())
        leads, errors = held.mean_and_error(logs - logs[0])
        self.law.share = _SHARES[int((leads - 2 * errors).argmax())]
