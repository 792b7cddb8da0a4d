"""CUDA graphs, which replay a step's many small kernels with one launch."""

import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

_WARM_UP_CALLS = 2


class Captured:
    """`function` over CUDA tensors of fixed shapes, replayed as a graph after its first calls.

    A function that waits on the host cannot be a graph, and keeps running eagerly. A replay
    overwrites the tensors that the one before it returned.
    """

    def __init__(self, function: Callable[..., Sequence[Tensor]]):
        self.function = function
        self.calls = 0
        self.waits_on_host = False
        self.graph: torch.cuda.CUDAGraph | None = None
        self.stream = torch.cuda.Stream()

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        self.calls += 1
        if self.waits_on_host:
            return self.function(*inputs)
        if self.calls <= _WARM_UP_CALLS:
            return self._warm_up(inputs)
        if self.graph is None:
            self.inputs = [tensor.clone() for tensor in inputs]
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph, stream=self.stream):
                self.outputs = self.function(*self.inputs)
        else:
            torch._foreach_copy_(self.inputs, inputs)
        self.graph.replay()
        return self.outputs

    def _warm_up(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """Run on the capturing stream. The first call fills caches, and the second is watched."""
        self.stream.wait_stream(torch.cuda.current_stream())
        mode = torch.cuda.get_sync_debug_mode()
        with torch.cuda.stream(self.stream), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                outputs = self.function(*inputs)
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        torch.cuda.current_stream().wait_stream(self.stream)
        self.waits_on_host = self.calls == _WARM_UP_CALLS and any(
            "called a synchronizing" in str(warning.message) for warning in caught
        )
        return outputs
