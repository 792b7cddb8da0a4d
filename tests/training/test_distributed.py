import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from networks import MLP
from safetensors.torch import load_file

import manifold_fm as mfm


def test_two_processes_on_loopback(tmp_path):
    script = Path(__file__).parent / "scripts" / "two_ranks.py"
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--nnodes=1"]
    launch += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    subprocess.run([*launch, script, tmp_path], check=True, timeout=300, env=environment)
    ranks = [load_file(tmp_path / f"step{rank}") for rank in (0, 1)]
    assert not torch.equal(ranks[0]["x0"], ranks[1]["x0"])

    torch.manual_seed(0)
    field = MLP(3)
    joined = [torch.cat([rank[name] for rank in ranks]) for name in ("x0", "x1", "t")]
    mfm.cfm_loss(field, mfm.GeodesicPath(mfm.Sphere(2)), *joined).backward()
    for name, weight in field.named_parameters():
        for rank in ranks:
            torch.testing.assert_close(rank[name], weight - weight.grad)

    for name in ("model", "chain", "shardsFalse", "shardsTrue", "table"):
        first, second = (mfm.Flow.load(tmp_path / f"{name}{rank}") for rank in (0, 1))
        torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)
        assert first.history == second.history
        for label, mean in () if name in ("model", "chain") else (("low", 0), ("high", 50)):
            given = {"side": label, "noise": 0.0} if name == "table" else label
            assert first.sample(300, condition=given).median() == pytest.approx(mean, abs=0.6)
    assert mfm.Flow.load(tmp_path / "alone").sample(1).shape == (1, 3)
    assert [path.name for path in tmp_path.glob("checkpoint*")] == ["checkpoint0"]
