"""Networks that turn a condition into a vector."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from .._inputs import refuse_rows
from .._modes import with_float64
from ..manifolds.warps import Warp
from .conditions import Encoded, as_condition
from .layers import Dense, hidden_layers
from .names import Column, as_columns, label_counts, places

# Past this many deviations a value counts by its logarithm, so that none swamps the rest.
_LINEAR_RANGE = 4.0
SUMMARY_WIDTH = 64


def squashed(standard: Tensor) -> Tensor:
    """Standardised values, with the far ones drawn in."""
    return _LINEAR_RANGE * (standard / _LINEAR_RANGE).asinh()


class Labels(nn.Module):
    """Embeds the sorted integer labels `values` as vectors of `width` numbers."""

    def __init__(self, values: Tensor, width: int):
        super().__init__()
        self.values, self.width = values, width
        self.table = nn.Parameter(torch.zeros(len(values), width, dtype=torch.float32))

    def check(self, condition: Any, batch: Sequence[int]) -> Tensor:
        """The labels, one per row. Refuses those that training did not see."""
        labels = as_condition(condition, batch, ())
        known = f"is not one of the training labels {self.values[:20].tolist()}."
        refuse_rows(~torch.isin(labels, self.values.to(labels.device)), "condition", known)
        return labels.long()

    def forward(self, labels: Tensor, batch: Sequence[int]) -> tuple[Tensor, Tensor]:
        """The (rows, width) embedding, which is NaN for an unknown label, and classes from 1 up."""
        labels, values = labels.expand(tuple(batch)).flatten(), self.values.to(labels.device)
        index = torch.searchsorted(values[:-1], labels.contiguous())
        unknown = (values[index] != labels)[:, None]
        return self.table.index_select(0, index).masked_fill(unknown, torch.nan), index + 1


class Embedding(nn.Module):
    """Embeds conditions of one `shape` as `width` numbers, which are linear in their summary.

    The summary has `summary_width` numbers, and comes from a residual MLP with `layers` hidden
    layers. A solve takes it once for each observation, by `encode`.
    """

    def __init__(
        self, shape: Sequence[int], inputs: int, width: int, summary_width: int, layers: int
    ):
        super().__init__()
        self.shape, self.width = tuple(shape), width
        self.summary_width, self.layers = summary_width, layers
        self.inner, self.outer = Dense(inputs, summary_width), Dense(summary_width, width)
        self.hidden = hidden_layers(summary_width, layers)

    def prepare(self, condition: Tensor) -> Tensor:
        """What no weight affects, of (n, *shape) conditions."""
        return condition

    @abstractmethod
    def _first_layer(self, prepared: Tensor) -> Tensor: ...

    def summarise(self, prepared: Tensor) -> Tensor:
        """The (n, summary_width) summaries of prepared conditions."""
        h = silu(self._first_layer(prepared.to(self.inner.weight.device)))
        for layer in self.hidden:
            h = h + silu(layer(h))
        return h

    def encode(self, condition: Tensor) -> Tensor:
        """The summaries of (n, *shape) conditions."""
        return self.summarise(self.prepare(condition))

    def check(self, condition: Any, batch: Sequence[int]) -> Tensor:
        """The conditions, one in each row."""
        return as_condition(condition, batch, self.shape)

    def forward(self, condition: Tensor | Encoded, batch: Sequence[int]) -> tuple[Tensor, Tensor]:
        """The (rows, width) embedding, and the class 0 for each row."""
        if isinstance(condition, Encoded):
            out = self.outer(condition.summary)
        else:
            own = condition.shape[: max(0, condition.ndim - len(self.shape))]
            rows = condition.expand(*own, *self.shape).reshape(-1, *self.shape)
            out = self.outer(self.encode(rows)).view(*own, -1)
            out = out.expand(*batch, -1).reshape(-1, self.width)
        return out, torch.zeros(out.shape[0], dtype=torch.long, device=out.device)


class Features(Embedding):
    """Reads features of the shape of `mean`, standardised by it and by `spread`.

    With a `warp`, the flattened features pass through it first, and far ones are drawn in. Each
    label of a table's `columns` has a vector of its own.
    """

    def __init__(
        self,
        mean: Tensor,
        spread: Tensor,
        width: int,
        warp: Warp | None = None,
        columns: Sequence[Column] | None = None,
        summary_width: int | None = None,
        layers: int | None = None,
    ):
        super().__init__(
            mean.shape, mean.numel(), width, summary_width or SUMMARY_WIDTH, layers or 0
        )
        self.mean, self.spread, self.warp = mean, spread, warp
        self.columns = as_columns(columns)
        counts = label_counts(self.columns)
        self.label_places = list(counts)
        *self.first_codes, count = accumulate(counts.values(), initial=0)
        if count:
            self.table = nn.Parameter(torch.zeros(count, self.summary_width, dtype=torch.float32))

    def prepare(self, condition: Tensor) -> Tensor:
        """The features at unit scale, and then each label's row in the `table`."""
        condition = condition.reshape(-1, self.mean.numel()).to(with_float64(condition.device))
        values = condition.double() if self.warp is None else self.warp.encode(condition.double())
        values = (values - self.mean.to(values).flatten()) / self.spread.to(values).flatten()
        values = values if self.warp is None else squashed(values)
        if self.label_places:
            codes = condition[:, self.label_places].to(values)
            values = torch.cat([values, codes + codes.new_tensor(self.first_codes)], 1)
        return values.to(torch.promote_types(self.inner.weight.dtype, torch.float32))

    def _first_layer(self, prepared: Tensor) -> Tensor:
        h = self.inner(prepared[:, : self.inner.in_features])
        if not self.label_places:
            return h
        codes = prepared[:, self.inner.in_features :].long()
        return h + nn.functional.embedding(codes, self.table).sum(1)


