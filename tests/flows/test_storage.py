import json
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from common import QUIET, SPHERE
from networks import MLP, PlainSphere, two_caps
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import manifold_fm as mfm
from manifold_fm.flows import files

QUICK = {"steps": 10, **QUIET}
FIXTURES = Path(__file__).parent / "fixtures"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model.safetensors"
    torch.manual_seed(0)
    mfm.fit(two_caps(100)[0], SPHERE, keep="flow", **QUICK).save(path)
    return path


def assert_same(first, second, **options):
    points = [
        f.sample(5, generator=torch.Generator().manual_seed(0), **options) for f in (first, second)
    ]
    assert torch.equal(*points) and points[0].dtype == points[1].dtype
    assert first.history == second.history


@pytest.mark.parametrize("name", sorted(path.stem for path in FIXTURES.glob("format*")))
def test_files_of_every_format_version_give_the_same_numbers(name, tmp_path):
    expected = json.loads((FIXTURES / "expected.json").read_text())[name]
    cls = mfm.FlowMap if "samples" in expected else mfm.Flow
    own = {"field": MLP(3, width=8)} if "own-field" in name else {}
    own |= {"encoder": torch.nn.Linear(2, 3)} if "encoder" in name else {}
    cls.load(FIXTURES / f"{name}.safetensors", **own).save(tmp_path / "again")
    for path in (FIXTURES / f"{name}.safetensors", tmp_path / "again"):
        model = cls.load(path, **own)
        if "samples" in expected:
            samples = model.sample(3, 2, condition=1, generator=torch.Generator().manual_seed(0))
            torch.testing.assert_close(samples.tolist(), expected["samples"], atol=1e-4, rtol=0)
        else:
            scores = model.log_prob(expected["points"], condition=expected["condition"], steps=40)
            assert scores.tolist() == pytest.approx(expected["log_prob"], abs=1e-4)


@pytest.mark.parametrize("name", ["sphere", "spd", "mesh", "torus-transport"])
def test_a_format_1_flow_knows_its_path(name):
    flow = mfm.Flow.load(FIXTURES / f"format1-{name}.safetensors")
    data = flow.sample(100, steps=10)
    assert isinstance(flow.path, mfm.GeodesicPath if "transport" in name else mfm.BlurPath)
    assert mfm.fit(data, flow.manifold, init=flow, keep="flow", **QUICK).history["step"][-1] == 10


def test_the_file_follows_the_live_object(tmp_path):
    loc = torch.tensor([1.0, 2.0])
    flow = mfm.Flow(mfm.Torus(2), MLP(2), mfm.WrappedNormal(mfm.Torus(2), loc, 0.1))
    flow.log_prob(loc)
    loc -= 1
    flow.base.scale = 3.0
    flow.save(tmp_path / "m")
    again = mfm.Flow.load(tmp_path / "m", field=MLP(2))
    assert_same(flow, again)
    expected = mfm.WrappedNormal(mfm.Torus(2), flow.base.loc, 3.0).log_prob(loc)
    assert flow.base.log_prob(loc) == again.base.log_prob(loc) == expected


def test_a_coupling_is_saved_beside_a_path_that_cannot_be(tmp_path):
    other = mfm.Sphere(2)
    parts = mfm.GeodesicPath(other, lambda t: 1 - t), mfm.OptimalTransport(other)
    flow = mfm.Trainer(mfm.Flow(SPHERE, MLP(3)), *parts, batch_size=8).fit(two_caps(8)[0], **QUICK)
    flow.save(tmp_path / "m")
    again = mfm.Flow.load(tmp_path / "m", field=MLP(3))
    assert (again.path, repr(again.coupling)) == ("own", "OptimalTransport(Sphere(2))")
    flow.load_state_dict(again.state_dict())
    assert flow.path is parts[0]


def test_saving_keeps_a_files_mode_and_syncs_its_folder(saved, tmp_path, monkeypatch):
    (target := tmp_path / "m").touch(0o600)
    synced, sync = [], os.fsync
    monkeypatch.setattr(
        os, "fsync", lambda file: synced.append(os.fstat(file).st_ino) or sync(file)
    )
    mfm.Flow.load(saved).save(target)
    assert target.stat().st_mode & 0o777 == 0o600 and tmp_path.stat().st_ino in synced


def test_the_current_format_has_a_fixture():
    assert list(FIXTURES.glob(f"format{files.FORMAT_VERSION}-*.safetensors"))


def test_a_users_field_is_passed_back_in(tmp_path):
    flow = mfm.fit(two_caps(100)[0], SPHERE, field=MLP(3), **QUICK)
    flow.save(tmp_path / "m")
    assert_same(flow, mfm.Flow.load(tmp_path / "m", field=MLP(3)))
    with pytest.raises(ValueError, match="field="):
        mfm.Flow.load(tmp_path / "m")
    with pytest.raises(ValueError, match="size mismatch"):
        mfm.Flow.load(tmp_path / "m", field=MLP(3, width=8))


