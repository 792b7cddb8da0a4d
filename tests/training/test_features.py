"""`fit` under continuous conditions, against laws that are known."""

import math
import warnings

import pytest
import torch
from common import LINE, LOOSE, QUIET, SPHERE
from networks import PlainSphere
from scipy.spatial.transform import Rotation
from spaces import random_points
from torch.distributions import Normal, VonMises

import manifold_fm as mfm

MIXTURE = QUIET | {"keep": "mixture"}


def fitted_nll(space, x, c, **options):
    """On the first 500 rows, which are not trained on."""
    flow = mfm.fit(x[500:], space, condition=c[500:], **MIXTURE | options)
    return -flow.log_prob(x[:500], condition=c[:500]).mean().item()


def normal_entropy(dim, deviation):
    return dim * math.log(deviation * math.sqrt(math.tau * math.e))


@pytest.fixture(scope="module", params=["mixture", "flow"])
def shifted(request):
    """x = c + 0.5·ε, so that x has the variance 1.25."""
    torch.manual_seed(0)
    c = torch.randn(6000, 1)
    x = c + 0.5 * torch.randn(6000, 1)
    return mfm.fit(x, LINE, condition=c, steps=400, keep=request.param, **QUIET), x, c


def test_modes_that_trade_places_are_learned():
    """The condition fixes an angle up to a third of a turn, and gives regression no signal."""
    torus, errors = mfm.Torus(2), VonMises(0.0, 100.0)
    angles, noise = torus.random_uniform(8000), errors.sample((8000, 2))
    nll = fitted_nll(torus, torus.project(angles + noise), torus.features(3 * angles), steps=1200)
    assert nll < 2 * math.log(3) - errors.log_prob(noise[:500]).sum(1).mean() + 0.3


def test_each_coordinate_may_bend_with_the_one_before():
    c, x = torch.randn(6000, 1), 0.3 * torch.randn(6000, 7)
    for axis in range(7):
        x[:, axis] += c[:, 0] + (axis > 0) * (2 * x[:, axis - 1]).sin()
    assert fitted_nll(mfm.Euclidean(7), x, c, steps=900) < normal_entropy(7, 0.3) + 0.5


@pytest.mark.parametrize(
    ("space", "seen"),
    [
        (mfm.SO3(), lambda x: x),
        (mfm.Sphere(2), lambda x: x),
        (mfm.Torus(3), lambda x: x),
        (mfm.Torus(3), lambda x: torch.cat([x.sin(), x.cos()], 1)),
        (mfm.Euclidean(3), lambda x: 1e6 + 40 * x),
        (mfm.Hyperboloid(2), lambda x: x),
        (mfm.SPD(2), lambda x: x),
        (mfm.Product(mfm.SO3(), mfm.Euclidean(3)), lambda x: x),
    ],
)
def test_a_condition_that_nearly_fixes_the_point(space, seen):
    before = random_points(space, 2000).double()
    before = torch.rand_like(before) if isinstance(space, mfm.Euclidean) else before
    x = space.exp(
        before, space.from_coordinates(before, 1e-4 * torch.randn(2000, space.dim).double())
    )
    entropy = normal_entropy(space.dim, 1e-4)
    assert fitted_nll(space, x, seen(before), steps=40) == pytest.approx(entropy, abs=0.35)


def test_a_constant_turn_is_carried_on():
    first = Rotation.random(2500, rng=0)
    turn = Rotation.from_rotvec(0.01 * torch.randn(2500, 3).numpy())
    third = first * turn * turn * Rotation.from_rotvec(2e-3 * torch.randn(2500, 3).numpy())
    *past, x = (torch.tensor(r.as_matrix()) for r in (first, first * turn, third))
    nll = fitted_nll(mfm.SO3(), x, torch.stack(past, 1), steps=40)
    assert nll == pytest.approx(normal_entropy(3, 2e-3), abs=0.25)


def test_rows_that_break_the_rule_leave_the_others_sharp():
    c = torch.randn(3000, 2).double()
    x = c + 1e-3 * torch.randn(3000, 2)
    x[500::40] = torch.randn_like(x[500::40])
    assert fitted_nll(mfm.Euclidean(2), x, c, steps=300) < normal_entropy(2, 1e-3) + 0.3


