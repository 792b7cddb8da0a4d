"""Tasks on chains. Each has training, validation and test rows, and a figure for a model."""

import math
from pathlib import Path

import numpy as np
import tasks
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor
from torch.distributions import Categorical, Normal, VonMises

import manifold_fm as mfm

ROWS, HELD = 20_000, 1000
POSES = mfm.Product(mfm.SO3(), mfm.Euclidean(3))
AMINO_ACIDS = "ACDEFGHIKLMNPQRSTVWY"


class Task(tasks.Task):
    """Each part is (rows, condition)."""

    def figure(self, log_probs: Tensor) -> float:
        """The KL of a row from the truth, or else the NLL of an element."""
        if self.truth is not None:
            return super().figure(log_probs)
        return -float(log_probs.sum()) / sum(map(len, self.test[0]))


def simulated(space, x, truth):
    parts = [(x[s], None) for s in (slice(2 * HELD, None), slice(HELD, 2 * HELD), slice(HELD))]
    return Task(space, *parts, truth[:HELD])


def basins(folder, seed):
    """Twelve pairs of angles from a hidden Markov chain."""
    means = torch.tensor([[-63, -43], [-120, 130], [-70, 145], [60, 35]]).double().deg2rad()
    emissions = VonMises(means, torch.tensor([[60, 50], [8, 10], [25, 15], [40, 20]]).double())
    belief = torch.tensor([0.45, 0.3, 0.18, 0.07]).double().expand(ROWS + 2 * HELD, 4)
    moves = torch.tensor([[88, 4, 5, 3], [6, 70, 20, 4], [20, 25, 45, 10], [15, 35, 35, 15]]) / 100
    x, truth, chances = [], 0, belief
    for _ in range(12):
        state = Categorical(chances).sample()
        x.append(VonMises(means[state], emissions.concentration[state]).sample())
        joint = belief.log() + emissions.log_prob(x[-1][:, None]).sum(-1)
        truth, belief = truth + joint.logsumexp(1), joint.softmax(1) @ moves.double()
        chances = moves[state]
    return simulated(mfm.Chain(mfm.Torus(2)), torch.stack(x, 1), truth)


def turns(folder, seed, noise=0.12):
    """Eight rotations, each the last times one of three turns."""
    n, kinds = ROWS + 2 * HELD, Rotation.from_rotvec([[0, 0, 1.7], [2.6, 0.3, 0], [0, -1.2, 0.4]])
    x, truth = [Rotation.random(n, rng=seed)], -math.log(8 * math.pi**2)
    for _ in range(7):
        errors = Rotation.from_rotvec(noise * torch.randn(n, 3).double().numpy())
        turn = kinds[torch.randint(3, (n,)).numpy()] * errors
        x.append(x[-1] * turn)
        v = torch.tensor(np.stack([(kind.inv() * turn).as_rotvec() for kind in kinds]))
        stretch = 2 * torch.sinc(v.norm(dim=-1) / math.tau).log()
        truth += (Normal(0, noise).log_prob(v).sum(-1) - stretch).logsumexp(0) - math.log(3)
    x = torch.tensor(np.stack([rotation.as_matrix() for rotation in x], 1))
    return simulated(mfm.Chain(mfm.SO3()), x, truth)


def backbones(folder: Path, seed):
    """The training, validation and test chains, as (N, CA and C in Å, amino acids' codes)."""
    file = np.load(folder / "chains/backbones.npz")
    codes = [torch.tensor([*map(AMINO_ACIDS.index, text)]) for text in file["sequence"]]
    atoms = (torch.tensor(file["hundredths"]).double() / 100).split([*map(len, codes)])
    order, k = np.random.RandomState(seed).permutation(len(codes)), len(codes) // 10
    parts = order[2 * k :], order[:k], order[k : 2 * k]
    return [([atoms[i] for i in part], [codes[i] for i in part]) for part in parts]


def dihedrals(atoms: Tensor) -> Tensor:
    """φ and ψ of all residues but the two ends, from (..., L, 3, 3) atoms."""
    bonds = atoms.flatten(-3, -2).diff(dim=-2)
    a, b, c = bonds[..., :-2, :], bonds[..., 1:-1, :], bonds[..., 2:, :]
    sines = b.norm(dim=-1) * (a * b.cross(c, -1)).sum(-1)
    angles = torch.atan2(sines, (a.cross(b, -1) * b.cross(c, -1)).sum(-1))
    return torch.stack([angles[..., 2:-3:3], angles[..., 3::3]], -1)


