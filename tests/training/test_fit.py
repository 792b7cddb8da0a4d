"""What `fit` learns, against densities that are known."""

import math

import pytest
import torch
from common import FLOW, LINE, LOOSE, PLANE, SPHERE
from networks import MLP, PlainSphere, fibonacci_sphere, two_caps
from spaces import random_points
from torch import distributions

import manifold_fm as mfm


def mass(flow, truth, centre, scale):
    """∫p over a two- or three-dimensional space, as 1 + ∫(p − truth) on a quasi-random cloud."""
    space = flow.manifold
    cube = torch.quasirandom.SobolEngine(space.dim, scramble=True, seed=0).draw(4096).double()
    # Logistic tails, or one far point of the cloud could outweigh all the others.
    z = scale * cube.logit(1e-9)
    v = space.from_coordinates(centre, z)
    log_cloud = (cube * (1 - cube) / scale).log().sum(1) - space.log_det_exp(centre, v)
    x = space.exp(centre, v)
    inside = space.before_cut_locus(centre, v) & space.contains(x, 1e-9)
    excess = flow.log_prob(x[inside], rtol=3e-4, atol=3e-4).exp() - truth.log_prob(x[inside]).exp()
    return 1 + ((excess / log_cloud[inside].exp()).sum() / len(z)).item()


@pytest.mark.parametrize(
    "space",
    [
        PLANE,
        SPHERE,
        mfm.Hyperboloid(2, -0.5),
        mfm.PoincareBall(2),
        mfm.Torus(2),
        mfm.SO3(),
        mfm.SPD(2),
        mfm.SPD(2, "log-euclidean"),
        mfm.Simplex(2),
        mfm.Product(mfm.Sphere(1), LINE, weights=(2, 0.5)),
        mfm.Power(mfm.Torus(1), 2),
        PlainSphere(),
    ],
    ids=repr,
)
@pytest.mark.parametrize("keep", ["flow", "mixture"])
def test_a_trained_density_is_close_integrates_to_one_and_is_saved(space, keep, tmp_path):
    centre = random_points(SPHERE if isinstance(space, PlainSphere) else space, 1)[0]
    if isinstance(space, mfm.Simplex):
        centre = torch.full((3,), 1 / 3, dtype=torch.float64)
    truth = mfm.WrappedNormal(space, centre, 0.2)
    flow = mfm.fit(truth.sample(1500), space, steps=300, **FLOW | {"keep": keep})
    test = truth.sample(300)
    assert -0.05 < (truth.log_prob(test) - flow.log_prob(test, **LOOSE)).mean() < 0.15
    if space.log_volume is not None and space.dim == 2 and space.point_shape == (3,):
        # The uniform base leaves a thin floor everywhere, which only a whole grid counts.
        points = fibonacci_sphere(8000)
        points = points if space is SPHERE else points.square()
        total = flow.log_prob(points, **LOOSE).exp().mean().item() * math.exp(space.log_volume)
    else:
        total = mass(flow, truth, centre, 0.25)
    assert total == pytest.approx(1, abs=0.01)
    flow.save(tmp_path / "m")
    again = mfm.Flow.load(tmp_path / "m", manifold=space)
    assert torch.equal(again.log_prob(test[:9], steps=3), flow.log_prob(test[:9], steps=3))


def test_means_in_the_hundreds_and_variances_over_four_decades():
    means, scales = torch.tensor([[300.0, -200], [500, 100]]), torch.tensor([[0.1, 0.1], [10, 10]])
    parts = distributions.Independent(distributions.Normal(means, scales), 1)
    truth = distributions.MixtureSameFamily(distributions.Categorical(torch.ones(2)), parts)
    flow = mfm.fit(truth.sample((10_000,)), PLANE, **FLOW | {"keep": "best"})
    test = truth.sample((3000,))
    assert -0.01 < (truth.log_prob(test) - flow.log_prob(test, **LOOSE)).mean() < 0.05


@pytest.fixture(scope="module")
def hyperbolic():
    torch.manual_seed(0)
    ball = mfm.PoincareBall(2)
    data = mfm.WrappedNormal(ball, [0.5, 0.2], [0.3, 1.0]).sample(500)
    return mfm.fit(data, ball, steps=150, **FLOW), data


def test_solving_in_the_chart_equals_solving_on_the_manifold(hyperbolic):
    flow, data = hyperbolic
    direct = mfm.Flow(flow.manifold, lambda x, t: flow.field(x, t), flow.base)
    torch.testing.assert_close(
        direct.log_prob(data[:20]), flow.log_prob(data[:20]), atol=5e-3, rtol=0
    )


def test_a_far_outlier_has_a_low_and_finite_likelihood(hyperbolic):
    flow = mfm.fit(torch.randn(200, 2), PLANE, steps=50, **FLOW)
    assert -math.inf < flow.log_prob([1e6, -1e6]) < -1e6
    # Under a normal law, 50 deviations would cost 1,250 nats.
    assert -60 < flow.log_prob([50.0, 0]) < -15
    assert -math.inf < hyperbolic[0].log_prob([0.0, -1 + 1e-12]) < -30


def test_default_tolerances_hold_on_a_sharp_model():
    centres = mfm.Uniform(SPHERE).sample(100).repeat(10, 1)
    data = SPHERE.project(centres + 1e-3 * torch.randn(1000, 3))
    flow, x0 = mfm.fit(data, SPHERE, steps=600, **FLOW), mfm.Uniform(SPHERE).sample(100)
    tight = {"rtol": 1e-7, "atol": 1e-7}
    assert (flow.log_prob(data[:100]) - flow.log_prob(data[:100], **tight)).abs().max() < 5e-3
    assert SPHERE.distance(flow.transport(x0), flow.transport(x0, **tight)).max() < 1e-3


