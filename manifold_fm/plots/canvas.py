"""The matplotlib axes on which a view is drawn."""

import itertools
import math
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from .._inputs import import_extra
from ..manifolds.base import Manifold
from .views import Coordinate, View, view_of

_MARGINAL = "marginal"
# What each picture shows, so that points drawn over it land in the same place.
_VIEWS: WeakKeyDictionary[Any, tuple[str | None, View | None]] = WeakKeyDictionary()


def new_figure(width: float, height: float) -> Any:
    """A pyplot figure of this size in inches, so that notebooks and `plt.show` find it."""
    pyplot = import_extra("matplotlib.pyplot", "plot")
    return pyplot.figure(figsize=(width, height), layout="constrained")


def view_on(manifold: Manifold, target: Any) -> tuple[View, bool]:
    """The view that is drawn on `target`, and whether that is still blank and can show a region."""
    if target is None:
        return view_of(manifold), True
    axes = target.axes if hasattr(target, "add_subplot") else [target]
    name, view = _VIEWS.get(axes[0], (None, None)) if axes else (None, None)
    if view is not None and name == repr(manifold):
        return view, False
    return view_of(manifold), all(ax.name == "rectilinear" and not ax.has_data() for ax in axes)


class Canvas:
    """`panels` pairs each axes with the coordinates that it shows, and `result` is what to return.

    A view with more coordinates than one axes holds gets a figure with a panel for each pair, and
    one of the `marginals` for each coordinate. `target` is None, one axes, which shows the first
    pair, or such a figure to draw over.
    """

    def __init__(self, manifold: Manifold, view: View, target: Any):
        self.view = view
        count, depth = len(view.coordinates) - view.has_hue, 3 if view.projection == "3d" else 2
        groups = list(itertools.combinations(range(count), min(count, depth)))
        if target is None:
            wide = view.projection == "mollweide"
            size = 1.7 * count + 1 if len(groups) > 1 else 5
            target = new_figure(9 if wide else size + 1, 4.4 if wide else size)
        is_figure = hasattr(target, "add_subplot")
        if is_figure and not target.axes and len(groups) > 1:
            _add_corner(target, groups, count)
        elif is_figure and not target.axes:
            target.add_subplot(projection=view.projection)
        axes = target.axes if is_figure else [target]
        if (axes[0].name == "3d") != (depth == 3):
            raise ValueError(
                f"This picture needs {depth}-D axes. Leave out ax, or create it with "
                f"projection={view.projection!r}."
            )
        self.panels = [(ax, list(group)) for ax, group in zip(axes, groups, strict=False)]
        self.marginals = [ax for ax in axes[len(groups) :] if ax.get_label() == _MARGINAL]
        self.result = target if len(self.panels) > 1 else axes[0]
        is_new = _VIEWS.get(axes[0], (None, None))[1] is not view
        _VIEWS[axes[0]] = repr(manifold), view
        lines = [(ax, [index]) for index, ax in enumerate(self.marginals)]
        for ax, shown in self.panels + lines if is_new else ():
            self._decorate(ax, [view.coordinates[index] for index in shown])
            if len(self.panels) > 1:
                ax.label_outer()

    def keep_to_box(self) -> None:
        """Fix the limits at the view's region, so that points drawn later do not widen it."""
        if self.view.box is None:
            return
        for ax, shown in self.panels:
            limits = self.view.box.T[shown].tolist()
            ax.set(**{f"{name}lim": pair for name, pair in zip("xy", limits, strict=False)})

    def colour_bar(self, artist: Any, label: str, **options: Any) -> Any:
        """One colour bar for all the panels."""
        axes = [ax for ax, _ in self.panels] + self.marginals
        return axes[0].figure.colorbar(artist, ax=axes, label=label, shrink=0.75, **options)

    def draw_surface(self, triangles: Any = None, **style: Any) -> Any:
        """(n, 3, 3) triangles of the view's mesh: by default all of it, as a pale backdrop."""
        if self.view.surface is None:
            return None
        ax, (vertices, faces) = self.panels[0][0], self.view.surface
        is_solid = ax.name == "3d"
        if triangles is None:
            if ax.collections:
                return None
            triangles, style = vertices[faces], {"facecolors": "0.9"}
            style |= {"shade": True, "alpha": 0.25} if is_solid else {}
        corners = self.view.project(triangles).numpy()
        # Antialiasing would show the background between neighbouring faces.
        style |= {"antialiased": False, "linewidths": 0, "zorder": 0}
        if is_solid:
            artist = import_extra("mpl_toolkits.mplot3d.art3d", "plot").Poly3DCollection
            ax.computed_zorder = False
            ax.auto_scale_xyz(*vertices.numpy().T, had_data=False)
        else:
            artist = import_extra("matplotlib.collections", "plot").PolyCollection
        collection = ax.add_collection(artist(corners, **style), autolim=not is_solid)
        ax.autoscale_view()
        ax.set_aspect("equal")
        if is_solid:
            ax.set_box_aspect(ax.get_box_aspect(), zoom=1.25)
        return collection

    def _decorate(self, ax: Any, coordinates: list[Coordinate]) -> None:
        ax.set(**{f"{name}label": c.label for name, c in zip("xyz", coordinates, strict=False)})
        if ax.name in ("mollweide", "hammer", "aitoff"):
            ax.tick_params(labelbottom=False)
            ax.grid(True, color="0.5", alpha=0.3, linewidth=0.5)
        elif ax.name == "3d":
            ax.set_axis_off()
        elif self.view.outline is not None:
            _draw_outline(ax, self.view.outline.numpy(), self.view.corners)
        else:
            for name, coordinate in zip("xy", coordinates, strict=False):
                if coordinate.half_turn and coordinate.centre is None:
                    ax.set(**{f"{name}lim": (-coordinate.half_turn, coordinate.half_turn)})
                if coordinate.half_turn or coordinate.is_angle:
                    mark_degrees(getattr(ax, f"{name}axis"), coordinate, len(self.panels) > 1)
            is_whole_torus = all(each.half_turn and each.centre is None for each in coordinates)
            if len(coordinates) == 2 and len(self.panels) == 1:
                ax.set_aspect(self.view.stretch or ("equal" if is_whole_torus else ax.get_aspect()))


