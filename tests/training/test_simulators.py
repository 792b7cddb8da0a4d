"""A simulator as data."""

import numpy as np
import pytest
import torch
from common import LINE, LOOSE, QUIET, SPHERE
from networks import MLP

import manifold_fm as mfm


class Noisy:
    """θ ~ N(0, 1) with θ + 0.5·ε, so that the posterior is N(0.8·c, 0.2). It keeps its rows."""

    def __init__(self):
        self.given = []

    def __call__(self, n):
        theta = torch.randn(n, 1)
        self.given.append(theta + 0.5 * torch.randn(n, 1))
        return theta, self.given[-1]

    @property
    def asked(self):
        return sum(map(len, self.given))


@pytest.mark.parametrize("keep", ["mixture", "flow"])
@pytest.mark.parametrize("most", [None, 3000, 7000])
def test_a_simulator_gives_the_posterior_within_its_cap(most, keep):
    simulate, asked = Noisy(), []
    options = {"callback": lambda _: asked.append(simulate.asked), "keep": keep, **QUIET}
    flow = mfm.fit(simulate, LINE, max_simulations=most, steps=300, **options)
    assert asked[0] < 6000 and (simulate.asked > 10_000 if most is None else simulate.asked == most)
    x = flow.sample(3000, condition=1.0, **LOOSE)
    assert [x.mean(), x.std()] == pytest.approx([0.8, 0.2**0.5], abs=0.08)


def test_the_rows_of_set_up_are_trained_on():
    simulate = Noisy()
    recipe = mfm.make_recipe(simulate, LINE, seed=0)
    first = torch.cat(simulate.given)
    assert len(first) == 5000 and torch.isin(recipe.data.draw(2000).condition, first).sum() > 500


def test_a_seed_seeds_the_simulator_and_leaves_the_global_state():
    state = torch.get_rng_state()
    first, second = (mfm.fit(Noisy(), LINE, steps=20, **QUIET).state_dict() for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert torch.equal(state, torch.get_rng_state())


def test_points_alone_from_a_simulator_that_fills_one_array_and_rejects_some():
    law, buffer = mfm.WrappedNormal(SPHERE, [0, 0, 1.0], 0.3), np.empty((5000, 3))

    def simulate(n):
        buffer[:n] = law.sample(n)
        return buffer[: max(1, n - n // 10)]

    flow, test = mfm.fit(simulate, SPHERE, steps=50, **QUIET), law.sample(1000)
    assert abs((law.log_prob(test) - flow.log_prob(test, **LOOSE)).mean()) < 0.03


def test_a_simulator_of_labels_and_one_of_dicts():
    def simulate(n):
        side = torch.randint(2, (n,))
        return 4.0 * side[:, None] + torch.randn(n, 1), np.array(["low", "high"])[side.numpy()]

    def with_dict(n):
        x, side = simulate(n)
        return x, {"side": side, "noise": torch.randn(n)}

    for data, asked in ((simulate, "high"), (with_dict, {"side": "high", "noise": 0.0})):
        flow = mfm.fit(data, LINE, steps=150, **QUIET)
        assert flow.sample(1000, condition=asked, **LOOSE).mean().item() == pytest.approx(
            4, abs=0.2
        )


def test_a_trainer_takes_a_simulator():
    flow = mfm.Flow(LINE, MLP(1))
    mfm.Trainer(flow, batch_size=256).fit(lambda n: 3 + torch.randn(n, 1), steps=200, **QUIET)
    assert flow.sample(2000, **LOOSE).mean().item() == pytest.approx(3, abs=0.2)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (lambda n: None, {}, "returned None"),
        (lambda n: (torch.randn(n, 1),) * 3, {}, r"\(points, condition\)"),
        (lambda n: torch.randn(n, 2), {}, "simulator's call 1 has shape"),
        (lambda n: torch.randn(n, 1).log(), {}, "simulator's call 1: row .* NaN"),
        (lambda n: (torch.randn(n, 1), torch.randn(3, 1)), {}, "64 rows"),
        (lambda n: (torch.randn(n, 1), torch.randn(n, n)), {}, "conditions of shape"),
        (Noisy(), {"max_simulations": 2}, "10 or more"),
        (Noisy(), {"max_simulations": 99.5}, "integer"),
        (Noisy(), {"condition": [1.0]}, "its own conditions"),
        (torch.randn(50, 1), {"max_simulations": 100}, "needs a simulator"),
    ],
)
def test_a_bad_simulator_is_refused(data, options, message):
    with pytest.raises(ValueError, match=message):
        mfm.fit(data, LINE, steps=1, **options)