@pytest.mark.parametrize("keep", ["flow", "mixture"])
def test_a_users_manifold_is_passed_back_in_even_inside_a_product(keep, tmp_path):
    def space():
        return mfm.Product(PlainSphere(), mfm.Euclidean(1))

    flow = mfm.fit(space().join(two_caps(100)[0], torch.randn(100, 1)), space(), keep=keep, **QUICK)
    flow.save(tmp_path / "m")
    assert_same(flow, mfm.Flow.load(tmp_path / "m", manifold=space()))
    with pytest.raises(ValueError, match="manifold="):
        mfm.Flow.load(tmp_path / "m")
    with pytest.raises(ValueError, match="dimension 2"):
        mfm.Flow.load(tmp_path / "m", manifold=SPHERE)


def test_a_float64_model_and_a_bare_default_field_load_whole(tmp_path):
    flow = mfm.Flow(SPHERE, mfm.MultiScaleField(SPHERE), mfm.WrappedNormal(SPHERE, [0, 0, 1], 1))
    mfm.Trainer(flow.double()).fit(two_caps(100)[0], **QUICK).save(tmp_path / "m")
    assert_same(flow, mfm.Flow.load(tmp_path / "m"))


@pytest.mark.parametrize("keep", ["flow", "mixture"])
def test_a_saved_model_holds_no_training_row(keep, tmp_path):
    data = 100 + torch.randn(200, 2, dtype=torch.float64)
    mfm.fit(data, mfm.Euclidean(2), keep=keep, **QUICK).save(tmp_path / "m")
    stored = torch.cat([t.double().flatten() for t in load_file(tmp_path / "m").values()])
    assert not torch.isin(data, stored).any() and not torch.isin(data.float(), stored.float()).any()


def flipped(content, at):
    return content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda b: b"", "cut short"),
        (lambda b: b[:100], "cut short"),
        (lambda b: b[:-1], "cut short"),
        (lambda b: flipped(b, len(b) - 500), "checksum"),
        (lambda b: b.replace(b"sphere", b"sphera"), "checksum"),
        (lambda b: b.replace(b'"format_version":"2"', b'"format_version":"9"'), "newer"),
    ],
)
def test_a_damaged_or_newer_file(saved, tmp_path, damage, message):
    (tmp_path / "m").write_bytes(damage(saved.read_bytes()))
    with pytest.raises(ValueError, match=message):
        mfm.Flow.load(tmp_path / "m")


def test_foreign_files(tmp_path):
    save_file({"weight": torch.ones(2)}, tmp_path / "other")
    torch.save({"weight": torch.ones(2)}, tmp_path / "pickle")
    for name in ("other", "pickle"):
        with pytest.raises(ValueError, match="not a"):
            mfm.Flow.load(tmp_path / name)
    with pytest.raises(FileNotFoundError):
        mfm.Flow.load(tmp_path / "absent")


def rewritten(saved, target, name, **changes):
    """A copy with a right checksum, in which the object of the kind `name` is changed."""
    _, description, tensors = files.read(saved)
    next(entry for entry in description["objects"] if entry["kind"] == name).update(changes)
    files.write(target, description, tensors)
    return str(target)


def test_a_file_can_name_only_the_librarys_kinds(saved, tmp_path):
    for name in ("os.system", "PlainSphere"):
        with pytest.raises(ValueError, match="unknown kind"):
            mfm.Flow.load(rewritten(saved, tmp_path / "m", "sphere", kind=name))


def test_a_small_file_that_declares_a_huge_model_is_refused_under_a_memory_cap(saved, tmp_path):
    sizes = [{"width": 10**6}, {"layers": 10**9}, {"grid": [26, 3]}, {"width": 10**30}]
    paths = [rewritten(saved, tmp_path / str(i), "network", **new) for i, new in enumerate(sizes)]
    paths.append(rewritten(saved, tmp_path / "dim", "sphere", dim=10**9))
    script = """
import resource, sys, manifold_fm as mfm
mfm.Flow.load(sys.argv[1])
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**28,) * 2)
for path in sys.argv[2:]:
    try:
        mfm.Flow.load(path)
    except ValueError as error:
        print("refused", "allocate" in str(error))
"""
    command = [sys.executable, "-c", script, str(saved), *paths]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert output.splitlines() == ["refused False"] * len(paths)


def test_a_write_that_runs_out_of_room_leaves_the_earlier_file(saved, tmp_path):
    flow, target = mfm.Flow.load(saved), tmp_path / "m"
    flow.save(target)
    before, limit = target.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limit[1]))
    try:
        with pytest.raises(OSError, match="nothing was changed"):
            flow.save(target)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limit)
        signal.signal(signal.SIGXFSZ, handler)
    assert target.read_bytes() == before and list(tmp_path.iterdir()) == [target]
    with safe_open(target, "pt") as file:
        assert file.metadata()["format_version"] == "2"
