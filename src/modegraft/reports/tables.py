"""The modal table as people read it, and tables as files for a spreadsheet."""

import csv
import math
from pathlib import Path

import numpy as np
from pandas import DataFrame

from modegraft.reports.figures import duration_unit, frequency_unit
from modegraft.reports.poles import INTERVAL

FORMULA = "=", "+", "-", "@"


def readable(modes: DataFrame) -> DataFrame:
    """``modes()`` as text, each figure with its 95% interval and the digits that this supports."""
    unit = frequency_unit(modes.attrs.get("time_unit", ""))
    columns = {
        f"frequency ({unit})": map(
            _with_interval, modes.frequency, modes.frequency_error, strict=True
        )
    }
    if unit == "Hz" and modes.frequency.max() < 0.01:
        columns["period"] = map(_period, modes.frequency)
    columns |= {
        "damping (%)": map(
            _with_interval, 100 * modes.damping_ratio, 100 * modes.damping_ratio_error, strict=True
        ),
        "decay rate": map(_with_interval, modes.decay_rate, modes.decay_rate_error, strict=True),
        "energy (%)": map("{:.3g}".format, 100 * modes.energy),
    }
    table = DataFrame({name: list(cells) for name, cells in columns.items()}, modes.index)
    letters = {doubt: letter for letter, doubt in _doubts(modes).items()}
    marks = [" ".join(sorted(map(letters.__getitem__, _split(note)))) for note in modes.note]
    return table.assign(trusted=[f"no: {mark}" if mark else "yes" for mark in marks])


def _doubts(modes: DataFrame) -> dict[str, str]:
    """The reasons not to trust a mode, by the letters that stand for them in ``readable``."""
    reasons = dict.fromkeys(doubt for note in modes.note for doubt in _split(note))
    return {chr(ord("a") + index): doubt for index, doubt in enumerate(reasons)}


def footnote(modes: DataFrame) -> str:
    """How to read ``readable``."""
    reasons = [f"({letter}) {doubt}." for letter, doubt in _doubts(modes).items()]
    return "\n".join(["After ± comes the 95% interval.", *reasons])


def write_csv(table: DataFrame, path: Path) -> None:
    """Write a table whose index a spreadsheet shows as text, even if it looks like a formula."""
    table = table.rename(index=lambda x: f"'{x}" if str(x).lstrip().startswith(FORMULA) else x)
    # Quotes keep a semicolon in a name from starting a cell, and Excel needs the byte-order mark.
    table.to_csv(path, quoting=csv.QUOTE_NONNUMERIC, encoding="utf-8-sig")


def _split(note: str) -> list[str]:
    return note.split("; ") if note else []


def _with_interval(value: float, error: float) -> str:
    width = INTERVAL * error
    if not 0 < width < math.inf or width < 1e-6 * abs(value):
        return f"{value:.6g}"
    place = math.floor(math.log10(width)) - 1
    if -7 <= place <= 4:
        return " ± ".join(f"{round(x, -place):.{max(-place, 0)}f}" for x in (value, width))
    digits = int(np.clip(math.log10(abs(value) or width) - place + 1, 1, 9))
    return f"{value:.{digits}g} ± {width:.2g}"


def _period(frequency: float) -> str:
    if not frequency:
        return ""
    name, length = duration_unit("s", 1 / frequency)
    return f"{1 / frequency / length:.4g} {name}"
