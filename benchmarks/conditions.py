"""Whether generated EEG classes are told apart like real ones, and what transport gains."""

import argparse
from pathlib import Path

import data
import numpy as np
import torch

import manifold_fm as mfm


def eeg_classes(folder, seed):
    space, (points, labels) = mfm.SPD(22), data.eeg(folder)
    order = torch.from_numpy(np.random.RandomState(seed).permutation(len(points)))
    test, train = order.tensor_split([len(points) // 4])
    classes = labels.unique()
    means = torch.stack([space.mean(points[train][labels[train] == c]) for c in classes])

    def accuracy(x, truth):
        return (classes[space.pairwise_distance(x, means).argmin(1)] == truth).double().mean()

    flow = mfm.fit(points[train], space, condition=labels[train], seed=seed, progress=False)
    wanted = classes.repeat(150)
    drawn = flow.sample(len(wanted), condition=wanted)
    print(
        f"Seed {seed}: accuracy {accuracy(drawn, wanted):.2f} on generated covariances and "
        f"{accuracy(points[test], labels[test]):.2f} on held-out ones; "
        f"smallest eigenvalue {torch.linalg.eigvalsh(drawn).min():.2g}"
    )


def straightness():
    """Eight clusters on the sphere, with the same network and steps under both couplings."""
    torch.manual_seed(0)
    sphere = mfm.Sphere(2)
    uniform = mfm.Uniform(sphere)
    points = torch.cat([mfm.WrappedNormal(sphere, c, 0.15).sample(1000) for c in uniform.sample(8)])
    print("| Coupling | Path length / distance | Euler steps for an error of 0.02 |\n|---|---|---|")
    for coupling in (
        mfm.Independent(),
        mfm.OptimalTransport(sphere),
        mfm.EntropicTransport(sphere),
    ):
        trainer = mfm.Trainer(
            mfm.Flow(sphere, mfm.MultiScaleField(sphere)), coupling=coupling, batch_size=256
        )
        field, x0 = (
            trainer.fit(points, steps=2000, seed=0, progress=False).field,
            uniform.sample(1000),
        )
        path = mfm.integrate(sphere, field, x0, steps=64, trajectory=True)
        ratio = sphere.distance(path[:-1], path[1:]).sum() / sphere.distance(x0, path[-1]).sum()
        steps = 1
        while True:
            end = mfm.integrate(sphere, field, x0, steps=steps, method="euler")
            if sphere.distance(end, path[-1]).mean() < 0.02:
                break
            steps += 1
        print(f"| {type(coupling).__name__} | {ratio:.3f} | {steps} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    for seed in range(3):
        eeg_classes(parser.parse_args().data, seed)
    straightness()
