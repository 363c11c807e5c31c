"""Delimited text as people save it: the clean file's numbers, or a message with the cause."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from modegraft import InputError
from modegraft.files.formats import opened
from modegraft.files.recording import Choices

HEAD, BODY = "time,left,right\n", "0,1.5,-2\n0.5,1500.25,3e-2\n1,-0.125,4\n1.5,7,0.5\n"
CLEAN = HEAD + BODY
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
VALUES = [[1.5, -2], [1500.25, 0.03], [-0.125, 4], [7, 0.5]]
ROWS = BODY.splitlines(keepends=True)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("sheet") / "data.csv"

    def read(text, **choices):
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        with opened(path, Choices(**choices)) as recording:
            return recording.arguments

    return read


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        GERMAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "sep=;\n" + GERMAN,
        GERMAN.replace(";", "\t"),
        CLEAN.replace(",", "   "),
        CLEAN.replace(",", ", ").replace("-2", "−2"),
        CLEAN.replace("\n", ",\n"),
        "".join(f'"{row}"\n'.replace(";", '","') for row in GERMAN.splitlines()),
        "Beam test 3, 2024-01-05\nRate,1000\n\n" + CLEAN,
        "Beam test;;\n;;\n" + GERMAN + ";;\n;;\n",
        HEAD + "s,mm,mm\n" + BODY,
        "# " + CLEAN + "# end\n",
        HEAD + "\n".join(ROWS),
        HEAD + "".join(ROWS[::-1]),
        "time,left,right,remark\n" + BODY.replace("\n", ',"fine, so far"\n'),
    ],
)
def test_the_same_table_saved_another_way(read, text):
    found = read(text)
    assert list(found["values"]) == ["left", "right"]
    assert found["values"].to_numpy().tolist() == VALUES
    assert found["t"].tolist() == [0, 0.5, 1, 1.5]


@pytest.mark.parametrize("cell", ["", "NaN", "#N/A", "-"])
def test_a_cell_that_was_not_observed(read, cell):
    values = read(CLEAN.replace("0,1.5,", f"0,{cell},"))["values"].to_numpy()
    np.testing.assert_array_equal(values, [[np.nan, -2], *VALUES[1:]])


def test_columns_without_names(read):
    assert read(BODY, time="1")["values"].to_numpy().tolist() == VALUES
    rest = "".join(row.partition(",")[2] for row in ROWS)
    for text in rest, "0,1\n" + rest, "1,2\n" + rest:
        found = read(text, dt=2)
        assert (found["values"].to_numpy().tolist(), list(found["t"])) == (VALUES, [0, 2, 4, 6])


@pytest.mark.parametrize(("row", "unit"), [("ms,mm,mm", "ms"), ("[s],,", "s"), ("any,b,c", "")])
def test_a_row_of_units_gives_that_of_the_time(read, row, unit):
    assert read(f"{HEAD}{row}\n{BODY}")["t"].attrs["units"] == unit


def test_a_temperature_is_no_time(read):
    assert list(read(CLEAN.replace("left", "T (K)"))["values"]) == ["T (K)", "right"]
    assert read(CLEAN.replace("time", "T"))["t"].tolist() == [0, 0.5, 1, 1.5]


def test_options_settle_what_the_file_does_not(read):
    assert read("t;x\n1;1,250\n2;2,500\n", decimal=",")["values"].x.tolist() == [1.25, 2.5]
    assert list(read("t,µm\n1,0.5\n2,1\n".encode("cp1252"), encoding="cp1252")["values"]) == ["µm"]
    t = read("date,x\n01/02/2024,1\n01/03/2024,2\n", date_format="%d/%m/%Y")["t"]
    assert t.diff().dt.days.iloc[1] == 29
    found = read(CLEAN, inputs=("left",))
    assert (list(found["values"]), list(found["inputs"])) == (["right"], ["left"])


def test_dates_in_two_zones_and_units_in_a_name(read):
    t = read(",x\n2024-03-31T01:30+01:00,1\n2024-03-31T03:30+02:00,2\n")["t"]
    assert t.diff().dt.total_seconds().iloc[1] == 3600
    assert read("date,x\n20240131,1\n20240201,2\n")["t"].diff().dt.days.iloc[1] == 1
    assert read(CLEAN.replace("time", "Time [ms]"))["t"].attrs["units"] == "ms"


@pytest.mark.parametrize(
    ("text", "choices", "cause"),
    [
        ("", {}, "no numbers"),
        (HEAD, {}, "no numbers"),
        (CLEAN.encode("utf-16"), {}, "--encoding"),
        (BODY, {}, "--time.*--dt"),
        (BODY, {"dt": 1}, "'1' counts on evenly"),
        (CLEAN.replace("left", "date"), {}, "Several of the columns"),
        (CLEAN.replace("left", "right"), {}, "two columns 'right'"),
        (CLEAN.replace("1500.25", '"1,500.25"'), {}, "Line 3 has '1,500.25' in the column 'left'"),
        (CLEAN.replace("1500.25", "1500,25"), {}, "Line 3 has 4 cells"),
        (CLEAN.replace("1500.25,", ""), {}, "Line 3 has 2 cells"),
        (CLEAN.replace("1500.25", "inf"), {}, "Line 3 has 'inf'"),
        (CLEAN.replace("0,1.5", "0,1.5 mm"), {}, "Line 2 has '1.5 mm'"),
        (CLEAN.replace("0,1.5", "#REF!,1.5"), {}, "Line 2 has '#REF!'"),
        (CLEAN.replace("0.5,15", ",15"), {}, "Line 3 has ''"),
        (CLEAN.replace("0.5,15", "0,15"), {}, "Line 3 has '0'.*not later"),
        (CLEAN + "Total,1,2\n", {}, "Line 6 has 'Total'"),
        ('t,x,note\n0,1,\n1,3,"ajar\n2,5,\n3,4,\n4,1,\n', {}, "Line 3 opens a quotation"),
        (GERMAN.replace("1500,25", "1.500"), {}, "Line 3 has '1.500'"),
        ("t;x\n1;1,250\n2;2,500\n", {}, "--decimal"),
        ("t;x\n1;998\n2;1.002\n", {}, "--decimal"),
        ("0,5\n1,25\n-3,75\n", {"dt": 1}, "decimal comma"),
        ("x\n0,5\n1,25\n-3,75\n", {"dt": 1}, "decimal comma"),
        ("x\n1\n\n3\n2\n", {"dt": 1}, "Line 3 is empty"),
        ("date,x\n01/02/2024,1\n01/03/2024,2\n", {}, "--date-format"),
        ("date,x\n45292.25,1\n45292.5,2\n", {}, "no date"),
        (CLEAN, {"date_format": "%Q"}, "--date-format"),
        (CLEAN, {"values": ("middle",)}, "the file has 'time', 'left'"),
        (CLEAN, {"coords": ("left",)}, "--coords does not apply"),
    ],
)
def test_what_cannot_be_read_names_its_cause(read, text, choices, cause):
    with pytest.raises(InputError, match=cause):
        read(text, **choices)


PIECES = [*'\n,;\t "#.-\0', "", "t", "12", "1e999", "nan", "2024-01-01", "1:5"]


@settings(max_examples=200)
@given(
    edits=st.lists(st.tuples(st.integers(0, 70), st.integers(0, 20), st.sampled_from(PIECES))),
    dt=st.sampled_from([None, 1]),
)
def test_a_mangled_table_is_read_or_refused_but_never_crashes(read, edits, dt):
    text = CLEAN
    for place, length, piece in edits:
        text = text[:place] + piece + text[place + length :]
    try:
        found = read(text, dt=dt)
    except InputError:
        return
    assert len(found["values"]) == len(found["t"])
    assert found["t"].is_monotonic_increasing
