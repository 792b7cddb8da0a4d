import math

import pytest
import torch
from meshes import box, tiles

import manifold_fm as mfm

LOOSE = {"rtol": 3e-3, "atol": 3e-3}


def blob(mesh, centre, width, n):
    x = mesh.project(torch.tensor(centre, dtype=torch.float64)).expand(n, 3)
    return mesh.exp(x, mesh.from_coordinates(x, width * torch.randn(n, 2).double()))


def test_a_fit_far_from_the_origin_learns_and_reloads(tmp_path, monkeypatch):
    vertices, faces = tiles(["####", "####"])
    mesh = mfm.Mesh(100 * vertices + 1e8, faces)
    train, test = blob(mesh, [1e8 + 100, 1e8 + 150, 1e8], 25, 2200).split(2000)
    flow = mfm.fit(train, mesh, steps=250, seed=0, progress=False)
    log_prob, entropy = flow.log_prob(test, **LOOSE), math.log(2 * math.pi * math.e * 25**2)
    assert -log_prob.mean() == pytest.approx(entropy, abs=0.25)
    assert mesh.contains(flow.sample(200, **LOOSE), 1e-9).all()

    flow.save(tmp_path / "flow.safetensors")
    monkeypatch.delattr("manifold_fm.manifolds.mesh.spectrum.eigenpairs")
    loaded = mfm.Flow.load(tmp_path / "flow.safetensors")
    assert torch.equal(loaded.manifold.vertices, mesh.vertices)
    torch.testing.assert_close(loaded.log_prob(test, **LOOSE), log_prob)


def test_stalled_paths_are_counted_and_reported():
    # So short a diffusion leaves the premetric flat, but for ripples, far from its target.
    mesh = mfm.Mesh(*box(), diffusion_time=0.01)
    trainer = mfm.Trainer(mfm.fit(mesh.random_uniform(50), mesh, steps=0, progress=False))
    with pytest.warns(UserWarning, match="stalled"):
        flow = trainer.fit(mesh.random_uniform(50), steps=2, seed=0, progress=False)
    assert flow.history["stalled"] > 0