def _add_corner(figure: Any, pairs: list[tuple[int, ...]], count: int) -> None:
    """The pairs below the diagonal, and then the marginals on it. Lines of panels share an axis."""
    columns: dict[int, Any] = {}
    rows: dict[int, Any] = {}
    for across, up in pairs:
        shared = {"sharex": columns.get(across), "sharey": rows.get(up)}
        columns[across] = rows[up] = figure.add_subplot(
            count, count, up * count + across + 1, **shared
        )
    for index in range(count):
        place = count, count, index * (count + 1) + 1
        ax = figure.add_subplot(*place, sharex=columns.get(index), label=_MARGINAL, yticks=[])
        ax.spines[["left", "right", "top"]].set_visible(False)


def _draw_outline(ax: Any, outline: np.ndarray, corners: tuple[str, ...]) -> None:
    if any(patch.get_gid() == "outline" for patch in ax.patches):
        return
    polygon = import_extra("matplotlib.patches", "plot").Polygon
    ax.add_patch(polygon(outline, fill=False, edgecolor="0.3", zorder=2, gid="outline"))
    for label, corner in zip(corners, outline, strict=False):
        offset = (0, 6 if corner[1] else -12)
        ax.annotate(label, corner, offset, textcoords="offset points", ha="center")
    ax.autoscale_view()
    ax.set_aspect("equal")
    ax.set_axis_off()


def mark_degrees(axis: Any, coordinate: Coordinate, is_narrow: bool = False) -> None:
    """Label an axis in degrees, though its values are radians."""
    ticker, half_turn = import_extra("matplotlib.ticker", "plot"), coordinate.half_turn

    class DegreeLocator(ticker.MaxNLocator):  # type: ignore[name-defined]
        def tick_values(self, low: float, high: float) -> np.ndarray:
            return np.radians(super().tick_values(math.degrees(low), math.degrees(high)))

    def label(angle: float, _: Any) -> str:
        if half_turn and abs(angle) > half_turn * (1 + 1e-9):
            angle = math.remainder(angle, 2 * half_turn)
        return f"{round(math.degrees(angle), 9) + 0:.10g}°".replace("-", "−")

    if half_turn and coordinate.centre is None:
        ticks = np.linspace(-half_turn, half_turn, 5)
        axis.set_ticks(ticks[1:-1] if is_narrow else ticks)
    else:
        axis.set_major_locator(DegreeLocator(3 if is_narrow else 6, steps=[1, 2, 5, 10]))
    axis.set_major_formatter(ticker.FuncFormatter(label))
