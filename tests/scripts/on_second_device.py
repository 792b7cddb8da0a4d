"""Trains, distils and solves on a simulated device, with float64 and then, as on mps, without."""

import torch
import torch._dynamo  # It cannot be imported once generators are replaced.
from networks import MLP

import manifold_fm as mfm
from manifold_fm import _modes

from second_device import DEVICE, Constructors, Kernels  # isort: skip

QUICK = {"steps": 2, "seed": 0, "progress": False}
torch.manual_seed(0)
sphere, poses = mfm.Sphere(2), mfm.Product(mfm.SO3(), mfm.Hyperboloid(2))
frames = mfm.Product(mfm.SO3(), mfm.Euclidean(3))
labels, features = torch.arange(60) % 2, torch.randn(60, 2)


def agrees(flow, x, condition=None):
    given = None if condition is None else condition[:2]
    there = flow.to(DEVICE).log_prob(x[:2].to(DEVICE), condition=given, steps=1)
    drawn = flow.sample(2, condition=given, steps=1)
    assert there.device == drawn.device == DEVICE
    here = flow.cpu().log_prob(x[:2], condition=given, steps=1)
    torch.testing.assert_close(there.cpu(), here, atol=1e-3, rtol=1e-3)


with Constructors(), Kernels():
    for has_float64 in (True, False):
        Kernels.has_float64 = has_float64
        _modes.WITHOUT_FLOAT64 = () if has_float64 else (DEVICE.type,)
        for space, condition, keep in (
            (sphere, labels, "flow"),
            (poses, features, "flow"),
            (poses, features, "best"),
            (mfm.SPD(2), labels, "mixture"),
        ):
            x = space.project(
                torch.randn(60, *space.point_shape) + torch.eye(space.point_shape[-1])[0]
            )
            x = space.project(x @ x.mT + torch.eye(2)) if keep == "mixture" else x
            there = {"condition": condition.to(DEVICE), "weights": torch.ones(60).to(DEVICE)}
            flow = mfm.fit(x.to(DEVICE), space, keep=keep, batch_size=32, **there, **QUICK)
            assert flow.device == (DEVICE if has_float64 else torch.device("cpu"))
            assert (
                flow.log_prob(x[:2].to(DEVICE), condition=condition[:2], steps=1).device == DEVICE
            )
            agrees(flow, x, condition)
            if space is sphere:
                fast = mfm.distill(flow, x, condition=condition, device=DEVICE, **QUICK)
                assert fast.to(DEVICE).sample(2, condition=1).device == DEVICE
        rows = [frames.project(torch.randn(2 + i % 3, 12)).to(DEVICE) for i in range(24)]
        tokens = [torch.arange(len(row)).to(DEVICE) % 2 for row in rows]
        for keep in ("best", "flow"):
            chain, given = mfm.Chain(frames, rigid=True), {"condition": tokens[2], "steps": 1}
            flow = mfm.fit(rows, chain, condition=tokens, keep=keep, batch_size=4, **QUICK)
            there = flow.to(DEVICE).log_prob(rows[2], **given)
            filled = flow.sample(
                2, known=rows[2], keep=[True, False, True, False], particles=2, **given
            )
            assert there.device == filled.device == DEVICE
            here = flow.cpu().log_prob(rows[2].cpu(), **given)
            torch.testing.assert_close(there.cpu(), here, atol=1e-3, rtol=1e-3)
        x = mfm.PoincareBall(2).project(0.3 * torch.rand(60, 2))
        flow = mfm.Flow(
            mfm.PoincareBall(2), MLP(2), mfm.WrappedNormal(mfm.PoincareBall(2), x[0], 1.0)
        )
        mfm.Trainer(flow.to(DEVICE), batch_size=32).fit(x.to(DEVICE), **QUICK)
        assert mfm.integrate(flow.manifold, flow.field, x.to(DEVICE), steps=1).device == DEVICE
        agrees(flow, x)
