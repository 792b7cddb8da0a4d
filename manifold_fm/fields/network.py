"""The network behind the default field and the flow map."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, silu

from .._random import generator
from .grid import ScaleGrid
from .layers import Dense, hidden_layers, trains_in_bfloat16

_SNR_FREQUENCIES = (0.15, 0.3, 0.6, 1.2, 2.4, 4.8)
# In units of `length`. Farther out, fine detail is only noise that a solver would have to resolve.
_DETAILED_RADIUS = 30.0


class ResidualNetwork(nn.Module):
    """A residual MLP from (n, F) features and a noise level to (n, `outputs`), 0 at the start.

    It sees the features less `centre`, over `length`; `waves` random Fourier features of them
    (Tancik et al., 2020) up to the frequency `sharpest`, each faded in as the noise falls; and, if
    `grid` gives a (log size, window), a `ScaleGrid`. Where inputs and outputs match, a gated copy
    of the input joins the output. With `mixed_precision`, wide layers train in bfloat16 where the
    hardware has it. Coordinates and phases, and any derivative in the point, never do.
    """

    mixed_precision = True
    waves: Tensor
    snr_waves: Tensor

    def __init__(
        self,
        centre: Tensor,
        length: float,
        outputs: int,
        width: int = 128,
        layers: int = 2,
        waves: int = 32,
        grid: tuple[int, int] | None = None,
        sharpest: float = 8.0,
    ):
        super().__init__()
        inputs, real = len(centre), torch.float32
        self.centre, self.length, self.outputs = centre, length, outputs
        self.width, self.layers, self.wave_count, self.grid_shape = width, layers, waves, grid
        directions = torch.empty(inputs, waves, dtype=real)
        if not directions.is_meta:
            directions.normal_(generator=generator(directions.device))
            directions = normalize(directions, dim=0)
            directions *= torch.logspace(0, math.log10(sharpest), waves, dtype=real)
        self.register_buffer("waves", directions)
        self.register_buffer("snr_waves", torch.tensor(_SNR_FREQUENCIES, dtype=real))
        self.grid = None if grid is None else ScaleGrid(inputs, *grid)
        size = inputs + 2 * (waves + len(_SNR_FREQUENCIES)) + 2
        size += 0 if self.grid is None else self.grid.outputs
        self.gated = inputs == outputs and grid is None
        self.first = Dense(size, width)
        self.hidden = hidden_layers(width, layers)
        self.last = Dense(width, outputs + self.gated * (outputs + 1))
        nn.init.zeros_(self.last.weight)
        nn.init.zeros_(self.last.bias)

    def forward(
        self,
        features: Tensor,
        log_snr: Tensor,
        stage: Tensor,
        embedding: Tensor | None = None,
        class_index: Tensor | None = None,
    ) -> Tensor:
        """`stage`, (n,), is 0 or 1, and `embedding`, (n, width), joins the first layer."""
        dtype = self.waves.dtype
        mixed = (
            self.mixed_precision and dtype == torch.float32 and trains_in_bfloat16(self, features)
        )
        # Rows go last, where elementwise kernels are fast, and positions keep their digits.
        position = ((features - self.centre.to(features)) / self.length).T
        coarse, level = position.to(dtype), log_snr.to(dtype)
        phases, snr_phases = self.waves.T @ coarse, self.snr_waves[:, None] * level
        blur = self.waves.square().sum(0)[:, None] * (torch.exp(-2 * level) / -8)
        squared_radius = coarse.square().sum(0, keepdim=True)
        nearby = ((4 - squared_radius / _DETAILED_RADIUS**2) / 3).clamp(0, 1)
        fade = blur.clamp_min(-20).exp() * nearby
        parts = [coarse, phases.sin() * fade, phases.cos() * fade]
        parts += [snr_phases.sin(), snr_phases.cos(), stage.to(dtype)[None]]
        parts.append(torch.log(0.1 + squared_radius))
        if self.grid is not None:
            parts.append(self.grid(position, log_snr, class_index) * nearby)
        h = self.first(torch.cat(parts).T, mixed)
        h = silu(h if embedding is None else h + embedding.to(h.dtype))
        for layer in self.hidden:
            h = h + silu(layer(h, mixed))
        out = self.last(h, mixed).to(dtype)
        if not self.gated:
            return out
        plain, gates, shared_gate = out.split([self.outputs, self.outputs, 1], -1)
        # Bounded gates keep the growth linear, so no solution blows up.
        return plain + 4 * torch.tanh((gates + shared_gate) / 4) * coarse.T
