"""Training a chain's mixture."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import cast

import torch

from ..._modes import exact_arithmetic
from ...fields.element_field import ElementField
from ...flows.flow import Flow
from ...flows.model import copy_of
from ...manifolds.wrapping import wraps_once
from ...mixtures.chain import ChainMixture
from ...mixtures.recurrent import ChainNetwork
from ..conditional.candidates import LEAST_SHARE
from ..loop import Callback, Loop
from ..optimizer import warm_hold_decay
from ..run import Run
from .likelihood import ChainLikelihood, GuideLikelihood, Prepared
from .problem import ChainProblem, conditioning_for
from .steps import choose_steps

# With fewer different rows, pieces of them are held out, and not whole ones.
_FEWEST_ROWS, _FEWEST_PIECES, _SHORTEST_PIECE = 20, 40, 4
_MOST_JUDGED, _JUDGED_PER_SECOND = 30_000, 1000
# Validation takes pieces so many times as long, as `log_prob` takes whole rows.
_JUDGED_PIECES = 4
_UNFITTED_VALIDATIONS = 3
# The guide's share of the mixture's steps, and of the time.
_GUIDE_STEPS, _GUIDE_SHARE, _MOST_GUIDE_SECONDS = 0.4, 0.15, 40.0
_MOST_COMPONENTS = 16
# The background has half of the mass where there are about twice so many rows for each dimension.
_ROWS_PER_DIM = 5.0


def has_mixture(problem: ChainProblem) -> bool:
    """Whether rows have an order, normal coordinates cover an element, and all parts are ours."""
    parts, element = problem.parts, problem.space.element
    if parts.init is not None:
        return isinstance(parts.init.base, ChainMixture)
    own = any(part is not None for part in (parts.field, parts.base, parts.path))
    return problem.space.is_ordered and element.has_geodesics and wraps_once(element) and not own


def fit_mixture(problem: ChainProblem, device: torch.device, callback: Callback | None) -> Flow:
    """The mixture, as the base of a flow whose field is 0. Its guide is trained after it."""
    parts, run, tuning = problem.parts, problem.run, problem.parts.tuning
    flow = problem.adopt(_untrained(problem) if parts.init is None else copy_of(parts.init))
    network = cast(ChainMixture, flow.to(device).base).network
    data, held = _split(problem, network)
    pieces = data.rows
    elements = max(tuning.least_chain_batch, pieces.size // tuning.chain_batches)
    batch = parts.batch_size or math.ceil(min(tuning.chain_batch, elements) / pieces.mean_length)
    if run.steps is None:
        steps = max(tuning.least_final_steps, tuning.chain_epochs * len(pieces) / batch)
        most = tuning.most_chain_steps * (1 if run.max_seconds is None else tuning.extra_draws)
        run.steps = int(min(steps, most))
    rate = tuning.chain_rate * (1 if parts.init is None else tuning.init_learning_rate)

    def loop_for(objective: ChainLikelihood, run: Run) -> Loop:
        loop = Loop(flow, objective, run, objective.optimizer(rate), warm_hold_decay)
        loop.trained, loop.users_code = objective, problem.runs_users_code
        loop.score, loop.patience = (
            None if held is None else objective.scorer(held),
            tuning.final_patience,
        )
        return loop

    with exact_arithmetic(device, True):
        loop = loop_for(objective := ChainLikelihood(network, data, batch, tuning), run)
        loop.identity = "" if run.checkpoint is None else f"{problem.rows.identity()}{tuning}"
        loop.score = loop.score and _Dropout(objective, loop.score, run)
        loop.callback = callback
        run.reserve = min(_GUIDE_SHARE * (run.max_seconds or 0), _MOST_GUIDE_SECONDS)
        loop()
        history, network.dropout, run.reserve = flow.history, 0.0, 0.0
        if "interrupted" not in history and run.ranks.agree(run.seconds_left > 0):
            steps = _GUIDE_STEPS * max(history["step"], default=0)
            stage = run.stage(0, math.ceil(min(steps, tuning.most_guide_steps)), 0.95)
            stage.checkpoint, stage.saved, stage.title, stage.fewest_steps = None, None, "guide ", 0
            loop_for(GuideLikelihood(network, data, batch, tuning), stage)()
        flow.history = history | {"stalled": 0, "kept": "mixture"}
    if run.saved is not None:
        run.write_checkpoint(flow, run.saved)
    return flow


@dataclass
class _Dropout:
    """A validation score that also sets the dropout, by how far the training rows score better.

    Dropout blurs a law that the past nearly fixes, so none is used until the network overfits.
    """

    objective: ChainLikelihood
    score: Callable[[], float]
    run: Run

    def __post_init__(self) -> None:
        data, saved = self.objective.data, self.run.saved or {}
        self.own = self.objective.scorer(
            replace(data, rows=data.rows.thinned(_judged(self.run) / 2))
        )
        self.run.notes = {"gaps": list(saved.get("gaps", []))}
        self._set()

    def __call__(self) -> float:
        score = self.score()
        self.run.notes["gaps"].append(score - self.own())
        self._set()
        return score

    def _set(self) -> None:
        network, tuning, gaps = (
            self.objective.network,
            self.objective.tuning,
            self.run.notes["gaps"],
        )
        # Rows that are easier than others stay so, which the first validations show.
        excess = gaps[-1] - gaps[:_UNFITTED_VALIDATIONS][-1] if gaps else 0
        wanted = tuning.dropout_per_nat * excess / network.law.space.dim
        network.dropout = min(tuning.most_dropout, max(0, wanted))


def _judged(run: Run) -> float:
    """How many elements a validation may take."""
    return min(_MOST_JUDGED, _JUDGED_PER_SECOND * (run.max_seconds or math.inf))


def _split(problem: ChainProblem, network: ChainNetwork) -> tuple[Prepared, Prepared | None]:
    """Pieces of rows to train on, and to validate on."""
    rows, held, longest = problem.rows, problem.validation, problem.parts.tuning.piece_length
    if held is None:
        rows, held = rows.split(_FEWEST_ROWS)
    data = Prepared.of(network, rows)
    if held is None:
        length = min(longest, max(_SHORTEST_PIECE, rows.size // _FEWEST_PIECES))
        rows, held = data.rows.pieces(length).split(2)
        return replace(data, rows=rows), None if held is None else replace(data, rows=held)
    judged = Prepared.of(network, held.thinned(_judged(problem.run)))
    whole = judged.rows.pieces(_JUDGED_PIECES * longest)
    return replace(data, rows=data.rows.pieces(longest)), replace(judged, rows=whole)


def _untrained(problem: ChainProblem) -> Flow:
    rows, tuning, dim = problem.rows, problem.parts.tuning, problem.space.element.dim
    steps = choose_steps(problem.space, rows)
    counts = steps.stage(rows.points.ranks()).bincount(minlength=len(steps.roots)).double()
    shares = (1 + counts / (_ROWS_PER_DIM * dim)).pow(-2).clamp(LEAST_SHARE, 0.99)
    supported = min(
        _MOST_COMPONENTS, tuning.mixed_components / dim, rows.size / tuning.rows_per_component
    )
    sizes = tuning.chain_width, max(2, int(supported)), tuning.chain_head_width
    reader = conditioning_for(problem.all_rows, tuning.chain_width, problem.parts.encoder)
    network = ChainNetwork(steps, reader, shares, *sizes)
    field = ElementField(
        problem.manifold,
        None,
        1,
        0,
        False,
        length=problem.all_rows.common_length,
        needs_recipe=True,
    )
    return Flow(problem.manifold, field, ChainMixture(problem.manifold, problem.chart, network))
