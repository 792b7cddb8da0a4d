import subprocess
import sys
from pathlib import Path

import pytest
import torch
from networks import MLP, two_caps
from torch.utils.data import DataLoader

import manifold_fm as mfm

SPHERE = mfm.Sphere(2)
SCRIPTS = Path(__file__).parent / "scripts"


def test_a_run_killed_twenty_times_ends_with_the_same_weights(tmp_path):
    subprocess.run([sys.executable, SCRIPTS / "killed_runs.py", tmp_path], check=True, timeout=400)
    assert int((tmp_path / "kills").read_text()) >= 20
    unbroken = mfm.Flow.load(tmp_path / "unbroken").state_dict()
    resumed = list(tmp_path.glob("resumed*"))
    assert resumed
    for path in resumed:
        torch.testing.assert_close(mfm.Flow.load(path).state_dict(), unbroken, rtol=0, atol=0)


def test_a_loader_and_dropout_resume_exactly(tmp_path):
    loader = DataLoader(two_caps(300)[0], batch_size=70, shuffle=True)

    def train(fail_at=None, **options):
        torch.manual_seed(1)
        field, calls = MLP(3, dropout=0.2), iter(range(10**6))
        field.register_forward_pre_hook(lambda *_: None if next(calls) != fail_at else 1 / 0)
        trainer = mfm.Trainer(mfm.Flow(SPHERE, field), batch_size=32)
        return trainer.fit(loader, steps=60, seed=0, progress=False, **options).state_dict()

    options = {"checkpoint": tmp_path / "c", "checkpoint_seconds": 0}
    with pytest.raises(ZeroDivisionError):
        train(fail_at=40, **options)
    torch.testing.assert_close(train(fail_at=35, **options), train(), rtol=0, atol=0)


def test_another_runs_checkpoint_is_refused_and_kept(tmp_path):
    options = {"steps": 5, "progress": False, "checkpoint": tmp_path / "c"}
    mfm.fit(two_caps(50)[0], SPHERE, **options)
    before = (tmp_path / "c").read_bytes()
    with pytest.raises(ValueError, match="other data"):
        mfm.fit(two_caps(50)[0], SPHERE, **options)
    assert (tmp_path / "c").read_bytes() == before
