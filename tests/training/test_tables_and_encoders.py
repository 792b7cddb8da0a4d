"""Conditions with named columns, and users' encoders."""

import numpy as np
import pandas as pd
import pytest
import torch
from common import LINE, LOOSE, QUIET
from torch import nn
from torch.utils.data import DataLoader

import manifold_fm as mfm

EFFECTS = {"cod": -3.0, "hake": 2.0, "<ling>\n": 0.0}


def catches(n):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"kind": rng.choice(list(EFFECTS), n), "month": rng.integers(1, 13, n)})
    x = table["kind"].map(EFFECTS) + table["month"] / 4 + 0.3 * rng.normal(size=n)
    return x.to_numpy()[:, None], table


@pytest.fixture(scope="module", params=["mixture", "flow"])
def tabled(request, tmp_path_factory):
    (x, table), path = catches(3000), tmp_path_factory.mktemp("table") / "m"
    mfm.fit(x, LINE, condition=table, steps=400, keep=request.param, **QUIET).save(path)
    return mfm.Flow.load(path)


def test_each_column_has_its_effect_and_is_saved(tabled):
    assert tabled.condition_columns == {"kind": sorted(EFFECTS), "month": None}
    for kind, effect in EFFECTS.items():
        x = tabled.sample(1000, condition={"kind": kind, "month": 4}, **LOOSE)
        assert [x.mean(), x.std()] == pytest.approx([effect + 1, 0.3], abs=0.12)


@pytest.mark.parametrize(
    "hold",
    [
        lambda t: t[["month", "kind"]],
        lambda t: t.astype({"kind": "category", "month": "Int64"}).set_index(t.index + 7),
        lambda t: t.astype({"kind": "string", "month": float}),
        lambda t: t.to_dict("list"),
        lambda t: t.to_dict("records"),
        lambda t: t.to_records(index=False),
        lambda t: t.to_numpy(),
        lambda t: {"month": torch.tensor(t["month"].to_numpy()), "kind": tuple(t["kind"])},
    ],
)
def test_any_form_of_a_table_gives_the_same(tabled, hold):
    x, table = catches(6)
    expected = tabled.log_prob(x, condition=table, steps=2)
    assert torch.equal(tabled.log_prob(x, condition=hold(table), steps=2), expected)


def test_one_row_and_columns_that_broadcast(tabled):
    x, table = catches(6)
    one = tabled.log_prob(x[0], condition=table.iloc[0], steps=2)
    torch.testing.assert_close(
        one, tabled.log_prob(x, condition=table, steps=2)[0], atol=1e-4, rtol=0
    )
    law = tabled.distribution({"kind": "hake", "month": [2, 10]}, **LOOSE)
    assert law.sample((300,)).mean(0)[:, 0].tolist() == pytest.approx([2.5, 4.5], abs=0.15)


def test_a_distilled_map_takes_the_table(tabled):
    x, table = catches(500)
    fast = mfm.distill(tabled, x, condition=table, steps=150, **QUIET)
    assert fast.sample(500, condition={"kind": "cod", "month": 4}).mean() == pytest.approx(
        -2, abs=0.3
    )


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        ({"kind": "eel", "month": 4}, r"\['kind'\]: 'eel' is not one of"),
        ({"kind": "cod"}, r"takes \['kind', 'month'\]"),
        ({"kind": "cod", "month": 4, "year": 1}, "year"),
        ({"kind": ["cod", None], "month": 4}, r"\['kind'\]: row 1 .* missing"),
        ({"kind": "cod", "month": [4, np.nan]}, r"\['month'\]: row 1"),
        ({"kind": "cod", "month": "April"}, r"\['month'\]"),
        ({"kind": ["cod"] * 2, "month": [1, 2, 3]}, "different numbers of rows"),
        (torch.tensor([0.0, 4.0]), "dict or table"),
    ],
)
def test_a_bad_table_is_refused_by_name(tabled, condition, message):
    with pytest.raises(ValueError, match=message):
        tabled.sample(2, condition=condition)


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        ({}, "no columns"),
        ({"a": 1.0, "b": np.ones(2000)}, "one value"),
        ({"a": [0.5] * 1999 + ["n/a"], "b": np.ones(2000)}, "number among text"),
        ({"id": [f"row {i}" for i in range(2000)], "b": np.ones(2000)}, "nearly every row"),
        ({"a": pd.Series(["x"] * 1999 + [None]), "b": np.ones(2000)}, "row 1999 .* missing"),
        ({"a": np.ones(5), "b": np.ones(5)}, "2000 rows"),
    ],
)
def test_a_table_that_cannot_be_trained_on(condition, message):
    with pytest.raises(ValueError, match=message):
        mfm.fit(torch.randn(2000, 1), LINE, condition=condition)


def test_a_validation_label_that_training_lacks_is_refused():
    x, table = catches(50)
    held = {"validation": x, "validation_condition": table.replace("cod", "eel")}
    with pytest.raises(ValueError, match="'eel' is not one of"):
        mfm.fit(x, LINE, condition=table, **held)


