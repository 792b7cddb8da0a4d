"""The arguments of `fit` that hold rows."""

from dataclasses import replace

from torch.utils.data import DataLoader

from ...couplings import Coupling, Paired
from ...fields.names import ConditionNames
from ...manifolds.base import Manifold
from .loaders import Stream
from .rows import Rows
from .simulator import Simulator


def read_inputs(
    manifold: Manifold,
    names: ConditionNames,
    coupling: Coupling | None,
    data: tuple,
    validation: tuple,
    source: tuple,
) -> tuple[Rows | Stream | Simulator, Rows | None, Rows | None]:
    """The training, validation and source rows, from (points, condition, ...) tuples."""
    rows: Rows | Stream | Simulator
    if not isinstance(data[0], DataLoader) and not callable(data[0]):
        rows = Rows.of(manifold, "data", names, *data)
        names.grows &= len(names.columns) < 2  # A table's other rows may bring no untrained label.
    elif any(part is not None for part in data[1:]):
        raise ValueError(
            "A DataLoader or a simulator brings its own conditions, as (points, condition), and "
            "takes no `weights`. Weigh a loader's rows by its sampler."
        )
    else:
        kind = Stream if isinstance(data[0], DataLoader) else Simulator
        rows = kind(manifold, data[0], names)
    held = None if validation[0] is None else Rows.of(manifold, "validation", names, *validation)
    sources = None if source[0] is None else Rows.of(manifold, "source", names, *source)
    if held and isinstance(rows, Rows) and (held.condition is None) != (rows.condition is None):
        raise ValueError("With `validation`, pass both `condition` and `validation_condition`.")
    if isinstance(coupling, Paired):
        if sources is None or not isinstance(rows, Rows) or len(sources) != len(rows):
            raise ValueError("Paired() needs a `source` with one row for each row of data.")
        if held is not None:
            raise ValueError("Paired() takes no `validation`, whose rows have no pairs.")
        return replace(rows, source=sources.points), held, None
    return rows, held, sources