def test_weights_count_as_copies():
    c, x = torch.randn(6000, 1), torch.randn(6000, 1)
    flow = mfm.fit(x + c, LINE, condition=c, weights=(0.7 * x[:, 0]).exp(), steps=300, **MIXTURE)
    assert flow.sample(4000, condition=1.0).mean().item() == pytest.approx(1.7, abs=0.12)


@pytest.mark.parametrize("keep", ["mixture", "flow"])
def test_only_a_condition_that_is_not_used_is_reported(keep):
    x, c, options = torch.randn(3000, 1), torch.randn(3000, 1), QUIET | {"steps": 100, "keep": keep}
    with pytest.warns(UserWarning, match="no use of the condition"):
        mfm.fit(x, LINE, condition=c, **options)
    with warnings.catch_warnings(action="error"):
        mfm.fit(x + 0.5 * c, LINE, condition=c, **options)


def test_guidance_runs_from_the_marginal_through_the_conditional_law(shifted):
    flow, moments = shifted[0], {}
    for guidance in (0, 1, 3):
        x, logs = flow.sample_and_log_prob(40, condition=1.0, guidance=guidance)
        assert (flow.log_prob(x, condition=1.0, guidance=guidance) - logs).abs().max() < 0.01
        x = flow.sample(3000, condition=1.0, guidance=guidance, **LOOSE)
        moments[guidance] = x.mean().item(), x.std().item()
    assert moments[0] == pytest.approx((0, 1.25**0.5), abs=0.1)
    assert moments[1] == pytest.approx((1, 0.5), abs=0.06)
    assert moments[3][0] > 1.1 and moments[3][1] < 0.4


@pytest.mark.parametrize("guidance", [0.5, 1, 2.5])
def test_a_guided_density_has_mass_one(shifted, guidance):
    grid = torch.linspace(-7, 7, 700)[:, None]
    logs = shifted[0].log_prob(grid, condition=1.0, guidance=guidance, **LOOSE)
    assert torch.trapezoid(logs.exp(), grid[:, 0]).item() == pytest.approx(1, abs=0.015)


@pytest.mark.parametrize("guidance", [1.0, 2.0])
def test_a_distilled_map_follows_the_condition_and_is_saved(shifted, guidance, tmp_path):
    flow, x, c = shifted
    mfm.distill(flow, x, condition=c, guidance=guidance, steps=200, **QUIET).save(tmp_path / "m")
    fast = mfm.FlowMap.load(tmp_path / "m").sample(3000, condition=-1.0)
    slow = flow.sample(3000, condition=-1.0, guidance=guidance, **LOOSE)
    assert abs(fast.mean() - slow.mean()) < 0.08 and abs(fast.std() - slow.std()) < 0.08


def test_the_mode_and_the_coverage_of_a_fit(shifted):
    flow, c = shifted[0], torch.randn(300, 1)
    assert flow.mode([[-1.0], [0.5]], **LOOSE)[:, 0].tolist() == pytest.approx([-1, 0.5], abs=0.2)
    x = c + 0.5 * torch.randn(300, 1)
    found = mfm.metrics.coverage(flow, x, condition=c, draws=15, **LOOSE)
    assert ((found.covered - found.levels).abs() < 3.5 * found.standard_error).all()


def test_scores_have_gradients_in_the_point_and_the_condition(shifted):
    x, c = torch.tensor([[0.6]], requires_grad=True), torch.tensor([[0.0]], requires_grad=True)
    slopes = torch.autograd.grad(shifted[0].log_prob(x, condition=c, **LOOSE).sum(), (x, c))
    assert [slope.item() for slope in slopes] == pytest.approx([-2.4, 2.4], abs=0.6)


def test_a_state_dict_and_a_cast_keep_the_model(shifted):
    flow, x, c = shifted
    other = mfm.fit(3 * x + 9, LINE, condition=c, steps=1, keep=flow.history["kept"], **QUIET)
    other.load_state_dict(flow.state_dict())
    scores = [m.log_prob(x[:5], condition=c[:5], steps=4) for m in (flow, other.double())]
    torch.testing.assert_close(*scores, atol=1e-4, rtol=0)


def test_init_goes_on_and_leaves_its_model(shifted):
    flow, x, c = shifted
    before = flow.log_prob(x[:5], condition=c[:5], steps=4)
    more = mfm.fit(x + 0.5, LINE, condition=c, init=flow, steps=200, **QUIET)
    assert more.sample(3000, condition=0.0, **LOOSE).mean().item() == pytest.approx(0.5, abs=0.1)
    assert torch.equal(flow.log_prob(x[:5], condition=c[:5], steps=4), before)


