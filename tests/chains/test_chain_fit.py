"""`fit` on lists of unequal length: conditions, files, other routes and bad input."""

import numpy as np
import pandas as pd
import pytest
import torch
from chains import ANGLES, POSES, pad, random_field, random_rows
from common import QUIET
from meshes import icosphere
from scipy.spatial.transform import Rotation
from scipy.stats import ks_2samp
from spaces import SPACES
from torch.testing import assert_close

import manifold_fm as mfm

LINE = mfm.Chain(mfm.Euclidean(1))
SMALL = mfm.Tuning(chain_width=24, element_width=24, element_layers=1, chain_batch=256)
QUICK = QUIET | {"steps": 3, "tuning": SMALL}
both = pytest.mark.parametrize("keep", ["best", "flow"])


def tagged(n=60):
    """Rows of angles near their tokens, with 2 to 9 elements."""
    tokens = [torch.randint(3, (int(length),)) for length in torch.randint(2, 10, (n,))]
    return [row[:, None] - 1 + 0.1 * torch.randn(len(row), 2) for row in tokens], tokens


def seeded():
    return {"generator": torch.Generator().manual_seed(0)}


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    rows, tokens = tagged(600)
    return mfm.fit(rows, ANGLES, condition=tokens, steps=200, tuning=SMALL, **QUIET)


def test_tokens_are_learned_and_give_the_length(model):
    rows, tokens = tagged(300)
    entropy = 2 * np.log(0.1 * np.sqrt(2 * np.pi * np.e))
    assert -model.log_prob(rows, condition=tokens).sum() / sum(map(len, rows)) == pytest.approx(
        entropy, abs=0.15
    )
    longer = torch.randint(3, (40,))
    x = model.sample(50, condition=longer)
    assert x.shape == (50, 40, 2) and (x.mean(0) - longer[:, None] + 1).abs().max() < 0.2


def test_a_fitted_row_depends_on_no_padding_and_no_batch(model):
    rows, tokens = tagged(20)
    alone = torch.stack([model.log_prob(x, condition=c) for x, c in zip(rows, tokens, strict=True)])
    (x, mask), condition = pad(rows, extra=3), pad(tokens, -1, extra=3)[0]
    assert_close(model.log_prob(rows, condition=tokens), alone, atol=1e-4, rtol=0)
    for shift in (0, 2):
        x, mask, condition = (part.roll(shift, 1) for part in (x, mask, condition))
        assert_close(model.log_prob(x, condition=condition, mask=mask), alone, atol=1e-4, rtol=0)
    copies = [part[:1].expand(2000, *part.shape[1:]) for part in (mask, condition)]
    padded = model.sample(2000, mask=copies[0], condition=copies[1])[:, mask[0]]
    among = torch.stack(model.sample(4000, condition=tokens[:2] * 2000)[::2])
    plain = model.sample(2000, condition=tokens[0])
    for other in (padded, among):
        assert ks_2samp(other, plain, method="asymp").pvalue.min() > 1e-4


def test_rows_as_users_hold_them_score_alike(model):
    rows, tokens = tagged(5)
    expected = model.log_prob(rows, condition=tokens)
    for held in (
        lambda r: [x.numpy() for x in r],
        lambda r: [x.tolist() for x in r],
        lambda r: pd.Series([x.numpy() for x in r], index=range(3, 8)),
        tuple,
    ):
        assert_close(
            model.log_prob(held(rows), condition=held(tokens)).float(), expected, atol=1e-4, rtol=0
        )
    rows[0].requires_grad_()
    assert torch.autograd.grad(model.log_prob(rows, condition=tokens).sum(), rows[0])[0].all()
    assert model.sample(0, condition=tokens[0]).shape[0] == 0


def test_scipy_rotations_are_rows():
    rows = [Rotation.random(n % 4 + 1, rng=n) for n in range(30)]
    flow = mfm.fit(rows, mfm.Chain(mfm.SO3()), **QUICK)
    assert_close(flow.log_prob(rows), flow.log_prob([row.as_matrix() for row in rows]))