def proteins(folder, seed):
    parts = [
        ([dihedrals(row) for row in atoms], [row[1:-1] for row in codes])
        for atoms, codes in backbones(folder, seed)
    ]
    return Task(mfm.Chain(mfm.Torus(2)), *parts)


def as_frames(atoms: Tensor) -> Tensor:
    """Poses at CA, with the first axis to C and N in the plane of the first two."""
    n, ca, c = atoms.unbind(-2)
    first = torch.nn.functional.normalize(c - ca, dim=-1)
    third = torch.nn.functional.normalize(first.cross(n - ca, -1), dim=-1)
    return POSES.join(torch.stack([first, third.cross(first, -1), third], -1), ca)


def frames(folder, seed):
    """Pieces of 16 residues that start at every fourth one."""
    parts = [
        (torch.cat([as_frames(row).unfold(0, 16, 4).mT for row in atoms]), None)
        for atoms, _ in backbones(folder, seed)
    ]
    return Task(mfm.Chain(POSES, rigid=True), *parts)


def frame_figures(poses: Tensor) -> tuple[float, float]:
    """The shares of CA neighbours within 0.3 Å of 3.8 Å, and of residues with a helix's angles."""
    rotations, ca = POSES.split(poses)
    usual = torch.tensor([[-0.525, 1.363, 0], [0, 0, 0], [1.526, 0, 0]]).to(ca)
    angles = dihedrals(ca[..., None, :] + usual @ rotations.mT).rad2deg()
    is_helix = ((angles - angles.new_tensor([-63, -43])).abs() < 30).all(-1)
    is_spaced = (ca.diff(dim=-2).norm(dim=-1) - 3.8).abs() < 0.3
    return float(is_spaced.double().mean()), float(is_helix.double().mean())


def walks(folder, seed, noise=0.05):
    """Points on the sphere, 5 to 60 to a row, whose steps keep their direction for a while."""
    sphere, n = mfm.Sphere(2), 2000 + 2 * HELD
    x, v = [sphere.random_uniform(n, dtype=torch.float64)], torch.zeros(n, 3).double()
    truth = [torch.full((n,), -math.log(4 * math.pi)).double()]
    for _ in range(59):
        errors = noise * torch.randn(n, 2).double()
        v = 0.9 * v + sphere.from_coordinates(x[-1], errors)
        stretch = torch.sinc(v.norm(dim=1) / math.pi).log()
        truth.append(Normal(0, noise).log_prob(errors).sum(1) - stretch)
        x.append(sphere.exp(x[-1], v))
        v = -sphere.log(x[-1], x[-2])
    lengths = torch.randint(5, 61, (n,))
    truth = (torch.stack(truth, 1) * (torch.arange(60) < lengths[:, None])).sum(1)
    rows = [row[:length] for row, length in zip(torch.stack(x, 1), lengths, strict=True)]
    return simulated(mfm.Chain(sphere), rows, truth)


def swings(folder, seed, noise=1e-3):
    """Only 30 long, smooth tracks of a pendulum in the plane, far from the origin.

    A few test tracks go over the top, which no training track does, so the median counts.
    """
    n, errors = 30 + 2 * HELD, Normal(0.0, noise)
    x, v = [torch.randn(n, 2).double()], torch.zeros(n, 2).double()
    truth = Normal(0, 1).log_prob(x[0]).sum(1)
    for _ in range(399):
        kick = errors.sample((n, 2)).double()
        v, truth = 0.99 * v - 0.01 * x[-1].sin() + kick, truth + errors.log_prob(kick).sum(1)
        x.append(x[-1] + v)
    task = simulated(mfm.Chain(mfm.Euclidean(2)), torch.stack(x, 1) + 1000, truth)
    return task._replace(validation=(None, None), by_median=True)


TASKS = {f.__name__: f for f in (basins, turns, proteins, frames, walks, swings)}


def load(name: str, folder: Path, seed: int) -> Task:
    torch.manual_seed(seed)
    return TASKS[name](folder, seed)