def test_transport_couplings_take_features():
    c = torch.randn(3000, 1)
    x, coupling = c + 0.3 * torch.randn(3000, 1), mfm.OptimalTransport(LINE)
    flow = mfm.fit(x, LINE, condition=c, coupling=coupling, steps=200, **QUIET)
    ends = flow.transport(flow.base.sample(2000), condition=1.0, **LOOSE)
    assert [ends.mean(), ends.std()] == pytest.approx([1, 0.3], abs=0.08)


def test_the_flow_is_kept_where_it_is_better():
    c, x = torch.randn(3000, 1), torch.randn(3000, 1)
    untrained = mfm.Tuning(likelihood_rate=1e-9)
    flow = mfm.fit(c.abs() + 0.2 * x, LINE, condition=c, steps=200, tuning=untrained, **QUIET)
    assert flow.history["kept"] == "flow"
    logs = flow.log_prob(c[:300].abs() + 0.2 * x[-300:], condition=c[:300], **LOOSE)
    assert (Normal(0, 0.2).log_prob(0.2 * x[-300:, 0]) - logs).mean() < 0.1


@pytest.mark.parametrize("stop", [10, 40, 100, 200])
def test_a_run_that_dies_in_any_stage_resumes_to_the_same_model(stop, tmp_path):
    x = SPHERE.random_uniform(2000)
    options = {"condition": x[:, :1] + 0.3 * torch.randn(2000, 1), "steps": 120, **QUIET}
    saving, calls = {"checkpoint": tmp_path / "c", "checkpoint_seconds": 0}, []

    def die(_):
        calls.append(1)
        if len(calls) == stop:
            raise MemoryError

    with pytest.raises(MemoryError):
        mfm.fit(x, SPHERE, **options, **saving, callback=die)
    assert mfm.Flow.load(tmp_path / "c").sample(2, condition=0.5, steps=2).shape == (2, 3)
    with pytest.raises(ValueError, match="other data"):
        mfm.fit(-x, SPHERE, **options, **saving)
    resumed = mfm.fit(x, SPHERE, **options, **saving, callback=lambda _: calls.append(1))
    assert len(calls) < 270 + 32  # Two heats of 30 steps, the final and the flow, and one block.
    for flow in (mfm.fit(x, SPHERE, **options), mfm.Flow.load(tmp_path / "c")):
        torch.testing.assert_close(flow.state_dict(), resumed.state_dict(), rtol=0, atol=0)


def test_a_callback_ends_every_stage():
    x, steps = SPHERE.random_uniform(2000), []
    options = {"callback": lambda seen: steps.append(seen.step) or seen.step == 7, **QUIET}
    assert mfm.fit(x, SPHERE, condition=x[:, :1], **options).history["step"][-1] == len(steps) == 7


@pytest.mark.parametrize("rows", [2, 5, 12])
def test_a_few_rows_give_a_finite_model(rows):
    x, c = torch.randn(rows, 3), torch.randn(rows, 20)
    flow = mfm.fit(x, mfm.Euclidean(3), condition=c, steps=30, **QUIET)
    assert flow.log_prob(x + 1, condition=c.flip(0)).min() > -200
    assert flow.sample(100, condition=c[0]).median(0).values.abs().max() < 10


def test_a_model_that_init_cannot_reach_is_replaced(shifted):
    flow, x, c = shifted
    more = mfm.fit(1000 + 50 * x, LINE, condition=c, init=flow, steps=100, **QUIET)
    for guidance, mean in ((1, 1050), (0, 1000)):
        drawn = more.sample(2000, condition=1.0, guidance=guidance, **LOOSE)
        assert drawn.mean().item() == pytest.approx(mean, abs=6)


def test_a_space_without_a_mixture_gets_the_flow():
    c = torch.randn(1500, 1)
    x = SPHERE.project(torch.cat([c, 0 * c, 1 + 0 * c], 1) + 0.1 * torch.randn(1500, 3))
    flow = mfm.fit(x, PlainSphere(), condition=c, steps=150, batch_size=256, **QUIET)
    assert flow.sample(300, condition=1.0, **LOOSE)[:, 0].median() == pytest.approx(0.707, abs=0.08)
    with pytest.raises(ValueError, match="no mixture"):
        mfm.fit(x, PlainSphere(), condition=c, keep="mixture")
