"""The conditional mixtures are densities, and their samples follow them, whatever their weights."""

import math

import pytest
import torch
from scipy import stats

import manifold_fm as mfm
from manifold_fm.fields.embeddings import Features
from manifold_fm.mixtures.anchored import AnchoredMixture
from manifold_fm.mixtures.autoregressive import AutoregressiveMixture
from manifold_fm.mixtures.trend import Trend

SPACES = [mfm.Sphere(2), mfm.Torus(2), mfm.SO3(), mfm.Product(mfm.Torus(1), mfm.Sphere(2))]
CONDITION = torch.tensor([0.4, -1.0])


def random_law(space, kind, marginal=None, size=0.25):
    dim, numbers = space.dim, math.prod(space.point_shape)
    marginal = marginal or mfm.Standard(space)
    points = marginal.sample(5, dtype=torch.float64)
    shared = marginal, 0.05, None, Features(torch.zeros(2), torch.ones(2), 8)
    if kind == "anchored":
        law = AnchoredMixture(*shared, points, torch.full((5, dim), 0.9).double())
    else:
        ones, weights = torch.ones(2).double(), torch.randn(3, numbers).double()
        centre = (
            Trend(space, 0 * ones, ones, 9 * ones, weights, False) if kind == "trend" else points[0]
        )
        root = (torch.eye(dim) + 0.3 * torch.randn(dim, dim).tril(-1) / dim**0.5).double()
        law = AutoregressiveMixture(*shared, centre, root, 3, 48, 1)
    with torch.no_grad():
        law.head.normal_(0, 8 * size), law.bias.normal_(0, size / 3)
    return law


@pytest.mark.parametrize("kind", ["anchored", "fixed", "trend"])
@pytest.mark.parametrize("space", SPACES, ids=repr)
def test_the_mass_is_one_and_samples_follow_the_density(space, kind):
    law = random_law(space, kind).given(CONDITION)
    x = space.random_uniform(60_000, dtype=torch.float64)
    weights = (law.log_prob(x) + space.log_volume).exp()
    assert (
        weights.std() > 0.3 and abs(weights.mean() - 1) < 4 * weights.std() / len(x) ** 0.5 < 0.05
    )

    def moments(points):
        features = space.features(points)
        return torch.cat([features, (features[:, None] * features[..., None]).flatten(1)], 1)

    expected = weights @ moments(x) / weights.sum()
    drawn = moments(law.sample(40_000, dtype=torch.float64)).mean(0)
    assert (drawn - expected).abs().max() < 0.025


def test_coordinates_that_share_a_stage_still_make_a_density():
    """E_q[p / q] is 1 for any other density p only if q has mass 1 and its samples follow it."""
    space = mfm.Euclidean(40)
    law = random_law(space, "trend", size=0.05)
    law.share = 1e-9
    x = law.given(CONDITION).sample(20_000, dtype=torch.float64)
    normal = stats.multivariate_normal(x[:10_000].mean(0), 0.9 * x[:10_000].T.cov())
    ratios = (torch.tensor(normal.logpdf(x)) - law.given(CONDITION).log_prob(x))[10_000:].exp()
    assert abs(ratios.mean() - 1) < 4 * ratios.std() / 100 < 0.1


def test_each_row_takes_its_own_condition():
    law, conditions = random_law(SPACES[0], "trend"), torch.randn(7, 2)
    x = law.sample(7, dtype=torch.float64)
    alone = torch.stack(
        [law.given(c).log_prob(point) for c, point in zip(conditions, x, strict=True)]
    )
    torch.testing.assert_close(law.given(conditions).log_prob(x), alone, atol=1e-5, rtol=0)
    with pytest.raises(ValueError, match="7 conditions for 3 rows"):
        law.given(conditions).sample(3)
