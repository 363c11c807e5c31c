"""Read a table of numbers and dates from delimited text, or say which line is in the way."""

import csv
import re
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd

from modegraft.errors import InputError

MAX_BYTES = 10**9
UNIT = "s|sec|ms|us|µs|ns|min|h|d"
TIME_NAME = re.compile(
    r"(t|time|date|datetime|timestamp|date[ _/-]time|time[ _]stamp|seconds)"
    rf"([ _]*[(\[].*[)\]]|[ _/]+({UNIT}|utc))?",
    re.IGNORECASE,
)
NOT_OBSERVED = {"", "nan", "na", "n/a", "#n/a", "null", "none", "-", "--"}
COMMENT = re.compile(r"#(?!N/A|[A-Z/0]+[!?])")  # Not a spreadsheet's error, such as #DIV/0!.
NUMBER_OR_DATE = re.compile(r"[-+−(]?[.,]?\d[^a-zA-Z]*([eE][-+]?\d+|T[\d:.+Z-]+)?")

type Rows = dict[int, list[str]]


class Sheet:
    """The cells of a file, as text. Titles above the names and ``#`` comments are passed over.

    Attributes:
        cells: Indexed by line number, with the columns' names. A column without one is named by
            its number, from 1.
        gaps: The lines among the data that are empty.
        separator: Between cells.
        decimal: The decimal mark.
    """

    def __init__(self, path: Path, encoding: str, decimal: str | None) -> None:
        self.separator, rows, comments = _rows(path, encoding)
        filled = {line: row for line, row in rows.items() if any(row)}
        lines = list(filled)
        first = _first_data_row(list(filled.values()))
        # NumPy writes the names as a comment.
        above = {line: filled[line] for line in lines[:first]} or {
            line: row
            for line, row in comments.items()
            if line == lines[0] - 1 and len(row) == len(filled[lines[0]])
        }
        header = max(above, key=lambda line: _likeness_to_names(above[line]), default=0)
        # Below the names, a row of units is passed over, but not one of faulty data.
        below = [line for line in lines[:first] if line > header]
        start = next((line for line in below if any(map(_is_number, filled[line]))), lines[first])
        data = {line: row for line, row in filled.items() if line >= start}
        self.gaps = [line for line in rows if start < line < lines[-1] and line not in filled]

        names = above.get(header, [])
        width = self._width(names, data)
        cells = pd.DataFrame([row[:width] for row in data.values()], list(data), dtype=object)
        names = names[:width] or [""] * width
        cells.columns = pd.Index([name or str(i + 1) for i, name in enumerate(names)])
        if (repeated := cells.columns.duplicated()).any():
            raise InputError(
                f"Line {header} names two columns {cells.columns[repeated][0]!r}. Rename one."
            )
        units = next((filled[line] for line in below if line < start and header), [])
        self._units = dict(zip(cells.columns, units, strict=False))
        self.cells = cells.loc[:, (cells != "").any()]
        self.decimal = decimal or self._decimal_mark()

    def is_numeric(self, name: str) -> bool:
        """Whether most cells of a column that are filled begin as numbers."""
        text = self.cells[name].iloc[:: 1 + len(self.cells) // 1000]
        filled = text[~text.str.lower().isin(NOT_OBSERVED)]
        return 2 * filled.str.match(r"\W*\d").sum() >= len(filled)

    def numbers(self, names: list[str]) -> pd.DataFrame:
        """Columns in float64, with NaN where nothing was observed."""
        mark, result = self.decimal, {}
        for name in names:
            text = self.cells[name]
            # Trading the marks makes the one that does not belong fail to parse.
            swap = str.maketrans({"−": "-"} | ({",": ".", ".": ","} if mark == "," else {}))
            result[name] = pd.to_numeric(text.str.translate(swap), errors="coerce").astype(float)
            unread = text[~np.isfinite(result[name])]
            unread = unread[~unread.str.lower().isin(NOT_OBSERVED)]
            if len(unread):
                raise InputError(
                    f"{_place(unread)}, which is not a finite number with {mark!r} as its decimal "
                    "mark. Remove any units, thousands separators and rows of totals, empty the "
                    "cell if nothing was observed, or choose other columns with --values."
                )
        return pd.DataFrame(result)

    def times(self, name: str, date_format: str | None) -> pd.Series:
        """A column of numbers or dates, one in every row, that rises or falls throughout."""
        text = self.cells[name]
        if (text == "").any():
            raise InputError(f"{_place(text[text == ''])}. Give each row a time, or remove it.")
        # Under such a name, 20240131 and a spreadsheet's 45322 are no plain numbers.
        dated = re.fullmatch(r"date|date.?time", name, re.IGNORECASE)
        if date_format or dated or re.search(r"\d[-/: ]\w|\d\.\d+\.\d", text.iloc[len(text) // 2]):
            form = date_format or "ISO8601"
            try:
                times = pd.to_datetime(text, format=form, utc=True, errors="coerce")
            except (ValueError, re.error) as error:
                raise InputError(f"--date-format is {form!r}: {error}.") from error
            if times.isna().any():
                raise InputError(
                    f"{_place(text[times.isna()])}, which is no date in the format {form!r}. "
                    "Correct it, or pass the format, such as --date-format '%d/%m/%Y %H:%M:%S'."
                )
            times = times.dt.tz_convert(None)
        else:
            times = self.numbers([name])[name]
            unit = re.search(rf"[(\[](.+)[)\]]$|[ _/]({UNIT})$", name)
            times.attrs["units"] = unit[1] or unit[2] if unit else self._unit_below(name)
        order = times.to_numpy()
        onward = order[1:] > order[:-1]
        if not onward.all() and not (order[1:] < order[:-1]).all():
            raise InputError(
                f"{_place(text[1:][~onward])}, which is not later than the time above it. Give "
                "each time one row, in order, and each sensor a column."
            )
        return times

    def _unit_below(self, name: str) -> str:
        """A unit of time in the row under the names."""
        unit = self._units.get(name, "").strip("([])")
        return unit if re.fullmatch(UNIT, unit) else ""

    def _decimal_mark(self) -> str:
        """The mark that the cells settle. In 1,234 it could also be a thousands separator."""
        cells = pd.Series(self.cells[:: 1 + self.cells.size // 100_000].to_numpy().ravel())
        cells = cells[cells.str.fullmatch(r"[-+−]?\d*[.,]\d+([eE][-+]?\d+)?")]
        grouped = cells.str.fullmatch(r"[-+−]?[1-9]\d{0,2}[.,]\d{3}")
        if not grouped.all():
            return "," if cells[~grouped].str.contains(",").mean() > 0.5 else "."
        if len(doubtful := cells[cells.str.contains(",") | (self.separator == ";")]):
            raise InputError(
                f"The mark in {doubtful.iloc[0]!r} may be decimal or may separate thousands, and "
                "no other cell settles it. Name it with --decimal, or remove the separators."
            )
        return "."

    def _width(self, names: list[str], data: Rows) -> int:
        """The number of columns. A cell more or less would shift a row to other sensors."""
        usual = int(np.bincount([len(row) for row in data.values()]).argmax())
        width = min(len(names) or usual, usual)
        for line, row in data.items():
            if len(row) < width or any(row[width:]):
                raise InputError(
                    f"Line {line} has {len(row)} cells, split at {self.separator!r}, where "
                    f"{'the names have' if width < usual else 'other lines have'} {width}. Give "
                    "every row one cell for each column. With decimal commas, separate by ';'."
                )
        halves = (re.fullmatch(r"-?\d+,\d+", self.separator.join(row)) for row in data.values())
        if not names and all(halves):
            raise InputError(
                "Each line may be two whole numbers, or one with a decimal comma. Name the "
                "columns in a first row, and with decimal commas end each line with ';'."
            )
        return width


def _rows(path: Path, encoding: str) -> tuple[str, Rows, Rows]:
    """The separator, and by line number the cells of the rows and of the comments."""
    if (size := path.stat().st_size) > MAX_BYTES:
        raise InputError(
            f"{path.name} has {size:,} bytes, and the limit for text is {MAX_BYTES:,}. Save it as "
            ".npy, HDF5 or NetCDF."
        )
    try:
        lines = path.read_text(encoding).removeprefix("\ufeff").split("\n")
    except (UnicodeError, LookupError) as error:
        raise InputError(
            f"{path.name} is not {encoding} text ({error}). Save it as UTF-8, or name its "
            "encoding, such as --encoding cp1252 or --encoding utf-16."
        ) from error
    numbered = [line for line in lines if re.search(r"\d", line) and not line.startswith("#")]
    if not numbered:
        raise InputError(f"{path.name} holds no numbers. Pass a table with a row for each time.")
    sample = numbered[len(numbered) // 2].strip(" ")
    separator = next((mark for mark in "\t;|, " if mark in sample), ",")
    remarks = {i + 1 for i, line in enumerate(lines) if re.match(COMMENT, line)}
    lines = [line[i + 1 in remarks :].strip(" ") + "\n" for i, line in enumerate(lines)]
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows = {}
    try:
        for row in reader:
            rows[reader.line_num] = [cell.strip() for cell in row]
    except csv.Error as error:
        raise InputError(f"Line {reader.line_num}: {error}. Check the quotation marks.") from error
    # A quotation mark that is left open takes the following rows into its cell.
    for above, line in pairwise([0, *rows]):
        if line - above > 2 and any(
            cell.count(separator) >= line - above - 1 for cell in rows[line]
        ):
            raise InputError(f"Line {above + 1} opens a quotation mark. Close or remove it.")
    comments = {line: rows.pop(line) for line in remarks if line in rows}
    return separator, rows, comments


def _first_data_row(rows: list[list[str]]) -> int:
    """The first row that has words only where the rows of data do."""
    sample = rows[len(rows) // 2 :][:50]
    width = max(map(len, sample))
    numeric = [i for i in range(width) if any(_is_number(row[i]) for row in sample if row[i:])]
    for index, row in enumerate(rows):
        cells = [row[i] for i in numeric if row[i:] and row[i].lower() not in NOT_OBSERVED]
        # Names may be numbers that count from 0, as those of pandas do, or from 1.
        numbers = [str(i) for i in range(len(cells) + 1)]
        counting = len(cells) > 1 and cells in (numbers[:-1], numbers[1:])
        named = any(TIME_NAME.fullmatch(cell) for cell in row)
        if cells and all(map(_is_number, cells)) and not (named or (counting and index == 0)):
            return index
    raise InputError("No row holds plain numbers. Pass a table with a row for each time.")


def _likeness_to_names(row: list[str]) -> tuple[int, bool]:
    """Of titles, names and units, the names are the fullest row, and then the one with a time."""
    return sum(map(bool, row)), any(map(TIME_NAME.fullmatch, row)) and not any(map(_is_number, row))


def _is_number(cell: str) -> bool:
    return NUMBER_OR_DATE.fullmatch(cell) is not None


def _place(cells: pd.Series) -> str:
    return f"Line {cells.index[0]} has {cells.iloc[0]!r} in the column {cells.name!r}"
