"""Plots put the right values in the right places."""

import math
import subprocess
import sys

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
import trimesh
from numpy.testing import assert_allclose
from scipy.spatial.transform import Rotation
from scipy.stats import norm

import manifold_fm as mfm
from manifold_fm import plots

BALL = trimesh.creation.icosphere(1)
SURFACE = mfm.Mesh(BALL.vertices, BALL.faces)
SQUARE = mfm.Mesh([[0, 5, 0], [2, 5, 0], [2, 5, 1], [0, 5, 1]], [[0, 1, 2], [0, 2, 3]])
CENTRES = [
    (mfm.Euclidean(1), [3.0]),
    (mfm.Euclidean(2), [300.0, -2.0]),
    (mfm.Sphere(2), [0.0, 0.6, 0.8]),
    (mfm.Sphere(3), [0.0, 0.6, 0.8, 0.0]),
    (mfm.Hyperboloid(2, -4.0), [math.sqrt(0.5), 0.3, 0.4]),
    (mfm.PoincareBall(2, -0.25), [0.5, -1.0]),
    (mfm.Torus(1), [3.0]),
    (mfm.Torus(2), [3.0, -1.0]),
    (mfm.Torus(3), [3.0, -1.0, 0.0]),
    (mfm.SO3(), Rotation.from_rotvec([0.5, 1, 0]).as_matrix()),
    (mfm.SPD(2), [[2.0, 0.5], [0.5, 1.0]]),
    (mfm.SPD(3), np.eye(3)),
    (mfm.Simplex(2), [0.2, 0.3, 0.5]),
    (mfm.Power(mfm.Sphere(2), 2), np.eye(3)[:2]),
    (mfm.Product(mfm.Torus(1), mfm.Power(mfm.Euclidean(1), 2)), [1.0, 2.0, 3.0]),
]


@pytest.fixture(autouse=True)
def leaves_no_trace():
    matplotlib.use("agg")
    settings = dict(matplotlib.rcParams)
    yield
    plt.close("all")
    assert dict(matplotlib.rcParams) == settings


def still(space, centre=None, scale=0.3):
    """A flow that does not move, so that its density is its base's."""
    base = mfm.Uniform(space) if centre is None else mfm.WrappedNormal(space, centre, scale)
    return mfm.Flow(space, lambda x, t: torch.zeros_like(x), base=base)


def offsets(ax):
    return np.asarray(ax.collections[-1].get_offsets())


@pytest.mark.parametrize(
    ("space", "centre"), [*CENTRES, (SURFACE, None), (SQUARE, None)], ids=lambda x: type(x).__name__
)
def test_every_space_can_be_drawn_over_itself(space, centre):
    flow = still(space, centre)
    points, state = flow.base.sample(6), torch.get_rng_state()
    target = plots.density(flow, resolution=8)
    assert plots.samples(space, points, target, color="white", lw=1) is target
    assert plots.trajectories(space, points.unflatten(0, (3, 2)), target) is target
    assert torch.equal(torch.get_rng_state(), state)
    assert len(plt.get_fignums()) == 1
    plt.gcf().set(dpi=30, layout_engine="none")
    plt.gcf().canvas.draw()


@pytest.mark.parametrize(
    ("space", "point", "expected"),
    [
        (mfm.Euclidean(2), [3, 4], [3, 4]),
        (mfm.Sphere(2), [0, -math.sqrt(0.75), 0.5], [-math.pi / 2, math.pi / 6]),
        (mfm.PoincareBall(2, -0.25), [1.5, 0], [1.5, 0]),
        (
            mfm.Hyperboloid(2, -0.25),
            [2 * math.cosh(1), 0, 2 * math.sinh(1)],
            [0, 2 * math.tanh(0.5)],
        ),
        (mfm.Torus(2), [5, 1], [5 - math.tau, 1]),
        (mfm.Simplex(2), [0, 0.5, 0.5], [0.75, math.sqrt(3) / 4]),
        (mfm.SPD(2), [[math.exp(3), 0], [0, math.e]], [2, 1]),
        (mfm.SO3(), Rotation.from_euler("ZYZ", [1, 0.5, 0]).as_matrix(), [1, math.pi / 2 - 0.5]),
        (SQUARE, [1.5, 5, 0.25], [1.5, 0.25]),
    ],
)
def test_a_point_lands_in_its_place(space, point, expected):
    assert_allclose(offsets(plots.samples(space, [point])), [expected], atol=1e-9)


def test_an_orientation_is_coloured_by_its_twist():
    ax = plots.samples(mfm.SO3(), Rotation.from_euler("ZYZ", [[1, 0.5, -0.3]]).as_matrix())
    assert ax.name == "mollweide"
    assert_allclose(ax.collections[-1].get_array(), [0.7])


