"""What flows and flow maps share: placement, conditions and state."""

from __future__ import annotations

import copy
import inspect
import math
import os
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, Literal, Self, TypeVar, cast

import torch
from torch import Tensor, nn

from .._modes import evaluating
from ..couplings import Coupling
from ..distributions import Base, Distribution
from ..fields.conditions import Encoded, Observations, as_condition, as_numbers, as_observations
from ..fields.element_field import ElementField
from ..fields.embeddings import Embedding
from ..fields.jumps import Jumps
from ..fields.multiscale import MultiScaleField
from ..fields.names import ConditionNames
from ..manifolds.base import Manifold
from ..manifolds.chain import AnyLength
from ..manifolds.charts import Chart
from ..mixtures.classes import Guided
from ..mixtures.conditional import ConditionalMixture
from ..paths.base import Path
from . import files
from .charted import ChartedBase, ChartedField, dtype_taken, first_weight
from .migration import rebuild_format_1
from .storage import Contents, describe, own_parts, rebuild

# A field that takes one number for each point may broadcast a trial vector to this size.
_MOST_TRIED_NUMBERS = 2**25
_ENCODED_NUMBERS = 2**19
ModelT = TypeVar("ModelT", bound="Model")


class Model(nn.Module):
    """A field that carries a base distribution over a manifold.

    Only weights are parameters or buffers. Charts, bases and scales are float64 constants, which no
    cast rounds, and which `state_dict` holds as one entry of bytes.
    """

    _kind = "Flow"
    sample_like: Tensor | None

    def __init__(self, manifold: Manifold, field: Any, base: Base):
        super().__init__()
        if not callable(field):
            raise ValueError(f"field must be callable as field(x, t), but it is {field!r}.")
        if isinstance(base, Distribution) and base.manifold.point_shape != manifold.point_shape:
            raise ValueError(f"The base lives on {base.manifold!r}, and not on {manifold!r}.")
        self.manifold, self.field, self.base = manifold, field, base
        # What it was trained with. "own" stands for a user's object that a file could not hold.
        self.path: Path | Literal["own"] | None = None
        self.coupling: Coupling | Literal["own"] | None = None
        self.history: dict[str, Any] = {}
        self.condition_shape: Sequence[int] | None = None
        self._names = ConditionNames()
        # Empty, and a buffer so that `.double()` and `.to()` change what `sample` returns.
        self.register_buffer("sample_like", None, persistent=False)

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of samples: the training data's, the field's, the base's or the default."""
        like = first_weight(self.field) if self.sample_like is None else self.sample_like
        dtype = getattr(self.base if like is None else like, "dtype", None)
        return dtype or torch.get_default_dtype()

    @property
    def device(self) -> torch.device | None:
        """Where the field's weights are, or None if the input decides."""
        return getattr(first_weight(self.field), "device", None)

    @property
    def label_names(self) -> list[str]:
        """The text labels that it was trained on. A label's code is its place in this list."""
        return self._names.labels

    @property
    def condition_columns(self) -> dict[str, list[str] | None]:
        """The columns of the table that it was trained on, each with any text labels."""
        columns = self._names.columns
        return {column.name: list(column.labels or self.label_names) or None for column in columns}

    @property
    def _inner_field(self) -> Any:
        return self.field.inner if isinstance(self.field, ChartedField) else self.field

    @property
    def _reader(self) -> Embedding | ConditionalMixture | None:
        """The part that encodes features, if the library's own networks read them."""
        field = self._inner_field
        if not isinstance(field, MultiScaleField | Jumps):
            return None
        base = self.base.law if isinstance(self.base, Guided) else self.base
        if isinstance(base, ConditionalMixture):
            return base if field.conditioning is None else None
        is_solved = field is self._unwrapped()[2]
        return (
            field.conditioning if is_solved and isinstance(field.conditioning, Embedding) else None
        )

    def _has_elements(self, *arguments: Any) -> bool:
        """Whether a call is about rows of elements, by its space or by any of these arguments."""
        return isinstance(self.manifold, AnyLength) or any(a is not None for a in arguments)

    def _unwrapped(self) -> tuple[Chart | None, Manifold, Any, Base]:
        """The chart, if the field and base share one, and the space, field and base to solve."""
        field, base = self.field, cast(Any, self.base)
        charted = isinstance(field, ChartedField) and isinstance(base, ChartedBase)
        if charted and field.chart is base.chart:
            return field.chart, field.chart.space, field.inner, base.inner
        return None, self.manifold, field, base

    def _chunks(self, n: int, device: torch.device, derivatives: int = 1) -> Iterator[slice]:
        """Slices of n rows, small enough for the caches and for `derivatives` tangents a row."""
        most = 2**16 if device.type == "cuda" else 2**12
        numbers = math.prod(self.manifold.point_shape) * derivatives
        size = min(most, max(1, 2**10 * most // numbers))
        return (slice(start, min(n, start + size)) for start in range(0, n, size))

    def _checked_condition(
        self, condition: Any, batch: Sequence[int], guidance: float = 1.0, coded: bool = False
    ) -> Tensor | None:
        """The condition with one row per point. Refuses a missing or a superfluous one.

        `coded` says that it has a row for each point already, and any text as its code.
        """
        field, reader = self._inner_field, self._reader
        if isinstance(field, MultiScaleField | Jumps):
            needs = takes = field.conditioning is not None or reader is not None
        else:
            needs, takes = conditions_taken(field)
            needs |= self.condition_shape is not None
        refuse_mismatch(condition, needs, takes, guidance)
        if condition is None:
            return None
        condition = as_numbers(condition) if coded else self._names.read(condition)
        if isinstance(field, MultiScaleField | Jumps) and field.conditioning is not None:
            return field.conditioning.check(condition, batch)
        shape = self.condition_shape if reader is None else reader.shape
        ambiguous = condition.ndim == 1 and condition.shape == tuple(batch) != (1,) and not coded
        if shape is None and ambiguous and self._takes_vectors(condition):
            shape = condition.shape
        return as_condition(condition, batch, shape)

    def _solver_condition(
        self, condition: Any, batch: Sequence[int], guidance: float = 1.0, coded: bool = False
    ) -> Tensor | Observations | None:
        """The same for a solve, with features encoded once for each observation."""
        reader = self._reader
        if reader is None or condition is None:
            return self._checked_condition(condition, batch, guidance, coded)
        if isinstance(condition, Encoded):
            return condition.summary
        condition = condition if coded else self._names.read(condition)
        given = as_observations(condition, batch, reader.shape)
        blocks = given.table.split(max(1, _ENCODED_NUMBERS // math.prod(reader.shape)))
        if not len(given.table):  # A user's encoder need not take an empty batch.
            blocks = (given.table.new_zeros(1, *reader.shape),)
        with evaluating(self):
            return Observations(torch.cat([reader.encode(block) for block in blocks]), given.index)

    def _as_given(self, rows: Tensor | None) -> Tensor | Encoded | None:
        """Rows of a `_solver_condition`, as the field and the base take them."""
        return rows if rows is None or self._reader is None else Encoded(rows)

    def _takes_vectors(self, vector: Tensor) -> bool:
        """Whether the field reads n floats, for n points, as one vector and not as one each."""
        n, numbers = len(vector), len(vector) ** 2 * math.prod(self.manifold.point_shape)
        if numbers > _MOST_TRIED_NUMBERS or not vector.is_floating_point():
            return False
        vector = vector.detach().to(self.device, dtype_taken(self.field, vector.dtype))
        x = self.manifold.project(vector.new_zeros(n, *self.manifold.point_shape))
        try:
            return self.field(x, vector.new_zeros(n), vector.expand(n, n)).shape == x.shape
        except (RuntimeError, IndexError, ValueError):
            return False

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file. An earlier file stays whole if the write fails."""
        files.write(path, *describe(self._contents()))

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        manifold: Manifold | None = None,
        field: Any = None,
        network: Any = None,
        encoder: nn.Module | None = None,
        base: Any = None,
        chart: Chart | None = None,
    ) -> Self:
        """Read a saved model or a checkpoint onto the CPU, running no code from the file.

        Pass back any part whose class is your own. Its weights are restored.
        """
        own = {"manifold": manifold, "field": field, "network": network, "base": base}
        with torch.inference_mode(False):
            version, description, tensors = files.read(path)
            read = rebuild_format_1 if version == 1 else rebuild
            try:
                contents = read(description, tensors, own | {"chart": chart, "encoder": encoder})
                if contents.kind != cls._kind:
                    raise ValueError(f"it holds a {contents.kind}, so use that class's load")
                model = cls(contents.manifold, contents.field, contents.base)
                model._take(contents)
                model._fill(contents.weights)
                model.history = contents.history
                if contents.dtype is not None:
                    model.sample_like = torch.empty(0, dtype=contents.dtype)
            except (ValueError, TypeError, LookupError, AttributeError, RuntimeError) as error:
                raise ValueError(f"Cannot load {path}: {error}") from error
        return model.eval()

    def get_extra_state(self) -> Tensor:
        """Everything that defines the model but its weights, as bytes."""
        return files.pack(*describe(self._contents()._replace(weights={}, history={}, dtype=None)))

    def set_extra_state(self, state: Tensor) -> None:
        """Become the model that `state` describes, and keep these weights' tensors."""
        other = rebuild(*files.unpack(state), own_parts(self._contents()))
        ours, theirs = (Model(self.manifold, m.field, m.base) for m in (self, other))
        if _layout(ours) != _layout(theirs):
            raise RuntimeError(
                "This state_dict is of a model with other layers. Use `save` and `load`, which "
                "rebuild them."
            )
        for live, new in zip(ours.modules(), theirs.modules(), strict=True):
            constants = (item for item in vars(new).items() if item[0][0] != "_")
            vars(live).update(constants, training=live.training)
        self.manifold, self.base = other.manifold, ours.base
        # A path or coupling of the user's own is in no state, so it stays.
        kept = {k: getattr(self, k) for k in ("path", "coupling") if getattr(other, k) == "own"}
        self._take(other._replace(**kept))

    def _contents(self) -> Contents:
        parts = self.manifold, self.field, self.base, self.path, self.coupling
        dtype = None if self.sample_like is None else self.dtype
        conditions, weights = (self.condition_shape, self._names), self._parts().state_dict()
        return Contents(self._kind, *parts, *conditions, dtype, self.history, weights)

    def _parts(self) -> nn.Module:
        return nn.ModuleDict({k: m for k, m in self.named_children() if k in ("field", "base")})

    def _take(self, other: Contents) -> None:
        self.path, self.coupling = other.path, other.coupling
        self.condition_shape = other.condition_shape
        self._names = other.names.copy()

    def _fill(self, weights: dict[str, Tensor]) -> None:
        """Our modules are shells that take the tensors. Users' keep their devices and ties."""
        live = self._parts().state_dict(keep_vars=True)
        for name in weights.keys() & live.keys():
            now, saved = live[name], weights[name]
            if not now.is_meta and (now.shape, now.dtype) == (saved.shape, saved.dtype):
                weights[name] = now
                now.detach().copy_(saved)
        self._parts().load_state_dict(weights, assign=True)


def _layout(model: Model) -> list[Any]:
    shapes = [tensor.shape for tensor in chain(model.parameters(), model.buffers())]
    return [*map(type, model.modules()), *shapes]


def conditions_taken(field: Any, on_elements: bool = False) -> tuple[bool, bool]:
    """Whether a user's field needs a condition, and whether it takes one."""
    try:
        signature = inspect.signature(getattr(field, "forward", field))
    except ValueError:  # Built-in and scripted callables have no signature.
        return False, True
    flags = ("mask", "keep") if on_elements else ()
    others = [p for p in signature.parameters.values() if p.name not in flags]

    def accepts(arguments: int) -> bool:
        try:
            signature.replace(parameters=others).bind(*range(arguments))
        except TypeError:
            return False
        return True

    return not accepts(2), accepts(3)


def refuse_mismatch(condition: Any, needs: bool, takes: bool, guidance: float) -> None:
    """Refuse a missing or a superfluous condition."""
    if condition is None and needs:
        raise ValueError("This flow is conditional. Pass `condition`: labels or features.")
    if condition is None and guidance != 1:
        raise ValueError("guidance needs a conditional flow and a `condition` to guide to.")
    if condition is not None and not takes:
        raise ValueError(
            "This flow takes no condition. Drop `condition`, or train with one and with a "
            "field(x, t, condition)."
        )


def copy_of(model: ModelT) -> ModelT:
    """A model with weights of its own. Its geometry and its path are shared."""
    _, space, field, _ = model._unwrapped()
    schedule = field.schedule if isinstance(field, MultiScaleField | ElementField) else None
    return copy.deepcopy(model, {id(p): p for p in (model.manifold, space, model.path, schedule)})