@pytest.mark.parametrize("kind", ["few", "duplicated", "rounded"])
def test_the_defaults_do_not_memorise(kind):
    data, log_prob = two_caps(3000 if kind == "rounded" else 100)
    if kind == "duplicated":
        data = data.repeat(30, 1)
    if kind == "rounded":
        data = SPHERE.from_latlon(*(3 * (angle / 3).round() for angle in SPHERE.to_latlon(data)))
    flow, test = mfm.fit(data, SPHERE, steps=1000, **FLOW), two_caps(1000)[0]
    assert -0.02 < (log_prob(test) - flow.log_prob(test, **LOOSE)).mean() < 0.3
    assert mfm.metrics.memorisation(SPHERE, flow.sample(1000, **LOOSE), data, test).closer < 0.62


@pytest.mark.parametrize("dim", [10, 100])
def test_high_dimensions_beat_the_best_normal(dim):
    means = torch.stack([torch.full((dim,), 40.0), torch.full((dim,), 42.0)])
    scales = torch.tensor([[0.5], [1.5]]).expand(2, dim)
    parts = distributions.Independent(distributions.Normal(means, scales), 1)
    truth = distributions.MixtureSameFamily(distributions.Categorical(torch.ones(2)), parts)
    data, test = truth.sample((4000,)), truth.sample((40,))
    flow = mfm.fit(data, mfm.Euclidean(dim), steps=400, **FLOW)
    normal = distributions.MultivariateNormal(data.mean(0), data.T.cov())
    best = (truth.log_prob(test) - normal.log_prob(test)).mean()
    kl = (truth.log_prob(test) - flow.log_prob(test, rtol=1e-2, atol=1e-2)).mean()
    assert -0.1 < kl < best / 2


def test_points_at_the_edge_of_the_ball_and_zeros_in_a_simplex():
    edge = 0.99999 * mfm.Uniform(mfm.Sphere(9)).sample(100)
    edge[20:] *= torch.rand(80, 1)
    shares = distributions.Dirichlet(torch.ones(4)).sample((100,)) * (torch.rand(100, 4) > 0.1)
    shares = shares / shares.sum(1, keepdim=True)
    for space, data in ((mfm.PoincareBall(10), edge), (mfm.Simplex(3), shares)):
        flow = mfm.fit(data, space, steps=60, **FLOW)
        assert flow.log_prob(data, **LOOSE).isfinite().all()
        assert space.contains(flow.sample(200)).all()


def test_a_seed_fixes_the_model_and_no_global_state_changes():
    data, state = two_caps(200)[0], torch.get_rng_state()
    first, second, other = (
        mfm.fit(data, SPHERE, steps=30, device="cpu", **FLOW | {"seed": s}) for s in (1, 1, 2)
    )
    assert torch.equal(state, torch.get_rng_state())
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)
    assert not torch.equal(first.field.network.last.weight, other.field.network.last.weight)


def test_the_better_model_is_kept():
    angle = 12 * torch.rand(4000).sqrt()
    spiral = torch.stack([angle * angle.cos(), angle * angle.sin()], 1) + 0.05 * torch.randn(
        4000, 2
    )
    checks = (torch.rand(4000, 2) + 2 * torch.randint(12, (4000, 2))) / 24
    for data, steps, kept in ((spiral, 25, "mixture"), (checks, 700, "flow")):
        flows = {
            keep: mfm.fit(data[500:], PLANE, steps=steps, **FLOW | {"keep": keep})
            for keep in ("best", {"flow": "mixture", "mixture": "flow"}[kept])
        }
        best, other = (flow.log_prob(data[:500], **LOOSE).mean() for flow in flows.values())
        assert flows["best"].history["kept"] == kept and best > other


def test_a_kept_mixture_is_a_flow_like_any_other():
    data = two_caps(200)[0]
    flow = mfm.fit(data, SPHERE, **FLOW | {"keep": "mixture"})
    torch.testing.assert_close(flow.transport(data), data)
    scores = flow.log_prob(data[:5], differentiable=True)
    torch.testing.assert_close(scores, flow.base.log_prob(data[:5]))
    scores.sum().backward()
    assert flow.field.network.last.weight.grad.any()
    with pytest.raises(ValueError, match="no mixture"):
        mfm.fit(data, SPHERE, coupling=mfm.OptimalTransport(SPHERE), keep="mixture")


def test_weights_count_like_copies():
    data = torch.cat([torch.randn(200, 1) - 5, torch.randn(200, 1) + 5, torch.tensor([[1e4]])])
    flow = mfm.fit(data, LINE, weights=[1] * 200 + [3] * 200 + [0], steps=400, **FLOW)
    samples = flow.sample(3000, **LOOSE)
    assert (samples > 0).float().mean().item() == pytest.approx(0.75, abs=0.04)
    assert samples.max() < 50


def test_a_users_network_on_unscaled_data():
    data = 20 + 3 * torch.randn(1000, 1)
    samples = mfm.fit(data, LINE, field=MLP(1), steps=200, **FLOW).sample(3000)
    assert (samples.mean().item(), samples.std().item()) == pytest.approx((20, 3), abs=0.4)
