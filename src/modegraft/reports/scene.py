"""How a model's frame is drawn: along a line, on a grid, or as a cloud of points."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import Collection
from matplotlib.tri import Triangulation

from modegraft.data.quadrature import solid_simplices
from modegraft.data.template import coordinate
from modegraft.model import ModalModel
from modegraft.reports.figures import literal

MOST_CHANNELS = 4
MOST_NAMES = 24
MESH_POINTS = 300
MOST_POINTS = 30_000
COLOURS = "RdBu_r"


@dataclass(frozen=True)
class Scene:
    """The points of one channel.

    Attributes:
        entries: Where each point lies in a flattened frame, ``(channels, points)`` or, on a
            grid, ``(channels, rows, columns)``.
        places: One to three coordinates, each laid out as the points are.
        axes: Their names.
        names: The names of the points, if they are sensors that have some.
        triangles: Those that fill a plane between many scattered points.
    """

    entries: np.ndarray
    places: list[np.ndarray]
    axes: list[str]
    names: list[str] | None = None
    triangles: np.ndarray | None = None

    @property
    def projection(self) -> str | None:
        """What ``draw`` needs of its axes."""
        return "3d" if len(self.places) == 3 else None

    def draw(
        self, axes: Axes, values: np.ndarray, limit: float, **style: Any
    ) -> Callable[[np.ndarray], object]:
        """Draw real ``values``, laid out as the points, and return what redraws them."""
        axes.tick_params(labelsize="x-small")
        for name, which in zip(self.axes, "xyz", strict=False):
            getattr(axes, f"set_{which}label")(literal(name), fontsize="small")
        if len(self.places) == 1:
            marker = "o" if len(values) <= MOST_NAMES else ""
            (line,) = axes.plot(self.places[0], values, marker=marker, ms=3, **style)
            axes.set_ylim(-1.1 * limit, 1.1 * limit)
            axes.grid(alpha=0.3)
            if self.names and len(values) <= MOST_NAMES:
                names = [literal(name, 16) for name in self.names]
                axes.set_xticks(self.places[0], names, rotation=45, ha="right")
            return line.set_ydata
        scale: dict[str, Any] = {"cmap": COLOURS, "vmin": -limit, "vmax": limit}
        extents = [np.ptp(place) for place in self.places]
        axes.set_facecolor("white" if self.projection else "0.75")
        axes.locator_params(nbins=4)
        drawn: Collection
        if values.ndim == 2:
            drawn = axes.pcolormesh(*self.places, values, shading="nearest", **scale)
        elif self.triangles is not None:
            mesh = Triangulation(self.places[0], self.places[1], self.triangles)
            drawn = axes.tripcolor(mesh, values, shading="gouraud", **scale)
        else:
            size = float(np.clip(12_000 / len(values), 2, 40))
            scale |= {"c": values, "s": size, "linewidths": 0}
            drawn = axes.scatter(*self.places, **scale)
        # Axes of very different extent are probably in different units.
        if max(extents) < 6 * min(extents):
            axes.set_aspect("equal")
        return drawn.set_array


def scene_of(model: ModalModel) -> Scene:
    """From the fitted coordinates, or else from the frame's own axes and their labels."""
    frame, grid = model.basis.frame, model.basis.grid
    entries = np.arange(math.prod(frame))
    if grid.coords is not None and len(grid.coords) > 1:
        by_channel = entries.reshape(grid.layout(frame)).transpose(0, 2, 1)
        return _at_points(by_channel.reshape(-1, len(grid.coords)), grid.coords.cpu().numpy())

    frame = frame or (1,)
    longest = sorted(range(len(frame)), key=lambda axis: (frame[axis], axis))[-2:]
    shown = sorted(longest if frame[longest[0]] > MOST_CHANNELS else longest[-1:])
    last = range(-len(shown), 0)
    entries = np.moveaxis(entries.reshape(frame), shown, last)
    entries = entries.reshape(-1, *(frame[axis] for axis in shown))
    axes, lines = zip(*(_labels(model, axis, frame[axis]) for axis in shown), strict=True)
    places = [
        line if line.dtype.kind in "iuf" and _is_monotonic(line) else np.arange(len(line))
        for line in lines
    ]
    if len(shown) == 2:
        return Scene(entries, list(np.meshgrid(*places[::-1])), list(axes[::-1]))
    names = None if places[0] is lines[0] else [str(name) for name in lines[0]]
    return Scene(entries, places, ["" if names else axes[0]], names)


def _labels(model: ModalModel, axis: int, size: int) -> tuple[str, np.ndarray]:
    """The name of a frame's axis, and what its entries are called."""
    template, sensors = model.labels.template, model.labels.sensors
    if template and axis + 1 < len(template["dims"]):
        name = template["dims"][axis + 1]
        line = coordinate(template, name)
        return name, np.arange(size) if line is None else line
    return f"index on axis {axis}", np.array(sensors) if sensors and not axis else np.arange(size)


def _at_points(entries: np.ndarray, coords: np.ndarray) -> Scene:
    varying = [i for i, extent in enumerate(np.ptp(coords, axis=0)) if extent > 0][:3] or [0]
    axes = ["xyz"[i] if coords.shape[1] <= 3 else f"coordinate {i}" for i in varying]
    coords = coords[:, varying]
    order = np.lexsort(coords.T)
    shape = [len(np.unique(column)) for column in coords.T][::-1]
    if len(shape) == 2 and math.prod(shape) == len(coords) == len(np.unique(coords, axis=0)):
        order = order.reshape(shape)
    elif len(coords) > MOST_POINTS:
        order = order[np.sort(np.random.default_rng(0).permutation(len(coords))[:MOST_POINTS])]
    scene = Scene(entries[:, order], [column[order] for column in coords.T], axes)
    if len(shape) != 2 or order.ndim == 2 or len(order) < MESH_POINTS:
        return scene
    points = coords[order]
    triangles = solid_simplices((points - points.min(0)) / np.ptp(points, axis=0))[0]
    # Points along a curve enclose next to nothing.
    return replace(scene, triangles=triangles) if len(triangles) > 1.5 * len(order) else scene


def _is_monotonic(line: np.ndarray) -> bool:
    return bool((line[1:] > line[:-1]).all() or (line[1:] < line[:-1]).all())
