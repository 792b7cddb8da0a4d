"""Locate a source on the sky from the time series of three detectors, by simulation.

A pulse reaches each detector at a time that depends on the source's direction, and with a strength
that depends on which way the detector faces. A small CNN reads the noisy series.
"""

import matplotlib.pyplot as plt
import torch
from _cli import arguments
from torch import nn

import manifold_fm as mfm

SPHERE, TIMES = mfm.Sphere(2), torch.linspace(-3, 3, 48)
PLACES = torch.tensor([[1.0, 0, 0], [-0.5, 0.9, 0], [-0.5, -0.9, 0]])
FACING = torch.tensor([[0, 0, 1.0], [0, 0.6, -0.8], [0.6, 0, 0.8]])


def simulate(n):
    """n directions, (n, 3), and what the detectors record of each, (n, 3, 48)."""
    source = SPHERE.random_uniform(n)
    arrival = 0.6 * torch.rand(n, 1) - 0.3 - 1.5 * source @ PLACES.T
    strength = (0.8 + 0.4 * torch.rand(n, 1)) * (1 + 0.6 * source @ FACING.T)
    pulse = torch.exp(-2 * (TIMES - arrival[..., None]) ** 2)
    return source, strength[..., None] * pulse + 0.2 * torch.randn(n, 3, len(TIMES))


args = arguments(__doc__, "posterior")
torch.manual_seed(0)
cnn = nn.Sequential(
    *(nn.Conv1d(3, 16, 6, stride=2), nn.SiLU(), nn.Conv1d(16, 16, 4, stride=2), nn.SiLU()),
    *(nn.Flatten(), nn.Linear(160, 32)),
)
flow = mfm.fit(simulate, SPHERE, encoder=cnn, max_seconds=2 if args.quick else 60, seed=0)

sources, series = simulate(100 if args.quick else 1000)
found = mfm.metrics.coverage(flow, sources, condition=series, levels=torch.arange(1, 10) / 10)
print(f"The 50% and 90% regions hold {found.covered[4]:.0%} and {found.covered[8]:.0%} of sources")

figure, axes = plt.subplots(1, 3, figsize=(15, 4.6), layout="constrained")
axes[0].plot(TIMES, series[0].T)
axes[0].set(xlabel="time", title="One observation")
mfm.plots.density(flow, axes[1], condition=series[0], resolution=30 if args.quick else 140)
mfm.plots.samples(SPHERE, sources[0], axes[1], marker="*", s=150, color="limegreen")
mfm.plots.samples(SPHERE, flow.mode(series[0]), axes[1], marker="+", s=100, color="black")
axes[1].set_title("Its posterior, source (★) and mode (+)")
mfm.plots.coverage(found, axes[2]).set_title(f"Coverage of {len(sources):,} sources")
figure.savefig(args.out, dpi=110)
print(f"Wrote {args.out}")
