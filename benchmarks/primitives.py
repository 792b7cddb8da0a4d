"""Paths, exp, log and distances against flow_matching, geoopt, geomstats and roma, in float32.

Run `python benchmarks/primitives.py [WORD ...]`, where the words select rows such as "Sphere(2)"
or "path". A peer without a path or a pairwise distance gets the plain composition of its own
primitives. A peer counts as wrong where its relative error is above 1e-4 for points 1e-4 apart.
The floor is the time to read the inputs once and write the outputs once.
"""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import geoopt
import roma
import torch
from flow_matching.path import CondOTProbPath, GeodesicProbPath
from flow_matching.path.scheduler import CondOTScheduler
from flow_matching.utils import manifolds as flow_manifolds
from geomstats.geometry import (
    euclidean,
    hyperboloid,
    hypersphere,
    poincare_ball,
    spd_matrices,
)
from timing import readable, take_turns
from torch import Tensor

import manifold_fm as mfm
from manifold_fm import SO3, Hyperboloid, PoincareBall, Sphere, Torus
from manifold_fm.manifolds.spd import SPD

Calls = dict[str, Callable[..., Any]]
WORKS = ("path", "exp", "log", "distance", "pairwise")
CASES = [
    (Sphere(2), (1, 256, 4096, 262_144, 1_000_000)),
    (Sphere(1023), (4096,)),
    (Hyperboloid(2), (1, 4096, 262_144)),
    (Hyperboloid(1024), (1024,)),
    (PoincareBall(2), (1, 4096, 262_144)),
    (PoincareBall(1024), (1024,)),
    (Torus(2), (1, 4096, 1_000_000)),
    (Torus(1024), (1024,)),
    (mfm.Euclidean(2), (1, 4096, 1_000_000)),
    (mfm.Euclidean(1024), (1024,)),
    (SO3(), (1, 4096, 65_536)),
    (SPD(3), (1, 4096)),
    (SPD(22), (256,)),
]


class Row(NamedTuple):
    """Times are seconds a call, and a ratio above 1 means that manifold_fm is the faster."""

    work: str
    size: str
    ours: float
    peer: str
    peer_seconds: float
    ratio: float
    floor: float
    peer_is_wrong: bool
    ratio_to_right_peer: float | None
    ratios: dict[str, float]


