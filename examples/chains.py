"""Learn simulated backbones of any length, made of helices and straight runs, and continue one."""

import matplotlib.pyplot as plt
import torch
from _cli import arguments

import manifold_fm as mfm

args = arguments(__doc__, "chains")
torch.manual_seed(0)
rotations = mfm.SO3()
poses = mfm.Product(rotations, mfm.Euclidean(3))
n, longest = 100 if args.quick else 4000, 40

# Each link is one unit long. It turns as a helix does, or hardly at all, and seldom changes kind.
kinds = ((torch.rand(n, longest) < 0.07).cumsum(1) + torch.randint(2, (n, 1))) % 2
turns = torch.tensor([[0.35, 0, 0.9], [0, 0, 0]])[kinds] + 0.06 * torch.randn(n, longest, 3)
frames = [rotations.random_uniform(n)]
for turn in rotations.from_rotation_vector(turns).unbind(1)[1:]:
    frames.append(frames[-1] @ turn)
frames = torch.stack(frames, 1)
positions = (frames[..., 0] + 0.02 * torch.randn(n, longest, 3)).cumsum(1)
lengths = torch.randint(15, longest + 1, (n,))
rows = [row[:length] for row, length in zip(poses.join(frames, positions), lengths, strict=True)]

flow = mfm.fit(rows, mfm.Chain(poses, rigid=True), max_seconds=2 if args.quick else 60, seed=0)
known = max(rows, key=len)
keep = torch.arange(len(known)) < len(known) // 2
panels = {
    "Data": rows[:4],
    "Generated": flow.sample(4, length=[20, 30, 40, 60]),
    "Continued from the black half": flow.sample(4, known=known, keep=keep),
}

figure = plt.figure(figsize=(13, 10), layout="constrained")
for strip, (title, chains) in zip(figure.subfigures(3), panels.items(), strict=True):
    strip.suptitle(title)
    for ax, chain in zip(
        strip.subplots(1, 4, subplot_kw={"projection": "3d"}), chains, strict=True
    ):
        ax.plot(*poses.split(chain)[1].T, ".-")
        if "black" in title:
            ax.plot(*poses.split(known[keep])[1].T, "k.-")
        ax.set(aspect="equal", xticks=[], yticks=[], zticks=[])
figure.savefig(args.out, dpi=100)
print(f"Wrote {args.out}")
