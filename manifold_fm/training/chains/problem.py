"""What `fit` was given on a chain or a cloud, read and put in a chart."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..._random import permutation
from ...fields.conditions import are_labels
from ...fields.embeddings import Conditioning
from ...fields.names import ConditionNames
from ...flows.flow import Flow
from ...manifolds.chain import AnyLength, ElementChart
from ...manifolds.charts import Whitening, fit_chart
from ...manifolds.ragged import Ragged
from ...manifolds.rigid import pose_factors, rotation_and_position, shifted
from ...manifolds.shapes import blockwise
from ...mixtures.chain import ChainMixture
from ..embedding import embedding_for
from ..problem import Parts
from ..rows.rows import Rows
from ..rows.tidying import Tidy, on_cpu
from ..run import Run
from .rows import Chains

_SURVEYED_NUMBERS, _MOST_SURVEYED = 2**19, 20_000
# Set-up takes no more stored numbers than this, or than so many for each second of the budget.
_MOST_NUMBERS, _NUMBERS_PER_SECOND, _FEWEST_NUMBERS = 2**24, 100_000, 50_000


class ChainProblem:
    """The float64 `rows` and any `validation` rows, on the `space` of the `chart`.

    `all_rows` are those that were given, of which the budget may allow only some.
    """

    def __init__(self, manifold: AnyLength, parts: Parts, run: Run, *given: tuple[Any, ...]):
        (data, validation, source), init = given, parts.init
        if any(part is not None for part in (source[0], parts.coupling, parts.max_simulations)):
            raise ValueError(
                f"source, coupling and max_simulations need points of one shape, not {manifold!r}."
            )
        if parts.network is not None:
            raise ValueError(f"On {manifold!r}, pass your own module as `field`, not as `network`.")
        parts.refuse_other_space(manifold)
        self.manifold, self.parts, self.run = manifold, parts, run
        self.names = names = ConditionNames() if init is None else init._names.copy()
        reader = init and next((m for m in init.modules() if isinstance(m, Conditioning)), None)
        names.grows, labels = init is None, reader.labels if reader else None
        rows = Chains.of(
            manifold, "data", names, *data, labels=labels, has_encoder=parts.encoder is not None
        )
        names.grows, self.dtype = False, rows.points.values.dtype
        _refuse_shards(run, rows)
        labels = labels or _labels_in(rows)
        self.all_rows, size = rows, math.prod(manifold.element.point_shape)
        numbers = max(_FEWEST_NUMBERS, _NUMBERS_PER_SECOND * (run.max_seconds or math.inf))
        rows = self._exact(rows.thinned(min(_MOST_NUMBERS, numbers) // size))

        points = rows.points.values
        some = Rows(
            points[permutation(len(points))[: min(_MOST_SURVEYED, _SURVEYED_NUMBERS // size)]]
        )
        tidy = Tidy.of(manifold.element, some, math.inf)
        # A value that many elements share, as a common start, is the network's to learn.
        self.repeats = replace(tidy.repeats, ties=[])
        self.chart = self._chart(tidy) if init is None else _chart_of(init)
        self.space = manifold if self.chart is None else self.chart.space
        self.rows, self.validation = self._charted(rows), None
        if validation[0] is not None:
            held = Chains.of(manifold, "validation", names, *validation, labels=labels)
            self.validation = self._charted(self._exact(held.thinned(numbers // size / 4)))

    @property
    def runs_users_code(self) -> bool:
        """Whether a step may call code that draws from torch's global generators."""
        parts = self.parts
        return any(
            p is not None for p in (parts.init, parts.field, parts.encoder, parts.base, parts.path)
        )

    def adopt(self, flow: Flow) -> Flow:
        """The flow, told of this data's dtype and conditions."""
        flow.sample_like = torch.empty(0, dtype=self.dtype, device=flow.device)
        flow._names = self.names.copy()
        return flow

    def _exact(self, rows: Chains) -> Chains:
        """The rows in float64, and centred under rigid motion."""
        rows, space = rows.packed(), self.manifold
        points = on_cpu(space.element, Rows(rows.points.values)).points
        if space.is_centred:
            row = torch.repeat_interleave(rows.lengths)
            positions = rotation_and_position(space.element, points)[1]
            sums = positions.new_zeros(len(rows), 3).index_add(0, row, positions)
            points = shifted(space.element, points, -(sums / rows.lengths[:, None])[row])
        return rows.holding(points)

    def _charted(self, rows: Chains) -> Chains:
        def charted(x: Tensor) -> Tensor:
            x = self.repeats.spread(Rows(x)).points if self.repeats.rounded else x
            return x if self.chart is None else self.chart.encode(x)

        return rows.holding(blockwise(self.manifold.element, charted, rows.points.values))

    def _chart(self, tidy: Tidy) -> ElementChart | None:
        parts, element = self.parts, self.manifold.element
        inner = None if isinstance(parts.chart, str) else parts.chart
        if parts.chart == "auto" and all(p is None for p in (parts.field, parts.base, parts.path)):
            whiten = _evenly if pose_factors(element) else partial(Whitening.of, rotated=False)
            inner = fit_chart(element, tidy.usual(tidy.rows).points, whiten)
        elif inner is not None and (
            self.manifold.rigid or inner.manifold.point_shape != element.point_shape
        ):
            raise ValueError(
                f"chart must be one of the element {element!r}, and none under rigid motion."
            )
        return None if inner is None else ElementChart(self.manifold, inner)


def _refuse_shards(run: Run, rows: Chains) -> None:
    """Under `torchrun`, every process must set up the same model."""
    if run.ranks.size > 1 and len(set(run.ranks.gather(rows.identity()))) > 1:
        raise ValueError(
            "Under torchrun, give every process all the chains. Each draws its own batches."
        )


def _labels_in(rows: Chains) -> dict[str, Tensor]:
    """The values of each part of the condition that is a label."""
    parts = {name: _entries(part) for name, part in rows.conditions.items()}
    return {name: part.unique() for name, part in parts.items() if are_labels(part)}


def conditioning_for(
    rows: Chains, width: int, encoder: nn.Module | None = None
) -> Conditioning | None:
    """An embedding for each part of the condition. The `encoder` reads the one part of features."""
    parts = [Rows(_entries(part), _entries(part)) for part in rows.conditions.values()]
    if encoder is not None and sum(part.has_features for part in parts) != 1:
        raise ValueError("An `encoder` needs a `condition` with exactly one part of features.")
    # Features are only surveyed, but every label must be known.
    parts = [p.shuffled()[:_MOST_SURVEYED] if p.has_features else p for p in parts]
    readers: Any = [embedding_for(part, (), encoder, width) for part in parts]
    per_element = [isinstance(part, Ragged) for part in rows.conditions.values()]
    return Conditioning(list(rows.conditions), per_element, readers) if parts else None


def _entries(part: Ragged | Tensor) -> Tensor:
    return part.flat() if isinstance(part, Ragged) else part


def _chart_of(flow: Flow) -> Any:
    return flow.base.chart if isinstance(flow.base, ChainMixture) else flow._unwrapped()[0]


def _evenly(coordinates: Tensor) -> Whitening:
    """One scale for all axes, so that a pose's position still turns with its rotation."""
    whitening = Whitening.of(coordinates, rotated=False)
    whitening.spread = whitening.spread.square().mean().sqrt().repeat(coordinates.shape[1])
    return whitening
