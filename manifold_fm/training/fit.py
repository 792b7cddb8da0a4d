"""`fit` and `make_recipe`: the library's parts, assembled."""

import os
from typing import Any, Literal

import torch
from torch import nn

from .._modes import CPU, compiler_is_imported, exact_arithmetic
from .._random import stream
from ..couplings import Coupling
from ..distributions import Base
from ..fields.embeddings import Encoder
from ..fields.multiscale import Network
from ..flows.flow import Flow
from ..manifolds.base import Manifold
from ..manifolds.chain import AnyLength
from ..manifolds.charts import Chart
from ..paths.base import Path
from . import contest
from .chains.mixture import fit_mixture, has_mixture
from .chains.planning import plan_elements
from .chains.problem import ChainProblem
from .conditional.idle import lead_of_field, warn_if_idle
from .conditional.race import Race
from .loop import Callback
from .planning import plan
from .problem import IMPORT_SECONDS, Parts, Problem
from .recipe import Recipe, train_recipe, training_device
from .run import Run
from .setting import Setting
from .tuning import Tuning

# The share of the remaining time for the mixture, by what is kept.
_MIXTURE_SHARES = {"best": 0.6, "flow": 0.15, "mixture": 0.8}
# A network cannot catch up with the mixture in a smaller budget, or with less of it left.
_LEAST_NETWORK_SECONDS, _LEAST_TRAINING_SECONDS = 3.0, 1.5
# Nor can it catch up with a conditional mixture in less.
_LEAST_RIVAL_SECONDS = 15.0
_NO_MIXTURE = (
    "There is no mixture with your own field, base, path, coupling or source, on a cloud, or on a "
    "product with a mesh. Under features and on chains, normal coordinates must cover the space. "
    "Leave out keep='mixture'."
)


