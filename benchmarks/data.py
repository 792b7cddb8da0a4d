"""The public data sets, and the split protocol. See docs/benchmarks.md for their sources."""

from pathlib import Path

import numpy as np
import pandas as pd
import torch

import manifold_fm as mfm

EARTH = {"fire": "fire", "flood": "flood", "earthquake": "quakes_all", "volcano": "volerup"}


def load(name: str, folder: Path):
    """The manifold, its float64 points, and each row's group if rows come in groups."""
    if name in EARTH:
        table = pd.read_csv(folder / f"earth/{EARTH[name]}.csv", comment="#", header=None)
        table = table.apply(pd.to_numeric, errors="coerce").dropna()
        return mfm.Sphere(2), mfm.Sphere(2).from_latlon(table[0], table[1]), None
    if name == "rna":
        table = pd.read_csv(folder / "torus/rna.tsv", sep="\t", header=None)
        return mfm.Torus(7), mfm.Torus(7).from_degrees(table.iloc[:, 2:9]), None
    if name == "cis-proline":
        table = pd.read_csv(folder / "torus/rota8000-cispro.csv", header=None, usecols=[1, 2])
        return mfm.Torus(2), mfm.Torus(2).from_degrees(table.dropna()), None
    if name == "paul":
        points = np.loadtxt(folder / "hyperbolic/paul.csv", delimiter=",")
        return mfm.PoincareBall(2), torch.tensor(points), None
    if name == "phylo-tree":
        points = np.load(folder / "hyperbolic/phylo-tree_10_poincare.npy")
        return mfm.PoincareBall(10), torch.tensor(points).double(), None
    if name == "eeg":
        return mfm.SPD(22), eeg(folder)[0], None
    from scipy.spatial.transform import Rotation

    if name == "titanium":
        table = pd.read_csv(folder / "so3/titanium.txt", sep=r"\s+")
        rotations = Rotation.from_euler("ZXZ", table.iloc[:, :3].to_numpy(copy=True), degrees=True)
        return mfm.SO3(), torch.tensor(rotations.as_matrix()), torch.tensor(table["grainId"])
    table = np.loadtxt(folder / "so3/freiburg1_xyz-groundtruth.txt")
    rotations = torch.tensor(Rotation.from_quat(table[:, 4:]).as_matrix())
    blocks = torch.arange(len(table)) // 60
    if name == "camera":
        return mfm.SO3(), rotations, blocks
    poses = mfm.Product(mfm.SO3(), mfm.Euclidean(3))
    return poses, poses.join(rotations, torch.tensor(table[:, 1:4])), blocks


def eeg(folder: Path):
    """The 576 covariances and their classes."""
    from scipy.io import loadmat

    record = loadmat(folder / "spd/MotorImagery.mat", simplify_cells=True)["data"]
    covariances = torch.tensor(record["data"]).permute(2, 0, 1).contiguous()
    return covariances, torch.tensor(record["labels"].astype(np.int64))


def split(points, seed: int, groups=None, distinct: bool = True):
    """Training, validation and test rows: 80, 10 and 10% of the distinct rows or of the groups."""
    if groups is None:
        points = torch.unique(points, dim=0) if distinct else points
        groups = torch.arange(len(points))
    names = groups.unique()
    order, k = names[np.random.RandomState(seed).permutation(len(names))], len(names) // 10
    return [
        points[torch.isin(groups, part)] for part in (order[2 * k :], order[:k], order[k : 2 * k])
    ]
