"""Distilling a flow into a flow map."""

import copy
import math
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from .._modes import exact_arithmetic
from .._random import options, stream
from ..distributions import Distribution, base_given
from ..fields.element_field import ElementField
from ..fields.embeddings import Embedding, Labels
from ..fields.jumps import JUMPS, Jumps
from ..fields.multiscale import MultiScaleField
from ..fields.network import ResidualNetwork
from ..flows.charted import ChartedBase
from ..flows.flow import Flow
from ..flows.flow_map import FlowMap
from ..flows.model import copy_of
from ..manifolds.chain import AnyLength
from ..manifolds.charts import Chart, storable_mean
from ..manifolds.shapes import flatten
from ..mixtures.classes import Guided
from .chains.distill import distill_elements
from .embedding import embedding_for
from .knots import LOOSE, SPANS, knot_times
from .loop import Loop
from .optimizer import default_optimizer, warm_hold_decay
from .recipe import training_device
from .rows.coordinates import encoded
from .rows.rows import Rows
from .rows.tidying import on_cpu
from .run import Run
from .setting import learns_kernels
from .tuning import Tuning

_BATCH, _DEFAULT_STEPS, _LEARNING_RATE = 2048, 5000, 4e-3
_PATHS_PER_STEP = 32
# The MMD takes this many rows of a batch. Until regression has found the clusters, in about so
# many steps, its gradient only gets in the way.
_COMPARED, _REGRESSION_STEPS = 768, 750
# The weights of the two terms beside the regression. More of either blurs the landing points.
_DESTINATION_WEIGHT, _MMD_WEIGHT = 0.3, 0.3


def distill(
    flow: Flow,
    data: Any,
    *,
    condition: Any = None,
    guidance: float = 1.0,
    steps: int | None = None,
    max_seconds: float | None = None,
    seed: int | None = None,
    device: torch.device | str | None = None,
    progress: bool = True,
    distributed: bool = True,
) -> FlowMap:
    """Learn to sample `flow` in 1 to 4 network calls, by regression on its own trajectories.

    `data`, of shape (n, *point_shape), and its `condition` are the rows that the flow was fitted
    to. They set the scale and the mix of conditions and lengths, and are not trained on. The map
    reproduces the flow at the given `guidance`. The other arguments mean what they do in `fit`,
    and the default is 5,000 steps.
    """
    steps = _DEFAULT_STEPS if steps is None and max_seconds is None else steps
    run = Run(steps, max_seconds, seed, progress, distributed=distributed)
    worker = training_device(device or flow.device, data)
    if not flow.manifold.has_geodesics:
        raise ValueError(f"distill needs closed-form geodesics, which {flow.manifold!r} lacks.")
    field = flow._unwrapped()[2]
    ours = isinstance(field, MultiScaleField | ElementField) and isinstance(flow.base, Distribution)
    with (
        exact_arithmetic(worker, False),
        stream(run.root, 2, users_code_on=None if ours else worker),
    ):
        moved = flow if flow.device in (None, worker) else copy_of(flow).to(worker)
        if isinstance(flow.manifold, AnyLength):
            return distill_elements(moved, data, condition, guidance, run, worker)
        rows = Rows.of(flow.manifold, "data", flow._names, data, condition)
        chart, space, field, base = moved._unwrapped()
        teacher, rows = Flow(space, field, base), encoded(chart, on_cpu(flow.manifold, rows))
        teacher.condition_shape = flow.condition_shape
        given = teacher._solver_condition(rows.condition, (len(rows),), guidance, coded=True)
        rows.condition = None if given is None else given[:].cpu()
        at_rest = isinstance(field, MultiScaleField) and field.is_zero
        budget = replace(run, steps=1) if at_rest else run
        placed = rows.map(lambda part: part.to(worker))
        paths, conditions = _trajectories(teacher, placed, 1.0 if at_rest else guidance, budget)

        jumps = _jumps(teacher, rows, paths[0, :1024].cpu().double(), chart)
        if guidance != 1 and isinstance(base, Distribution):
            base = Guided(base, guidance)
        model = FlowMap(flow.manifold, jumps, base if chart is None else ChartedBase(chart, base))
        model.condition_shape = flow.condition_shape
        model.sample_like = torch.empty(0, dtype=flow.dtype)
        model.to(worker)._names = flow._names.copy()
        if at_rest:
            jumps.stand_still()
            return model.eval()
        batch = _BATCH * (Tuning.gpu_batch_factor if worker.type == "cuda" else 1)
        with exact_arithmetic(worker, True):
            optimizer = default_optimizer(jumps, _LEARNING_RATE)
            objective = _Imitation(model, teacher, paths, conditions, batch)
            Loop(model, objective, run, optimizer, warm_hold_decay)()
        return model.eval()


