"""Training a chain's mixture."""

import math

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
from .likelihood import ChainLikelihood, Prepared
from .problem import ChainProblem
from .steps import choose_steps

# With fewer different rows, pieces of them are held out, and not whole ones.
_FEWEST_ROWS, _FEWEST_PIECES, _SHORTEST_PIECE = 20, 40, 4
_MOST_HELD_ELEMENTS = 30_000
_MOST_COMPONENTS = 16
# The background has half of the mass where there are about twice so many rows for each dimension.
_ROWS_PER_DIM = 5.0


def has_mixture(problem: ChainProblem) -> bool:
    """Whether the rows are in order, normal coordinates cover an element, and no part is the user's."""
    parts, element = problem.parts, problem.space.element
    if parts.init is not None:
        return isinstance(parts.init.base, ChainMixture)
    own = any(part is not None for part in (parts.field, parts.base, parts.path))
    return problem.space.is_ordered and element.has_geodesics and wraps_once(element) and not own


def fit_mixture(problem: ChainProblem, device: torch.device, callback: Callback | None) -> Flow:
    """The mixture, as the base of a flow whose field is 0."""
    parts, run, tuning = problem.parts, problem.run, problem.parts.tuning
    flow = problem.adopt(_untrained(problem) if parts.init is None else copy_of(parts.init)).to(
        device
    )
    assert isinstance(flow.base, ChainMixture)
    network, rows, held = flow.base.network, problem.rows, problem.validation
    if held is None:
        rows, held = rows.split(_FEWEST_ROWS)
    data = judged = Prepared(network, rows)
    longest = tuning.piece_length
    if held is None:
        pieces = data.rows.pieces(min(longest, max(_SHORTEST_PIECE, rows.size // _FEWEST_PIECES)))
        pieces, held = pieces.split(2)
    else:
        judged = Prepared(network, held.thinned(_MOST_HELD_ELEMENTS))
        pieces, held = data.rows.pieces(longest), judged.rows.pieces(4 * longest)

    elements = min(
        tuning.chain_batch, max(tuning.least_chain_batch, pieces.size // tuning.chain_batches)
    )
    batch = parts.batch_size or math.ceil(elements / pieces.mean_length)
    if run.steps is None:
        steps = max(tuning.least_final_steps, tuning.chain_epochs * len(pieces) / batch)
        most = tuning.most_chain_steps * (1 if run.max_seconds is None else tuning.extra_draws)
        run.steps = int(min(steps, most))
    network.dropout = tuning.chain_dropout / (1 + pieces.size / tuning.dropout_elements)
    objective = ChainLikelihood(network, data, pieces, batch, tuning)
    with exact_arithmetic(device, True):
        optimizer = objective.optimizer()
        for group in optimizer.param_groups if parts.init else ():
            group["lr"] *= tuning.init_learning_rate
        loop = Loop(flow, objective, run, optimizer, warm_hold_decay, trained=objective)
        loop.score = None if held is None else objective.scorer(judged, held)
        loop.patience, loop.callback = tuning.final_patience, callback
        loop.users_code = problem.runs_users_code
        loop.identity = "" if run.checkpoint is None else f"{rows.identity()}{tuning}"
        loop()
    network.dropout = 0.0
    flow.history |= {"stalled": 0, "kept": "mixture"}
    return flow


def _untrained(problem: ChainProblem) -> Flow:
    rows, tuning, dim = problem.rows, problem.parts.tuning, problem.space.element.dim
    steps = choose_steps(problem.space, rows)
    counts = steps.stage(rows.points.ranks()).bincount(minlength=len(steps.roots)).double()
    shares = (1 + counts / (_ROWS_PER_DIM * dim)).pow(-2).clamp(LEAST_SHARE, 0.99)
    supported = min(
        _MOST_COMPONENTS, tuning.mixed_components / dim, rows.size / tuning.rows_per_component
    )
    sizes = tuning.chain_width, max(2, int(supported)), tuning.chain_head_width
    network = ChainNetwork(steps, problem.conditioning(tuning.chain_width), shares, *sizes)
    field = ElementField(
        problem.manifold, None, 1, 0, False, length=problem.length, needs_recipe=True
    )
    flow = Flow(problem.manifold, field, ChainMixture(problem.manifold, problem.chart, network))
    return flow