def test_categories_times_and_arrays_in_one_dict():
    site, hours, grid = (
        np.arange(3000) % 3,
        np.random.default_rng(0).random(3000),
        torch.randn(3000, 2, 2),
    )
    times = pd.Timestamp("2020-01-01") + pd.to_timedelta(hours, "h")
    x = 2 * (site == 1) + 3 * hours + grid[:, 1, 0].numpy() + 0.2 * torch.randn(3000).numpy()
    table = {"site": pd.Categorical(10 * site), "time": times, "grid": grid}
    flow = mfm.fit(x[:, None], LINE, condition=table, steps=400, keep="mixture", **QUIET)
    asked = {"site": 10, "time": "2020-01-01T00:30", "grid": [[0, 0], [1, 0]]}
    assert flow.sample(1000, condition=asked).mean().item() == pytest.approx(4.5, abs=0.15)
    with pytest.raises(ValueError, match="'20.5' is not one of"):
        flow.sample(1, condition=asked | {"site": 20.5})


def test_labels_that_lie_far_apart_stay_sharp_and_give_no_row_away():
    kind = np.repeat([0, 1, 2, 3], [1000, 300, 30, 1])
    x, table = 1000.0 * kind[:, None] + torch.randn(1331, 1).numpy(), {"size": torch.randn(1331)}
    flow = mfm.fit(x, LINE, condition=table | {"kind": kind.astype(str)}, steps=50, **QUIET)
    for label in range(3):
        drawn = flow.sample(1000, condition={"kind": str(label), "size": 0.0})
        assert [drawn.median(), drawn.std()] == pytest.approx([1000 * label, 1], abs=0.6)
    trend, lone = flow.base.centre, torch.tensor([[table["size"][-1], 3]])
    assert abs(flow.base.chart.decode(trend(lone)).item() - x[-1, 0]) > 1e-3


def test_numeric_columns_go_by_name_or_by_place():
    table = pd.DataFrame(torch.randn(300, 2).numpy(), columns=["a", "b"])
    x = table[["a"]].to_numpy() + 0.1 * torch.randn(300, 1).numpy()
    flow = mfm.fit(x, LINE, condition=table, steps=0, **QUIET)
    scores = [flow.log_prob(x, condition=c) for c in (table, table[["b", "a"]], table.to_numpy())]
    assert torch.equal(scores[0], scores[1]) and torch.equal(scores[0], scores[2])


def test_one_named_column_is_a_label():
    x, table = catches(300)
    flow = mfm.fit(x, LINE, condition=table[["kind"]], steps=0, **QUIET)
    scores = [flow.log_prob(x, condition=c) for c in ("cod", {"kind": "cod"})]
    assert torch.equal(*scores) and flow.label_names == sorted(EFFECTS)


def test_bins_are_labels_and_one_named_array_needs_no_name():
    x, grid = torch.randn(300, 1), torch.randn(300, 2, 3)
    bins = pd.Series(pd.cut(x[:, 0].numpy(), [-9, 0, 9]))
    for given in (bins, bins.to_frame("side")):
        flow = mfm.fit(x, LINE, condition=given, steps=0, **QUIET)
        assert flow.sample(99, condition="(0, 9]").median() > 0.3
    flow = mfm.fit(x + grid[:, 0, :1], LINE, condition={"grid": grid}, steps=0, **QUIET)
    assert torch.equal(*(flow.log_prob(x, condition=c) for c in (grid, {"grid": grid})))


def test_a_loader_of_dicts():
    x, table = catches(2000)
    loader = DataLoader(list(zip(x, table.to_dict("records"), strict=True)), 100)
    flow = mfm.fit(loader, LINE, steps=300, keep="mixture", **QUIET)
    drawn = flow.sample(500, condition={"kind": "cod", "month": 4})
    assert drawn.mean().item() == pytest.approx(-2, abs=0.15)


