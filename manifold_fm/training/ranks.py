"""Data-parallel training under `torchrun`. With one process, nothing here does anything."""

import atexit
import os
from collections.abc import Iterable, Sequence
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


class Ranks:
    """This process's place among those that train one model."""

    def __init__(self) -> None:
        joined = dist.is_available() and dist.is_initialized()
        if not joined and int(os.environ.get("WORLD_SIZE", 1)) > 1:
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
