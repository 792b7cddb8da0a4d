import math

import pytest
import torch
from networks import MLP, two_caps
from torch.utils.data import DataLoader, TensorDataset

import manifold_fm as mfm
from manifold_fm.training.optimizer import AveragedAdamW
from manifold_fm.training.precision import call_with_hidden_bfloat16

LINE, SPHERE = mfm.Euclidean(1), mfm.Sphere(2)
QUIET = {"seed": 0, "progress": False}


def trainer(manifold=LINE, **options):
    flow = mfm.Flow(manifold, MLP(manifold.point_shape[0]))
    return mfm.Trainer(flow, batch_size=256, learning_rate=1e-2, **options)


def test_the_loss_uses_the_metric():
    ball = mfm.PoincareBall(2)
    x0, x1 = torch.tensor([[0.9, 0.0]]), torch.tensor([[0.0, 0.5]])
    loss = mfm.cfm_loss(lambda x, t: 0 * x, mfm.GeodesicPath(ball), x0, x1, 0.3)
    expected = math.acosh(1 + 2 * (0.81 + 0.25) / (0.19 * 0.75)) ** 2
    assert loss.item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("t_shape", [(), (4,), (4, 5)])
def test_the_exact_field_has_no_loss_for_any_shape_of_time(t_shape):
    path, (x0, x1) = mfm.GeodesicPath(SPHERE), SPHERE.project(torch.randn(2, 4, 5, 3).double())
    t = 0.9 * torch.rand(t_shape).double()
    assert mfm.cfm_loss(lambda x, t: path.velocity(x, x1, t), path, x0, x1, t) < 1e-20


@pytest.mark.parametrize(
    ("schedule", "half"),
    [
        (mfm.schedules.Linear(), 0.5),
        (mfm.schedules.Polynomial(3), 0.125),
        (mfm.schedules.Cosine(), 0.5**0.5),
        (mfm.schedules.Exponential(1e-4), 1e-2),
    ],
)
def test_schedules_and_their_rates(schedule, half):
    assert (schedule(0.0).item(), schedule(0.5).item()) == pytest.approx((1, half))
    t = torch.linspace(0, 1, 9, dtype=torch.float64)
    by_autograd = mfm.schedules.Schedule.with_rate(schedule, t)[1]
    torch.testing.assert_close(schedule.with_rate(t)[1].expand(9), by_autograd)


def test_the_optimiser_is_torchs_adamw():
    ours, theirs = (torch.ones(3, 4, requires_grad=True) for _ in range(2))
    optimizer = AveragedAdamW([ours], 0.1)
    reference = torch.optim.AdamW([theirs], 0.01, (0.9, 0.99), 1e-12, 0.1)
    for gradient in torch.randn(20, 4, 3).mT:
        optimizer.step([gradient], torch.tensor(0.01))
        theirs.grad = gradient.contiguous()
        reference.step()
    torch.testing.assert_close(ours, theirs)


def test_bfloat16_leaves_coordinates_and_phases_alone():
    class Sensitive(MLP):
        def forward(self, x, t):
            hidden = self.layers[:5](torch.cat([x, t[..., None]], -1))
            return torch.sin(x @ torch.full((1, 1), 1e3)) + 0 * torch.cat([hidden, x], -1)[:, :1]

    field, x, t = Sensitive(1), torch.rand(100, 1), torch.rand(100)
    assert torch.equal(call_with_hidden_bfloat16(field, field, x, t), field(x, t))


def test_weights_set_each_rows_share():
    data = torch.tensor([[-3.0], [3.0], [50.0]])
    samples = trainer().fit(data, weights=[1, 3, 0], steps=500, **QUIET).sample(2000)
    assert (samples > 0).float().mean().item() == pytest.approx(0.75, abs=0.05)
    assert samples.max() < 10


def test_a_loader_trains_like_rows_in_memory():
    data = 2 + 0.5 * torch.randn(3000, 1)
    loader = DataLoader(TensorDataset(data), batch_size=500, shuffle=True)
    samples = trainer().fit(loader, steps=300, **QUIET).sample(4000)
    assert (samples.mean().item(), samples.std().item()) == pytest.approx((2, 0.5), abs=0.06)


def test_validation_keeps_the_best_weights_and_patience_stops():
    run = trainer(patience=2)
    flow = run.fit(
        torch.full((9, 1), 30.0), validation=torch.full((9, 1), -30.0), steps=4000, **QUIET
    )
    assert flow.history["step"][-1] < 1000
    assert flow.history["validation_loss"][-1] > 1.5 * min(flow.history["validation_loss"])
    assert flow.sample(100).mean() < 15  # The last weights would give 30.


def test_the_time_budget_ends_training(monkeypatch):
    # The clock advances by a hundredth of a second each time that it is read.
    clock = iter(torch.arange(0, 1e3, 0.01).tolist())
    monkeypatch.setattr("manifold_fm.training.loop.monotonic", lambda: next(clock))
    flow = trainer().fit(torch.randn(50, 1), max_seconds=2, **QUIET)
    assert flow.history["step"][-1] > 20
    assert 1.8 < next(clock) <= 2.05


def test_the_progress_bar_shows_loss_and_time_left(capsys):
    trainer().fit(torch.randn(50, 1), steps=5)
    shown = capsys.readouterr().err
    assert "loss" in shown and "left" in shown and "100%" in shown


class Faulty(MLP):
    def __init__(self, fault):
        super().__init__(3)
        self.fault, self.calls = fault, 0

    def forward(self, x, t):
        self.calls += self.training
        return self.fault(x) if self.calls == 150 and self.training else super().forward(x, t)


def test_a_non_finite_loss_names_the_step_and_keeps_finite_weights():
    field = Faulty(lambda x: x * math.nan * field.layers[0].bias[0])
    with pytest.raises(RuntimeError, match="step 150.*learning rate"):
        mfm.Trainer(mfm.Flow(SPHERE, field), batch_size=64).fit(two_caps(100)[0], **QUIET)
    assert all(p.isfinite().all() for p in field.parameters())


def test_a_non_finite_validation_loss_is_an_error():
    flow = mfm.Flow(LINE, MLP(1))
    flow.field.register_forward_hook(lambda module, _, out: out if module.training else out / 0)
    with pytest.raises(RuntimeError, match="validation loss is not finite at step 0"):
        mfm.Trainer(flow).fit(torch.randn(9, 1), validation=torch.randn(9, 1), **QUIET)


def test_ctrl_c_returns_the_model_so_far():
    def interrupt(x):
        raise KeyboardInterrupt

    data = two_caps(500)[0]
    with pytest.warns(UserWarning, match="interrupted at step 149"):
        flow = mfm.fit(data, SPHERE, field=Faulty(interrupt), steps=500, **QUIET)
    flow.field.calls = 0
    assert flow.log_prob(data).mean() > 0.5 - math.log(4 * math.pi)
