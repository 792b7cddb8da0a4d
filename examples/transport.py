"""From one population on the sphere to another, with and without optimal transport."""

import matplotlib.pyplot as plt
import torch
from _cli import arguments

import manifold_fm as mfm

args = arguments(__doc__, "transport")
torch.manual_seed(0)
sphere, n = mfm.Sphere(2), 300 if args.quick else 4000
along = 200 * torch.rand(2, n) - 100
source = sphere.from_latlon(-40 + 3 * torch.randn(n), along[0])
target = sphere.from_latlon(35 + 15 * (along[1] / 20).sin() + 3 * torch.randn(n), along[1])

figure, axes = plt.subplots(
    1, 2, figsize=(14, 4.2), layout="constrained", subplot_kw={"projection": "mollweide"}
)
couplings = {"Independent pairs": None, "Optimal transport": mfm.OptimalTransport(sphere)}
for ax, (title, coupling) in zip(axes, couplings.items(), strict=True):
    seconds = 1 if args.quick else 25
    flow = mfm.fit(target, sphere, source=source, coupling=coupling, max_seconds=seconds, seed=0)
    paths = mfm.integrate(sphere, flow.field, source[:60], steps=30, trajectory=True)
    mfm.plots.samples(sphere, torch.cat([source, target]), ax, s=0.5, color="silver")
    mfm.plots.trajectories(sphere, paths, ax).set_title(title)
figure.savefig(args.out, dpi=110)
print(f"Wrote {args.out}")
