"""Densities on two triangle meshes: a trefoil knot's tube, and a flat maze with walls."""

import matplotlib.pyplot as plt
import numpy as np
import torch
from _cli import arguments

import manifold_fm as mfm

MAZE = """
#######
#..#..#
##.#.##
...#...
#######
"""


def knot(along=120, around=12):
    """A tube of quads round a trefoil, whose strands pass close to each other."""
    s = np.linspace(0, 2 * np.pi, along, endpoint=False)
    curve = np.stack(
        [np.sin(s) + 2 * np.sin(2 * s), np.cos(s) - 2 * np.cos(2 * s), -np.sin(3 * s)], 1
    )
    ahead = np.roll(curve, -1, 0) - np.roll(curve, 1, 0)
    side = np.cross(ahead, [0, 0, 1])
    axes = np.stack([side, np.cross(ahead, side)], 1)
    axes /= np.linalg.norm(axes, axis=-1, keepdims=True)
    angle = np.linspace(0, 2 * np.pi, around, endpoint=False)
    vertices = curve[:, None] + 0.5 * np.stack([np.cos(angle), np.sin(angle)], 1) @ axes
    grid = np.arange(along * around).reshape(along, around)
    quads = [np.roll(grid, shift, (0, 1)) for shift in [(0, 0), (1, 0), (1, 1), (0, 1)]]
    return mfm.Mesh(vertices.reshape(-1, 3), np.stack(quads, -1).reshape(-1, 4))


def maze():
    """A square for each '#'. The mesh welds the corners that they share."""
    rows, columns = np.nonzero([[cell == "#" for cell in row] for row in MAZE.split()[::-1]])
    cells = np.stack([columns, rows, 0 * rows], 1)
    corners = (cells[:, None] + [[0, 0, 0], [1, 0, 0], [1, 1, 0], [0, 1, 0]]).reshape(-1, 3)
    return mfm.Mesh(corners, np.arange(len(corners)).reshape(-1, 4))


def blobs(mesh, centres, width, n):
    """n points, each a short random walk from one of the centres."""
    x = mesh.project(torch.as_tensor(centres))[torch.randint(len(centres), (n,))]
    return mesh.exp(x, mesh.from_coordinates(x, width * torch.randn(n, 2)))


options = arguments(__doc__, "mesh.png")
torch.manual_seed(0)
n, seconds, resolution = (500, 1, 20) if options.quick else (10_000, 45, 110)
tube = knot()
cases = [
    ("A knotted tube", tube, tube.vertices[[9, 297, 585, 873, 1161]].float(), 0.3, "3d"),
    ("A maze", maze(), [[x, y, 0] for x in (0.8, 6.2) for y in (0.5, 2.6)], 0.35, None),
]
figure = plt.figure(figsize=(12, 5), layout="constrained")
for place, (title, mesh, centres, width, projection) in enumerate(cases, 1):
    train, test = blobs(mesh, centres, width, n + n // 10).split(n)
    flow = mfm.fit(train, mesh, max_seconds=seconds, seed=0)
    nll = -flow.log_prob(test, rtol=3e-3, atol=3e-3).mean()
    print(f"{title}: test NLL {nll:.2f}, against {mesh.log_volume:.2f} for the uniform density.")
    ax = figure.add_subplot(1, 2, place, projection=projection, title=title)
    mfm.plots.density(flow, ax, resolution=resolution)
figure.savefig(options.out, dpi=130)
print(f"Wrote {options.out}")
