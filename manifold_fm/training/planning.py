"""From a setting to a recipe: the budget, path, field, base and optimiser."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..couplings import OptimalTransport
from ..distributions import Base, SourceData, Standard
from ..fields.embeddings import Labels
from ..fields.multiscale import MultiScaleField
from ..fields.network import ResidualNetwork
from ..manifolds.mesh.mesh import elements_of
from ..mixtures.normal import NormalMixture, Normals
from ..paths.base import Path
from ..paths.blur import BlurPath
from ..paths.premetric import default_path
from ..schedules import NoiseSchedule, Sharpening, Straight, TwoStage
from .embedding import embedding_for
from .mixture.vertices import blurred_on_vertices
from .optimizer import default_optimizer, warm_hold_decay
from .recipe import Origin, Recipe, ScaleWeight
from .regression import Data
from .rows.coordinates import encoded
from .rows.loaders import Stream
from .rows.rows import Rows
from .rows.simulator import Simulator
from .setting import Setting
from .smoothing.data import SmoothedLoader, ValidationRows
from .trainer import learned

# Each row without a label costs this many numbers at most, for the exact field to all classes.
_MOST_MIXED_NUMBERS = 2**13
_VERTEX_DRAWS = 100_000
# (Deviation, weight) of a base's tails, which add 0.01% to its variance.
_TAILS = ((3.0, 1e-5), (10.0, 1e-7), (30.0, 1e-9), (100.0, 1e-11))


class Budget(NamedTuple):
    """The steps and batch of a recipe, and about how many rows its time allows to be drawn."""

    steps: int
    batch_size: int
    draws: float


def plan(setting: Setting, device: torch.device) -> Recipe:
    """The recipe for a setting, with its field on `device`."""
    problem, space, rows, init = setting.problem, setting.space, setting.rows, setting.init
    budget, field, coupling = _budget(setting, device), setting.field, problem.parts.coupling
    path = problem.parts.path or learned(None if init is None else init.path, "path")
    if field is None:
        field = _default_field(setting, _network(setting, budget, device))
        if path is None and not problem.straight:
            path = BlurPath(space, field.schedule, setting.scale)
        path = path or default_path(space, field.schedule)
    path = path or default_path(space)
    if isinstance(path, BlurPath):
        setting.data.floor = path.last_noise
        if path.schedule.switch_time and not space.is_smooth:
            # Independent pairs crowd into a premetric's valleys, and leave streaks.
            coupling = coupling or OptimalTransport(problem.tidy.manifold)
    weight = None
    if isinstance(field, MultiScaleField) and field.needs_recipe:
        weight = ScaleWeight(field.schedule, setting.scale, space.dim, setting.tuning.weight_floor)
        if isinstance(field.conditioning, Labels) and rows.label_values is not None:
            present = torch.searchsorted(field.conditioning.values, rows.label_values)
            field.dropout_weights = rows.mass.new_ones(len(field.conditioning.values))
            field.dropout_weights[present] = rows.class_shares / rows.batch_shares
    data, validation = _data(setting)
    return Recipe(
        chart=setting.chart,
        base=_base(setting, path, budget),
        data=data,
        validation=validation,
        path=path,
        field=field.to(device),
        loss_weight=weight,
        coupling=coupling,
        steps=budget.steps,
        batch_size=budget.batch_size,
        patience=None if setting.grid else setting.tuning.patience,
        optimizer=_optimizer(setting, field),
        lr_schedule=warm_hold_decay,
        _origin=Origin(setting.chart, rows, setting.sources, problem.run.root, problem.adopt),
    )


def _budget(setting: Setting, device: torch.device) -> Budget:
    """More for many patches to learn, and for many noise levels."""
    space, tuning, run = setting.space, setting.tuning, setting.problem.run
    if setting.grid:
        wanted = tuning.grid_draws * setting.patches**tuning.patch_power * setting.last_log_snr
        cost = tuning.fourth_feature_cost if len(setting.centre) > 3 else 1.0
        most, batch = tuning.most_grid_draws / cost, tuning.grid_batch
    else:
        second_stage = max(tuning.least_mlp_stage, setting.last_log_snr - tuning.first_stage)
        wanted = tuning.mlp_draws * math.sqrt(setting.patches) * second_stage**2
        most, batch = tuning.most_mlp_draws, tuning.mlp_batch
    if not space.is_smooth:
        most, batch = most / tuning.crease_cost, tuning.crease_batch
    if setting.problem.encoder is not None:
        most, batch = most / tuning.encoder_cost, min(batch, tuning.encoder_batch)
    if setting.follows_race:
        most *= tuning.rival_draws
    network_cost = tuning.wide_cost if space.dim > tuning.wide_dim else 1
    most /= network_cost + tuning.cost_per_number * math.prod(space.point_shape)
    wanted = max(tuning.least_draws, wanted)
    wanted = min(wanted, most) if run.max_seconds is None else wanted * tuning.extra_draws
    draws = min(wanted, run.draws())
    affordable = 2 ** round(math.log2(1 + draws / tuning.least_steps))
    batch, own = min(batch, max(tuning.least_batch, affordable)), setting.problem.parts.batch_size
    steps = math.ceil(wanted / (own or batch)) if run.steps is None else run.steps
    batch *= tuning.gpu_batch_factor if device.type == "cuda" else 1
    return Budget(steps, own or batch, draws)


def _schedule(setting: Setting) -> NoiseSchedule:
    tuning, last, elements = setting.tuning, setting.last_log_snr, elements_of(setting.space)
    if setting.problem.straight:
        return Straight(last)
    latest = last - tuning.least_second_stage
    if elements is not None and setting.rival is not None:
        # The base holds all that the vertices resolve, so no path has to go round a wall.
        resolved = math.log(setting.scale / elements.spacing)
        return Sharpening(max(0.1, min(resolved, latest, tuning.vertex_log_snr)), last)
    switch = tuning.first_stage if setting.space.is_smooth else tuning.first_stage_on_creases
    return TwoStage(min(switch, latest), last)


def _network(setting: Setting, budget: Budget, device: torch.device) -> ResidualNetwork:
    space, tuning, grid = setting.space, setting.tuning, None
    width, layers, sharpest = tuning.width, tuning.layers, tuning.sharpest_wave
    if setting.grid:
        cells = tuning.cells_per_patch * setting.patches * setting.last_log_snr**2
        cells = min(cells, tuning.cells_per_batch_row * budget.batch_size, tuning.most_cells)
        grid = round(math.log2(max(cells, tuning.least_cells))), tuning.grid_levels
        layers, sharpest = tuning.grid_layers, tuning.grid_sharpest_wave
        if device.type != "cuda" and budget.draws <= tuning.long_run_draws:
            width = tuning.grid_width
    elif space.dim > tuning.wide_dim:
        width, layers = tuning.wide_width, tuning.wide_layers
    # In more dimensions, random waves seldom point along the data, and only add noise.
    waves, size = tuning.waves if space.dim <= 3 else 0, math.prod(space.point_shape)
    return ResidualNetwork(
        setting.centre, setting.length, size, width, layers, waves, grid, sharpest
    )


def _default_field(setting: Setting, network: ResidualNetwork) -> MultiScaleField:
    schedule, normals = _schedule(setting), _normals(setting) if setting.whitened else None
    problem = setting.problem
    mixed = normals is not None and len(normals) > 1 and normals.numel() <= _MOST_MIXED_NUMBERS
    meets_walls = not setting.space.is_smooth and schedule.switch_time > 0
    return MultiScaleField(
        setting.space,
        problem.parts.network or network,
        schedule,
        setting.speed,
        embedding_for(setting.rows, problem.names.columns, problem.encoder, network.width),
        normals,
        first_log_snr=setting.tuning.first_log_snr_on_creases if meets_walls else 0.0,
        shares=setting.rows.class_shares if mixed else None,
        needs_recipe=True,
    )


def _normals(setting: Setting) -> Tensor:
    """N(0, I), and the means and variances of each label's mixture."""
    rows, dim, rival = setting.rows, setting.space.dim, setting.rival
    overall = torch.stack([torch.zeros(dim), torch.ones(dim)]).double()[None]
    if rival is None or rows.labels is None:
        return overall
    classes = len(rows.class_shares)
    count = max(64, min(4096, 2**22 // (classes * dim)))
    points = rival.draws(rows, torch.full((classes,), count)).points.view(classes, -1, dim)
    # No rare, wide draw can move a quantile. These two are 2.95 deviations apart in a normal law.
    low, high = points.sort(1).values[:, [round(0.07 * count), round(0.93 * count)]].unbind(1)
    return torch.cat([overall, torch.stack([(low + high) / 2, ((high - low) / 2.95) ** 2], 1)])


def _base(setting: Setting, path: Path, budget: Budget) -> Base:
    space, noise = setting.space, setting.noise
    if setting.sources or setting.rows.source is not None:
        return SourceData(space)
    if isinstance(path, BlurPath) and isinstance(path.schedule, Sharpening):
        count = int(min(_VERTEX_DRAWS, max(10_000, budget.draws / 40)))
        blur = path.scale * math.exp(-path.schedule.switch)
        return blurred_on_vertices(setting.data, setting.rows, blur, count)
    if setting.base is not None or not setting.whitened or not isinstance(noise, Standard):
        return setting.base or noise
    # Faint wide tails, so that one far point cannot decide a mean likelihood.
    deviations, weights = torch.tensor(_TAILS, dtype=torch.float64).T
    zeros = deviations.new_zeros(len(_TAILS), space.dim)
    tails = Normals(space, zeros, zeros, zeros + deviations[:, None])
    weights = torch.cat([weights, 1 - weights.sum(0, keepdim=True)])
    return NormalMixture(None, weights.new_ones(1), [tails], [noise], [weights])


def _optimizer(setting: Setting, field: nn.Module) -> Callable[[nn.Module], torch.optim.Optimizer]:
    tuning = setting.tuning
    ours = isinstance(field, MultiScaleField) and isinstance(field.network, ResidualNetwork)
    rate = tuning.learning_rate if ours else tuning.own_learning_rate
    rate *= 1 if setting.init is None else tuning.init_learning_rate
    decay = tuning.weight_decay if ours and not setting.grid else 0.0
    return partial(default_optimizer, learning_rate=rate, weight_decay=decay)


def _data(setting: Setting) -> tuple[Data, Data | None]:
    """What to train on, and what to validate on."""
    smoothed, held, loader = setting.data, setting.held, setting.problem.loader
    if setting.rows.source is not None:  # Smoothing would part a row from its pair.
        return setting.rows, held
    data: Data = smoothed if loader is None else _from_loader(setting, loader)
    if setting.grid:  # It learns the smoothed rows whole, and under `init` must not lose ground.
        return data, None if setting.init is None else smoothed
    return data, held and ValidationRows(smoothed, held.balanced())


def _from_loader(setting: Setting, loader: Stream | Simulator) -> SmoothedLoader:
    """The loader's further rows, without those that were held out."""
    barred = setting.unseen.hashes() if setting.splits and setting.unseen else None

    def read(n: int) -> Rows | None:
        rows = setting.problem.fresh_rows(n, barred)
        return rows and encoded(setting.chart, rows)

    is_bounded = loader.fits or setting.problem.parts.max_simulations is not None
    return SmoothedLoader(setting.data, read, is_bounded)
