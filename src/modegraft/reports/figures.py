"""Figures of forecasts and modes. None touches pyplot's global state."""

import math
from collections.abc import Mapping

from matplotlib.figure import Figure
from pandas import DataFrame
from torch import Tensor

SIZE = 5.2, 3.5


def plot_errors(errors: Mapping[str, Tensor]) -> Figure:
    """Error against horizon, from each model's errors ``(time,)``, the start included."""
    figure = Figure(SIZE, layout="constrained")
    axes = figure.subplots()
    for name, curve in errors.items():
        axes.semilogy(range(1, len(curve)), curve[1:], label=name)
    axes.set(title="Error against horizon", xlabel="steps ahead", ylabel="relative error")
    axes.grid(alpha=0.3, which="both")
    figure.legend(loc="outside lower center", ncols=3, fontsize="small")
    return figure


def plot_sweep(sizes: DataFrame) -> Figure:
    """The size of each model's forecast (columns) at each spectral radius (rows)."""
    figure = Figure(SIZE, layout="constrained")
    axes = figure.subplots()
    for name in sizes:
        axes.semilogy([f"{radius:g}" for radius in sizes.index], sizes[name], "o-", label=name)
    axes.set(title="Divergence", xlabel="spectral radius", ylabel="final size over first size")
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=3, fontsize="small")
    return figure


def plot_poles(modes: DataFrame) -> Figure:
    """The poles of a modal table, each with an area that shows its energy."""
    figure = Figure(SIZE, layout="constrained")
    axes = figure.subplots()
    axes.axhline(0, color="grey", linewidth=1)
    axes.scatter(modes.frequency, modes.decay_rate, s=12 + 400 * modes.energy, alpha=0.7)
    axes.set(title="Poles (stable above the line)", xlabel="frequency", ylabel="decay rate")
    axes.grid(alpha=0.3)
    return figure


def plot_shapes(modes: DataFrame, shapes: Tensor, x: Tensor) -> Figure:
    """Complex shapes ``(modes, points)`` along the line ``x``, one for each row of ``modes``."""
    rows = math.ceil(len(shapes) / 3)
    figure = Figure((2 * SIZE[0], 0.4 + 1.8 * rows), layout="constrained")
    figure.suptitle("Mode shapes")
    for index, (shape, frequency) in enumerate(zip(shapes, modes.frequency, strict=True)):
        axes = figure.add_subplot(rows, 3, index + 1)
        axes.plot(x, shape.real, label="real")
        axes.plot(x, shape.imag, "--", label="imaginary")
        axes.set_title(f"frequency {frequency:.3g}", fontsize="medium")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper right", ncols=2)
    return figure
