"""Format 1, which listed constructor calls, read as format 2."""

import re
from typing import Any

from torch import Tensor

from ..fields.multiscale import MultiScaleField, some_points
from ..paths.blur import BlurPath
from ..paths.premetric import default_path
from .charted import ChartedField
from .kinds import KINDS
from .storage import Contents, rebuild

# A class became the kind of its name in snake case, and its arguments that kind's entries in
# order, but for these.
_RENAMED = {
    "SO3": "so3",
    "SPD": "spd",
    "Clock": "two_stage",
    "LinearClock": "straight",
    "MultiScaleField": "multiscale_field",
    "clock": "schedule",
    "head_start": "first_log_snr",
}
_DEFAULTS = {"curvature": -1.0, "metric": "affine", "width": 128, "layers": 2, "waves": 32}
_DEFAULTS |= {"speed": 1.0, "first_log_snr": 0.0}


def rebuild_format_1(
    description: dict[str, Any], tensors: dict[str, Tensor], own: dict[str, Any]
) -> Contents:
    """`rebuild`, for a file of format 1."""
    parts = dict(zip(("manifold", "field", "base"), description["parts"], strict=True))
    description = description | {
        "model": description["class"] if description["class"] == "FlowMap" else "Flow",
        "parts": parts | {"path": None, "coupling": None},
        "objects": [_entry(call) for call in description["objects"]],
        "label_names": [],
    }
    tensors = {re.sub(r"(?<=network\.)depth_waves$", "snr_waves", k): v for k, v in tensors.items()}
    model = rebuild(description, tensors, own)
    field = model.field.inner if isinstance(model.field, ChartedField) else model.field
    if not isinstance(field, MultiScaleField) or not field.needs_recipe:
        return model
    space, schedule = field.manifold, field.schedule
    if schedule.switch_time == 1:
        return model._replace(path=default_path(space, schedule))
    # The noise scale was not saved. It is the speed, measured by the metric.
    stored_length = space.tangent_basis(some_points(space)[0]).norm() / space.dim**0.5
    return model._replace(path=BlurPath(space, schedule, field.speed / float(stored_length)))


def _entry(call: dict[str, Any]) -> dict[str, Any]:
    name, args = call["class"], call["args"]
    kind = _RENAMED.get(name, re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())
    names = KINDS[kind].attributes if kind in KINDS else {}
    args = [args] if kind == "product" else [args[0], sum(args)] if kind == "two_stage" else args
    entry = {} if kind == "features" else {key: _DEFAULTS.get(key) for key in names}
    entry |= dict(zip(names, args, strict=False))
    entry |= {_RENAMED.get(key, key): value for key, value in call["kwargs"].items()}
    # Only `fit` gave a field a speed.
    return entry | {"kind": kind, "needs_recipe": entry.get("speed") != 1.0}
