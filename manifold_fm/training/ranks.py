"""Data-parallel training under `torchrun`. With one process, nothing here does anything."""

import atexit
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ..fields.names import ConditionNames
from .rows.rows import Rows

T = TypeVar("T")


class Ranks:
    """This process's place among those that train one model."""

    def __init__(self, distributed: bool = True) -> None:
        joined = distributed and dist.is_available() and dist.is_initialized()
        if distributed and not joined and int(os.environ.get("WORLD_SIZE", 1)) > 1:
            dist.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo")
            atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
            joined = True
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if joined else (0, 1)

    def agree(self, value: T) -> T:
        """The first rank's value."""
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box)
        return box[0]

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in order."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def pooled(self, rows: Rows, names: ConditionNames, own: ConditionNames) -> Rows:
        """The rows of all ranks that hold different ones.

        Text labels come coded by this rank's `own` names, and leave coded by the `names` of all.
        """
        if self.size == 1:
            return rows
        names.join(self.gather(own))
        if rows.condition is not None:
            rows = replace(rows, condition=names.recoded(rows.condition, own))
        keys = self.gather((len(rows), int(rows.hashes().sum())))
        is_first = keys.index(keys[self.rank]) == self.rank
        pieces = self.gather(replace(rows, weights=rows.mass).map(Tensor.cpu) if is_first else None)
        joined = Rows.join([piece for piece in pieces if piece])
        return joined.map(lambda part: part.to(rows.points.device))

    def share(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite tensors with the first rank's."""
        for tensor in tensors if self.size > 1 else ():
            dist.broadcast(tensor.detach(), 0)

    def mean(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """Each tensor's mean over the ranks, in one message."""
        if self.size == 1:
            return tensors
        flat = torch.cat([tensor.flatten() for tensor in tensors]) / self.size
        dist.all_reduce(flat)
        parts = flat.split([tensor.numel() for tensor in tensors])
        return [part.view_as(like).to(like) for part, like in zip(parts, tensors, strict=True)]
