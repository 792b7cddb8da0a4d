"""Kept elements stay, and the others follow their law given those."""

import pytest
import torch
from chains import ANGLES, MEANS, POSES, basins, forward_backward, random_field, random_rows
from common import QUIET

import manifold_fm as mfm
from manifold_fm.solvers.tableaus import TABLEAUS

SOLVERS = [{"method": name, "steps": 2} for name in TABLEAUS]
SOLVERS += [{"method": name, "rtol": 0.1, "atol": 0.1} for name, t in TABLEAUS.items() if t.error]


@pytest.fixture(scope="module")
def fitted():
    torch.manual_seed(0)
    return mfm.fit(basins(8000, 6), ANGLES, steps=500, batch_size=150, **QUIET)


@pytest.mark.parametrize("solver", SOLVERS, ids=str)
@pytest.mark.parametrize(
    "space", [ANGLES, mfm.Chain(POSES, rigid=True), mfm.Cloud(mfm.Sphere(2))], ids=repr
)
def test_kept_elements_come_back_unchanged(space, solver):
    flow, keep = mfm.Flow(space, random_field(space)), torch.tensor([True, False, False, True])
    known = random_rows(space.element, [4])[0].float()
    known[~keep] = torch.nan
    x = flow.sample(3, known=known, keep=keep, **solver)
    assert torch.equal(x[:, keep], known[keep].expand_as(x[:, keep]))
    assert space.element.contains(x).all() and (x[0, ~keep] != x[1, ~keep]).all()
    x = x.double()
    for end in (
        mfm.integrate(space, flow.field, x, keep=keep, **solver),
        flow.transport(x, keep=keep, **solver),
    ):
        assert torch.equal(end[:, keep], x[:, keep]) and not torch.equal(end, x)


def test_basins_are_learned(fitted):
    x = basins(2000, 6)
    assert (forward_backward(x, torch.ones(6).bool())[0] - fitted.log_prob(x)).mean() < 0.2


@pytest.mark.parametrize(
    ("states", "keep"),
    [
        ([0, 0, 0, 0, 1, 1], [1, 1, 0, 0, 1, 1]),
        ([0, 0, 3, 0, 0, 0], [0, 0, 1, 0, 0, 0]),
        ([1, 0, 1, 0, 0, 0], [1, 0, 1, 0, 1, 0]),
    ],
)
def test_filled_elements_follow_the_true_conditional_law(fitted, states, keep):
    known, keep = MEANS[states], torch.tensor(keep).bool()
    x = fitted.sample(1000, known=known, keep=keep, particles=16)
    assert torch.equal(x[:, keep], known[keep].expand(1000, -1, 2))
    # Over draws from the right law, the states' chances given all average to those given the kept.
    found = forward_backward(x, keep | True)[1].mean(0)
    assert (found - forward_backward(known[None], keep)[1][0]).abs().max() < 0.07


def test_each_row_keeps_its_own_elements(fitted):
    known = [MEANS[[0, 0, 0]], MEANS[[3, 1, 1, 1, 2]], MEANS[[1, 1, 1, 1]]]
    keep = [[False] * 3, [True, False, False, False, True], [True] * 4]
    rows = fitted.sample(3, known=known, keep=keep)
    assert [(row == given).all(1).tolist() for row, given in zip(rows, known, strict=True)] == keep


def test_a_random_walk_is_filled_with_a_bridge():
    x = torch.randn(2000, 12, 1).cumsum(1)
    flow = mfm.fit(x, mfm.Chain(mfm.Euclidean(1)), steps=200, batch_size=64, **QUIET)
    keep, known, i = torch.arange(12) % 11 == 0, torch.linspace(0, 8, 12)[:, None], torch.arange(12)
    bridge = flow.sample(400, known=known, keep=keep)[..., 0]
    assert (bridge.mean(0) - known[:, 0]).abs().max() < 0.4
    assert (bridge.std(0) - (i * (11 - i) / 11).sqrt()).abs().max() < 0.3
    with pytest.warns(UserWarning, match="no filling"):
        flow.sample(4, known=100 * known, keep=keep)


def test_a_rigid_chain_is_filled_where_its_kept_elements_are():
    turns = mfm.SO3().from_rotation_vector(0.2 * torch.randn(5, 500, 3))
    steps = torch.tensor([2.0, 0, 0]) + 0.05 * torch.randn(5, 500, 3)
    rotations, positions = [mfm.SO3().random_uniform(500)], [100 * torch.randn(500, 3)]
    for turn, step in zip(turns, steps, strict=True):
        positions.append(positions[-1] + (rotations[-1] @ step[..., None])[..., 0])
        rotations.append(rotations[-1] @ turn)
    x = POSES.join(torch.stack(rotations, 1), torch.stack(positions, 1))
    flow = mfm.fit(x, mfm.Chain(POSES, rigid=True), steps=40, batch_size=64, **QUIET)
    filled = flow.sample(100, known=x[0], keep=torch.arange(6) == 3)
    assert torch.equal(filled[:, 3], x[0, 3].expand(100, -1))
    assert (POSES.split(filled)[1].diff(dim=1).norm(dim=2) - 2).abs().max() < 0.4


def test_a_flow_learns_to_fill_in():
    x = torch.randn(3000, 1, 1) + 0.2 * torch.randn(3000, 3, 1)
    tuning = mfm.Tuning(element_width=32, element_layers=1)
    flow = mfm.fit(
        x, mfm.Cloud(mfm.Euclidean(1)), steps=1000, batch_size=128, tuning=tuning, **QUIET
    )
    filled = flow.sample(500, known=torch.ones(3, 1), keep=[True, False, True], steps=16)[:, 1]
    assert filled.mean() == pytest.approx(50 / 51, abs=0.1)
    assert filled.std() == pytest.approx((0.04 + 1 / 51) ** 0.5, abs=0.07)