def test_conditions_for_each_element_and_for_each_row_are_both_used():
    _, tokens = tagged(600)
    shifts, kinds = torch.randn(600), np.random.default_rng(0).choice(["up", "down"], 600)
    rows = [
        (c + s + 3 * (k == "up") + 0.2 * torch.randn(len(c)))[:, None]
        for c, s, k in zip(tokens, shifts, kinds, strict=True)
    ]
    table = pd.DataFrame(
        {"letters": ["".join("ACG"[i] for i in c) for c in tokens], "shift": shifts, "kind": kinds}
    )
    flow = mfm.fit(rows, LINE, condition=table, steps=300, tuning=SMALL, **QUIET)
    x = flow.sample(300, condition={"letters": "GAC", "shift": 0.5, "kind": "up"})
    assert x.mean(0)[:, 0].tolist() == pytest.approx([5.5, 3.5, 4.5], abs=0.25)
    assert flow.condition_columns["kind"] == ["down", "up"]


@both
@pytest.mark.parametrize(
    ("condition", "one", "length"),
    [
        (lambda c: [torch.randn(len(row), 3) for row in c], torch.zeros(4, 3), None),
        (lambda c: [[["ALA", "GLY", "PRO"][i] for i in row] for row in c], ["GLY"] * 4, None),
        (lambda c: ["walk", "run"] * 30, "run", 4),
        (lambda c: torch.arange(60) % 2, 1, 4),
        (lambda c: torch.randn(60, 5), torch.zeros(5), 4),
        (
            lambda c: {"token": c, "size": torch.randn(60)},
            {"token": [0, 1, 1, 2], "size": 0.0},
            None,
        ),
    ],
)
def test_each_kind_of_condition_is_saved_and_distilled(keep, condition, one, length, tmp_path):
    rows, tokens = tagged()
    flow = mfm.fit(rows, ANGLES, condition=(given := condition(tokens)), keep=keep, **QUICK)
    fast = mfm.distill(flow, rows, condition=given, steps=2, **QUIET)
    for model in (flow, fast):
        model.save(tmp_path / "model")
        both = model, type(model).load(tmp_path / "model")
        first, second = (
            m.sample(3, condition=one, length=length, steps=2, **seeded()) for m in both
        )
        assert first.shape == (3, 4, 2) and torch.equal(first, second)


@both
@pytest.mark.parametrize("element", SPACES, ids=repr)
def test_any_element_will_do(element, keep):
    rows = random_rows(element, [2, 3, 1] * 8)
    flow = mfm.fit(rows, mfm.Chain(element), keep=keep, **QUICK)
    assert flow.log_prob(rows[:2], steps=1, probes=1).isfinite().all()
    assert element.contains(flow.sample(2, length=3, steps=1)).all()


def test_a_distilled_cloud_has_the_law_of_its_flow():
    x = torch.randn(2000, 1, 1) + 0.3 * torch.randn(2000, 4, 1)
    flow = mfm.fit(x, mfm.Cloud(mfm.Euclidean(1)), steps=300, tuning=SMALL, **QUIET)
    samples = mfm.distill(flow, x, steps=200, **QUIET).sample(2000)
    assert samples.mean(1).std() == pytest.approx(1, abs=0.15)
    assert samples.var(1).mean().sqrt() == pytest.approx(0.3, abs=0.08)


def test_weights_count_as_copies():
    rows = [torch.randn(3, 1) + 4 * (i % 2) for i in range(600)]
    flow = mfm.fit(rows, LINE, weights=[1, 9] * 300, steps=200, tuning=SMALL, **QUIET)
    assert (flow.sample(2000).mean(1) > 2).double().mean() == pytest.approx(0.9, abs=0.04)


def test_one_long_smooth_track_far_from_the_origin_is_learned():
    def track():
        speeds = torch.zeros(1500).double()
        for i, kick in enumerate(1e-3 * torch.randn(1499)):
            speeds[i + 1] = 0.9 * speeds[i] + kick
        return (1000 + speeds.cumsum(0))[:, None]

    flow = mfm.fit([track()], LINE, steps=100, tuning=SMALL, **QUIET)
    entropy = np.log(1e-3 * np.sqrt(2 * np.pi * np.e))
    assert -flow.log_prob(track()) / 1500 == pytest.approx(entropy, abs=0.15)


def test_rounded_elements_and_a_stray_code_do_no_harm():
    x = (3 * torch.randn(1500, 4, 1)).round()
    x[0, 2] = 99999
    flow = mfm.fit(x, LINE, steps=200, tuning=SMALL, **QUIET)
    entropy = np.log(3 * np.sqrt(2 * np.pi * np.e))
    assert -flow.log_prob(3 * torch.randn(500, 4, 1)).mean() / 4 == pytest.approx(entropy, abs=0.06)


