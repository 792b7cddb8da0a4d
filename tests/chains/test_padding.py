"""A row's loss, score and sample do not depend on its padding or on the other rows."""

import math

import pytest
import torch
from chains import ANGLES, POSES, pad, random_field, random_rows
from scipy import stats
from torch.testing import assert_close

import manifold_fm as mfm

LENGTHS = (2, 5, 1, 4)
SPACES = [
    ANGLES,
    mfm.Chain(POSES, rigid=True),
    mfm.Cloud(mfm.Sphere(2)),
    mfm.Cloud(mfm.SO3(), rigid=True),
]
each_space = pytest.mark.parametrize("space", SPACES, ids=repr)


@pytest.mark.parametrize("space", [*SPACES, mfm.Chain(mfm.SPD(2))], ids=repr)
@pytest.mark.parametrize("per_element", [False, True])
def test_a_loss_and_its_gradient_are_the_means_of_the_rows_alone(space, per_element):
    field, path = random_field(space, torch.nn.Linear(3, 16)), mfm.GeodesicPath(space)
    ends = random_rows(space.element, 2 * LENGTHS)
    features = [torch.randn(n, 3).double() for n in LENGTHS]
    times = [torch.rand(n).double() for n in LENGTHS] if per_element else torch.rand(4).double()
    rows = zip(ends[:4], ends[4:], times, features, strict=True)
    alone = sum(mfm.cfm_loss(field, path, *(part[None] for part in row)) for row in rows) / 4

    (x0, mask), x1, condition = (
        pad(ends[:4], extra=2),
        pad(ends[4:], extra=2)[0],
        pad(features, extra=2)[0],
    )
    t = pad(times, extra=2)[0] if per_element else times
    together = mfm.cfm_loss(field, path, x0, x1, t, condition, mask=mask)
    assert_close(together, alone)
    assert_close(
        *(torch.autograd.grad(loss, list(field.parameters())) for loss in (together, alone))
    )


@pytest.mark.parametrize(
    "space",
    [mfm.Euclidean(2), mfm.Power(mfm.Euclidean(2), 5), mfm.Chain(mfm.Euclidean(2))],
    ids=repr,
)
def test_a_masked_loss_in_closed_form(space):
    (x0, mask), x1 = (
        pad([torch.zeros(n, 2) for n in LENGTHS]),
        pad([torch.ones(n, 2) for n in LENGTHS])[0],
    )
    loss = mfm.cfm_loss(lambda x, t: 0 * x, mfm.GeodesicPath(space), x0, x1, 0.3, mask=mask)
    # A point's squared error is 2, and the mean row has 3 elements.
    assert loss == pytest.approx(2 if isinstance(space, mfm.Euclidean) else 6)


@pytest.mark.parametrize("kind", [mfm.GeodesicPath, mfm.PremetricPath, mfm.BlurPath])
@pytest.mark.parametrize("space", [mfm.Chain(mfm.Sphere(2)), mfm.Power(mfm.Sphere(2), 5)], ids=repr)
def test_paths_leave_padding_at_rest(kind, space):
    rows, path = random_rows(mfm.Sphere(2), 2 * LENGTHS), kind(space)
    (x0, mask), x1, t = pad(rows[:4]), pad(rows[4:])[0], torch.rand(4, 5).double() / 2
    sample, velocity = path.sample(x0, x1, t, mask=mask), path.velocity(x0, x1, t, mask=mask)
    assert sample.x_t.isfinite().all() and not sample.u_t[~mask].any() and not velocity[~mask].any()
    assert_close(velocity[mask], kind(mfm.Sphere(2)).velocity(x0[mask], x1[mask], t[mask]))


def test_bases_count_real_elements():
    line, rows = mfm.Euclidean(1), random_rows(mfm.Euclidean(1), LENGTHS)
    (x, mask), locs = pad(rows), torch.arange(5.0).double()[:, None]
    expected = [stats.norm(0, 1).logpdf(row).sum() for row in rows]
    for space in (mfm.Chain(line), mfm.Power(line, 5)):
        assert mfm.Standard(space).log_prob(x, mask=mask).tolist() == pytest.approx(expected)
        assert mfm.Standard(space).sample(4, mask=mask).shape == (4, 5, 1)
    normal = mfm.WrappedNormal(mfm.Cloud(line), [2.0], 3.0)
    assert normal.log_prob(rows).tolist() == pytest.approx(
        [stats.norm(2, 3).logpdf(r).sum() for r in rows]
    )
    assert normal.sample(500, length=9).mean() == pytest.approx(2, abs=0.2)
    expected = [stats.norm(locs[: len(row)], 3).logpdf(row).sum() for row in rows]
    normal = mfm.WrappedNormal(mfm.Power(line, 5), locs, 3.0)
    assert normal.log_prob(x, mask=mask).tolist() == pytest.approx(expected)
    logs = mfm.Uniform(mfm.Chain(mfm.Torus(1))).log_prob(x, mask=mask)
    assert logs.tolist() == pytest.approx([-n * math.log(math.tau) for n in LENGTHS])