def completed(m: mfm.Manifold, **calls: Callable[..., Any]) -> Calls:
    """A peer's calls, with those that it lacks composed from the others."""

    def path(x0: Tensor, x1: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
        t, v = t[widen], calls["log"](x0, x1)
        x_t = calls["exp"](x0, t * v)
        return x_t, v if flat else calls["log"](x_t, x1) / (1 - t)

    widen = (..., *(None,) * len(m.point_shape))
    flat = isinstance(m, mfm.Euclidean | Torus)
    if "distance" in calls:
        calls.setdefault("pairwise", lambda x, y: calls["distance"](x[:, None], y[None]))
    return {"path": path} | calls


def from_geomstats(m: mfm.Manifold, space: Any) -> Calls:
    metric = space.metric
    calls = completed(
        m,
        exp=lambda x, v: metric.exp(v, x),
        log=lambda x, y: metric.log(y, x),
        distance=metric.dist,
    )
    # Its distance takes one batch axis.
    calls["pairwise"] = lambda x, y: [metric.dist(point, y) for point in x]
    return calls


def from_flow_matching(m: mfm.Manifold, space: Any, path: Any = None) -> dict[str, Calls]:
    path = path or GeodesicProbPath(CondOTScheduler(), space)

    def sample(x0: Tensor, x1: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
        drawn = path.sample(x0, x1, t)
        return drawn.x_t, drawn.dx_t

    calls = {"exp": space.expmap, "log": space.logmap}
    calls["distance"] = getattr(space, "dist", lambda x, y: space.logmap(x, y).norm(dim=-1))
    return {"flow_matching": {"path": sample}, "flow_matching, composed": completed(m, **calls)}


def from_geoopt(m: mfm.Manifold, space: Any) -> Calls:
    return completed(m, exp=space.expmap, log=space.logmap, distance=space.dist)


def from_roma() -> Calls:
    """roma's tangents are rotation vectors, so the conversion to and from R·Ω is timed too."""

    def tangent(x: Tensor, w: Tensor) -> Tensor:
        return torch.linalg.cross(x, w[..., None, :])

    def exp(x: Tensor, v: Tensor) -> Tensor:
        return x @ roma.rotvec_to_rotmat((x.mT @ v)[..., (2, 0, 1), (1, 2, 0)])

    def path(x0: Tensor, x1: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
        w = roma.rotmat_to_rotvec(x0.mT @ x1)
        x_t = x0 @ roma.rotvec_to_rotmat(t[:, None] * w)
        return x_t, tangent(x_t, w)

    return {
        "path": path,
        "exp": exp,
        "log": lambda x, y: tangent(x, roma.rotmat_to_rotvec(x.mT @ y)),
        "distance": roma.rotmat_geodesic_distance,
        "pairwise": lambda x, y: roma.rotmat_geodesic_distance(x[:, None], y[None]),
    }


def peers(m: mfm.Manifold) -> dict[str, Calls]:
    """Every peer that has this space."""
    if isinstance(m, Torus):
        return from_flow_matching(m, flow_manifolds.FlatTorus())
    if isinstance(m, SO3):
        # geomstats takes SciPy's logm of one rotation at a time, which is far too slow to time.
        return {"roma": from_roma()}
    found: dict[str, Calls] = {}
    if isinstance(m, Sphere):
        found = from_flow_matching(m, flow_manifolds.Sphere())
        spaces = geoopt.Sphere(), hypersphere.Hypersphere(m.dim)
    elif isinstance(m, Hyperboloid):
        spaces = geoopt.Lorentz(), hyperboloid.Hyperboloid(m.dim)
    elif isinstance(m, PoincareBall):
        spaces = geoopt.PoincareBall(), poincare_ball.PoincareBall(m.dim)
    elif isinstance(m, SPD):
        spaces = geoopt.SymmetricPositiveDefinite(), spd_matrices.SPDMatrices(m.point_shape[0])
    else:
        found = from_flow_matching(m, flow_manifolds.Euclidean(), CondOTProbPath())
        spaces = geoopt.Euclidean(1), euclidean.Euclidean(m.dim)
    return found | {"geoopt": from_geoopt(m, spaces[0]), "geomstats": from_geomstats(m, spaces[1])}


def ours(m: mfm.Manifold) -> Calls:
    calls = mfm.GeodesicPath(m).sample, m.exp, m.log, m.distance, m.pairwise_distance
    return dict(zip(WORKS, calls, strict=True))


def inputs(m: mfm.Manifold, n: int, apart: float) -> dict[str, tuple[Tensor, ...]]:
    """The arguments of each work, for n pairs of points that lie about `apart` apart."""
    generator = torch.Generator().manual_seed(0)

    def tangents(x: Tensor) -> Tensor:
        coordinates = torch.randn(n, m.dim, generator=generator, dtype=x.dtype)
        return m.from_coordinates(x, coordinates / coordinates.norm(dim=-1, keepdim=True))

    centre = m.project(torch.zeros(m.point_shape, dtype=torch.float64))
    x = m.exp(centre, tangents(centre))
    v = apart * tangents(x)
    x, y, v = x.float(), m.exp(x, v).float(), v.float()
    t = 0.9 * torch.rand(n, generator=generator)
    # A square of pairs, small enough for peers that broadcast over every coordinate.
    side = min(n, 1024, int((2**24 / x[0].numel()) ** 0.5), 64 if isinstance(m, SPD) else n)
    args = (x, y, t), (x, v), (x, y), (x, y), (x[:side], y[:side])
    return dict(zip(WORKS, args, strict=True))


def prepared(name: str, call: Callable[..., Any], args: tuple[Tensor, ...]) -> Callable[[], Any]:
    return partial(call, *(arg.numpy() if name == "geomstats" else arg for arg in args))


def error(m: mfm.Manifold, work: str, name: str, call: Callable[..., Any], apart: float) -> float:
    """The largest relative error against our float64, which the tests hold to mpmath."""
    args = inputs(m, 16, apart)[work]
    points = 1 if work == "exp" else 2
    wide = [arg.double() for arg in args]
    want = ours(m)[work](*map(m.project, wide[:points]), *wide[points:])
    got = prepared(name, call, args)()
    if work == "path":
        got, want = got[1], want[1]
    got = torch.stack([torch.as_tensor(row) for row in got]).double()
    if work == "pairwise":
        got, want = got.diagonal(), want.diagonal()
    gap = m.log(want, got) if work == "exp" and isinstance(m, Torus) else got - want
    relative = gap.reshape(16, -1).norm(dim=1) / want.reshape(16, -1).norm(dim=1)
    return float(relative.max().nan_to_num(1.0))


def traffic(args: tuple[Tensor, ...], result: Any) -> Callable[[], object]:
    """A copy that moves as many bytes as the inputs and outputs hold."""
    outputs = result[:2] if isinstance(result, tuple) else (result,)
    source = torch.ones(sum(tensor.numel() for tensor in (*args, *outputs)) // 2)
    return partial(torch.empty_like(source).copy_, source)


def rows(*words: str) -> Iterator[Row]:
    """One record for each space, size and work whose name holds all of `words`."""
    for m, sizes in CASES:
        for work, call in ours(m).items():
            label = f"{m!r} {work}"
            if not all(word in label for word in words):
                continue
            rivals = {name: calls[work] for name, calls in peers(m).items() if work in calls}
            for name, rival in rivals.items():
                if error(m, work, name, rival, 1.0) > 1e-2:
                    raise RuntimeError(f"{name} computes something else for {label}.")
            wrong = {name for name in rivals if error(m, work, name, rivals[name], 1e-4) > 1e-4}
            for n in sorted({min(n, 1024) for n in sizes}) if work == "pairwise" else sizes:
                args = inputs(m, n, 1.0)[work]
                timed = {name: prepared(name, rival, args) for name, rival in rivals.items()}
                times = take_turns(
                    {"ours": partial(call, *args), "floor": traffic(args, call(*args))} | timed
                )
                own, floor = times.pop("ours"), times.pop("floor")
                peer = min(times, key=times.__getitem__)
                right = [seconds / own for name, seconds in times.items() if name not in wrong]
                size = f"{len(args[0]):,}" + (f" × {len(args[1]):,}" if work == "pairwise" else "")
                ratio, fair = times[peer] / own, min(right, default=None)
                every = {name: seconds / own for name, seconds in times.items()}
                yield Row(
                    label, size, own, peer, times[peer], ratio, floor, peer in wrong, fair, every
                )


def print_table(*words: str) -> None:
    print(
        "| Work | Batch | Ours | Fastest peer | Its time | Ratio | To a right peer | Floor | All |"
    )
    print("|---|--:|--:|---|--:|--:|--:|--:|---|")
    for row in rows(*words):
        fair = row.ratio_to_right_peer
        cells = (
            row.work,
            row.size,
            readable(row.ours),
            row.peer + " (wrong on close points)" * row.peer_is_wrong,
            readable(row.peer_seconds),
            f"{row.ratio:.2f}×",
            "none is right" if fair is None else f"{fair:.2f}×",
            readable(row.floor),
            "; ".join(f"{name} {ratio:.2f}×" for name, ratio in row.ratios.items()),
        )
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    print_table(*sys.argv[1:])