@both
def test_a_seed_a_checkpoint_and_a_state_dict_give_the_same_model(keep, tmp_path):
    (rows, tokens), options = tagged(), QUICK | {"steps": 12, "keep": keep}
    whole = mfm.fit(rows, ANGLES, condition=tokens, **options)
    saving = {"checkpoint": tmp_path / "run", "checkpoint_seconds": 0}

    def crash(progress):
        assert progress.step < 8

    with pytest.raises(AssertionError):
        mfm.fit(rows, ANGLES, condition=tokens, callback=crash, **saving, **options)
    resumed = mfm.fit(rows, ANGLES, condition=tokens, **saving, **options)
    other = mfm.fit(rows, ANGLES, condition=tokens, **options | {"seed": 1})
    other.load_state_dict(whole.state_dict())
    expected = whole.sample(2, condition=tokens[0], steps=2, **seeded())
    for flow in (resumed, other, mfm.Flow.load(tmp_path / "run")):
        assert torch.equal(flow.sample(2, condition=tokens[0], steps=2, **seeded()), expected)
    further = mfm.fit(rows, ANGLES, condition=tokens, init=whole, **QUICK)
    assert further.history["kept"] == whole.history["kept"]
    assert torch.equal(whole.sample(2, condition=tokens[0], steps=2, **seeded()), expected)


def test_the_recipe_is_what_fit_trains():
    rows = random_rows(POSES, [2, 3, 4] * 8)
    space, options = mfm.Chain(POSES, rigid=True), {"steps": 3, "seed": 0, "tuning": SMALL}
    recipe = mfm.make_recipe(rows, space, **options)
    assert recipe.loss().requires_grad and recipe.data.draw(5).mask.shape[0] == 5
    flows = (
        recipe.train(progress=False),
        mfm.fit(rows, space, keep="flow", progress=False, **options),
    )
    assert torch.equal(*(flow.sample(2, length=3, steps=2, **seeded()) for flow in flows))
    faster = mfm.GeodesicPath(recipe.space, [mfm.schedules.Polynomial(3), mfm.schedules.Linear()])
    assert recipe.replace(path=faster).train(progress=False).path is faster


class Shift(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Parameter(torch.zeros(3, 1))

    def forward(self, x, t, tokens):
        assert tokens.shape == x.shape[:2]
        return self.table[tokens]


def test_a_users_field_is_trained_on_lists():
    _, tokens = tagged(300)
    rows = [row[:, None] + torch.randn(len(row), 1) for row in tokens]
    options = {"condition": tokens, "steps": 200, **QUIET}
    flow = mfm.Trainer(mfm.Flow(LINE, Shift()), learning_rate=0.05, batch_size=64).fit(
        rows, **options
    )
    assert flow.field.table[:, 0].tolist() == pytest.approx([0, 1, 2], abs=0.15)
    assert flow.sample(2, condition=[0, 2, 1]).shape == (2, 3, 1)
    assert mfm.fit(rows, LINE, field=Shift(), **options | {"steps": 2}).field.table.any()


def test_an_encoder_reads_a_rows_features():
    rows, encoder = tagged()[0], torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(12, 2))
    before = encoder[1].weight.clone()
    flow = mfm.fit(
        rows, ANGLES, condition=torch.randn(60, 3, 4), encoder=encoder, **QUICK | {"steps": 20}
    )
    assert flow.sample(2, condition=torch.zeros(3, 4), length=5).shape == (2, 5, 2)
    assert not torch.equal(encoder[1].weight, before)


def replaced(rows, row):
    return [*rows[:2], row, *rows[3:]]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x, c: (replaced(x, x[2][:0]), replaced(c, c[2][:0])), "row 2 .* is empty"),
        (lambda x, c: (replaced([r.tolist() for r in x], []), c), "row 2 .* is empty"),
        (lambda x, c: (x, replaced(c, c[2][1:])), "condition: row 2 has length"),
        (lambda x, c: (x, c[:2]), "row 2 has no match"),
        (lambda x, c: (replaced(x, x[2] * torch.nan), c), "row 2: element 0 .* NaN"),
        (lambda x, c: (replaced(x, x[2] + 100), c), "row 2: element 0 .* degrees"),
        (lambda x, c: (replaced(x, x[2][:, :1]), c), "row 2 has shape"),
    ],
)
def test_bad_rows_are_refused_by_number(model, spoil, message):
    rows, tokens = spoil(*tagged())
    with pytest.raises(ValueError, match=message):
        mfm.fit(rows, ANGLES, condition=tokens, **QUICK)
    with pytest.raises(ValueError, match=message):
        model.log_prob(rows, condition=tokens)