@each_space
def test_solves_are_those_of_the_rows_alone(space):
    flow, rows = mfm.Flow(space, random_field(space)), random_rows(space.element, LENGTHS)
    (x, mask), accuracy = pad(rows, extra=1), {"rtol": 1e-2, "atol": 1e-2}
    alone = torch.stack([flow.log_prob(row, steps=1) for row in rows])
    assert_close(flow.log_prob(rows, steps=1), alone)
    assert_close(flow.log_prob(x, mask=mask, steps=1), alone)
    assert_close(flow.log_prob(x.roll(1, 1), mask=mask.roll(1, 1), steps=1), alone)

    moved = [mfm.integrate(space, flow.field, row, **accuracy) for row in rows]
    assert_close(flow.transport(rows, **accuracy), moved)
    for padded in (
        flow.transport(x, mask=mask, **accuracy),
        mfm.integrate(space, flow.field, x, mask=mask, **accuracy),
    ):
        assert_close(padded[mask], torch.cat(moved))
        assert padded[~mask].isnan().all()
    divergences = [mfm.divergence(space, flow.field, row, 0.5) for row in rows]
    assert_close(mfm.divergence(space, flow.field, x, 0.5, mask=mask), torch.stack(divergences))


def test_a_field_that_takes_no_mask_meets_no_padding():
    space, rows = mfm.Cloud(mfm.Euclidean(1)), random_rows(mfm.Euclidean(1), (4, 5, 4, 6))
    flow = mfm.Flow(space, lambda x, t: x.mean(-2, keepdim=True).expand_as(x))
    # The mean grows by the factor e, and nothing else moves.
    expected = [stats.norm.logpdf(row - row.mean() * (1 - 1 / math.e)).sum() - 1 for row in rows]
    assert flow.log_prob(rows).tolist() == pytest.approx(expected, abs=1e-4)


@each_space
def test_a_sample_has_the_score_that_it_came_with(space):
    flow = mfm.Flow(space, random_field(space))
    rows, logs = flow.sample_and_log_prob(3, length=[2, 3, 2], steps=6)
    assert [*map(len, rows)] == [2, 3, 2]
    assert_close(flow.log_prob(rows, steps=6), logs, atol=2e-3, rtol=0)


def test_a_time_for_each_element_and_a_schedule_for_each_factor():
    schedules = [mfm.schedules.Exponential(0.01), mfm.schedules.Linear()]
    path, t = mfm.GeodesicPath(mfm.Chain(POSES), schedules), torch.rand(3, 4).double()
    x0, x1 = torch.stack(random_rows(POSES, [4] * 6)).chunk(2)
    sample = path.sample(x0, x1, t)
    for factor, kappa, *parts in zip(
        POSES.factors, (0.01**t, 1 - t), *map(POSES.split, (x0, sample.x_t, x1)), strict=True
    ):
        assert_close(factor.distance(*parts[1:]), kappa * factor.distance(*parts[::2]))
    assert_close(path.velocity(sample.x_t, x1, t), sample.u_t)
    assert_close(
        sample.u_t, (path.sample(x0, x1, t + 1e-7).x_t - sample.x_t) / 1e-7, atol=1e-4, rtol=0
    )
    with pytest.raises(ValueError, match="as many factors"):
        mfm.GeodesicPath(ANGLES, schedules)


@pytest.mark.parametrize("solver", [{}, {"method": "euler", "steps": 10}])
def test_a_field_that_predicts_the_endpoint_arrives_there(solver):
    space = mfm.Chain(mfm.SO3())
    x0, x1 = torch.stack(random_rows(mfm.SO3(), [3] * 4)).chunk(2)
    field = mfm.EndpointField(lambda x, t: 2 * x1, path := mfm.GeodesicPath(space))
    assert mfm.cfm_loss(field, path, x0, x1, 0.9 * torch.rand(2, 3).double()) < 1e-6
    left = mfm.SO3().distance(mfm.integrate(space, field, x0, **solver), x1)
    assert (left <= 1.01e-3 * mfm.SO3().distance(x0, x1)).all()  # The share that the docs state.
