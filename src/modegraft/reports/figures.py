"""Figures of forecast errors, and what all figures share."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from pandas import DataFrame
from torch import Tensor

from modegraft.errors import InputError
from modegraft.model import ModalModel

SIZE = 5.2, 3.5
DURATIONS = {"years": 365.25 * 86400, "days": 86400, "h": 3600, "min": 60}


def new_axes(title: str, xlabel: str, ylabel: str) -> tuple[Figure, Axes]:
    """A figure of half the report's width, with one plot."""
    figure = Figure(SIZE, layout="constrained")
    axes = figure.subplots()
    axes.set(title=title, xlabel=literal(xlabel), ylabel=literal(ylabel))
    axes.set_axisbelow(True)
    axes.grid(alpha=0.3)
    return figure, axes


@contextmanager
def any_script() -> Iterator[None]:
    """Draw without warning of letters that the font lacks: the tables still show such names."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


def literal(text: object, most: int = 48) -> str:
    """A user's text, shortened, in a form that matplotlib does not take for a formula."""
    text = "".join(letter if letter.isprintable() else " " for letter in str(text))
    return (text if len(text) <= most else text[: most - 1] + "…").replace("$", r"\$")


def frequency_unit(time_unit: str) -> str:
    """The unit of the frequencies for times in ``time_unit``, which may be unknown."""
    seconds = time_unit.lower() in ("s", "sec", "second", "seconds")
    return "Hz" if seconds else f"cycles per {time_unit or 'unit of t'}"


def duration_unit(time_unit: str, span: float) -> tuple[str, float]:
    """A unit in which ``span`` is easy to read, and its length in ``time_unit``."""
    known = DURATIONS.items() if frequency_unit(time_unit) == "Hz" else ()
    fitting = ((name, length) for name, length in known if span >= 3 * length)
    return next(fitting, (time_unit or "units of t", 1))


def plot_held_out(model: ModalModel) -> Figure:
    """Error against horizon on data that was held out, beside persistence and the host."""
    errors = model.held_out()
    if errors.empty:
        raise InputError("Nothing was held out from this model's data. Fit it to a longer record.")
    unit, length = duration_unit(model.labels.time_unit, errors.index[-1])
    figure, axes = new_axes("Held-out error against horizon", f"horizon ({unit})", "relative error")
    for name in errors:
        style = {"color": "grey", "linewidth": 1} if name == "persistence" else {"zorder": 3}
        axes.semilogy(
            errors.index / length, errors[name], "." * (len(errors) < 40) + "-", label=name, **style
        )
    figure.legend(loc="outside lower center", ncols=3, fontsize="small")
    return figure


def plot_errors(errors: Mapping[str, Tensor]) -> Figure:
    """Error against horizon, from each model's errors ``(time,)``, the start included."""
    figure, axes = new_axes("Error against horizon", "steps ahead", "relative error")
    for name, curve in errors.items():
        axes.semilogy(range(1, len(curve)), curve[1:], label=name)
    figure.legend(loc="outside lower center", ncols=3, fontsize="small")
    return figure


def plot_sweep(sizes: DataFrame) -> Figure:
    """The size of each model's forecast (columns) at each spectral radius (rows)."""
    figure, axes = new_axes("Divergence", "spectral radius", "final size over first size")
    for name in sizes:
        axes.semilogy([f"{radius:g}" for radius in sizes.index], sizes[name], "o-", label=name)
    figure.legend(loc="outside lower center", ncols=3, fontsize="small")
    return figure