def fit(
    data: Any,
    manifold: Manifold,
    *,
    validation: Any = None,
    condition: Any = None,
    validation_condition: Any = None,
    weights: Any = None,
    steps: int | None = None,
    max_simulations: int | None = None,
    max_seconds: float | None = None,
    seed: int | None = None,
    device: torch.device | str | None = None,
    progress: bool = True,
    keep: Literal["best", "flow", "mixture"] = "best",
    init: Flow | None = None,
    chart: Chart | Literal["auto"] | None = "auto",
    field: nn.Module | None = None,
    network: Network | None = None,
    encoder: nn.Module | None = None,
    base: Base | None = None,
    path: Path | None = None,
    coupling: Coupling | None = None,
    source: Any = None,
    source_condition: Any = None,
    batch_size: int | None = None,
    tuning: Tuning | None = None,
    distributed: bool = True,
    callback: Callback | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_seconds: float = 30.0,
) -> Flow:
    """Learn the distribution of `data` on `manifold`.

    It fits a mixture of normal laws by maximum likelihood, trains a flow from noise, and returns
    whichever scores better. The mixture is returned as the base of a flow whose field is 0.
    Under features, and for each element of a chain, a network gives the mixture's parameters.

    Args:
        data: (n, *point_shape) rows; a `DataLoader` of points or (points, condition); or a
            simulator, simulate(n), that returns either. On a `Chain` or a `Cloud`, a list of rows
            of any lengths.
        validation: Rows that tune the smoothing and the stop, and are never trained on. Pass
            whole groups if neighbouring rows are nearly equal. By default `data` is split.
        condition, validation_condition: Labels, (n,), as integers or text; features, (n, ...); or
            a DataFrame or dict whose columns are any of those. A chain or a cloud may also have
            one for each element.
        weights: One weight of 0 or more per row. A row of weight k counts as k copies of it.
        steps: The number of training steps. By default it follows the data.
        max_simulations: The most rows that a simulator is asked for, set-up included.
        max_seconds: A bound on the whole call. It also allows more steps than the default.
        seed: Without `max_seconds`, a seed gives the same model each time on one CPU machine.
        device: Where to train and keep the flow. By default, where `data` is.
        keep: Which of the two models to return. With a `network`, `field`, `base`, `path`,
            `coupling` or `source`, there is only the flow.
        init: A flow to go on from, on the path that it learned. It is left as it is.
        network: Your own module inside the default field. The rest of the recipe stays.
        encoder: Your own module, (n, ...) ↦ (n, k), that reads the condition. It is trained in
            place. A table reaches it as a dict of tensors.
        field, base, path: Your own parts, in the manifold's stored coordinates.
        chart: Other coordinates for all the parts, or None for the stored ones.
        coupling: How noise is paired with data, such as `OptimalTransport(manifold)`.
        source, source_condition: Rows, and their labels, to start from in place of noise. Such a
            flow has `transport`, and neither `sample` nor `log_prob`.
        batch_size, tuning: The rows in a step, and the numbers that the recipe is planned by.
        distributed: Under `torchrun`, False trains in this process alone.
        callback: Called with a `Progress` after each step.
        checkpoint: A file that is written every `checkpoint_seconds`. The same call resumes it,
            and `Flow.load` opens it.
    """
    if keep not in _MIXTURE_SHARES:
        raise ValueError(f"keep must be 'best', 'flow' or 'mixture', not {keep!r}.")
    run = Run(steps, max_seconds, seed, progress, checkpoint, checkpoint_seconds, distributed)
    own = init, chart, field, network, encoder, base, path, coupling
    parts = Parts(*own, batch_size, tuning or Tuning(), max_simulations)
    given = (data, condition, weights), (validation, validation_condition)
    with exact_arithmetic(CPU, False), stream(run.root, 2):
        device = training_device(device, data)
        if isinstance(manifold, AnyLength):
            rows = ChainProblem(manifold, parts, run, *given, (source,))
            return _chain_model(rows, device, keep, callback).to(device).eval()
        problem = Problem(manifold, parts, run, *given, (source, source_condition))
        keep = "flow" if keep == "best" and network is not None else keep
        choose = _conditional_model if problem.tidy.rows.has_features else _model
        flow = choose(problem, device, keep, callback)
        if flow.history["kept"] == "mixture" and run.saved is not None:
            run.write_checkpoint(flow, run.saved)
        return flow.to(device).eval()


def make_recipe(
    data: Any,
    manifold: Manifold,
    *,
    validation: Any = None,
    condition: Any = None,
    validation_condition: Any = None,
    weights: Any = None,
    steps: int | None = None,
    max_simulations: int | None = None,
    seed: int | None = None,
    device: torch.device | str | None = None,
    init: Flow | None = None,
    chart: Chart | Literal["auto"] | None = "auto",
    field: nn.Module | None = None,
    network: Network | None = None,
    encoder: nn.Module | None = None,
    base: Base | None = None,
    path: Path | None = None,
    coupling: Coupling | None = None,
    source: Any = None,
    source_condition: Any = None,
    batch_size: int | None = None,
    tuning: Tuning | None = None,
    distributed: bool = True,
) -> Recipe:
    """The `Recipe` that `fit` trains, given the same arguments."""
    run = Run(steps, None, seed, distributed=distributed)
    own = init, chart, field, network, encoder, base, path, coupling
    parts = Parts(*own, batch_size, tuning or Tuning(), max_simulations)
    given = (data, condition, weights), (validation, validation_condition)
    with exact_arithmetic(CPU, False), stream(run.root, 2):
        if isinstance(manifold, AnyLength):
            rows = ChainProblem(manifold, parts, run, *given, (source,))
            return plan_elements(rows, training_device(device, data))
        problem = Problem(manifold, parts, run, *given, (source, source_condition))
        start = problem.start(_MIXTURE_SHARES["flow"])
        return plan(Setting(problem, start), training_device(device, data))