def test_sequences_that_include_the_ends_are_no_labels():
    rows, tokens = tagged()
    with pytest.raises(ValueError, match="row 0 has length"):
        mfm.fit(rows, ANGLES, condition=["A" * (len(row) + 2) for row in tokens], **QUICK)
    with pytest.raises(ValueError, match="row 0 has length 4"):
        mfm.fit(torch.zeros(9, 3, 2), ANGLES, condition=torch.zeros(9, 4).long(), **QUICK)


def test_bad_requests_are_refused_by_row(model):
    rows, tokens = tagged(4)
    keep, given = [row > 0 for row in tokens], {"condition": tokens, "known": rows}
    for options, message in [
        (given | {"keep": replaced(keep, keep[2][1:])}, "keep: row 2 has length"),
        (given | {"keep": replaced(keep, keep[2][:, None])}, "keep: row 2 has shape"),
        (given | {"keep": torch.ones(20).bool()}, "keep: row 0 has length"),
        (given | {"keep": True}, "row 0"),
        (given, "both the `known`"),
        ({"condition": replaced(tokens, tokens[2] + 7)}, "row 2 .* not one of the training labels"),
        ({"condition": tokens[0], "length": 20}, "row 0 has length"),
        ({"condition": tokens[0], "guidance": 2}, "keep='flow'"),
        ({}, "is conditional"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.sample(4, **options)
    flow = mfm.Flow(ANGLES, random_field(ANGLES))
    for options, message in [
        ({"length": [1, 2, 0]}, "row 2 .* is empty"),
        ({"mask": torch.arange(3)[:, None].expand(3, 2) != 1}, "row 1 .* is empty"),
        ({}, "Pass `length`"),
    ]:
        with pytest.raises(ValueError, match=message):
            flow.sample(3, **options)
    with pytest.raises(ValueError, match="need a Chain, Cloud or Power"):
        mfm.Flow(mfm.Torus(2), lambda x, t: x).sample(3, length=2)
    with pytest.raises(ValueError, match="points of one shape"):
        flow.mode()


def test_a_flow_on_a_chain_is_guided():
    kinds = torch.arange(1000) % 2
    x = kinds[:, None, None] + torch.randn(1000, 2, 1)
    flow = mfm.fit(x, LINE, condition=kinds, keep="flow", steps=300, tuning=SMALL, **QUIET)
    means = [flow.sample(1000, condition=1, guidance=w, steps=8).mean().item() for w in (0, 1, 3)]
    assert means[:2] == pytest.approx([0.5, 1], abs=0.2) and means[2] > 1.3


def test_elements_may_lie_on_a_mesh():
    mesh = icosphere(1)
    flow = mfm.fit(mesh.random_uniform(90).view(30, 3, 3), mfm.Chain(mesh), **QUICK)
    x = flow.sample(2, steps=2)
    assert mesh.contains(x).all() and flow.log_prob(x, steps=2).isfinite().all()


def test_small_clouds_in_a_wide_space_with_a_stray_code_keep_their_size():
    x = 30 * torch.randn(2000, 1, 1) + torch.randn(2000, 4, 1)
    x[0, 0] = 1e7
    flow = mfm.fit(x, mfm.Cloud(mfm.Euclidean(1)), steps=500, tuning=SMALL, **QUIET)
    samples = flow.sample(500, steps=24)
    assert samples.std(1).median() == pytest.approx(x.std(1).median().item(), rel=0.2)
    assert samples.mean(1).std() == pytest.approx(30, rel=0.15)


def test_metrics_take_rows_of_one_length_and_other_tools_say_what_they_need():
    x, y = torch.randn(2, 20, 3, 2).clamp(-3, 3)
    power, flow = ANGLES.of_length(3), mfm.Flow(ANGLES, random_field(ANGLES))
    assert mfm.metrics.wasserstein(ANGLES, x, y) == pytest.approx(
        mfm.metrics.wasserstein(power, x, y)
    )
    assert torch.equal(*(mfm.OptimalTransport(space).pair(x, y) for space in (ANGLES, power)))
    for call in (lambda: mfm.metrics.coverage(flow, x), lambda: mfm.plots.density(flow)):
        with pytest.raises(ValueError, match="one shape"):
            call()