class Pooling(nn.Module):
    """It counts the rows that it reads."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv1d(1, 8, 1), nn.SiLU(), nn.Dropout(0.02))
        self.rows = 0

    def forward(self, series):
        self.rows += len(series)
        return self.layers(series).mean(-1)


def observed(n):
    """θ ~ N(0, 1), seen 8 times with unit noise: its posterior is N(8/9 · mean, 1/9)."""
    theta = torch.randn(n, 1)
    return theta, theta[..., None] + torch.randn(n, 1, 8)


@pytest.fixture(scope="module", params=["best", "flow"])
def encoded(request):
    torch.manual_seed(0)
    encoder, (x, c) = Pooling(), observed(5000)
    before = encoder.layers[0].weight.clone()
    flow = mfm.fit(x, LINE, condition=c, encoder=encoder, steps=500, keep=request.param, **QUIET)
    assert not torch.equal(encoder.layers[0].weight, before)
    return flow, encoder


def test_an_encoder_gives_the_posterior(encoded):
    series = observed(100)[1]
    x = encoded[0].distribution(series, **LOOSE).sample((200,))[..., 0]
    assert (x.mean(0) - 8 / 9 * series.mean((1, 2))).abs().mean() < 0.06
    assert x.std(0).mean().item() == pytest.approx(1 / 3, abs=0.03)


@pytest.mark.parametrize(
    ("call", "rows"),
    [
        (lambda flow, x, c: flow.sample(5000, condition=c[0], steps=1), 1),
        (lambda flow, x, c: flow.sample(20, condition=c[0], guidance=2, **LOOSE), 1),
        (lambda flow, x, c: flow.log_prob(x, condition=c, **LOOSE), 7),
        (lambda flow, x, c: flow.log_prob(x.expand(3, 7, 1), condition=c, **LOOSE), 7),
        (lambda flow, x, c: flow.distribution(c, **LOOSE).sample((30,)), 7),
        (lambda flow, x, c: flow.mode(c[:2], steps=4), 2),
        (lambda flow, x, c: mfm.distill(flow, x, condition=c, steps=2, **QUIET), 7),
    ],
)
def test_an_encoder_runs_once_for_each_observation(encoded, call, rows):
    flow, encoder = encoded
    encoder.rows = 0
    call(flow, *observed(7))
    assert encoder.rows == rows


def test_the_distributions_gradient_reaches_the_encoder_once(encoded):
    (flow, encoder), (x, c) = encoded, observed(200)
    direct = flow.log_prob(x, condition=c, steps=2, differentiable=True)
    scores = direct, flow.distribution(c, steps=2).log_prob(x)
    first, second = (torch.autograd.grad(s.mean(), encoder.layers[0].weight)[0] for s in scores)
    assert first.abs().max() > 1e-3
    torch.testing.assert_close(first, second, atol=1e-5, rtol=1e-3)


def test_an_encoder_is_passed_back_to_load_and_goes_on_under_init(encoded, tmp_path):
    flow, (x, c) = encoded[0], observed(300)
    flow.save(tmp_path / "m")
    with pytest.raises(ValueError, match="encoder="):
        mfm.Flow.load(tmp_path / "m")
    loaded = mfm.Flow.load(tmp_path / "m", encoder=Pooling())
    more = mfm.fit(x, LINE, condition=c, init=loaded, steps=10, **QUIET)
    scores = [model.log_prob(x, condition=c, steps=8) for model in (flow, loaded, more)]
    assert torch.equal(scores[0], scores[1]) and scores[2].mean() > scores[0].mean() - 0.1


def test_an_encoder_gets_a_table_as_a_dict():
    class Joining(nn.Embedding):
        def forward(self, given):
            assert given["tokens"].dtype == given["kind"].dtype == torch.long
            return super().forward(given["tokens"]).sum(1) * given["gain"][:, None]

    tokens, gain = torch.randint(2, (3000, 3)), 1 + torch.rand(3000).double()
    x = (tokens.sum(1) * gain + 0.2 * torch.randn(3000))[:, None]
    table = {"tokens": tokens, "gain": gain, "kind": ["a", "b"] * 1500}
    flow = mfm.fit(
        x, LINE, condition=table, encoder=Joining(2, 4), steps=400, keep="mixture", **QUIET
    )
    drawn = flow.sample(500, condition={"tokens": [1, 0, 1], "gain": 1.5, "kind": "a"})
    assert drawn.mean().item() == pytest.approx(3, abs=0.15)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"encoder": lambda c: c}, "nn.Module"),
        ({"encoder": nn.Flatten(0)}, r"returned .* shape \(16,\)"),
        ({"encoder": nn.GRU(8, 4)}, "returned .*tuple"),
        ({"encoder": Pooling(), "condition": None}, "needs a `condition`"),
        ({"encoder": Pooling(), "condition": [0, 1] * 25}, "Labels are embedded"),
        ({"encoder": Pooling(), "field": nn.Linear(1, 1)}, "inside your own field"),
    ],
)
def test_a_bad_encoder_is_refused(options, message):
    x, c = observed(50)
    with pytest.raises(ValueError, match=message):
        mfm.fit(x, LINE, **{"condition": c, "steps": 1} | options)


def test_a_fraction_is_never_cut_to_the_whole_numbers_of_training():
    class Reader(torch.nn.Linear):
        def forward(self, table):
            return super().forward(torch.stack([table["month"].float(), table["depth"]], 1))

    x, whole = torch.randn(200, 1), torch.randint(9, (200, 2))
    table = {"month": whole[:, 0], "depth": torch.randn(200)}
    flow = mfm.fit(x, mfm.Euclidean(1), condition=table, encoder=Reader(2, 3), steps=2, **QUIET)
    with pytest.raises(ValueError, match="month.*no whole number"):
        flow.sample(1, condition={"month": 4.5, "depth": 0.0})

    held = {"validation": x[:120], "validation_condition": whole[:120] + 0.5}
    recipe = mfm.make_recipe(x, mfm.Euclidean(1), condition=whole, steps=1, **held)
    assert (recipe.validation.draw(50).condition % 1 == 0.5).all()