@pytest.mark.parametrize(("space", "centre"), [CENTRES[i] for i in (1, 2, 4, 5, 7, 12)], ids=repr)
def test_a_map_peaks_at_the_mode_with_the_right_height(space, centre):
    flow = still(space, centre, 0.2)
    ax = plots.density(flow, resolution=80)
    mesh = ax.collections[0]
    row, column = np.unravel_index(mesh.get_array().argmax(), mesh.get_array().shape)
    cell = mesh.get_coordinates()[row : row + 2, column : column + 2].mean((0, 1))
    assert_allclose(cell, offsets(plots.samples(space, [centre]))[0], atol=0.04)
    assert mesh.get_array().max() == pytest.approx(-math.log(math.tau * 0.04), abs=0.05)
    assert 8 < mesh.norm.vmax - mesh.norm.vmin < 12.001
    assert mesh.colorbar.ax.get_ylabel() == "log density"


def test_a_conditional_density_on_the_line():
    line = mfm.Euclidean(1)
    flow = mfm.Flow(line, lambda x, t, shift: shift + 0 * x, base=mfm.WrappedNormal(line, [0.0], 1))
    x, y = plots.density(flow, condition=torch.tensor([5.0])).lines[0].get_data()
    assert x[0] < 2 and x[-1] > 8
    assert_allclose(y, norm(5).pdf(x), atol=1e-5)


def test_a_surface_is_coloured_by_its_density():
    faces = plots.density(still(SQUARE), resolution=6).collections[0]
    assert_allclose(faces.get_array(), np.full(32, -math.log(2)), atol=1e-6)
    areas = [
        abs(np.linalg.det(path.vertices[1:3] - path.vertices[0])) / 2 for path in faces.get_paths()
    ]
    assert_allclose(areas, 2 / 32)


def test_panels_show_each_pair_and_one_axes_the_first():
    points = torch.rand(5, 4).double()
    figure = plots.samples(mfm.Torus(4), points)
    assert len(figure.axes) == 6 + 4
    assert_allclose(offsets(figure.axes[4]), points[:, [1, 3]])
    assert_allclose(offsets(plots.samples(mfm.Torus(4), points, plt.subplots()[1])), points[:, :2])


@pytest.mark.parametrize("space", [mfm.Torus(2), mfm.Sphere(2)], ids=repr)
def test_lines_break_at_a_seam_and_between_paths(space):
    angles = torch.tensor([[170.0, 0], [175, 1], [-175, 2], [-170, 3]])
    if isinstance(space, mfm.Sphere):
        path = space.from_latlon(0 * angles, angles)
    else:
        path = space.from_degrees(torch.stack([angles, 0 * angles], -1))
    drawn = np.degrees(plots.trajectories(space, path).lines[0].get_xdata())
    assert_allclose(drawn, [170, 175, np.nan, -175, -170, np.nan, 0, 1, 2, 3, np.nan], atol=1e-4)


def test_training_curve():
    flow = still(mfm.Sphere(2))
    with pytest.raises(ValueError, match="no training history"):
        plots.training_curve(flow)
    flow.history = {"step": [1, 2], "loss": [4, 3], "validation_step": [2], "validation_loss": [5]}
    lines = plots.training_curve(flow).lines
    assert [line.get_xydata().tolist() for line in lines] == [[[1, 4], [2, 3]], [[2, 5]]]


def test_no_points_and_points_with_gradients():
    sphere = mfm.Sphere(2)
    assert len(offsets(plots.samples(sphere, torch.empty(0, 3)))) == 0
    assert len(offsets(plots.samples(sphere, torch.eye(3, requires_grad=True)))) == 3


def test_bad_arguments_are_refused():
    sphere = mfm.Sphere(2)
    for message, call in (
        ("row 1", lambda: plots.samples(sphere, [[1, 0, 0], [5, 0, 0]])),
        ("two times or more", lambda: plots.trajectories(sphere, [[[1, 0, 0]]])),
        ("resolution", lambda: plots.density(still(sphere), resolution=0)),
        ("projection='3d'", lambda: plots.samples(SURFACE, BALL.vertices, plt.subplots()[1])),
    ):
        with pytest.raises(ValueError, match=message):
            call()


def test_matplotlib_is_needed_only_to_draw():
    script = (
        "import sys; sys.modules['matplotlib'] = None\n"
        "from manifold_fm import Euclidean, plots\n"
        "plots.samples(Euclidean(2), [[0, 0]])"
    )
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "Install the 'plot' extra" in run.stderr


