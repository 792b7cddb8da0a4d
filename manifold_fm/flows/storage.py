"""A model as a list of described objects and its weights, read from their live state."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..fields.names import ConditionNames
from ..manifolds.base import Manifold
from ..manifolds.composite import leaves
from .kinds import KINDS, NAMES

_DTYPES = {str(d): d for d in (torch.float16, torch.bfloat16, torch.float32, torch.float64)}
_PARTS = ("manifold", "field", "base", "path", "coupling")


class Contents(NamedTuple):
    """All that a file holds of a model."""

    kind: str
    manifold: Manifold
    field: Any
    base: Any
    path: Any
    coupling: Any
    condition_shape: Sequence[int] | None
    names: ConditionNames
    dtype: torch.dtype | None
    history: dict[str, Any]
    weights: dict[str, Tensor]


def describe(model: Contents) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The JSON description and the tensors of a file."""
    writer = _Writer(model)
    description = {
        "model": model.kind,
        "parts": writer.parts,
        "objects": writer.objects,
        "dtype": model.dtype and str(model.dtype),
        "condition_shape": model.condition_shape,
        "label_names": model.names.labels,
        "columns": model.names.columns,
        "history": model.history,
    }
    return description, writer.tensors | {f"weights/{k}": v for k, v in model.weights.items()}


def own_parts(model: Contents) -> dict[str, Any]:
    """The parts whose classes are the user's, by their roles."""
    return _Writer(model).own | {"manifold": model.manifold}


def rebuild(
    description: dict[str, Any], tensors: dict[str, Tensor], own: dict[str, Any]
) -> Contents:
    """The inverse of `describe`, with the user's `own` parts. Our modules have no weights yet."""
    objects: list[Any] = []

    def build(value: Any) -> Any:
        if isinstance(value, list):
            return [build(item) for item in value]
        if not isinstance(value, dict):
            return value
        if "user" not in value:
            return tensors[value["tensor"]] if "tensor" in value else objects[value["object"]]
        if own.get(role := value["user"]) is None:
            raise ValueError(f"its {role} is your own. Pass it back in, as load(path, {role}=...).")
        if role != "manifold":
            return own[role]
        spaces = list(_users_manifolds(own[role]))[value["index"] :]
        if not spaces or _signature(spaces[0]) != value["signature"]:
            raise ValueError(f"it was saved with your own manifold of {value['signature']}.")
        return spaces[0]

    for entry in description["objects"]:
        if (kind := KINDS.get(entry["kind"])) is None:
            raise ValueError(f"it holds an unknown kind {entry['kind']!r}. Upgrade manifold_fm")
        values = [build(entry.get(name)) for name in kind.attributes]
        # Weights get no memory here, so a small file cannot ask for a huge model.
        with torch.device("meta") if issubclass(kind.cls, nn.Module) else nullcontext():
            objects.append((kind.build or kind.cls)(*values))
    manifold, field, base, path, coupling = (build(description["parts"][role]) for role in _PARTS)
    weights = {
        k.removeprefix("weights/"): v for k, v in tensors.items() if k.startswith("weights/")
    }
    dtype = description["dtype"] and _DTYPES[description["dtype"]]
    names = ConditionNames(description["label_names"], description.get("columns"))
    rest = description["condition_shape"], names, dtype, description["history"], weights
    return Contents(description["model"], manifold, field, base, path, coupling, *rest)


def _users_manifolds(manifold: Any) -> Iterator[Manifold]:
    return leaves(manifold, lambda space: type(space) not in NAMES)


def _signature(manifold: Manifold) -> str:
    return f"dimension {manifold.dim} and point shape {tuple(manifold.point_shape)}"


class _Writer:
    def __init__(self, model: Contents):
        self.spaces = list(_users_manifolds(model.manifold))
        self.objects: list[dict[str, Any]] = []
        self.tensors: dict[str, Tensor] = {}
        self.own: dict[str, Any] = {}
        self.seen: dict[int, Any] = {}
        self.parts = {role: self.describe(getattr(model, role), role) for role in _PARTS[:3]}
        for role in _PARTS[3:]:  # A model works without these, so it never asks for them back.
            before = self.own, dict(self.seen), list(self.objects)
            self.own = {}
            self.parts[role] = self.describe(getattr(model, role), role)
            if self.own:
                self.parts[role], self.seen, self.objects = "own", *before[1:]
            self.own = before[0]

    def describe(self, value: Any, role: str) -> Any:
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, np.generic | np.ndarray):
            return value.tolist()
        if isinstance(value, list | tuple):
            return [self.describe(item, role) for item in value]
        if id(value) not in self.seen:
            self.seen[id(value)] = value, self._describe_once(value, role)
        return self.seen[id(value)][1]

    def _describe_once(self, value: Any, role: str) -> dict[str, Any]:
        if isinstance(value, Tensor):
            self.tensors[name := f"constants/{len(self.tensors)}"] = value
            return {"tensor": name}
        if type(value) in NAMES:
            attributes = KINDS[NAMES[type(value)]].attributes.items()
            entry = {key: self.describe(getattr(value, name), key) for key, name in attributes}
            self.objects.append({"kind": NAMES[type(value)], **entry})
            return {"object": len(self.objects) - 1}
        # A second instance of the user's space stands for the first.
        for index, space in sorted(enumerate(self.spaces), key=lambda pair: pair[1] is not value):
            if type(space) is type(value) and _signature(space) == _signature(value):
                return {"user": "manifold", "index": index, "signature": _signature(space)}
        self.own[role] = value
        return {"user": role}
