"""Whether a trained flow scores better than the mixture that `fit` started with."""

import math
from dataclasses import replace
from time import monotonic

import torch
from torch import Tensor

from .._random import generator
from ..distributions import Distribution
from ..flows.flow import Flow
from ..flows.solve import Solve
from .mixture.start import Rival
from .rows.rows import Rows
from .rows.tidying import Tidy
from .run import Run
from .setting import Setting

# A network that took fewer steps has learned nothing, and is not worth scoring.
_FEWEST_STEPS = 20
_FIRST_ROWS, _MOST_ROWS = 96, 1024
_PROBES, _TOLERANCE = 4, 1e-2
# In standard errors: the lead that a flow needs, and the one at which scoring stops early.
_WINNING_LEAD, _CLEAR_LEAD = 2.0, 4.0
_STAND_INS = 8
# A smaller gain in nats, of the smoothed rows over the mixture, is within a network's own error.
_LEAST_GAIN = 0.025


def seconds_needed(run: Run, tidy: Tidy) -> float:
    """The part of `max_seconds` to leave for the comparison. Meshes and labels make it slower."""
    slower = 1 + (not tidy.manifold.is_smooth) / 2 + (tidy.rows.labels is not None)
    return min(2.5, 0.5 + 0.05 * (run.max_seconds or 0)) * slower


def can_win(setting: Setting) -> bool:
    """Whether the rows that the flow would learn are a better model than the mixture."""
    return setting.init is not None or setting.gain >= _LEAST_GAIN


def flow_wins(flow: Flow, setting: Setting) -> bool:
    """Compare the two on rows that neither has seen.

    A tie goes to the simpler mixture, or to a flow that goes on from an `init`.
    """
    chart, rival, run = setting.chart, setting.rival, setting.problem.run
    rows = setting.problem.tidy.rows
    assert rival is not None
    fresh = setting.init is None
    if fresh and max(flow.history["step"], default=0) < _FEWEST_STEPS or not can_win(setting):
        return False
    if setting.grid and not setting.simulated or setting.unseen is None:
        # No row was held out. Fresh draws of the smoothed rows stand in, which favour a blurred
        # model, and so do the training rows, which favour a sharp one.
        kernels, condition, _ = setting.data.draw(_MOST_ROWS)
        draws = Rows(kernels.draw() if chart is None else chart.decode(kernels.draw()), condition)
        trials = [draws[flow.manifold.contains(draws.points)], rows.balanced().draw(_MOST_ROWS)]
        trials = [replace(trial, weights=None) for trial in trials]
    else:
        trials = [_with_all_classes(setting.unseen.thinned(_MOST_ROWS), rows, rival)]
    for place, trial in enumerate(trials):
        gain, error = flow_gain(flow, rival.law, trial, run.deadline(1 / (len(trials) - place)))
        if not gain > _WINNING_LEAD * (error if fresh else -error):
            return False
        if run.seconds_left < 0:
            break
    return True


def conditional_flow_wins(flow: Flow, mixture: Distribution, setting: Setting) -> bool:
    """The same against a conditional mixture."""
    fresh, held = setting.init is None, setting.unseen
    if held is None or fresh and max(flow.history["step"], default=0) < _FEWEST_STEPS:
        return not fresh
    deadline = setting.problem.run.deadline(1)
    gain, error = flow_gain(flow, mixture, held.thinned(_MOST_ROWS), deadline)
    return gain > _WINNING_LEAD * (error if fresh else -error)


def flow_gain(
    flow: Flow, mixture: Distribution, rows: Rows, deadline: float
) -> tuple[float, float]:
    """The flow's gain in mean log density on shuffled rows, in nats, and its standard error.

    Labelled rows count both with their label and without it, since guidance needs both laws.
    Rows are scored only until the sign is clear, or until the `deadline` is near.
    """
    dim = flow.manifold.dim
    accuracy, probes = (
        {"rtol": _TOLERANCE, "atol": _TOLERANCE},
        _PROBES if dim > 2 * _PROBES else None,
    )
    source = generator()

    def gain_of(part: Rows, guidance: float) -> Tensor:
        solve = Solve(flow, guidance, accuracy, True, probes, source)
        given = flow._solver_condition(part.condition, (len(part),), guidance, coded=True)
        scores = solve.carry_rows(part.points, given, 1.0, 0.0, False)
        gains = scores - mixture.given(part.condition, guidance).log_prob(part.points)
        return gains.nan_to_num(-1e9, 1e9, -1e9)

    guidances = [1.0] if rows.labels is None else [1.0, 0.0]
    size = max(16, min(_FIRST_ROWS, 2**15 // dim))
    gains, mean, error = rows.mass[:0], 0.0, math.inf
    while (done := len(gains)) < len(rows):
        part, started = rows[done : done + max(size, done)], monotonic()
        gains = torch.cat([gains, torch.stack([gain_of(part, w) for w in guidances]).mean(0)])
        mean, error = map(float, rows[: len(gains)].mean_and_error(gains))
        # The next part is as large as all before it.
        next_end = monotonic() + 2.2 * (monotonic() - started)
        if abs(mean) > _CLEAR_LEAD * error or next_end > deadline:
            break
    return mean, error


def _with_all_classes(held: Rows, rows: Rows, rival: Rival) -> Rows:
    """`held`, with the classes weighted as in training. The mixture stands in for absent ones."""
    if rows.labels is None:
        return held
    shares, held = rows.batch_shares, Rows(held.points, held.condition, held.mass)
    absent = rows.classes_of(held).bincount(minlength=len(shares)) == 0
    if absent.any():
        extra = replace(rival, chart=None).draws(rows, _STAND_INS * absent)
        held = Rows.join([held, replace(extra, weights=extra.mass)])
    classes = rows.classes_of(held)
    weights = held.mass * (shares / classes.bincount(held.mass))[classes]
    return replace(held, weights=weights).shuffled()
