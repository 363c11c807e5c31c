"""Figures of a model's mode shapes."""

import math
from collections.abc import Iterable

import numpy as np
import torch
from matplotlib.animation import FuncAnimation
from matplotlib.figure import Figure
from torch import Tensor

from modegraft.errors import InputError, check_count
from modegraft.modal.shapes import mac, normalisers
from modegraft.model import ModalModel
from modegraft.reports.figures import SIZE, any_script, frequency_unit, new_axes
from modegraft.reports.poles import leading
from modegraft.reports.scene import Scene, scene_of

FRAMES = 16


def plot_shapes(
    model: ModalModel, modes: Iterable[int] | None = None, *, channel: int | None = None
) -> Figure:
    """The real and imaginary parts of shapes, on a line, a grid or a cloud of points.

    Args:
        model: Its coordinates, or else the axes of its frame, decide how shapes are drawn.
        modes: Rows of ``modes()``. By default six: trusted ones, the strongest and the sharpest.
        channel: Counted over the frame's other axes. By default each mode's strongest.
    """
    shapes, scene = flat_shapes(model), scene_of(model)
    chosen = list(leading(model.modes()).index if modes is None else modes)
    if not chosen:
        raise InputError("There is no mode to draw. Pass rows of modes(), if it has any.")
    line = len(scene.places) == 1
    columns = min(len(chosen), 3 if line else 2)
    rows = math.ceil(len(chosen) / columns)
    width = 2 * SIZE[0] if columns > 1 else SIZE[0]
    figure = Figure((width, 0.5 + 2.4 * rows), layout="constrained")
    figure.suptitle("Mode shapes")
    panels = figure.subfigures(rows, columns, squeeze=False).flat
    for mode, panel in zip(chosen, panels, strict=False):
        values, limit, title = _strongest(model, shapes, scene, mode, channel)
        panel.suptitle(title, fontsize="medium")
        if line:
            axes = panel.subplots()
            scene.draw(axes, values.real, limit, label="real")
            scene.draw(axes, values.imag, limit, label="imaginary", linestyle="--")
            continue
        pair = panel.subplots(1, 2, subplot_kw={"projection": scene.projection})
        for axes, name, part in zip(
            pair, ("real", "imaginary"), (values.real, values.imag), strict=True
        ):
            scene.draw(axes, part, limit)
            axes.set_title(name, fontsize="small")
    if line:
        handles = axes.get_legend_handles_labels()
        figure.legend(*handles, loc="outside lower center", ncols=2, fontsize="small")
    return figure


def animate_mode(
    model: ModalModel, mode: int | None = None, *, channel: int | None = None
) -> FuncAnimation:
    """One cycle of a mode, without its decay. Use its ``save("mode.gif")`` or ``to_jshtml()``.

    Args:
        model: See ``plot_shapes``.
        mode: A row of ``modes()``. By default the oscillating one that matters most.
        channel: See ``plot_shapes``.
    """
    shapes, scene, table = flat_shapes(model), scene_of(model), model.modes()
    if mode is None:
        if (best := leading(table[table.frequency > 0], 1)).empty:
            raise InputError("This model has no oscillating mode to animate. Use plot_shapes.")
        mode = int(best.index[0])
    values, limit, title = _strongest(model, shapes, scene, mode, channel)
    figure = Figure(SIZE, layout="constrained")
    axes = figure.add_subplot(projection=scene.projection)
    axes.set_title(title)
    redraw = scene.draw(axes, values.real, limit)
    # Laying out every frame anew takes most of the time.
    with any_script():
        figure.draw_without_rendering()
    figure.set_layout_engine(None)

    def show(frame: int) -> list:
        redraw((values * np.exp(1j * math.tau * frame / FRAMES)).real)
        return []

    return FuncAnimation(figure, show, FRAMES, interval=100)


def plot_mac(model: ModalModel) -> Figure:
    """The modal assurance criterion between a model's shapes, under its quadrature weights."""
    shapes, basis = flat_shapes(model), model.basis
    if not len(shapes):
        raise InputError("This model has no modes to compare.")
    weights = basis.weights.cpu().double()
    # Channels count equally whatever their units, but plain sensors count by their size.
    if basis.grid.coords is not None or not basis.grid.axes:
        weights = weights / basis.scale.cpu().double().square()
    matrix = mac(shapes, shapes, weights).numpy()
    figure, axes = new_axes("MAC between the shapes", "mode", "mode")
    axes.grid(visible=False)
    figure.colorbar(axes.imshow(matrix, cmap="Blues", vmin=0, vmax=1))
    ticks = range(0, len(matrix), 1 + len(matrix) // 14)
    axes.set(xticks=ticks, yticks=ticks)
    for (row, column), value in np.ndenumerate(matrix if len(matrix) <= 8 else np.zeros((0, 0))):
        colour = "white" if value > 0.5 else "black"
        axes.text(column, row, f"{value:.2f}", ha="center", va="center", c=colour, size="x-small")
    return figure


def flat_shapes(model: ModalModel) -> Tensor:
    """``shapes()`` as ``(modes, entries)`` on the CPU, whatever labels they carry."""
    if not isinstance(model, ModalModel):
        raise InputError(f"model is a {type(model).__name__}. Pass what fit or wrap returned.")
    shapes = model.shapes()
    shapes = shapes.cpu() if isinstance(shapes, Tensor) else torch.from_numpy(shapes.to_numpy())
    return shapes.reshape(len(shapes), math.prod(model.basis.frame))


def _strongest(
    model: ModalModel, shapes: Tensor, scene: Scene, mode: int, channel: int | None
) -> tuple[np.ndarray, float, str]:
    """A mode's values in one channel, NaN where nothing was observed, their size and a title."""
    mode = check_count("mode", mode, 0, len(shapes) - 1)
    weights, scale = (x.cpu().double().numpy() for x in (model.basis.weights, model.basis.scale))
    shape = np.where(weights > 0, shapes[mode].numpy(), complex(math.nan, math.nan))
    if channel is None:
        power = np.nan_to_num(np.abs(shape / scale) ** 2 * weights)[scene.entries]
        channel = int(power.reshape(len(power), -1).sum(1).argmax())
    values = shape[scene.entries[check_count("channel", channel, 0, len(scene.entries) - 1)]]
    # A shape's phase is arbitrary, and the other channels should not decide it.
    seen = torch.from_numpy(np.nan_to_num(values)).reshape(1, -1)
    values = values * normalisers(seen, torch.ones(())).sgn().item()
    row = model.modes().iloc[mode]
    unit = "Hz" if frequency_unit(model.labels.time_unit) == "Hz" else ""
    title = f"{mode}: frequency {row.frequency:.4g} {unit}".strip()
    title = title if row.frequency else f"{mode}: decay rate {row.decay_rate:.4g}"
    title += f", channel {channel}" * (len(scene.entries) > 1) + ", not trusted" * (not row.trusted)
    # A few extreme points would leave the rest of a field white.
    size = np.quantile(np.abs(np.nan_to_num(values)), 1 if len(scene.places) == 1 else 0.995)
    return values, float(size) or 1.0, title
