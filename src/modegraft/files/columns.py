"""Choose the times, the sensors and the inputs among a table's columns."""

import re

import numpy as np
import pandas as pd

from modegraft.errors import InputError
from modegraft.files.recording import Choices, Recording, check_known, listed
from modegraft.files.sheet import TIME_NAME, Sheet


def from_columns(sheet: Sheet, choices: Choices) -> Recording:
    """By default, every column of numbers but the time is a sensor."""
    columns, recording = list(sheet.cells.columns), Recording()
    check_known("--values", choices.values, columns)
    check_known("--inputs", choices.inputs, columns)
    named = [name for name in columns if TIME_NAME.fullmatch(name)]
    # A capital T is as often a temperature.
    clocks = [name for name in named if not re.match(r"T(?![a-zA-Z])", name)]
    if choices.dt is None:
        time = choices.time or _time_column(sheet, clocks or named)
        check_known("--time", [time], columns)
        t = sheet.times(time, choices.date_format)
        clocks.append(time)
    elif sheet.gaps:
        raise InputError(
            f"Line {sheet.gaps[0]} is empty, and without a column of times it may or may not be a "
            "frame. Remove it, or fill it with NaN."
        )
    else:
        time, t = None, pd.Series(choices.dt * np.arange(len(sheet.cells)))

    rest = [name for name in columns if name not in (*clocks, *choices.inputs)]
    sensors = list(choices.values) or [name for name in rest if sheet.is_numeric(name)]
    if not sensors:
        raise InputError(f"No column of {listed(columns)} is left as a sensor. Name one: --values.")
    values = sheet.numbers(sensors)
    if not choices.values:
        _check_no_counter(values)
    # Some loggers put the newest row first.
    order = slice(None, None, -1 if t.iloc[0] > t.iloc[-1] else 1)
    left_out = [name for name in columns if name not in (time, *sensors, *choices.inputs)]
    source = listed(sensors) + (f", leaving out {listed(left_out)}" if left_out else "")
    recording.add("values", values.iloc[order], source)
    recording.add("t", t.iloc[order], f"steps of {choices.dt:g}" if time is None else repr(time))
    if choices.inputs:
        inputs = sheet.numbers(list(choices.inputs))
        recording.add("inputs", inputs.iloc[order], listed(choices.inputs))
    return recording


def _time_column(sheet: Sheet, clocks: list[str]) -> str:
    dated = [
        name
        for name in sheet.cells.columns
        if sheet.cells[name][:1].str.match(r"\d{4}-\d\d-\d\d").any() and not clocks
    ]
    if len(found := clocks or dated) != 1:
        how_many, names = ("Several", found) if found else ("None", list(sheet.cells.columns))
        raise InputError(
            f"{how_many} of the columns {listed(names)} could be the time, going by their names. "
            "Name one with --time, or pass the time between rows as --dt."
        )
    return found[0]


def _check_no_counter(values: pd.DataFrame) -> None:
    """A row number or a second clock would be fitted as a trend."""
    for name, column in values.items():
        steps = np.diff(column.dropna().to_numpy())
        if len(steps) > 2 and np.ptp(steps) < 0.01 * abs(steps.mean()):
            raise InputError(
                f"The column {name!r} counts on evenly, as a clock or a row number does. Name it "
                "with --time, remove it, or choose the sensors with --values."
            )