class Encoder(Embedding):
    """Reads the `outputs` numbers that the user's `encoder` gives for each row."""

    def __init__(
        self,
        encoder: nn.Module,
        shape: Sequence[int],
        outputs: int,
        width: int,
        columns: Sequence[Column] | None = None,
        summary_width: int = SUMMARY_WIDTH,
        layers: int = 0,
    ):
        super().__init__(shape, outputs, width, summary_width, layers)
        self.encoder, self.outputs, self.columns = encoder, outputs, as_columns(columns)

    def _first_layer(self, prepared: Tensor) -> Tensor:
        return self.inner(run_encoder(self.encoder, prepared, self.columns))


def run_encoder(encoder: nn.Module, condition: Tensor, columns: Sequence[Column]) -> Tensor:
    """The encoder's (n, k) output. It gets floats in its own dtype, and a table as a dict."""
    weights = (weight for weight in encoder.parameters() if weight.is_floating_point())
    like, n = next(weights, torch.empty(0, device=condition.device)), condition.shape[0]

    def taken(values: Tensor, is_whole: bool) -> Tensor:
        return values.to(like.device, torch.long if is_whole else like.dtype, copy=True)

    for column, at in () if torch.compiler.is_compiling() else places(columns):
        if column.kind == "integer":
            problem = "is no whole number, as the encoder was trained on. Train it on floats."
            refuse_rows((condition[:, at] % 1).any(1), f"condition[{column.name!r}]", problem)
    given: Any = {
        c.name: taken(condition[:, at].reshape(n, *c.shape), c.kind in ("label", "integer"))
        for c, at in places(columns)
    }
    out = encoder(given or taken(condition, not condition.is_floating_point()))
    if not isinstance(out, Tensor) or out.shape[:1] != (n,) or not out.is_floating_point():
        found = f"{out.dtype} of shape {tuple(out.shape)}" if isinstance(out, Tensor) else type(out)
        raise ValueError(
            f"For {n} rows the encoder returned {found}. It must return floats of shape ({n}, k)."
        )
    return out[..., None].flatten(1)


class Conditioning(nn.Module):
    """Sums the embeddings of the named parts of a chain's condition, as (n, L or 1, width)."""

    def __init__(
        self,
        names: Sequence[str],
        per_element: Sequence[bool],
        readers: Sequence[Labels | Embedding],
    ):
        super().__init__()
        self.names, self.per_element = list(names), list(per_element)
        self.parts = nn.ModuleList(readers)

    @property
    def readers(self) -> list[Any]:
        """The embedding of each part."""
        return list(self.parts)

    @property
    def labels(self) -> dict[str, Tensor]:
        """The values that each part of labels may take."""
        pairs = zip(self.names, self.readers, strict=True)
        return {name: reader.values for name, reader in pairs if isinstance(reader, Labels)}

    def forward(self, condition: Tensor | Mapping[str, Tensor]) -> Tensor:
        parts = condition if isinstance(condition, Mapping) else {self.names[0]: condition}
        total: Any = 0
        for name, each, reader in zip(self.names, self.per_element, self.readers, strict=True):
            part = parts[name]
            is_labels = isinstance(reader, Labels)
            rows = (
                part.flatten().to(reader.table.device)
                if is_labels
                else part.reshape(-1, *reader.shape)
            )
            out = reader(rows, (len(rows),))[0]
            total = total + out.view(len(part), part.shape[1] if each else 1, -1)
        return total
