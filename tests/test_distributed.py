import os
import subprocess
import sys
from pathlib import Path

import torch
from networks import MLP
from safetensors.torch import load_file

import manifold_fm as mfm
from manifold_fm.training.loss import squared_errors


def test_two_processes_on_loopback(tmp_path):
    script = Path(__file__).parent / "scripts" / "two_ranks.py"
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--nnodes=1"]
    launch += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    subprocess.run([*launch, script, tmp_path], check=True, timeout=300, env=environment)
    ranks = [load_file(tmp_path / f"step{rank}") for rank in (0, 1)]
    assert not torch.equal(ranks[0]["x"], ranks[1]["x"])

    torch.manual_seed(0)
    field = MLP(3)
    joined = [torch.cat([rank[name] for rank in ranks]) for name in ("x", "t", "u")]
    loss = squared_errors(mfm.Sphere(2), field, *joined).mean()
    for index, gradient in enumerate(torch.autograd.grad(loss, list(field.parameters()))):
        for rank in ranks:
            torch.testing.assert_close(rank[f"gradient{index}"], gradient)

    first, second = (mfm.Flow.load(tmp_path / f"model{rank}") for rank in (0, 1))
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)
    assert first.history == second.history
    assert [path.name for path in tmp_path.glob("checkpoint*")] == ["checkpoint0"]
