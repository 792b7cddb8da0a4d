"""Conditional tasks. Each gives a manifold, and training, validation and test rows."""

import itertools
import math
from pathlib import Path
from typing import NamedTuple

import data
import pandas as pd
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor

import manifold_fm as mfm

ROWS, HELD = 50_000, 1000


class Task(NamedTuple):
    """Each part is (points, condition). `truth` is the test rows' true log density, if known."""

    space: mfm.Manifold
    train: tuple[Tensor, Tensor]
    validation: tuple[Tensor, Tensor]
    test: tuple[Tensor, Tensor]
    truth: Tensor | None = None
    by_median: bool = False

    def figure(self, log_probs: Tensor) -> float:
        """The KL from the truth, or else the NLL."""
        losses = -log_probs if self.truth is None else self.truth - log_probs
        return float(losses.median() if self.by_median else losses.mean())


def simulated(space, x, c, truth=None):
    """The first rows are for testing, and the next for validation."""
    parts = [(x[s], c[s]) for s in (slice(2 * HELD, None), slice(HELD, 2 * HELD), slice(HELD))]
    return Task(space, *parts, truth)


def on_sphere(axes, noise=0.02):
    """A uniform direction, given its noisy products with the `axes`."""
    sphere, axes = mfm.Sphere(2), torch.tensor(axes).double()
    x = sphere.random_uniform(ROWS + 2 * HELD, dtype=torch.float64)
    c = x @ axes.T + noise * torch.randn(len(x), len(axes))
    index = torch.arange(200_000).double() + 0.5
    grid = sphere.from_latlon(
        (1 - 2 * index / len(index)).asin().rad2deg(), index * 180 * (3 - 5**0.5) % 360
    )
    seen = grid @ axes.T
    evidence = [
        (torch.cdist(r, seen) ** 2 / (-2 * noise**2)).logsumexp(1) for r in c[:HELD].split(20)
    ]
    fit = (x[:HELD] @ axes.T - c[:HELD]).square().sum(1) / (-2 * noise**2)
    return simulated(sphere, x, c, fit - torch.cat(evidence) - math.log(4 * math.pi / len(grid)))


def sky(folder, seed):
    return on_sphere([[1, 0, 0], [0.3, 0.9, 0]])


def cube(folder, seed, noise=0.05):
    n, group = ROWS + 2 * HELD, Rotation.create_group("O")
    poses, errors = Rotation.random(n, rng=seed), noise * torch.randn(n, 3).double()
    x = poses * group[torch.randint(24, (n,)).numpy()] * Rotation.from_rotvec(errors.numpy())
    m = torch.tensor(poses.as_matrix())
    sums = [
        m[:, list(rows)].prod(1).sum(1)
        for rows in itertools.combinations_with_replacement(range(3), 4)
    ]
    angles = errors[:HELD].norm(dim=1)  # The other 23 modes are 30 deviations away.
    normal = -((angles / noise) ** 2) / 2 - 3 * math.log(noise * math.sqrt(math.tau))
    truth = normal - math.log(24) - 2 * torch.sinc(angles / math.tau).log()
    return simulated(mfm.SO3(), torch.tensor(x.as_matrix()), torch.stack(sums, 1), truth)


def glutamine(folder: Path, seed):
    table = pd.read_csv(folder / "torus/rota8000-gln.csv", header=None, usecols=range(1, 6))
    parts = data.split(mfm.Torus(5).from_degrees(table.dropna()), seed)
    pairs = [(part[:, 2:], mfm.Torus(2).features(part[:, :2])) for part in parts]
    return Task(mfm.Torus(3), *pairs)


def camera(folder, seed):
    rotations = data.load("camera", folder)[1][::2]
    x, c = rotations[2:], torch.cat([rotations[:-2], rotations[1:-1]], 1).flatten(1)
    part = torch.arange(len(x)) // 40 % 6
    pairs = [(x[rows], c[rows]) for rows in (part >= 2, part == 1, part == 0)]
    return Task(mfm.SO3(), *pairs, by_median=True)


def ring(folder, seed):
    return on_sphere([[0.6, 0, 0.8]])


def arm(folder, seed):
    """The four joints of a planar arm, given where its hand is."""
    x = mfm.Torus(4).random_uniform(ROWS + 2 * HELD, dtype=torch.float64)
    links = torch.polar(torch.tensor([1.0, 0.8, 0.6, 0.4]).double(), x.cumsum(1))
    return simulated(
        mfm.Torus(4), x, torch.view_as_real(links.sum(1)) + 0.05 * torch.randn(len(x), 2)
    )


def policy(folder, seed):
    """Twelve steps round an obstacle, on either side, with skewed errors that add up."""
    n, way = 20_000 + 2 * HELD, torch.linspace(0.1, 1, 12).double()
    c, side = torch.randn(n, 6).double(), 2.0 * torch.randint(2, (n, 1)) - 1
    plan = c[:, :1] * (1 - way) + (c[:, 1:2] + c[:, 2:3].sin()) * way
    plan = plan + side * (1 + 0.3 * c[:, 3:4].tanh()) * (math.pi * way).sin()
    errors = torch.distributions.Gumbel(0.0, 0.02 * (0.3 * c[:, 4:5]).exp().expand(n, 12))
    drawn = errors.sample()
    return simulated(
        mfm.Euclidean(12),
        plan + drawn.cumsum(1),
        c,
        errors.log_prob(drawn)[:HELD].sum(1) - math.log(2),
    )


def bends(folder, seed):
    """Ten coordinates, each a wave of the one before."""
    c, errors = torch.randn(20_000 + 2 * HELD, 3).double(), torch.distributions.Normal(0.0, 0.3)
    x = errors.sample((len(c), 10)).double()
    truth = errors.log_prob(x[:HELD]).sum(1)
    for i in range(10):
        x[:, i] += c[:, i % 3] + (2 * x[:, i - 1]).sin() * (i > 0)
    return simulated(mfm.Euclidean(10), x, c, truth)


def few(folder, seed):
    """300 angles, given 20 features of which two matter."""
    c, errors = torch.randn(350 + 2 * HELD, 20).double(), torch.distributions.VonMises(0.0, 20.0)
    drawn = errors.sample((len(c),)).double()
    x = mfm.Torus(1).project((c[:, 0] + c[:, 1].abs() + drawn)[:, None])
    task = simulated(mfm.Torus(1), x, c, errors.log_prob(drawn[:HELD]))
    return task._replace(train=(x[-300:], c[-300:]), validation=(x[-350:-300], c[-350:-300]))


TASKS = {f.__name__: f for f in (sky, cube, glutamine, camera, ring, arm, policy, bends, few)}


def load(name: str, folder: Path, seed: int) -> Task:
    torch.manual_seed(seed)
    return TASKS[name](folder, seed)
