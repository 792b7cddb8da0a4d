"""Distilling a flow on a chain or a cloud."""

import copy
import math
from dataclasses import replace
from itertools import pairwise
from typing import Any, cast

import torch
from torch import Tensor

from ..._modes import evaluating, exact_arithmetic
from ..._random import options
from ...distributions import Base, base_given
from ...fields.element_conditions import map_condition
from ...fields.element_field import ElementField
from ...fields.jumps import JUMPS, element_jump
from ...fields.names import ConditionNames
from ...flows.charted import ChartedField, dtype_taken
from ...flows.element_solve import Chunk, ElementSolve, takes_condition
from ...flows.flow import Flow
from ...flows.flow_map import FlowMap
from ...flows.model import copy_of, refuse_mismatch
from ...manifolds.chain import AnyLength
from ...manifolds.masks import filled
from ...schedules import Straight
from ...solvers.field import takes
from ..knots import LOOSE, SPANS, knot_times
from ..loop import Loop
from ..optimizer import default_optimizer, warm_hold_decay
from ..run import Run
from ..tuning import Tuning
from .planning import default_field
from .rows import Chains

_LEARNING_RATE = 4e-3
# Elements: in one solve of the teacher, for each training step, and at most in all.
_SOLVED, _PER_STEP, _MOST = 2**12, 64, 2**19
_TEACHING_SHARE = 0.35
# Of the field's speed. A smaller error counts by its square, and a larger one by its length.
_SMALL_ERROR = 0.02


def distill_elements(
    flow: Flow, data: Any, condition: Any, guidance: float, run: Run, device: torch.device
) -> FlowMap:
    """The flow map of a flow that is on `device`. That of a mixture is the mixture."""
    manifold, names = cast(AnyLength, flow.manifold), flow._names.copy()
    solve = ElementSolve(flow, guidance, LOOSE)
    names.grows = not names.columns
    if solve.is_closed_form:
        rows = Chains.of(manifold, "data", names, data, condition)
        base_given(flow.base, rows.draw(1).condition, guidance)  # It refuses what does not fit.
        twin = copy_of(flow)
        return _flow_map(flow, twin.field, twin.base, names, device).eval()
    refuse_mismatch(condition, *takes_condition(solve.field), guidance)
    rows = Chains.of(manifold, "data", names, data, condition)
    rows = replace(rows, equal_lengths=not takes(solve.field, "mask"))
    student = _student(solve, rows)
    field = student if solve.chart is None else ChartedField(solve.chart, student)
    model = _flow_map(flow, field, flow.base, names, device)
    with evaluating(flow):
        paths = _trajectories(solve, rows, run, device)
    objective = _Imitation(student, paths, math.ceil(Tuning.chain_batch / rows.mean_length))
    with exact_arithmetic(device, True):
        Loop(model, objective, run, default_optimizer(student, _LEARNING_RATE), warm_hold_decay)()
    return model.eval()


def _flow_map(
    flow: Flow, field: Any, base: Base, names: ConditionNames, device: torch.device
) -> FlowMap:
    model = FlowMap(flow.manifold, field, base)
    model.sample_like, model._names = torch.empty(0, dtype=flow.dtype), names.copy()
    return model.to(device)


def _student(solve: ElementSolve, rows: Chains) -> ElementField:
    """A field that moves nothing yet, with the teacher's hidden layers if it has such."""
    teacher, space = solve.field, cast(AnyLength, solve.space)
    if not isinstance(teacher, ElementField):
        return default_field(space, rows, Tuning())
    student = copy.deepcopy(teacher, {id(teacher.manifold): teacher.manifold}).requires_grad_()
    student.schedule, student.length = Straight(3.0), rows.common_length
    for weights in student.last.parameters():
        weights.zero_()
    return student


def _trajectories(
    solve: ElementSolve, rows: Chains, run: Run, device: torch.device
) -> list[tuple[Tensor, Chunk]]:
    """Batches of (knots, n, L, ...) points along the teacher's paths."""
    like = torch.empty(0, dtype=dtype_taken(solve.field, solve.flow.dtype), device=device)

    def follow(elements: int, times: list[float]) -> tuple[Tensor, Chunk]:
        batch = rows.choose(math.ceil(elements / rows.mean_length)).padded(like)
        chunk = Chunk(batch.mask, None, batch.condition)
        start = solve.law(chunk).sample(len(chunk.mask), mask=chunk.mask, **options(like))
        points = [filled(start, chunk.mask)]
        for t0, t1 in pairwise(times):
            points.append(solve.move(points[-1], chunk, t0, t1)[0])
        return torch.stack(points).float(), chunk

    def stretches(times: list[float]) -> Tensor:
        pilot = follow(_SOLVED // 8, times)[0]
        return solve.space.distance(pilot[:-1], pilot[1:]).mean(1)

    times, stop = knot_times(stretches), (1 - _TEACHING_SHARE) * run.seconds_left
    wanted = _MOST if run.steps is None else min(_MOST, _PER_STEP * run.steps)
    # Batches have one length each, so even a short run needs several.
    size = min(_SOLVED, max(1, wanted // 8))
    paths = [follow(size, times)]
    while len(paths) * size < wanted and (run.max_seconds is None or run.seconds_left > stop):
        paths.append(follow(size, times))
    return paths


class _Imitation:
    """The `Objective` of the map: to land where the teacher's `paths` do."""

    blocks = 1

    def __init__(self, field: ElementField, paths: list[tuple[Tensor, Chunk]], batch_size: int):
        self.field, self.paths, self.batch_size = field, paths, batch_size
        self.spans = torch.tensor(SPANS).to(paths[0][0].device)

    def examples(self, n: int) -> list[Tensor]:
        # The single step is the hardest and the most used, so it gets half of the rows.
        jump = torch.randint(1 - len(JUMPS), len(JUMPS), (n,), **options(self.spans)).clamp_min(0)
        return [jump, *torch.randint(2**31, (2, n), **options(self.spans))]

    def loss(self, *examples: Tensor) -> Tensor:
        (jump, batch, row), field = examples, self.field
        points, (mask, _, condition) = self.paths[int(batch[0]) % len(self.paths)]
        row, element = row % len(mask), field.manifold.element
        x, target = (points[self.spans[jump, side], row] for side in (0, 1))
        given = map_condition(lambda part: part[row], condition)
        landing = element_jump(field.manifold, field, x, jump, given, mask[row])
        squares = (element.features(landing) - element.features(target)).square().sum(-1)
        return (squares + (_SMALL_ERROR * field.speed) ** 2).sqrt()[mask[row]].mean()