class _Imitation:
    """The `Objective` of a flow map: to land where the teacher's `paths` do."""

    blocks = 1

    def __init__(
        self, model: FlowMap, teacher: Flow, paths: Tensor, conditions: list[Tensor], batch: int
    ):
        self.as_given = teacher._as_given
        self.model, self.paths, self.conditions, self.batch_size = model, paths, conditions, batch
        self.spans = torch.tensor(SPANS).to(paths.device)
        self.mmd = FineMMD(model.field.space.features(paths[-1, :2048]))

    def examples(self, n: int) -> list[Tensor]:
        paths, steps = self.paths, max(self.model.history["step"][-1:], default=0)
        jump = torch.randint(1, len(JUMPS), (n,), **options(self.spans))
        # The single step is the hardest and the most used, so it gets half of each batch.
        jump.view(-1, self.batch_size)[:, : self.batch_size // 2] = 0
        index = torch.randint(paths.shape[1], (n,), **options(self.spans))
        ends = [paths[self.spans[jump, side], index] for side in (0, 1)]
        weight = paths.new_full((n,), _MMD_WEIGHT * min(1, max(0, steps / _REGRESSION_STEPS - 1)))
        return [*ends, paths[-1, index], weight, jump, *(part[index] for part in self.conditions)]

    def loss(self, *examples: Tensor) -> Tensor:
        (x, target, end, weight, jump, *condition), jumps = examples, self.model.field
        points = *jumps.land(x, jumps.aim(x, jump, *map(self.as_given, condition))), target, end
        landing, destination, target, end = map(jumps.space.features, points)
        length = jumps.network.length

        def gap(x: Tensor, y: Tensor) -> Tensor:
            # Nearly the distance itself: a square would land between two clusters at their border.
            return ((x - y).square().sum(-1) + (0.02 * length) ** 2).sqrt().mean()

        # Left free, the destination wanders round a compact space and training falls apart.
        errors = gap(landing, target) + _DESTINATION_WEIGHT * gap(destination, end)
        return errors + length * weight[0] * self.mmd(landing[:_COMPARED], target[:_COMPARED])


class FineMMD:
    """MMD² between two paired batches of features, up to a constant, at a fine scale of the data.

    Regression alone draws uncertain points to the middle of a cluster, and so makes it too sharp.
    Gretton et al., "A Kernel Two-Sample Test" (2012).
    """

    def __init__(self, features: Tensor):
        self.centre = features.mean(0)
        self.bandwidth = float(torch.pdist(features.cpu()).quantile(0.004)) / 2 + 1e-6
        self.typical = float(self._mean_kernel(features, features)) + 1e-6

    def _mean_kernel(self, x: Tensor, y: Tensor) -> Tensor:
        x, y = ((part - self.centre) / self.bandwidth for part in (x, y))
        halves = [part.square().sum(1) / 2 for part in (x, y)]
        logs = torch.addmm(-halves[0][:, None] - halves[1], x, y.T)
        kernel = logs.clamp(-20, 0).exp()
        return (kernel.sum() - kernel.diagonal().sum()) / (len(x) * (len(x) - 1))

    def __call__(self, x: Tensor, y: Tensor) -> Tensor:
        return (self._mean_kernel(x, x) - 2 * self._mean_kernel(x, y)) / self.typical


def _trajectories(
    teacher: Flow, rows: Rows, guidance: float, run: Run
) -> tuple[Tensor, list[Tensor]]:
    """(knots, n, *point_shape) points along the teacher's paths, and their conditions if any."""
    space, device = teacher.manifold, rows.points.device

    def follow(n: int, times: list[float]) -> tuple[Tensor, Tensor | None]:
        condition = rows.draw(n).condition
        given = teacher._as_given(condition)
        points = [base_given(teacher.base, given, guidance).sample(n, **options(rows.points))]
        solve = {"condition": given, "guidance": guidance, **LOOSE}
        for t0, t1 in pairwise(times):
            points.append(teacher.transport(points[-1], t0, t1, **solve))
        return torch.stack(points).float(), condition

    def stretches(times: list[float]) -> Tensor:
        pilot = follow(128, times)[0]
        return space.distance(pilot[:-1], pilot[1:]).mean(1)

    times = knot_times(stretches)

    size = math.prod(space.point_shape)
    wanted = _PATHS_PER_STEP * (run.steps or 4 * _DEFAULT_STEPS)
    wanted *= 4 if device.type == "cuda" else 1
    wanted, stop = min(max(wanted, 2048), 2**25 // size), 0.65 * run.seconds_left
    pieces = [follow(min(wanted, 2048), times)]
    while (count := sum(piece[0].shape[1] for piece in pieces)) < wanted and (
        run.max_seconds is None or run.seconds_left > stop
    ):
        pieces.append(follow(min(wanted - count, count, 2**16), times))
    paths, conditions = zip(*pieces, strict=True)
    return torch.cat(paths, 1), [] if conditions[0] is None else [torch.cat(conditions)]


def _jumps(teacher: Flow, rows: Rows, starts: Tensor, chart: Chart | None) -> Jumps:
    space, reader = teacher.manifold, teacher._reader
    features = space.features(starts)
    length = math.sqrt(2 * float(features.var(0).sum()) / space.dim)
    sizes: dict[str, Any] = {"layers": 6, "waves": 32 * (space.dim <= 3), "sharpest": 4.0}
    sizes["width"] = 128 if space.dim <= 16 else 256
    if learns_kernels(space, rows):
        sizes = {"width": 128, "layers": 2, "grid": (18, 3)}
    if isinstance(reader, Embedding):
        sizes["width"] = reader.width
    outputs = 1 + 2 * math.prod(space.point_shape)
    network = ResidualNetwork(features.mean(0), length, outputs, **sizes)
    conditioning: Labels | Embedding | None = None
    if isinstance(reader, Embedding):  # The map reads the teacher's summaries, and so keeps them.
        conditioning = copy.deepcopy(reader).requires_grad_(False)
        conditioning.outer.requires_grad_(True)
    elif reader is None:
        conditioning = embedding_for(rows, (), None, network.width)
    size = float(flatten(space, starts).var(0).mean().sqrt())
    return Jumps(space, network, storable_mean(space, rows.points), size, conditioning, chart)
