"""Reordering and rigid motion, and the volume that a density is taken on."""

import math

import pytest
import torch
from chains import POSES, random_field, random_rows
from common import QUIET
from scipy import stats
from scipy.spatial.transform import Rotation
from torch.testing import assert_close

import manifold_fm as mfm

TURN, SHIFT = torch.tensor(Rotation.random(rng=1).as_matrix()), torch.tensor([3.0, -40, 5]).double()
EXACT = {"atol": 1e-10, "rtol": 0}


def moved(element, x, shift=SHIFT):
    if element is not POSES:
        return TURN @ x
    rotations, positions = POSES.split(x)
    return POSES.join(TURN @ rotations, positions @ TURN.T + shift)


@pytest.mark.parametrize("element", [mfm.Torus(2), mfm.Sphere(2), POSES], ids=repr)
def test_on_a_cloud_the_field_commutes_with_reordering(element):
    space, order = mfm.Cloud(element), torch.tensor([3, 0, 4, 1, 2])
    flow = mfm.Flow(space, random_field(space, torch.nn.Embedding(3, 16)))
    x, tokens, t = (
        torch.stack(random_rows(element, [5, 5])),
        torch.randint(3, (2, 5)),
        torch.rand(2),
    )
    assert_close(
        flow.field(x[:, order], t, tokens[:, order]), flow.field(x, t, tokens)[:, order], **EXACT
    )
    logs = [flow.log_prob(x[:, o], condition=tokens[:, o], steps=1) for o in (order, slice(None))]
    assert_close(*logs, **EXACT)
    assert (flow.log_prob(x[:, order], condition=tokens, steps=1) - logs[0]).abs().min() > 1e-4


@pytest.mark.parametrize("kind", [mfm.Chain, mfm.Cloud])
@pytest.mark.parametrize("element", [mfm.SO3(), POSES], ids=repr)
def test_the_field_commutes_with_rigid_motion_if_asked(kind, element):
    x, t = torch.stack(random_rows(element, [4, 4])), torch.rand(2)
    space = kind(element, rigid=True)
    flow, loose = mfm.Flow(space, random_field(space)), random_field(kind(element))
    assert_close(flow.field(moved(element, x), t), moved(element, flow.field(x, t), 0), **EXACT)
    assert_close(flow.log_prob(moved(element, x), steps=1), flow.log_prob(x, steps=1), **EXACT)
    assert (loose(moved(element, x), t) - moved(element, loose(x, t), 0)).abs().max() > 0.01
    if element is POSES:
        assert POSES.split(flow.sample(3, length=4, steps=1))[1].mean(1).abs().max() < 1e-12


def test_rigid_motion_needs_rotations_or_poses():
    with pytest.raises(ValueError, match="Rigid motion acts on"):
        mfm.Chain(mfm.Euclidean(3), rigid=True)


@pytest.mark.parametrize(("keep", "steps", "error"), [("best", 100, 0.4), ("flow", 0, 0.05)])
def test_a_rigid_density_is_taken_on_the_centred_subspace(keep, steps, error):
    poses = mfm.Product(mfm.SO3(), mfm.Euclidean(3), weights=[1, 4])
    positions = 5 * torch.randn(2200, 2, 3).double()
    x = poses.join(mfm.SO3().random_uniform(4400).double().view(2200, 2, 3, 3), positions)
    flow = mfm.fit(x[200:], mfm.Chain(poses, rigid=True), keep=keep, steps=steps, **QUIET)
    # An orthonormal coordinate of that subspace is the gap over √2, and the weight doubles lengths.
    gaps = 2 * positions[:200].diff(dim=1)[:, 0] / math.sqrt(2)
    truth = torch.tensor(stats.norm(0, 10).logpdf(gaps)).sum(1) - 2 * math.log(8 * math.pi**2)
    # An untrained flow is its base, whose scale is that of the centred rows.
    if keep == "flow":
        truth = torch.tensor(stats.norm(0, 10 / math.sqrt(2)).logpdf(gaps)).sum(1) - 2 * math.log(
            8 * math.pi**2
        )
    logs = flow.log_prob(x[:200])
    assert abs((logs - truth).mean()) < error
    assert_close(flow.log_prob(moved(POSES, x[:200])), logs, atol=1e-4, rtol=0)
    assert poses.split(flow.sample(5))[1].mean(1).abs().max() < 1e-9


@pytest.mark.parametrize(
    ("kind", "keep"), [(mfm.Chain, "best"), (mfm.Chain, "flow"), (mfm.Cloud, "best")]
)
@pytest.mark.parametrize("element", [mfm.Torus(1), mfm.Euclidean(1)], ids=repr)
def test_a_trained_density_on_two_elements_integrates_to_one(kind, keep, element):
    x = element.project(0.4 * torch.randn(2000, 3, 1).cumsum(1))
    rows, tuning = (
        [*x[:1000], *x[1000:, :2]],
        mfm.Tuning(element_width=24, element_layers=1, chain_batch=512),
    )
    flow = mfm.fit(rows, kind(element), keep=keep, steps=80, tuning=tuning, **QUIET)
    count = 200 if flow.history["kept"] == "mixture" else 90
    axis = (torch.arange(count) + 0.5) * math.tau / count - math.pi
    grid = torch.cartesian_prod(axis, axis)
    masses = flow.log_prob(grid[..., None], rtol=1e-3, atol=1e-3).exp() * (math.tau / count) ** 2
    assert masses.sum() == pytest.approx(1, abs=0.01)
    cosine = flow.sample(2000, length=2, rtol=1e-2, atol=1e-2).diff(dim=1).cos().mean().item()
    assert cosine == pytest.approx(float(masses @ grid.diff().cos()[:, 0]), abs=0.02)
    assert cosine > 0.8
