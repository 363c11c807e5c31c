"""Figures of a modal table, that of a model or of a graft."""

import math
from collections.abc import Iterator

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from pandas import DataFrame

from modegraft.errors import InputError
from modegraft.reports.figures import duration_unit, frequency_unit, new_axes

INTERVAL = 1.96
LEADING = 6


def leading(modes: DataFrame, count: int = LEADING) -> DataFrame:
    """The rows that matter most: trusted ones first, the strongest and the sharpest in turn.

    By energy alone, slow whole-body motion would crowd a structure's resonances out.
    """
    size = np.hypot(math.tau * modes.frequency, modes.decay_rate)
    error = np.hypot(math.tau * modes.frequency_error, modes.decay_rate_error)
    merits = modes[["energy"]].assign(sharpness=size / error)
    place = merits.groupby(modes.trusted).rank(ascending=False).min(axis=1)
    ranked = modes.assign(place=-place).sort_values(["trusted", "place", "energy"], ascending=False)
    return modes.loc[ranked.index[:count]].sort_index()


def plot_poles(modes: DataFrame) -> Figure:
    """The poles of ``modes()``, each with an area that shows its energy."""
    unit = _time_unit(modes)
    figure, axes = new_axes(
        "Poles (stable above the line)",
        f"frequency ({frequency_unit(unit)})",
        f"decay rate (per {unit or 'unit of t'})",
    )
    _begin(axes, modes)
    for rows, label, colour in _by_trust(modes):
        sizes = 12 + 300 * rows.energy
        axes.scatter(rows.frequency, rows.decay_rate, sizes, colour, alpha=0.7, label=label)
    _finish(figure, axes, modes, "decay_rate")
    return figure


def plot_damping(modes: DataFrame) -> Figure:
    """Damping against frequency for the oscillating rows of ``modes()``, with 95% intervals."""
    figure, axes = new_axes(
        "Frequency and damping, with 95% intervals",
        f"frequency ({frequency_unit(_time_unit(modes))})",
        "damping (% of critical)",
    )
    modes = modes[modes.frequency > 0]
    modes = modes.assign(percent=100 * modes.damping_ratio)
    _begin(axes, modes)
    # A doubtful mode's interval may be of any width, and must not set the limits.
    axes.scatter(modes.frequency, modes.percent, s=0)
    for rows, label, colour in _by_trust(modes):
        if label != "trusted":
            axes.set(xlim=axes.get_xlim(), ylim=axes.get_ylim())
        errors = 100 * INTERVAL * rows.damping_ratio_error, INTERVAL * rows.frequency_error
        axes.errorbar(
            rows.frequency, rows.percent, *errors, "o", color=colour, capsize=3, ms=4, label=label
        )
    _finish(figure, axes, modes, "percent")
    return figure


def plot_envelopes(modes: DataFrame) -> Figure:
    """The free decay exp(-σt) of the leading rows of ``modes()``, with 95% intervals if trusted."""
    unit = _time_unit(modes)
    rows = leading(modes)
    # An undamped mode would stretch the axis without end, so it counts as 300 cycles.
    rates = rows.decay_rate.abs().clip(lower=rows.frequency / 100)
    t = np.linspace(0, 3 / max(rates.median(), 1e-300) if len(rows) else 1, 200)
    unit, length = duration_unit(unit, t[-1])
    figure, axes = new_axes("Decay envelopes", f"time ({unit})", "amplitude")
    for index, row in rows.iterrows():
        spread = INTERVAL * np.array([[0], [1], [-1]]) * np.nan_to_num(row.decay_rate_error)
        middle, low, high = np.exp(np.minimum(-(row.decay_rate + spread) * t, 1))
        style, label = "-" if row.trusted else ":", f"{index}: {row.frequency:.4g}"
        (line,) = axes.plot(t / length, middle, style, label=label)
        if row.trusted:
            axes.fill_between(
                t / length, low, high, color=line.get_color(), alpha=0.15, linewidth=0
            )
    axes.set(ylim=(0, 1.05), xlim=(0, t[-1] / length))
    if len(rows):
        figure.legend(loc="outside right center", title="mode: frequency", fontsize="small")
    return figure


def _time_unit(modes: DataFrame) -> str:
    if not isinstance(modes, DataFrame) or not {"trusted", "energy"} <= {*modes}:
        raise InputError(f"modes is a {type(modes).__name__}. Pass the table that modes() returns.")
    return modes.attrs.get("time_unit", "")


def _by_trust(modes: DataFrame) -> Iterator[tuple[DataFrame, str, str]]:
    for trusted, label, colour in (True, "trusted", "C0"), (False, "not trusted", "darkgrey"):
        if len(rows := modes[modes.trusted == trusted]):
            yield rows, label, colour


def _begin(axes: Axes, modes: DataFrame) -> None:
    """Mark the edge of stability, and spread out frequencies that span decades."""
    axes.axhline(0, color="grey", linewidth=1)
    axes.margins(0.1)
    if modes.frequency.max() > 50 * (lowest := modes.frequency[modes.frequency > 0].min()):
        axes.set_xscale("symlog", linthresh=10 ** np.floor(np.log10(lowest)), linscale=0.3)


def _finish(figure: Figure, axes: Axes, modes: DataFrame, height: str) -> None:
    """Number the leading modes as the table does, and explain the grey ones."""
    for index, row in leading(modes, 2 * LEADING).iterrows():
        place = row.frequency, row[height]
        axes.annotate(str(index), place, (6, 4), textcoords="offset points", fontsize="small")
    if not modes.trusted.all():
        figure.legend(loc="outside lower center", ncols=2, fontsize="small")
