"""Run where only the package and its required dependencies are installed."""

from pathlib import Path

import manifold_fm as mfm

package = Path(mfm.__file__).parent
assert "site-packages" in package.parts and (package / "py.typed").exists()
sphere = mfm.Sphere(2)
points = sphere.from_latlon([10, 12, 15, 50], [20, 21, 25, -70])
mfm.fit(points, sphere, steps=20, progress=False).save("model.safetensors")
flow = mfm.Flow.load("model.safetensors")
assert flow.log_prob(flow.sample(5)).isfinite().all()

Path("triangle.off").write_text("OFF\n3 1 0\n0 0 0\n1 0 0\n0 1 0\n3 0 1 2\n")
needs_extra = {
    "plot": lambda: mfm.plots.samples(sphere, points),
    "mesh": lambda: mfm.Mesh.load("triangle.off"),
}
for extra, call in needs_extra.items():
    try:
        call()
    except ImportError as error:
        assert f"[{extra}]" in str(error), error
    else:
        raise AssertionError(f"The {extra} extra should be missing.")
print("The installed package works.")
