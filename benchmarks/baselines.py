"""The estimators that a user would reach for in place of a flow. Each returns a test NLL."""

import math

import numpy as np
import torch
from scipy.special import i0e, i1e

import manifold_fm as mfm

CONCENTRATIONS = torch.logspace(-0.5, 9, 20, dtype=torch.float64)


def _gaps_and_normalisers(manifold, queries, train):
    """The kernel is exp(−k·gap) / Z(k): von Mises-Fisher, von Mises or matrix Fisher."""
    k = CONCENTRATIONS
    if isinstance(manifold, mfm.Torus):
        log_z = manifold.dim * torch.tensor(2 * np.pi * i0e(k.numpy())).log()
    elif isinstance(manifold, mfm.Sphere):
        log_z = (-2 * math.pi * torch.expm1(-2 * k) / k).log()
    else:
        log_z = torch.tensor(8 * np.pi**2 * (i0e(k.numpy()) - i1e(k.numpy()))).log()
    chords = torch.cdist(
        manifold.features(queries),
        manifold.features(train),
        compute_mode="donot_use_mm_for_euclid_dist",
    )
    return chords.square() / 2, log_z


def kernel(manifold, train, validation, test) -> float:
    """A kernel estimate that mixes 20 concentrations, weighted by EM on the validation rows."""

    def table(queries):
        gaps, log_z = _gaps_and_normalisers(manifold, queries, train)
        nearest = gaps.amin(1, keepdim=True)
        sums = [(-k * (gaps - nearest)).clamp_min(-60).exp().mean(1) for k in CONCENTRATIONS]
        return torch.stack(sums, 1).log() - CONCENTRATIONS * nearest - log_z

    held, log_weights = table(validation), torch.zeros_like(CONCENTRATIONS)
    for _ in range(500):
        log_weights = (held + log_weights).softmax(1).mean(0).log()
    return -float((table(test) + log_weights).logsumexp(1).mean())


def _tangent_coordinates(manifold, centre, points):
    v = manifold.log(centre, points)
    return manifold.to_coordinates(centre, v), manifold.log_det_exp(centre, v)


def ledoit_wolf(manifold, train, validation, test) -> float:
    """A wrapped normal at the mean, with a Ledoit-Wolf covariance."""
    from sklearn.covariance import LedoitWolf

    centre = manifold.mean(train)
    normal = LedoitWolf().fit(_tangent_coordinates(manifold, centre, train)[0])
    coordinates, stretch = _tangent_coordinates(manifold, centre, test)
    return -float(normal.score(coordinates) - stretch.mean())


def wrapped_mixture(manifold, train, validation, test) -> float:
    """Wrapped normals with full covariances, fitted by EM; validation chooses how many."""

    def joint(parts, points):
        columns = []
        for weight, centre, covariance in parts:
            z, stretch = _tangent_coordinates(manifold, centre, points)
            normal = torch.distributions.MultivariateNormal(0 * z[0], covariance)
            columns.append(weight.log() + normal.log_prob(z) - stretch)
        return torch.stack(columns, 1)

    def fitted(size):
        centres = list(train[np.random.RandomState(size).permutation(len(train))[:size]])
        nearest = manifold.pairwise_distance(train, torch.stack(centres)).argmin(1)
        shares = torch.nn.functional.one_hot(nearest, size).double()
        for _ in range(60):
            parts = []
            for index, share in enumerate(shares.T + 1e-12):
                v = manifold.log(centres[index], train)
                centres[index] = manifold.exp(centres[index], 0.7 * share @ v / share.sum())
                z = _tangent_coordinates(manifold, centres[index], train)[0]
                covariance = (z.T * share) @ z / share.sum() + 1e-5 * torch.eye(manifold.dim)
                parts.append((share.mean(), centres[index], covariance))
            shares = joint(parts, train).softmax(1)
        return parts

    def nll(parts, points):
        return -float(joint(parts, points).logsumexp(1).mean())

    candidates = [fitted(size) for size in (1, 2, 4, 8, 12, 16, 24, 32, 48, 64)]
    return nll(min(candidates, key=lambda parts: nll(parts, validation)), test)
