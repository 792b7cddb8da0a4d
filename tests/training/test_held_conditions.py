"""Conditions as people hold them."""

import numpy as np
import pandas as pd
import pytest
import torch
from common import LINE, LOOSE, QUIET
from torch import nn

import manifold_fm as mfm


def moments(flow, condition):
    samples = flow.sample(2000, condition=condition, **LOOSE)
    return samples.mean().item(), samples.std().item()


def test_a_heavy_tailed_feature():
    theta = torch.randn(8000, 1).double()
    flow = mfm.fit(
        theta, LINE, condition=(4 * (theta + 0.3 * torch.randn(8000, 1))).exp(), steps=500, **QUIET
    )
    assert moments(flow, np.exp(-8)) == pytest.approx((-2 / 1.09, 0.3 / 1.09**0.5), abs=0.08)


def test_a_stray_code_in_a_feature():
    c = torch.randn(4000, 2)
    x = c[:, :1] + 0.2 * torch.randn(4000, 1)
    c[:20, 0] = 9999
    assert moments(mfm.fit(x, LINE, condition=c, steps=400, **QUIET), [1.0, 0]) == pytest.approx(
        (1, 0.2), abs=0.06
    )


def test_epoch_seconds_keep_their_digits():
    seconds = 600 * torch.rand(4000, 1).double()
    x = seconds / 100 + 0.1 * torch.randn(4000, 1)
    flow = mfm.fit(x.float(), LINE, condition=1.8e9 + seconds, steps=500, **QUIET)
    for second in (200, 230, 260):
        assert moments(flow, 1.8e9 + second) == pytest.approx((second / 100, 0.1), abs=0.04)


def test_too_few_features_are_refused():
    flow = mfm.fit(torch.randn(50, 1), LINE, condition=torch.randn(50, 2), steps=1, **QUIET)
    for narrow in (0.5, [0.5], torch.ones(4, 1)):
        with pytest.raises(ValueError, match=r"\(4, 2\)"):
            flow.sample(4, condition=narrow)


def test_a_vector_as_long_as_the_batch_is_read_as_the_field_takes_it():
    class Vectors(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.shapes = nn.Linear(7, 1), set()

        def forward(self, x, t, condition):
            self.shapes.add(tuple(condition.shape))
            return self.layer(torch.cat([x, condition], -1))

    field, vector, x = Vectors(), torch.arange(6.0), torch.zeros(6, 1)
    mfm.Flow(LINE, field).sample(6, condition=vector, steps=1)
    assert field.shapes == {(6, 6)}
    numbers = mfm.Flow(LINE, lambda x, t, c: c[..., None] + 0 * x)
    torch.testing.assert_close(numbers.transport(x, condition=vector, steps=1)[:, 0], vector)


def test_training_never_takes_one_number_a_row_for_a_shared_vector():
    class Either(nn.Linear):
        def forward(self, x, t, condition):
            return super().forward(condition.reshape(len(x), -1)[:, :1])

    flow = mfm.Flow(LINE, Either(1, 1))
    mfm.Trainer(flow, batch_size=8).fit(
        torch.randn(8, 1), condition=torch.randn(8), steps=1, **QUIET
    )
    assert flow.condition_shape == ()


def test_a_complex_condition_is_two_features():
    angles = 3 * torch.rand(2000, 1) - 1.5
    x, c = angles + 0.1 * torch.randn(2000, 1), 0.9 * (1j * angles[:, 0]).exp()
    flow = mfm.fit(x, LINE, condition=c, steps=300, **QUIET)
    assert moments(flow, 0.9 * np.exp(-1j)) == pytest.approx((-1, 0.1), abs=0.05)


@pytest.mark.parametrize(
    "hold",
    [
        lambda i: np.array(["1", "2"])[i],
        lambda i: np.array([1, 2], dtype=object)[i],
        lambda i: [["cod", "hake"][k] for k in i],
        lambda i: pd.Series(np.array(["cod", "<b>λ\n"])[i]),
        lambda i: pd.Series(np.array(["hake", "cod"])[i], dtype="category"),
        lambda i: pd.Series(i + 5, dtype="Int64"),
        lambda i: pd.Series(i + 5, dtype="category"),
        lambda i: pd.DataFrame({"kind": np.array(["cod", "hake"])[i]}),
    ],
)
def test_text_and_boxed_integers_are_labels_and_are_saved(hold, tmp_path):
    index = np.arange(200) % 2
    x = 10 * torch.tensor(index)[:, None] + torch.randn(200, 1)
    mfm.fit(x, LINE, condition=hold(index), steps=0, **QUIET).save(tmp_path / "m")
    flow = mfm.Flow.load(tmp_path / "m")
    assert flow.sample(2, condition=hold(np.array([1, 0])))[:, 0].tolist() == pytest.approx(
        [10, 0], abs=4
    )
    assert moments(flow, np.asarray(hold(index)).flatten()[1]) == pytest.approx((10, 1), abs=0.3)
    for unseen in ("ling", 1.5, 0):
        with pytest.raises(ValueError, match="not one of"):
            flow.sample(1, condition=unseen)


def test_a_distilled_map_keeps_the_names_and_the_guidance(tmp_path):
    x, names = torch.randn(400, 1) + torch.arange(400)[:, None] % 2, ["cod", "hake"] * 200
    flow = mfm.fit(x, LINE, condition=names, steps=0, **QUIET)
    mfm.distill(flow, x, condition=names, guidance=4.0, **QUIET).save(tmp_path / "m")
    fast = mfm.FlowMap.load(tmp_path / "m").sample(4000, condition="hake").mean()
    assert fast.item() == pytest.approx(
        flow.sample(4000, condition="hake", guidance=4.0).mean().item(), abs=0.07
    )
    assert fast > 1.4


def test_matrices_are_flattened(tmp_path):
    c = torch.randn(2000, 2, 3)
    x = c[:, 1, 2:] + 0.2 * torch.randn(2000, 1)
    mfm.fit(x, LINE, condition=c, steps=300, **QUIET).save(tmp_path / "m")
    flow = mfm.Flow.load(tmp_path / "m")
    assert moments(flow, [[0.0, 0, 0], [0, 0, 1]]) == pytest.approx((1, 0.2), abs=0.07)
    assert flow.log_prob(x[:5], condition=c[:5], **LOOSE).shape == (5,)


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        (["cod", None, "cod"], "row 1.*missing"),
        ([[1.0], [1.0, 2.0], [3.0]], "ragged: row 1"),
    ],
)
def test_a_condition_that_cannot_be_read_gets_advice_that_fits(condition, message):
    with pytest.raises(ValueError, match=message):
        mfm.fit(torch.randn(3, 1), LINE, condition=condition)