def degree_labels(axis):
    axis.figure.canvas.draw()
    low, high = axis.get_view_interval()
    ticks = [tick for tick in axis.get_majorticklocs() if low <= tick <= high]
    return [axis.get_major_formatter()(tick) for tick in ticks]


@pytest.mark.parametrize(
    ("space", "centre"),
    [
        (mfm.Sphere(2), mfm.Sphere(2).from_latlon(47.0, 8.0)),
        (mfm.Sphere(2), mfm.Sphere(2).from_latlon(-17.0, 180.0)),
        (mfm.Sphere(2), [0, 0, 1.0]),
        (mfm.Sphere(2), [0.001, 0, -1.0]),
        (mfm.Torus(2), [3.14, -1.0]),
        (mfm.PoincareBall(2), [0.3, 0.6]),
        (mfm.Simplex(2), [0.2, 0.3, 0.5]),
        (mfm.Euclidean(2), [300.0, -2.0]),
    ],
)
def test_a_tight_law_gets_its_own_map_with_contours_that_hold_their_levels(space, centre):
    flow = still(space, centre, 0.004)
    ax = plots.density(flow, resolution=50)
    assert ax.name == "rectilinear" and max(np.ptp(ax.get_xlim()), np.ptp(ax.get_ylim())) < 0.06
    plots.samples(space, flow.sample(4000, steps=1), ax)
    for contour, level in zip(ax.collections[1:3], (0.5, 0.9), strict=True):
        assert contour.get_paths()[0].contains_points(offsets(ax)).mean() == pytest.approx(
            level, abs=0.03
        )
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["50%", "90%"]


def test_a_region_is_chosen_by_its_corners_or_left_whole():
    sphere = mfm.Sphere(2)
    corners = sphere.from_latlon([-20, -15], [176, -178])
    ax = plots.density(still(sphere, corners[0]), region=corners, resolution=8, levels=())
    assert_allclose(np.degrees([ax.get_xlim(), ax.get_ylim()]), [[175.1, 182.9], [-20.75, -14.25]])
    assert degree_labels(ax.xaxis) == ["176°", "178°", "180°", "−178°"] and len(ax.collections) == 1
    assert ax.get_aspect() == pytest.approx(1 / math.cos(math.radians(17.5)))
    tight = still(sphere, corners[0], 0.01)
    assert plots.density(tight, region="whole", resolution=8).name == "mollweide"
    assert plots.samples(sphere, tight.sample(50)).name == "rectilinear"
    assert plots.samples(sphere, tight.sample(50), region="whole").name == "mollweide"


def test_a_corner_plot_fits_its_data_in_degrees_and_has_marginals():
    space = mfm.Product(mfm.Sphere(2), mfm.Torus(1), mfm.Euclidean(1))
    centre = space.join(
        mfm.Sphere(2).from_latlon(30.0, 40.0), torch.tensor([math.pi]), torch.tensor([7.0])
    )
    points = mfm.WrappedNormal(space, centre.double(), 0.02).sample(3000)
    marginals = plots.samples(space, points).axes[6:]
    for ax, middle in zip(marginals, (math.radians(40), math.radians(30), math.pi, 7), strict=True):
        low, high = ax.get_xlim()
        assert high - low < 0.25 and abs(math.remainder((low + high) / 2 - middle, math.tau)) < 0.03
        assert all(label.endswith("°") != (middle == 7) for label in degree_labels(ax.xaxis))
    x, y = marginals[3].patches[0].get_xy().T
    assert np.trapezoid(y, x) == pytest.approx(1) and y.max() == pytest.approx(
        norm(0, 0.02).pdf(0), rel=0.25
    )


def test_the_coverage_plot_shows_the_levels():
    flow = still(mfm.Euclidean(1), [0.0])
    found = mfm.metrics.coverage(flow, torch.randn(100, 1), levels=[0.9, 0.5], draws=50)
    (line,) = plots.coverage(found).lines
    assert_allclose(line.get_xydata(), torch.stack([found.levels, found.covered], 1).flip(0))


def test_bad_regions_and_levels_are_refused():
    flow = still(mfm.Sphere(2))
    for message, call in (
        ("'auto', 'whole'", lambda: plots.density(flow, region="France")),
        ("two or more", lambda: plots.density(flow, region=[0, 0, 1.0])),
        ("from_latlon", lambda: plots.density(flow, region=[[40.0, 0], [50, 10]])),
        ("between 0 and 1", lambda: plots.density(flow, levels=[50, 90])),
        ("flat map", lambda: plots.density(still(mfm.SO3()), levels=[0.5])),
        ("metrics.coverage", lambda: plots.coverage(flow)),
    ):
        with pytest.raises(ValueError, match=message):
            call()
