"""The linear layers of the library's own networks."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from .._modes import has_fast_bfloat16, is_plain
from .._random import generator

# From these sizes up, bfloat16 pays for its casts, and a convolution for its set-up.
_BFLOAT16_WIDTH, _CONVOLUTION_WIDTH, _CONVOLUTION_ROWS = 64, 128, 768
_MOST_LAYERS = 64


class Dense(nn.Linear):
    """A float32 layer with torch's usual starting weights, drawn from the current stream."""

    def __init__(self, inputs: int, outputs: int):
        super().__init__(inputs, outputs, dtype=torch.float32)

    def reset_parameters(self) -> None:
        bound = self.in_features**-0.5
        for weights in () if self.weight.is_meta else (self.weight, self.bias):
            nn.init.uniform_(weights, -bound, bound, generator(weights.device))

    def forward(self, x: Tensor, bfloat16: bool = False) -> Tensor:
        width = min(self.weight.shape)
        dtype = torch.bfloat16 if bfloat16 and width >= _BFLOAT16_WIDTH else self.weight.dtype
        x, weight, bias = x.to(dtype), self.weight.to(dtype), self.bias.to(dtype)
        wide = width >= _CONVOLUTION_WIDTH and x.is_cpu and dtype == torch.float32
        if not wide or torch.compiler.is_compiling() or len(x) < _CONVOLUTION_ROWS:
            return functional.linear(x, weight, bias)
        # Convolutions go to oneDNN and matrix products to MKL, which is half as fast on AMD.
        image = x.reshape(1, len(x), 1, -1).permute(0, 3, 1, 2)
        out = functional.conv2d(image, weight[..., None, None], bias)
        return out.permute(0, 2, 3, 1).reshape(len(x), -1)


def hidden_layers(width: int, count: int) -> nn.ModuleList:
    """`count` square layers. The limit keeps a small file from asking for a huge model."""
    if not 0 <= count <= _MOST_LAYERS:
        raise ValueError(f"layers must lie between 0 and {_MOST_LAYERS}, not {count}.")
    return nn.ModuleList(Dense(width, width) for _ in range(count))


def trains_in_bfloat16(network: nn.Module, inputs: Tensor) -> bool:
    """Whether a float32 network that allows it should, in this call."""
    training = network.training and torch.is_grad_enabled() and is_plain(inputs)
    return training and has_fast_bfloat16(inputs.device)
