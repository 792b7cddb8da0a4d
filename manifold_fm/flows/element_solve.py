"""One request to a flow on rows of elements: their lengths, their padding and what is kept."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._modes import CPU, evaluating, exact_arithmetic, wants_gradient, with_float64
from ..distributions import base_given, check_count
from ..fields.element_conditions import (
    Conditions,
    as_taken_by_field,
    guess_columns,
    read_conditions,
    rows_of,
)
from ..fields.element_field import ElementField
from ..fields.embeddings import Conditioning
from ..fields.multiscale import MultiScaleField
from ..manifolds.base import Manifold
from ..manifolds.chain import ElementChart, element_of, sized
from ..manifolds.masks import centred, filled, where
from ..manifolds.ragged import (
    Ragged,
    checked,
    depth,
    mask_of,
    read_elements,
    read_flags,
    read_lengths,
    read_rows,
)
from ..mixtures.chain import ChainMixture
from ..solvers.divergence import rademacher
from ..solvers.field import Field, length_scale_of, on_device, takes
from ..solvers.masked import restricted
from ..solvers.runge_kutta import Solver
from .charted import dtype_taken
from .model import conditions_taken, refuse_mismatch
from .solve import Solve

# In a chunk: the elements, their pairs, the numbers of all tangents, and longest row over shortest.
_ELEMENTS, _PAIRS, _TANGENT_NUMBERS, _LENGTH_RATIO = 2**14, 2**18, 2**22, 1.5
# Drawing element by element holds one state for each particle, whatever the length.
_PARTICLES, _DRAWN_ELEMENTS = 2**12, 2**18


def takes_condition(field: Field) -> tuple[bool, bool]:
    """Whether a field on rows of elements needs a condition, and whether it takes one."""
    if isinstance(field, ElementField):
        return (field.encoder is not None,) * 2
    return conditions_taken(field, on_elements=True)


class Chunk(NamedTuple):
    """Padded rows of about one length, with their condition as a field takes it."""

    mask: Tensor
    keep: Tensor | None
    condition: Any


@dataclass
class _Request:
    lengths: Tensor
    real: Ragged | None
    keep: Ragged | None
    conditions: Conditions

    def chunk(self, rows: Tensor, like: Tensor) -> Chunk:
        mask = mask_of(self.lengths[rows], self.real and self.real[rows]).to(like.device)
        keep = None if self.keep is None else mask & self.keep[rows].padded().to(mask)
        return Chunk(mask, keep, as_taken_by_field(rows_of(self.conditions, rows), like))


class ElementSolve(Solve):
    """Rows of about one length are padded and solved together, on a `Power` of their element."""

    def draw_elements(
        self,
        n: int,
        condition: Any,
        dtype: torch.dtype | None,
        differentiable: bool,
        length: Any = None,
        mask: Any = None,
        known: Any = None,
        keep: Any = None,
        particles: int = 1,
    ) -> tuple[Any, Tensor]:
        """n rows, as a list if what gives their lengths is one, and their log densities."""
        flow, element = self.flow, self._element()
        check_count(n, flow.manifold, dtype or flow.dtype)
        if (known is None) != (keep is None):
            raise ValueError(
                "Inpainting needs both the `known` elements and which of them to `keep`."
            )
        if particles < 1 or particles % 1:
            raise ValueError(f"particles must be a positive integer, but it is {particles}.")
        home = flow.device or getattr(self.base, "device", None)
        device = with_float64(torch.device(home or CPU))
        with evaluating(flow), exact_arithmetic(device, differentiable):
            lengths, real = read_lengths(flow.manifold, n, length, mask)
            given = flags = None
            if known is not None:
                given = read_elements(element, known, "known").repeated(n, "known")
                lengths = (
                    given.lengths if lengths is None else given.fitted(lengths, "known").lengths
                )
                flags = read_flags(keep, lengths, "keep")
                # Kept elements come back as they were given, and not as they were rounded.
                original, given = given, checked(element, given, "known", flags)
            conditions, lengths = self._conditions(condition, n, lengths, real)
            if lengths is None:
                lengths = self._usual_lengths(n)
            dtype = dtype or (flow.dtype if given is None else original.values.dtype)
            request, points = _Request(lengths, real, flags, conditions), []
            like = torch.empty(0, dtype=dtype_taken(self.field, dtype), device=device)
            log_probs = like.new_empty(n * self.with_density, dtype=dtype)
            for rows in self._groups(lengths, 1 if given is None else particles):
                chunk = request.chunk(rows, like)
                start = None if given is None else given[rows].padded().to(device)
                x, logs = self._draw(chunk, start, like, particles)
                x = flow.manifold.project(x.to(dtype))
                if chunk.keep is not None:
                    x = where(chunk.keep, original[rows].padded().to(x), x)
                points.append((rows, x))
                if logs is not None:
                    log_probs[rows] = logs.to(dtype)
        parts = [given, real, *conditions.values()]
        is_list = any(isinstance(part, Ragged) and part.batch is None for part in parts)
        batch = None if is_list or depth(length) else torch.Size([n])
        empty = like.new_empty(0, *element.point_shape, dtype=dtype)
        return _gathered(points, lengths, batch, empty, home), log_probs.to(home)

    def carry_elements(
        self,
        x: Any,
        condition: Any,
        t0: float,
        t1: float,
        differentiable: bool | None,
        mask: Any = None,
        keep: Any = None,
    ) -> Any:
        """The log density of each row, or else the rows moved from t0 to t1."""
        flow, inputs = self.flow, [x, condition]
        inputs += condition.values() if isinstance(condition, Mapping) else []
        inputs += [row for part in inputs if isinstance(part, list | tuple) for row in part]
        with evaluating(flow), exact_arithmetic(CPU, wants_gradient(differentiable, *inputs)):
            original = read_elements(self._element(), x, "x")
            given, real = read_rows(flow.manifold, original, mask, "x")
            lengths, values, points = given.lengths, given.values, []
            flags = None if keep is None else read_flags(keep, lengths, "keep")
            conditions = self._conditions(condition, len(given), lengths, real)[0]
            request = _Request(lengths, real, flags, conditions)
            device = with_float64(flow.device or values.device)
            like = torch.empty(0, dtype=dtype_taken(self.field, values.dtype), device=device)
            log_probs = values.new_empty(len(given))
            with exact_arithmetic(device, torch.is_grad_enabled()):
                for rows in self._groups(lengths):
                    chunk = request.chunk(rows, like)
                    z = self.encode(filled(given[rows].padded().to(device), chunk.mask))
                    z = centred(self.space, z, chunk.mask) if self.with_density else z
                    end, integral = self.move(z, chunk, t0, t1)
                    if self.with_density:
                        start = self.law(chunk).log_prob(end, mask=chunk.mask)
                        log_probs[rows] = (start + integral - self._stretch(z, chunk)).to(values)
                        continue
                    moves = chunk.mask if chunk.keep is None else chunk.mask & ~chunk.keep
                    end = self.decode(end, values.dtype)
                    points.append((rows, where(moves, end, original[rows].padded().to(end))))
        if self.with_density:
            return log_probs if given.batch is None else log_probs.view(given.batch)
        return _gathered(points, lengths, given.batch, values[:0], values.device)

    def move(self, z: Tensor, chunk: Chunk, t0: float, t1: float) -> tuple[Tensor, Tensor]:
        """Padded rows of `space` moved from t0 to t1, and the integral of the divergence."""
        if self.field_is_zero and (self.is_closed_form or not torch.is_grad_enabled()):
            return z, z.new_zeros(len(z))
        space, per_row = sized(self.space, z), {"mask": chunk.mask}
        per_row |= {} if chunk.keep is None else {"keep": chunk.keep}
        if self.probes is not None:
            per_row["signs"] = rademacher(space, z, self.probes, self.generator)
        is_dict = isinstance(chunk.condition, Mapping)
        parts = chunk.condition if is_dict else {"": chunk.condition}
        parts = {name: part for name, part in parts.items() if part is not None}
        field = on_device(self.field, self.flow.device)

        def dynamics(z: Tensor, t: Tensor, *rows: Tensor) -> tuple[Tensor, Tensor | None]:
            own, condition = dict(zip(per_row, rows, strict=False)), rows[len(per_row) :]
            call = restricted(self.space, field, own["mask"], own.get("keep"))
            given = [dict(zip(parts, condition, strict=True))] if is_dict else condition
            return self._motion(space, call, z, t, own.get("signs"), given)

        solver = Solver(space, dynamics, self.accuracy, length_scale_of(self.field), True)
        return solver(z, t0, t1, *per_row.values(), *parts.values())

    @property
    def is_closed_form(self) -> bool:
        """Whether the flow is its base, and that a chain's mixture."""
        return self.field_is_zero and isinstance(self.base, ChainMixture)

    def _element(self) -> Manifold:
        if isinstance(self.field, MultiScaleField):
            raise ValueError(
                "This field reads all of a row at once. For `mask`, `length`, `known` and `keep`, "
                "fit on Chain(element)."
            )
        return element_of(self.flow.manifold)

    def law(self, chunk: Chunk) -> Any:
        """The base under the chunk's condition."""
        return base_given(self.base, chunk.condition, self.guidance)

    def _stretch(self, z: Tensor, chunk: Chunk) -> Tensor | float:
        return self.chart.log_det(z, chunk.mask) if isinstance(self.chart, ElementChart) else 0.0

    def _draw(
        self, chunk: Chunk, known: Tensor | None, like: Tensor, particles: int
    ) -> tuple[Tensor, Tensor | None]:
        law, (mask, keep, _) = self.law(chunk), chunk
        if self.is_closed_form:
            x = law.fill(mask, self.generator, known, keep, int(particles))
            return x, law.log_prob(x, mask=mask) if self.with_density else None
        z = law.sample(
            len(mask), generator=self.generator, dtype=like.dtype, device=like.device, mask=mask
        )
        z = filled(z, mask)
        if known is not None and keep is not None:
            # Under rigid motion, the noise lies round the kept elements.
            known = self.encode(known)
            shift = known - centred(self.space, known, mask, keep)
            z = where(keep, known, z + where(keep.any(1), shift, 0))
        end, integral = self.move(z, chunk, 0.0, 1.0)
        x = end if self.chart is None else self.chart.decode(end.double())
        free = centred(self.flow.manifold, x, mask)
        x = free if keep is None else where(keep.any(1), x, free)
        if not self.with_density:
            return x, None
        return x, law.log_prob(z, mask=mask) - integral - self._stretch(end, chunk)

    def _groups(self, lengths: Tensor, particles: int | None = None) -> Iterator[Tensor]:
        """Rows to solve together. A field that takes no mask gets no padding."""
        ratio, element = _LENGTH_RATIO if takes(self.field, "mask") else 1, self._element()
        lengths, order = lengths.sort(stable=True)
        start, scale = 0, 8 if self.flow.device and self.flow.device.type == "cuda" else 1
        while start < len(order):
            stop = int(torch.searchsorted(lengths, int(ratio * int(lengths[start])), right=True))
            length = int(lengths[stop - 1])
            count = _ELEMENTS // length
            if self.is_closed_form and particles:
                count = min(_PARTICLES, _DRAWN_ELEMENTS * particles // length) // particles
            elif self.with_density and not self.is_closed_form:
                tangents = self.probes or length * element.dim
                count = min(
                    count, _TANGENT_NUMBERS // (tangents * length * math.prod(element.point_shape))
                )
            if isinstance(self.field, ElementField) and self.field.messages is not None:
                count = min(count, _PAIRS // length**2)
            stop = min(stop, start + max(1, scale * count))
            yield order[start:stop]
            start = stop

    def _usual_lengths(self, n: int) -> Tensor:
        if not isinstance(self.field, ElementField) or self.field.length is None:
            raise ValueError("Pass `length`: one for all rows, or one for each.")
        return torch.full((n,), self.field.length)

    def _conditions(
        self,
        condition: Any,
        n: int,
        lengths: Tensor | None,
        real: Ragged | None,
    ) -> tuple[Conditions, Tensor | None]:
        columns, field = self.flow._names.columns, self.field
        encoder = field.encoder if isinstance(field, ElementField) else None
        needs, accepts = takes_condition(field)
        if isinstance(self.base, ChainMixture):
            encoder = self.base.network.encoder
            needs = accepts = encoder is not None
        refuse_mismatch(condition, needs or bool(columns), accepts, self.guidance)
        if condition is None:
            return {}, lengths
        columns = columns or guess_columns(condition, n, lengths)
        labels = encoder.labels if isinstance(encoder, Conditioning) else None
        return read_conditions(columns, condition, n, lengths, real, labels)


def _gathered(
    chunks: list[tuple[Tensor, Tensor]],
    lengths: Tensor,
    batch: torch.Size | None,
    empty: Tensor,
    device: Any,
) -> Any:
    """The chunks' rows in their first order: a tensor with this batch shape, or else a list."""
    rows: list[Any] = [None] * len(lengths)
    if batch is not None and chunks:
        order = torch.cat([index for index, _ in chunks]).argsort()
        x = torch.cat([x for _, x in chunks])[order.to(empty.device)]
        return x.view(*batch, *x.shape[1:]).to(device)
    for index, x in chunks:
        for place, length, row in zip(
            index.tolist(), lengths[index].tolist(), x.to(device), strict=True
        ):
            rows[place] = row[:length]
    return rows if batch is None else empty.view(*batch, 0, *empty.shape[1:]).to(device)
