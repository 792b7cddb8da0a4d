"""What `fit` was given, read and tidied, and the mixture that it starts with."""

from __future__ import annotations

import copy
import math
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from .._modes import CPU
from .._random import stream
from ..couplings import Coupling, Independent
from ..distributions import Base, Distribution, SourceData
from ..fields.embeddings import Encoder, Labels
from ..fields.multiscale import MultiScaleField, Network
from ..fields.names import ConditionNames
from ..fields.network import ResidualNetwork
from ..flows.charted import ChartedBase
from ..flows.flow import Flow, through_chart
from ..flows.kinds import NAMES
from ..manifolds.base import Manifold
from ..manifolds.charts import Chart
from ..paths.base import Path
from ..paths.blur import BlurPath
from .loop import empty_history
from .mixture.effort import Effort
from .mixture.start import Start, fit_start, log_probs
from .rows.coordinates import encoded
from .rows.holdout import Holdout
from .rows.inputs import read_inputs
from .rows.rows import Rows
from .rows.simulator import Simulator
from .rows.tidying import Tidy, on_cpu
from .run import Run
from .trainer import learned, refuse_fitted
from .tuning import Tuning

# Under a short budget, set-up takes a sample of the rows: about this many numbers for each second.
_NUMBERS_PER_SECOND = 400_000
_FEWEST_SAMPLED_ROWS = 20_000
_LOADER_SHARE, _ENDLESS_ROWS = 0.3, 10**6
IMPORT_SECONDS = 1.6
"""What a process's first network waits for `torch.optim` and SciPy to be imported."""
# A run of few steps gets less effort for its mixture, in proportion.
_LEAST_EFFORT, _STEPS_PER_EFFORT = 4.0, 30


@dataclass
class Parts:
    """What the user chose in place of the recipe's own parts."""

    init: Flow | None
    chart: Chart | Literal["auto"] | None
    field: nn.Module | None
    network: Network | None
    encoder: nn.Module | None
    base: Base | None
    path: Path | None
    coupling: Coupling | None
    batch_size: int | None
    tuning: Tuning
    max_simulations: int | None

    def __post_init__(self) -> None:
        refuse_fitted(self.field)
        if self.batch_size is not None and (self.batch_size < 1 or self.batch_size % 1):
            raise ValueError(f"batch_size must be a positive integer, but it is {self.batch_size}.")
        if self.field is not None and self.network is not None:
            raise ValueError("Pass a whole `field`, or a `network` for the default one, not both.")
        if self.encoder is not None and not isinstance(self.encoder, nn.Module):
            raise ValueError(f"encoder must be an nn.Module, but it is {self.encoder!r:.60}.")
        if self.encoder is not None and self.field is not None:
            raise ValueError("An `encoder` feeds the default field. Put it inside your own field.")
        if self.init is not None:
            if not isinstance(self.init, Flow) or not isinstance(self.init.field, nn.Module):
                raise ValueError("init must be a Flow with weights, as `fit` and `Flow.load` give.")
            if self.chart != "auto" or _any_given(
                self.field, self.network, self.encoder, self.base
            ):
                raise ValueError(
                    "init brings its own chart, field, encoder and base. Leave those out."
                )
            self.coupling = self.coupling or learned(self.init.coupling, "coupling")
        if type(self.coupling) is Independent:
            self.coupling = None
        if self.base is None and self.path is not None and self.init is None:
            self.base = self.path.base

    def refuse_other_space(self, manifold: Manifold) -> None:
        """Refuse an `init` that was fitted elsewhere."""
        if self.init is not None and repr(self.init.manifold) != repr(manifold):
            raise ValueError(f"init is a flow on {self.init.manifold!r}, and not on {manifold!r}.")


