import copy
import math

import pytest
import torch
from common import LINE, QUIET, SPHERE
from networks import MLP, two_caps
from torch.optim.lr_scheduler import StepLR
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import manifold_fm as mfm
from manifold_fm.training.optimizer import default_optimizer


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


class InPlace(MLP):
    def forward(self, x, t):
        h = self.layers[:4](torch.cat([x, t[..., None]], -1))
        h.relu_()
        h = h.clone()
        h[:, :64] = 0
        return checkpoint(self.layers[5], h, use_reentrant=True)


def test_a_users_network_runs_as_written(monkeypatch):
    monkeypatch.setattr("manifold_fm.fields.layers.has_fast_bfloat16", lambda device: True)
    field, calls = InPlace(3, width=256), []
    hook = field.register_forward_hook(lambda _, inputs, out: calls.append((inputs, out)))
    frozen = torch.optim.SGD(field.parameters(), 0.0)
    mfm.Trainer(mfm.Flow(SPHERE, field), optimizer=frozen).fit(two_caps(50)[0], steps=1, **QUIET)
    hook.remove()
    assert torch.equal(field(*calls[0][0]), calls[0][1])


@pytest.mark.parametrize(
    ("precision", "dtype"), [("auto", torch.float32), ("bfloat16", torch.bfloat16)]
)
def test_autocast_comes_only_on_request(precision, dtype):
    run, dtypes = trainer(precision=precision), set()
    run.flow.field.register_forward_hook(lambda _, inputs, out: dtypes.add(out.dtype))
    with torch.autocast("cpu"):
        run.fit(torch.randn(9, 1), steps=2, **QUIET)
    assert dtypes == {dtype}


@pytest.mark.parametrize("own_autocast", [False, True])
def test_training_under_autocast_sees_the_current_weights(own_autocast):
    class Mixed(MLP):
        @torch.autocast("cpu")
        def forward(self, x, t):
            return super().forward(x, t)

    run = trainer(precision="auto" if own_autocast else "bfloat16")
    run.flow.field = Mixed(1) if own_autocast else run.flow.field
    samples = run.fit(2 + 0.5 * torch.randn(3000, 1), steps=300, **QUIET).sample(2000, steps=10)
    assert (samples.mean().item(), samples.std().item()) == pytest.approx((2, 0.5), abs=0.08)


def test_muon_in_float32_follows_torchs_in_bfloat16(monkeypatch):
    start, moves = mfm.MultiScaleField(SPHERE), []
    gradients = [[torch.randn_like(p) for p in start.parameters()] for _ in range(3)]
    for fast in (True, False):
        monkeypatch.setattr(
            "manifold_fm.training.optimizer.has_fast_bfloat16", lambda _, fast=fast: fast
        )
        field = copy.deepcopy(start)
        optimizer = default_optimizer(field, 0.01, 0.5)
        for step in gradients:
            for weight, gradient in zip(field.parameters(), step, strict=True):
                weight.grad = gradient.clone()
            optimizer.step()
        moves.append([a - b for a, b in zip(field.parameters(), start.parameters(), strict=True)])
    assert 0 < max((a - b).norm() / a.norm() for a, b in zip(*moves, strict=True)) < 0.03


@pytest.mark.parametrize("kind", ["constant", "function", "scheduler"])
def test_an_optimiser_a_schedule_and_a_callback(kind):
    flow, rates = mfm.Flow(LINE, MLP(1)), []
    optimizer = torch.optim.SGD(flow.parameters(), 0.08)
    optimizer.register_step_pre_hook(lambda o, *_: rates.append(o.param_groups[0]["lr"]))
    schedule, expected = {
        "constant": (None, [0.08] * 3),
        "function": (lambda share: 1 - share, [0.08, 0.06, 0.04]),
        "scheduler": (kind == "scheduler" and StepLR(optimizer, 1, 0.5), [0.08, 0.04, 0.02]),
    }[kind]
    parts = {"optimizer": optimizer, "lr_schedule": schedule, "callback": lambda p: p.step == 3}
    mfm.Trainer(flow, **parts).fit(torch.randn(9, 1), steps=4, **QUIET)
    assert rates == pytest.approx(expected) and flow.history["step"][-1] == 3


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
    for module in ("loop", "run"):
        monkeypatch.setattr(f"manifold_fm.training.{module}.monotonic", lambda: next(clock))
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
