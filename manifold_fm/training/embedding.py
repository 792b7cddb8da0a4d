"""The embedding that suits some rows' conditions."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .._modes import evaluating
from ..fields.embeddings import SUMMARY_WIDTH, Embedding, Encoder, Features, Labels, run_encoder
from ..fields.names import Column, label_counts
from ..manifolds.charts import Whitening
from ..manifolds.warps import Warp, usual_range
from .rows.rows import Rows

_SURVEYED_NUMBERS, _FEWEST_ROWS, _MOST_ROWS = 2**20, 200, 20_000
# Lighter tails do a network no harm, and a warp would bend what was linear in them.
_HEAVY_KURTOSIS = 8.0


def embedding_for(
    rows: Rows, columns: Sequence[Column], encoder: nn.Module | None, width: int
) -> Labels | Embedding | None:
    """That of a flow's field."""
    if rows.label_values is not None:
        return Labels(rows.label_values, width)
    return None if rows.condition is None else reader_for(rows, columns, encoder, width)


def reader_for(
    rows: Rows,
    columns: Sequence[Column],
    encoder: nn.Module | None,
    width: int,
    summary_width: int = SUMMARY_WIDTH,
    layers: int = 0,
) -> Features | Encoder:
    """The embedding of rows that have features."""
    assert rows.condition is not None
    if encoder is not None:
        with evaluating(encoder), torch.no_grad():
            outputs = run_encoder(encoder, rows.condition[:2], columns).shape[1]
        return Encoder(
            encoder, rows.condition.shape[1:], outputs, width, columns, summary_width, layers
        )
    values, shape = usual_features(rows, columns)[0], rows.condition.shape[1:] or (1,)
    warp = _tail_warp(values)
    whitening = Whitening.of(warp.encode(values), rotated=False)
    scales = whitening.shift.view(shape), without_codes(whitening.spread, columns).view(shape)
    return Features(*scales, width, warp, columns, summary_width, layers)


def usual_features(rows: Rows, columns: Sequence[Column]) -> tuple[Tensor, Tensor]:
    """Some rows' (n, k) features with the median for each stray code, and which were such."""
    assert rows.condition is not None
    count = min(_MOST_ROWS, max(_FEWEST_ROWS, _SURVEYED_NUMBERS // rows.condition[0].numel()))
    condition = rows.resampled(count).condition
    assert condition is not None
    values = condition.reshape(len(condition), -1).double()
    low, high = usual_range(values)
    stray = (values < low) | (values > high)
    return torch.where(stray, values.median(0).values, values), stray


def without_codes(spread: Tensor, columns: Sequence[Column]) -> Tensor:
    """The spreads, infinite where a table has the code of a label, which is no quantity."""
    return spread.index_fill(0, torch.tensor(list(label_counts(columns))).long(), math.inf)


def _tail_warp(values: Tensor) -> Warp:
    """A warp of the heavy-tailed ones among (n, k) features."""
    table = values.new_zeros(6, values.shape[1])
    heavy = ((values - values.mean(0)) / values.std(0)).pow(4).mean(0) > _HEAVY_KURTOSIS
    if heavy.any() and (warp := Whitening.of(values[:, heavy], "usual", rotated=False).warp):
        table[:, heavy] = warp.table
    return Warp(table)
