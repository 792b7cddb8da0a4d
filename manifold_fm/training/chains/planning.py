"""The recipe of a flow on a chain or a cloud."""

import math
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ..._random import options
from ...distributions import Standard, WrappedNormal
from ...fields.element_field import ElementField
from ...flows.model import copy_of
from ...manifolds.wrapping import wraps_once
from ...mixtures.chain import ChainMixture
from ...paths.blur import BlurPath
from ...paths.premetric import default_path
from ...schedules import Straight, TwoStage
from ...solvers.field import takes
from ..optimizer import default_optimizer, warm_hold_decay
from ..recipe import Origin, Recipe, ScaleWeight
from ..rows.coordinates import centre_and_spread, covering_law
from ..rows.rows import Rows
from ..trainer import learned
from .problem import ChainProblem
from .steps import choose_steps

_FEWEST_ROWS = 10
_MEASURED_ELEMENTS = 2000


def plan_elements(problem: ChainProblem, device: torch.device) -> Recipe:
    """The recipe, with its field on `device`."""
    parts, space, tuning = problem.parts, problem.space, problem.parts.tuning
    init = None if parts.init is None or isinstance(parts.init.base, ChainMixture) else parts.init
    field, base = (parts.field, parts.base) if init is None else copy_of(init)._unwrapped()[2:]
    rows, held = problem.rows, problem.validation
    if held is None:
        rows, held = rows.split(_FEWEST_ROWS)
    some = rows.thinned(_MEASURED_ELEMENTS).points
    points = some.flat()[:_MEASURED_ELEMENTS]
    noise = covering_law(
        space.element, Rows(points), problem.chart is not None and parts.chart == "auto"
    )
    base = base or (
        WrappedNormal(space, noise.loc, noise.scale)
        if isinstance(noise, WrappedNormal)
        else Standard(space)
    )
    offsets = space.element.offset(points, noise.sample(len(points), **options(points)))
    scale, speed = (
        math.sqrt(float(squares.sum()) / len(points) / space.element.dim)
        for squares in (space.element.metric(points, offsets, offsets), offsets.square())
    )

    path = parts.path or learned(None if init is None else init.path, "path")
    if path is not None and repr(path.manifold) != repr(space):
        raise ValueError(f"path must be one on {space!r}, and not on {path.manifold!r}.")
    if field is None:
        last = _last_log_snr(problem, points, scale)
        schedule = TwoStage(tuning.first_stage, last) if path is None else Straight(last)
        path = path or BlurPath(space, schedule, scale)
        sizes = (
            tuning.element_width,
            tuning.element_layers,
            int(rows.lengths.max()) <= tuning.most_paired,
        )
        field = ElementField(
            space, problem.conditioning(sizes[0]), *sizes, schedule, speed, problem.length, True
        )
    is_ours, weight = isinstance(field, ElementField), None
    if isinstance(field, ElementField) and field.needs_recipe:
        weight = ScaleWeight(field.schedule, scale, space.element.dim, tuning.weight_floor)

    batch = parts.batch_size or math.ceil(tuning.chain_batch / rows.mean_length)
    steps = min(
        tuning.most_element_steps,
        max(tuning.least_steps, tuning.element_epochs * len(rows) / batch),
    )
    steps *= 1 if problem.run.max_seconds is None else tuning.extra_draws
    rate = tuning.learning_rate if is_ours else tuning.own_learning_rate
    rate *= 1 if init is None else tuning.init_learning_rate
    rows = replace(rows, equal_lengths=not takes(field, "mask"))
    held = held and replace(held, equal_lengths=rows.equal_lengths)
    return Recipe(
        chart=problem.chart,
        base=base,
        data=rows,
        validation=held,
        path=path or default_path(space),
        field=field.to(device),
        loss_weight=weight,
        coupling=None,
        steps=int(steps) if problem.run.steps is None else problem.run.steps,
        batch_size=batch,
        patience=tuning.final_patience,
        optimizer=partial(
            default_optimizer, learning_rate=rate, weight_decay=tuning.weight_decay * is_ours
        ),
        lr_schedule=warm_hold_decay,
        _origin=Origin(problem.chart, rows, None, problem.run.root, problem.adopt),
    )


def _last_log_snr(problem: ChainProblem, points: Tensor, scale: float) -> float:
    """The noise ends well below the finest axis of an element's spread, or of a chain's steps."""
    element, tuning, finest = problem.space.element, problem.parts.tuning, scale
    if problem.space.is_ordered and element.has_geodesics and wraps_once(element):
        finest = float(
            torch.linalg.svdvals(choose_steps(problem.space, problem.rows).roots[-1])[-1]
        )
    elif element.has_geodesics:
        finest = float(centre_and_spread(element, Rows(points))[1].min())
    wanted = math.log(scale / (tuning.element_last_noise * finest or scale))
    return min(tuning.most_log_snr, max(tuning.first_stage + tuning.least_second_stage, wanted))
