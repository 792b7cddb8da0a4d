"""Modes and coverage, of flows whose laws are known."""

import math

import pytest
import torch
from common import LINE, SPHERE
from scipy import stats
from spaces import random_points

import manifold_fm as mfm

PLANE = mfm.Euclidean(2)


def still(base):
    return mfm.Flow(base.manifold, lambda x, t: torch.zeros_like(x), base=base)


def shifting(scale=1.0):
    """N(c, scale²·I) in the plane."""
    base = mfm.WrappedNormal(PLANE, [0.0, 0.0], scale)
    return mfm.Flow(PLANE, lambda x, t, c: c + 0 * x, base=base)


@pytest.mark.parametrize("scale", [0.3, 1e-4])
@pytest.mark.parametrize("space", [SPHERE, mfm.SO3(), mfm.Torus(4), mfm.SPD(3)], ids=repr)
def test_the_mode_of_a_wrapped_normal_is_its_centre(space, scale):
    centre, state = random_points(space, 1)[0].double(), torch.get_rng_state()
    mode = still(mfm.WrappedNormal(space, centre, scale)).mode(steps=1)
    assert mode.shape == centre.shape and space.distance(mode, centre) < 0.05 * scale
    assert torch.equal(state, torch.get_rng_state())


def test_the_mode_of_a_thin_tilted_law_in_many_dimensions():
    axes = torch.linalg.qr(torch.randn(12, 12).double()).Q * torch.logspace(0, -1, 12)
    mean = torch.arange(12.0).double()
    exact = mfm.GaussianFlow(0 * mean, 1.0, mean, axes @ axes.T)
    flow = mfm.Flow(
        mfm.Euclidean(12), exact.velocity, mfm.WrappedNormal(mfm.Euclidean(12), 0 * mean, 1)
    )
    assert exact.log_prob(flow.mode(steps=24), 1.0) > exact.log_prob(mean, 1.0) - 0.05


def test_the_mode_is_the_higher_summit_and_not_the_heavier():
    x = torch.cat([torch.randn(9000, 1), 6 + 0.03 * torch.randn(1000, 1)])
    flow = mfm.fit(x, LINE, keep="mixture", seed=0, progress=False)
    assert flow.mode().item() == pytest.approx(6, abs=0.01)


def test_each_condition_has_its_mode():
    c = torch.randn(2, 3, 2).double()
    torch.testing.assert_close(shifting().mode(c, steps=1), c, atol=0.02, rtol=0)
    assert shifting().mode(c[0, :0]).shape == (0, 2)
    with pytest.raises(ValueError, match="conditional"):
        shifting().mode()


@pytest.mark.parametrize("scale", [1.0, 0.6, 1.5])
def test_coverage_is_that_of_the_closed_form(scale):
    """The region of level p has the squared radius −2·scale²·log(1 − p)."""
    c = 5 * torch.randn(3000, 2)
    found = mfm.metrics.coverage(shifting(scale), c + torch.randn(3000, 2), condition=c, steps=1)
    expected = 1 - (1 - found.levels) ** scale**2
    assert (found.covered - expected).abs().max() < 0.03
    assert found.standard_error[9] == pytest.approx(0.5 / math.sqrt(3000))


def test_credibility_without_a_condition_and_with_one_for_all():
    x = torch.randn(50, 2).double()
    expected = torch.tensor(stats.chi2(2).cdf(x.square().sum(1)))
    for flow, condition in ((still(shifting().base), None), (shifting(), [0.0, 0.0])):
        found = mfm.metrics.coverage(flow, x, condition=condition, steps=1)
        torch.testing.assert_close(found.credibility, expected, atol=0.015, rtol=0)


def test_a_flat_density_is_calibrated():
    found = mfm.metrics.coverage(still(mfm.Uniform(SPHERE)), SPHERE.random_uniform(3000), steps=1)
    assert (found.covered - found.levels).abs().max() < 0.03


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"condition": None}, "conditional"),
        ({"condition": torch.zeros(3, 2)}, "3 conditions for 5 points"),
        ({"levels": [50, 90]}, "between 0 and 1"),
        ({"draws": 0}, "positive integer"),
    ],
)
def test_bad_arguments_of_coverage(options, message):
    with pytest.raises(ValueError, match=message):
        mfm.metrics.coverage(
            shifting(), torch.zeros(5, 2), **{"condition": torch.zeros(5, 2)} | options
        )