class Problem:
    """The tidy rows, their split, and any `sources` and `loader`, which are all on the CPU."""

    def __init__(self, manifold: Manifold, parts: Parts, run: Run, *given: tuple[Any, ...]):
        if not isinstance(manifold, Manifold):
            raise ValueError("Call fit(data, manifold), with a manifold such as Sphere(2) second.")
        init, self.parts, self.run = parts.init, parts, run
        parts.refuse_other_space(manifold)
        self.names = names = ConditionNames() if init is None else init._names.copy()
        names.grows = init is None
        rows, held, sources = read_inputs(manifold, names, parts.coupling, *given)
        self.loader = None if isinstance(rows, Rows) else rows
        if isinstance(rows, Simulator):
            rows.limit(parts.max_simulations, run.ranks.size, run.max_seconds is not None)
        elif parts.max_simulations is not None:
            raise ValueError("max_simulations needs a simulator as data: simulate(n) -> rows.")
        if not isinstance(rows, Rows):
            with stream(run.root, 3, users_code_on=CPU):
                rows = rows.survey(run.deadline(_LOADER_SHARE))
        if isinstance(self.loader, Simulator) and held is None:
            rows, held = self.loader.hold_out()
        pooled = partial(run.ranks.pooled, names=names, own=names.copy())
        rows, held, sources = pooled(rows), held and pooled(held), sources and pooled(sources)
        names.grows &= len(names.columns) < 2
        if self.loader is not None:
            self.loader.keep(rows)
        if parts.encoder is not None and not rows.has_features:
            raise ValueError(
                "An `encoder` needs a `condition` of features, such as a series or an image for "
                "each row. Labels are embedded without one."
            )
        if init is not None:
            init.manifold.as_points(rows.points[:1000], "data, on the manifold of init")
            init._checked_condition(rows.condition, (len(rows),), coded=True)
            if isinstance(init._unwrapped()[3], SourceData) != _any_given(sources, rows.source):
                raise ValueError("Pass `source` if init started from source rows, and only then.")
        self.dtype, self.sources = rows.points.dtype, sources and on_cpu(manifold, sources)
        self.flow_only = _any_given(parts.field, parts.base) or self.straight
        needs_network = self.flow_only or rows.has_features
        seconds = (run.max_seconds or math.inf) - IMPORT_SECONDS * needs_network
        self.tidy = Tidy.of(manifold, rows, _affordable_rows(manifold, run, seconds))
        self.holdout = Holdout.of(self.tidy, held)

    @property
    def straight(self) -> bool:
        """Whether the way from start to end matters to the user, and so must not be bent."""
        parts = self.parts
        return bool(parts.path or parts.coupling or self.sources)

    @property
    def allows_mixture(self) -> bool:
        """Whether a mixture may be returned in place of a flow."""
        init = self.parts.init
        keeps_path = init and not self.earlier_mixture and not isinstance(init.path, BlurPath)
        return not (self.flow_only or keeps_path)

    @cached_property
    def encoder(self) -> nn.Module | None:
        """The user's encoder, or a copy of that of `init`."""
        reader = self.parts.init and self.parts.init._reader
        parts = () if reader is None else reader.modules()
        inherited = next((part.encoder for part in parts if isinstance(part, Encoder)), None)
        return self.parts.encoder if inherited is None else copy.deepcopy(inherited)

    @property
    def supply(self) -> float:
        """About how many different rows training can see."""
        loader = self.loader
        if isinstance(loader, Simulator):
            return min(loader.most * self.run.ranks.size, _ENDLESS_ROWS)
        return len(self.tidy.rows) if loader is None or loader.fits else _ENDLESS_ROWS

    def fresh_rows(self, n: int, barred: Tensor | None) -> Rows | None:
        """About n further rows of the loader, without those whose hashes are `barred`."""
        loader, run = self.loader, self.run
        if loader is None or run.seconds_left - run.reserve < 2 * loader.seconds:
            return None
        rows = self.tidy.alike(loader.fresh(n))
        rows = rows if barred is None else rows[~torch.isin(rows.hashes(), barred)]
        return replace(rows, point_mass=None) if rows else None

    @property
    def earlier_mixture(self) -> Distribution | None:
        """The law of an `init` that is a mixture, and so has learned no path to go on with."""
        init = self.parts.init
        at_rest = init is not None and init.history.get("kept") == "mixture"
        return init.base if init and at_rest and isinstance(init.base, Distribution) else None

    @property
    def runs_users_code(self) -> bool:
        """Whether a step may call code that draws from torch's global generators."""
        parts = self.parts
        own = parts.init, parts.field, parts.network, parts.encoder, parts.base, parts.path
        own_coupling = parts.coupling is not None and type(parts.coupling) not in NAMES
        return _any_given(*own, self.loader) or own_coupling

    def at_rest(self, law: Distribution) -> Flow:
        """A mixture as the base of a flow whose field is 0."""
        chart, base = (law.chart, law.inner) if isinstance(law, ChartedBase) else (None, law)
        rows, space = self.tidy.rows, law.manifold if chart is None else chart.space
        centre = torch.zeros_like(space.features(encoded(chart, rows[:1]).points)[0])
        network = ResidualNetwork(centre, 1.0, math.prod(space.point_shape), width=64, waves=0)
        labels = None if rows.label_values is None else Labels(rows.label_values, network.width)
        field = MultiScaleField(space, network, conditioning=labels, needs_recipe=True)
        flow = through_chart(chart, space, field, base)
        flow.history = empty_history() | {"stalled": 0, "kept": "mixture"}
        return self.adopt(flow)

    def adopt(self, flow: Flow) -> Flow:
        """The flow, told of this data's dtype, labels and shape of conditions."""
        condition = self.tidy.rows.condition
        flow.condition_shape = None if condition is None else tuple(condition.shape[1:])
        flow.sample_like = torch.empty(0, dtype=self.dtype, device=flow.device)
        flow._names = self.names.copy()
        return flow

    def start(self, share: float) -> Start | None:
        """The mixture, fitted in this share of the time. None where only a flow will do."""
        tidy, held, earlier = self.tidy, self.holdout.held, self.earlier_mixture
        if not self.allows_mixture or tidy.rows.has_features:
            return None
        start = fit_start(tidy, self.holdout, self.effort(share))
        if start and earlier and held:
            gain = (log_probs(earlier, held) - log_probs(start.trial, held)) @ held.mass
            start = start._replace(law=earlier, trial=earlier) if gain > 0 else start
        return self.run.ranks.agree(start)

    def effort(self, share: float) -> Effort:
        """The budget of a mixture's EM, for this share of the time."""
        run, tuning, low_dim = self.run, self.parts.tuning, self.tidy.manifold.dim <= 3
        seconds = tuning.low_dim_mixture_seconds if low_dim else tuning.mixture_seconds
        if run.steps is not None:
            seconds = min(seconds, max(_LEAST_EFFORT, run.steps / _STEPS_PER_EFFORT))
        # A resumed run must find the same mixture, whatever the clock says.
        deadline = run.deadline(share) if run.checkpoint is None else math.inf
        return Effort(min(seconds, share * (run.max_seconds or math.inf)), deadline)


def _any_given(*parts: object) -> bool:
    return any(part is not None for part in parts)


def _affordable_rows(manifold: Manifold, run: Run, seconds: float) -> float:
    """How many rows the budget can use. A matrix costs several times its entries."""
    cost = math.prod(manifold.point_shape) * len(manifold.point_shape) ** 2 + 3
    by_time = seconds * _NUMBERS_PER_SECOND / cost
    by_time = max(by_time, min(_FEWEST_SAMPLED_ROWS, 2000 + 2e5 / cost))
    return min(by_time, max(_FEWEST_SAMPLED_ROWS, run.draws() / 4))
