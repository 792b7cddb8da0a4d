"""The matplotlib axes on which a view is drawn."""

import itertools
import math
from typing import Any

import numpy as np

from .._inputs import import_extra
from .views import Coordinate, View


def new_figure(width: float, height: float) -> Any:
    """A pyplot figure of this size in inches, so that notebooks and `plt.show` find it."""
    pyplot = import_extra("matplotlib.pyplot", "plot")
    return pyplot.figure(figsize=(width, height), layout="constrained")


class Canvas:
    """`panels` pairs each axes with the coordinates that it shows, and `result` is what to return.

    A view with more coordinates than one axes holds gets a figure with a panel for each pair.
    `target` is None, one axes, which shows the first pair, or such a figure to draw over.
    """

    def __init__(self, view: View, target: Any):
        self.view = view
        count, depth = len(view.coordinates) - view.has_hue, 3 if view.projection == "3d" else 2
        groups = list(itertools.combinations(range(count), min(count, depth)))
        if target is None:
            wide = view.projection == "mollweide"
            size = 1.6 * count if len(groups) > 1 else 5
            target = new_figure(9 if wide else size + 1, 4.4 if wide else size)
        is_figure = hasattr(target, "add_subplot")
        if is_figure and not target.axes:
            for group in groups:
                self._add_axes(target, group, count - 1 if len(groups) > 1 else 0)
        axes = target.axes if is_figure else [target]
        if (axes[0].name == "3d") != (depth == 3):
            raise ValueError(
                f"This picture needs {depth}-D axes. Leave out ax, or create it with "
                f"projection={view.projection!r}."
            )
        self.panels = [(ax, list(group)) for ax, group in zip(axes, groups, strict=False)]
        self.result = target if len(self.panels) > 1 else axes[0]
        for ax, shown in self.panels:
            self._decorate(ax, [view.coordinates[index] for index in shown])
            if len(self.panels) > 1:
                ax.label_outer()

    def colour_bar(self, artist: Any, label: str, **options: Any) -> Any:
        """One colour bar for all the panels."""
        axes = [ax for ax, _ in self.panels]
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

    def _add_axes(self, figure: Any, group: tuple[int, ...], side: int) -> None:
        place = (side, side, (group[1] - 1) * side + group[0] + 1) if side else (1, 1, 1)
        figure.add_subplot(*place, projection=self.view.projection)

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
            for name, (_, half_turn) in zip("xy", coordinates, strict=False):
                if half_turn is not None:
                    ax.set(**{f"{name}lim": (-half_turn, half_turn)})
                    mark_degrees(getattr(ax, f"{name}axis"), half_turn, len(self.panels) > 1)
            if len(coordinates) == 2 and all(each.half_turn for each in coordinates):
                ax.set_aspect("equal")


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


def mark_degrees(axis: Any, half_turn: float, is_narrow: bool = False) -> None:
    """Label an axis in degrees, though its values are radians."""
    ticks = np.linspace(-half_turn, half_turn, 5)[slice(1, -1) if is_narrow else slice(None)]
    axis.set_ticks(ticks, labels=[f"{math.degrees(t):.0f}°".replace("-", "−") for t in ticks])
