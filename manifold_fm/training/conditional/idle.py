"""Noticing a model that has learned nothing from its condition."""

import warnings
from collections.abc import Callable

import torch

from ..._modes import evaluating
from ..._random import stream
from ...flows.flow import Flow
from ..problem import Problem
from ..recipe import Recipe
from ..regression import Regression

_FEWEST_ROWS, _FEWEST_STEPS = 100, 100
_BATCHES, _BATCH_ROWS = 12, 128


def warn_if_idle(flow: Flow, problem: Problem, lead: Callable[[], tuple[float, float]]) -> None:
    """`lead` gives what held-out rows gain by their own conditions, and its standard error."""
    held, steps = problem.holdout.held, max(flow.history["step"], default=0)
    if held is None or len(held) < _FEWEST_ROWS or steps < _FEWEST_STEPS:
        return
    gain, error = lead()
    if not gain > error:
        warnings.warn(
            "The model makes no use of the condition: held-out rows score as well under each "
            "other's. Check that its rows are in the order of the data's. If they are, it may need "
            "more rows, more time or an `encoder`.",
            stacklevel=4,
        )


def lead_of_field(recipe: Recipe, flow: Flow, problem: Problem) -> tuple[float, float]:
    """That gain in a flow's validation loss."""
    assert recipe.validation is not None
    parts = recipe.validation, recipe.path, None, recipe.loss_weight, recipe._origin.sources
    objective, gains = Regression(flow, *parts), []
    device = flow.device if problem.runs_users_code else None
    with evaluating(flow), stream(problem.run.root, 6, users_code_on=device):
        for _ in range(_BATCHES):
            *rest, condition = objective.examples(_BATCH_ROWS)
            own, swapped = (objective.loss(*rest, c) for c in (condition, condition.roll(1, 0)))
            gains.append(float(swapped - own))
    deviation, mean = torch.std_mean(torch.tensor(gains))
    return float(mean), float(deviation) / _BATCHES**0.5
