"""flow_matching on the sphere, set up as its user would, with its best settings."""

import math
import time

import torch
from flow_matching.path import GeodesicProbPath
from flow_matching.path.scheduler import CondOTScheduler
from flow_matching.solver import ODESolver, RiemannianODESolver
from flow_matching.utils import ModelWrapper
from flow_matching.utils.manifolds import Sphere
from torch import nn


class MLP(nn.Module):
    """Four hidden layers. Both libraries train and solve this same network."""

    def __init__(self, width):
        super().__init__()
        layers = [nn.Linear(4, width), nn.SiLU()]
        for _ in range(3):
            layers += [nn.Linear(width, width), nn.SiLU()]
        self.layers = nn.Sequential(*layers, nn.Linear(width, 3))

    def forward(self, x, t):
        return self.layers(torch.cat([x, t.expand(len(x))[:, None]], -1))


class Projected(ModelWrapper):
    """Constant along rays, so that the ambient divergence is the sphere's."""

    def forward(self, x, t):
        x = Sphere().projx(x)
        return Sphere().proju(x, self.model(x, t))


def train(network, points, batch, *, steps=math.inf, seconds=math.inf, rate=5e-3):
    """Adam with cosine decay, over a budget of steps or of time."""
    path, field = GeodesicProbPath(CondOTScheduler(), Sphere()), Projected(network)
    optimizer = torch.optim.Adam(network.parameters(), rate, fused=True)
    started, step = time.perf_counter(), 0
    while (done := max(step / steps, (time.perf_counter() - started) / seconds)) < 1:
        optimizer.param_groups[0]["lr"] = rate * (1 + math.cos(math.pi * done)) / 2
        x1 = points[torch.randint(len(points), (batch,), device=points.device)]
        t = torch.rand(batch, device=points.device)
        sample = path.sample(t=t, x_0=Sphere().projx(torch.randn_like(x1)), x_1=x1)
        loss = (field(sample.x_t, t) - sample.dx_t).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        step += 1
    return network


def sample(network, x0, method, setting):
    """`setting` is a tolerance for an adaptive method, and a number of steps for a fixed one."""
    if setting >= 1:
        solver = RiemannianODESolver(Sphere(), ModelWrapper(network))
        return solver.sample(x0, 1 / setting, method=method)
    grid = torch.tensor([0.0, 1.0], device=x0.device)
    end = ODESolver(Projected(network)).sample(x0, None, method, setting, setting, grid)
    return Sphere().projx(end)


def log_prob(network, x, method, setting):
    """The exact likelihood under a uniform base."""
    step, tolerance = (1 / setting, 1e-5) if setting >= 1 else (None, setting)
    return ODESolver(Projected(network)).compute_likelihood(
        x.clone(),
        lambda x0: torch.full_like(x0[:, 0], -math.log(4 * math.pi)),
        step,
        method,
        tolerance,
        tolerance,
        exact_divergence=True,
    )[1]