def _model(problem: Problem, device: torch.device, keep: str, callback: Callback | None) -> Flow:
    """The model to `keep`, with no time spent on a flow that cannot be the best."""
    run, parts = problem.run, problem.parts
    wanted = run.steps is not None or run.checkpoint or callback or parts.init
    optional = keep == "best" and not wanted
    hurried = optional and run.seconds_left < _LEAST_NETWORK_SECONDS
    alone = run.ranks.agree(keep == "mixture" or hurried)
    start = problem.start(_MIXTURE_SHARES["mixture" if alone else keep])
    if start is None and keep == "mixture":
        raise ValueError(_NO_MIXTURE)
    needed = _LEAST_TRAINING_SECONDS + (0 if compiler_is_imported() else IMPORT_SECONDS)
    late = run.seconds_left < needed and not (run.checkpoint or parts.init)
    if start is not None and (alone or keep == "best" and run.ranks.agree(late)):
        return problem.at_rest(start.law)
    setting = Setting(problem, start)
    if start is not None and keep == "best":
        if optional and not run.ranks.agree(contest.can_win(setting)):
            return problem.at_rest(start.law)
        run.reserve = contest.seconds_needed(run, problem.tidy)
        run.fewest_steps = 0  # The mixture is there to fall back on.
    flow = _trained(plan(setting, device), problem, callback)
    if start is None or keep == "flow" or run.ranks.agree(contest.flow_wins(flow, setting)):
        return flow
    mixture = problem.at_rest(start.law)
    mixture.history = flow.history | {"kept": "mixture"}
    return mixture


def _conditional_model(
    problem: Problem, device: torch.device, keep: str, callback: Callback | None
) -> Flow:
    """The same under features, where the mixture has a network too."""
    run, encoder = problem.run, problem.encoder
    race = Race.of(problem, device, callback) if problem.allows_mixture and keep != "flow" else None
    if race is None and keep == "mixture":
        raise ValueError(_NO_MIXTURE)
    if race is None:
        recipe = plan(Setting(problem, None), device)
        flow = _trained(recipe, problem, callback)
        warn_if_idle(flow, problem, lambda: lead_of_field(recipe, flow, problem))
        return flow
    goes_on = keep == "best" and problem.parts.init is not None and not problem.earlier_mixture
    run.reserve = (run.max_seconds or 0) / 2 * goes_on
    mixture, copies = race(), race.law.embedding
    rivalled = keep == "best" and race.has_rival and run.seconds_left > _LEAST_RIVAL_SECONDS
    if isinstance(copies, Encoder) and encoder is not None:
        encoder.to(device).load_state_dict(copies.encoder.state_dict())
    if run.ranks.agree(goes_on or rivalled):
        if problem.loader is not None:
            problem.loader.restart()
        setting = Setting(problem, None, follows_race=not goes_on)
        run.reserve, run.fewest_steps = contest.seconds_needed(run, problem.tidy), 0
        flow = _trained(plan(setting, device), problem, callback)
        if run.ranks.agree(contest.conditional_flow_wins(flow, race.law, setting)):
            return flow
        mixture.history |= dict.fromkeys(flow.history.keys() & {"interrupted"}, True)
    if isinstance(copies, Encoder) and encoder is not None:
        # The candidates trained copies, and the model is to hold the user's own module.
        encoder.load_state_dict(copies.encoder.state_dict())
        copies.encoder = encoder
    warn_if_idle(mixture, problem, race.lead_of_condition)
    return mixture


def _chain_model(
    problem: ChainProblem, device: torch.device, keep: str, callback: Callback | None
) -> Flow:
    """The same on a chain, where no flow has come near the mixture in the same time."""
    if keep != "flow" and has_mixture(problem):
        return fit_mixture(problem, device, callback)
    if keep == "mixture":
        raise ValueError(_NO_MIXTURE)
    return _trained(plan_elements(problem, device), problem, callback)


def _trained(recipe: Recipe, problem: Problem | ChainProblem, callback: Callback | None) -> Flow:
    problem.run.steps = recipe.steps
    return train_recipe(recipe, recipe.flow(), problem.run, callback, problem.runs_users_code)
