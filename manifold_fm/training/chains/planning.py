"""The recipe of a flow on a chain or a cloud."""

import math
from dataclasses import replace
from functools import partial

import torch
from torch import nn

from ..._random import options, permutation
from ...distributions import Standard, WrappedNormal
from ...fields.element_field import ElementField
from ...flows.model import copy_of
from ...manifolds.base import Manifold
from ...manifolds.chain import AnyLength
from ...manifolds.warps import usual_range
from ...manifolds.wrapping import wraps_once
from ...mixtures.chain import ChainMixture
from ...paths.blur import BlurPath
from ...paths.premetric import default_path
from ...schedules import Straight, TwoStage
from ...solvers.field import takes
from ..optimizer import default_optimizer, warm_hold_decay
from ..recipe import Origin, Recipe, ScaleWeight
from ..rows.coordinates import covering_law
from ..rows.rows import Rows
from ..trainer import learned
from ..tuning import Tuning
from .problem import ChainProblem, conditioning_for
from .rows import Chains
from .steps import choose_steps

_FEWEST_ROWS = 10
_MEASURED_ELEMENTS, _GAUGED = 2000, 256
# More far rows than this are a part of the data.
_STRAY_SHARE = 0.01


def plan_elements(problem: ChainProblem, device: torch.device) -> Recipe:
    """The recipe, with its field on `device`."""
    parts, space, tuning, run = problem.parts, problem.space, problem.parts.tuning, problem.run
    init = None if parts.init is None or isinstance(parts.init.base, ChainMixture) else parts.init
    field, base = (parts.field, parts.base) if init is None else copy_of(init)._unwrapped()[2:]
    path = parts.path or learned(None if init is None else init.path, "path")
    if path is not None and repr(path.manifold) != repr(space):
        raise ValueError(f"path must be one on {space!r}, and not on {path.manifold!r}.")
    rows, held = _without_strays(space.element, problem.rows), problem.validation
    if held is None:
        rows, held = rows.split(_FEWEST_ROWS)

    some = rows.thinned(_MEASURED_ELEMENTS)
    points, whitened = some.points.flat()[:_MEASURED_ELEMENTS], problem.chart is not None
    noise = covering_law(space.element, Rows(points), whitened and parts.chart == "auto")
    if base is None and isinstance(noise, WrappedNormal):
        base = WrappedNormal(space, noise.loc, noise.scale)
    offsets = space.element.offset(points, noise.sample(len(points), **options(points)))
    scale, speed = (
        math.sqrt(float(squares.sum()) / len(points) / space.element.dim)
        for squares in (space.element.metric(points, offsets, offsets), offsets.square())
    )
    if field is None:
        last = math.log(scale / (tuning.element_last_noise * _finest(space, rows, some) or scale))
        last = min(tuning.most_log_snr, max(tuning.first_stage + tuning.least_second_stage, last))
        schedule = TwoStage(tuning.first_stage, last) if path is None else Straight(last)
        path = path or BlurPath(space, schedule, scale)
        field = default_field(space, problem.all_rows, tuning, parts.encoder)
        field.schedule, field.speed, field.needs_recipe = schedule, speed, True
    is_ours, weight = isinstance(field, ElementField), None
    if isinstance(field, ElementField) and field.needs_recipe:
        weight = ScaleWeight(field.schedule, scale, space.element.dim, tuning.weight_floor)

    batch = parts.batch_size or math.ceil(tuning.chain_batch / rows.mean_length)
    steps = max(tuning.least_steps, tuning.element_epochs * len(rows) / batch)
    steps = min(steps, tuning.most_element_steps) * (tuning.extra_draws if run.max_seconds else 1)
    rate = tuning.learning_rate if is_ours else tuning.own_learning_rate
    rate *= 1 if init is None else tuning.init_learning_rate
    decay = tuning.weight_decay * is_ours
    rows = replace(rows, equal_lengths=not takes(field, "mask"))
    return Recipe(
        chart=problem.chart,
        base=base or Standard(space),
        data=rows,
        validation=held and replace(held, equal_lengths=rows.equal_lengths),
        path=path or default_path(space),
        field=field.to(device),
        loss_weight=weight,
        coupling=None,
        steps=int(steps) if run.steps is None else run.steps,
        batch_size=batch,
        patience=tuning.final_patience,
        optimizer=partial(default_optimizer, learning_rate=rate, weight_decay=decay),
        lr_schedule=warm_hold_decay,
        _origin=Origin(problem.chart, rows, None, run.root, problem.adopt),
    )


def default_field(
    space: AnyLength, rows: Chains, tuning: Tuning, encoder: nn.Module | None = None
) -> ElementField:
    """The untrained field that suits these rows' lengths and conditions."""
    reader = conditioning_for(rows, tuning.element_width, encoder)
    sizes = tuning.element_width, tuning.element_layers
    pairs = int(rows.lengths.max()) <= tuning.most_paired
    return ElementField(space, reader, *sizes, pairs, length=rows.common_length)


def _without_strays(element: Manifold, rows: Chains) -> Chains:
    """Leave out the few rows with an element far beyond all others, which would swamp a step."""
    if element.log_volume is not None:
        return rows
    features = element.features(rows.points.flat())
    low, high = usual_range(features[permutation(len(features))[:_MEASURED_ELEMENTS]])
    far = torch.repeat_interleave(rows.lengths)[((features < low) | (features > high)).any(1)]
    kept = (far.bincount(minlength=len(rows)) == 0).nonzero()[:, 0]
    return rows[kept] if len(kept) >= (1 - _STRAY_SHARE) * len(rows) else rows


def _finest(space: AnyLength, rows: Chains, some: Chains) -> float:
    """The least spread of a chain's steps, or else the usual gap to the nearest element."""
    element = space.element
    if space.is_ordered and element.has_geodesics and wraps_once(element):
        return float(torch.linalg.svdvals(choose_steps(space, rows).roots[-1])[-1])
    points = element.features(some.points.flat())
    gaps = [torch.cdist(row[:_GAUGED], row) for row in points.split(some.lengths.tolist())]
    nearest = torch.cat([gap.kthvalue(min(2, gap.shape[1])).values for gap in gaps])
    spread = float(points.var(0, correction=0).sum().div(element.dim).sqrt())
    return min(spread, float(nearest.median()) or spread)
