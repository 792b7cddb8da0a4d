"""Flow matching in flat space, against the closed form of the Gaussian flow.

The plain trainer learns the exact marginal field, and data of low rank pull the noise onto their
subspace.
"""

import matplotlib.pyplot as plt
import torch
from _cli import arguments
from torch import nn

import manifold_fm as mfm


class Network(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(3, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, 2)
        )

    def forward(self, x, t):
        return self.layers(torch.cat([x, 4 * t[..., None] - 2], -1))


def draw(ax, title, trajectory):
    ax.scatter(*trajectory[0].T, s=8, color="0.5", linewidths=0)
    mfm.plots.trajectories(plane, trajectory, ax)
    ax.set(title=title, aspect="equal", xlabel="", ylabel="")


options = arguments(__doc__, "euclidean_equivalence.png")
torch.manual_seed(0)
plane, mean = mfm.Euclidean(2), torch.tensor([4.0, 1.0])
exact = mfm.GaussianFlow(0, 1, mean, torch.tensor([[0.5, -0.6], [-0.6, 1.5]]))
collapsing = mfm.GaussianFlow(0, 1, mean, mfm.LowRank(torch.tensor([[-0.6], [0.8]]), 1.5))

flow = mfm.Flow(plane, Network(), base=exact.base)
trainer = mfm.Trainer(flow, batch_size=1024, learning_rate=1e-2)
trainer.fit(exact.sample(200_000), steps=300 if options.quick else 10_000, seed=0)

t = torch.rand(20_000)
x = exact.sample(1, t)[0]
target = exact.velocity(x, t)
with torch.no_grad():
    error = (flow.field(x, t) - target).norm() / (target - mean).norm()
print(f"The learned field is within {error:.1%} of the exact one, beyond its constant drift.")

x0, times = exact.base.sample(60), torch.linspace(0, 1, 33)
figure, axes = plt.subplots(1, 3, figsize=(13, 4), sharex=True, sharey=True, layout="constrained")
draw(axes[0], "Exact", exact.transport(x0[None], times))
learned = mfm.integrate(plane, flow.field, x0, trajectory=times.tolist())
draw(axes[1], f"Learned (field error {error:.1%})", learned)
draw(axes[2], "Exact, onto data of rank 1", collapsing.transport(x0[None], times))
figure.savefig(options.out, dpi=130)
print(f"Wrote {options.out}")
