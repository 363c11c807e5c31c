"""The report of a fit: its modes, their shapes, and how well it forecasts."""

import os
from dataclasses import replace

import numpy as np
from pandas import DataFrame

from modegraft.model import ModalModel
from modegraft.reports import page
from modegraft.reports.figures import duration_unit, plot_held_out
from modegraft.reports.notebook import summary
from modegraft.reports.page import Section
from modegraft.reports.poles import LEADING, leading, plot_damping, plot_envelopes, plot_poles
from modegraft.reports.shapes import animate_mode, flat_shapes, plot_mac, plot_shapes
from modegraft.reports.tables import footnote, readable

MOST_SENSORS = 64


def write_report(
    model: ModalModel, path: str | os.PathLike[str], title: str = "Modal report"
) -> None:
    """Write one HTML file that refers to no other."""
    modes = model.modes()
    sections = [Section("Modes", summary(model), [], {})]
    if len(modes):
        table = replace(sections[0], tables={"": readable(modes)}, footnote=footnote(modes))
        sections = [table, _poles_section(modes), _shapes_section(model, modes)]
    page.write_report(path, title, [*sections, _forecast_section(model)])


def sensor_shapes(model: ModalModel) -> DataFrame:
    """For a model of named sensors, a row for each with every mode's amplitude and phase."""
    columns = {}
    for mode, shape in enumerate(flat_shapes(model).numpy()):
        columns[f"amplitude_{mode}"], columns[f"degrees_{mode}"] = abs(shape), np.angle(shape, True)
    return DataFrame(columns, model.labels.sensors).rename_axis("sensor")


def _poles_section(modes: DataFrame) -> Section:
    damping = [plot_damping(modes)] if modes.frequency.any() else []
    return Section(
        "Poles and decay",
        "Numbers are rows of the table, and a pole's area shows its energy. The intervals reflect "
        "noise, and not a structure's departure from linearity.",
        [plot_poles(modes), *damping, plot_envelopes(modes)],
        {},
    )


def _shapes_section(model: ModalModel, modes: DataFrame) -> Section:
    rows = leading(modes, int(np.clip(modes.trusted.sum(), LEADING, 2 * LEADING))).index
    text = (
        f"These are {len(rows)} of the modes: trusted ones first, the strongest and the sharpest. "
    )
    text = text * (len(modes) > len(rows)) + (
        "A standing wave's shape is real, and a travelling one has an imaginary part too. In a "
        "field, red is positive, blue negative, and grey where nothing was observed. The MAC is 1 "
        "for shapes that these points cannot tell apart, and 0 for orthogonal ones."
    )
    tables, sensors = {}, model.labels.sensors
    if sensors and len(sensors) <= MOST_SENSORS and not model.labels.complex:
        shown = [f"{part}_{i}" for i in rows for part in ("amplitude", "degrees")]
        tables["At the sensors"] = sensor_shapes(model)[shown].rename_axis(None)
    moving = [animate_mode(model)] if modes.frequency.any() else []
    return Section("Shapes", text, [plot_shapes(model, rows), *moving, plot_mac(model)], tables)


def _forecast_section(model: ModalModel) -> Section:
    errors = model.held_out()
    if errors.empty:
        return Section("Forecasts", "No data was held out, so forecasts are unchecked.", [], {})
    rows = np.unique(np.geomspace(1, len(errors), 5).round().astype(int)) - 1
    unit, length = duration_unit(model.labels.time_unit, errors.index[-1])
    horizons = [f"{horizon / length:.4g}" for horizon in errors.index[rows]]
    return Section(
        "Forecasts",
        "Relative errors on data that was held out. Persistence repeats the last frame that was "
        f"seen. The model does better at {(errors.model < errors.persistence).sum()} of "
        f"{len(errors)} horizons.",
        [plot_held_out(model)],
        {f"By horizon ({unit})": errors.iloc[rows].set_axis(horizons)},
    )
