"""The command line, from a file to its results."""

import csv
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import modegraft as mg
from modegraft.cli import app

T = 0.002 * np.arange(300)
NAMES = ["=1+1", "<script>x</script>", "$a_{", "@b;=2", "根"]
VALUES = np.outer(np.exp(-3 * T) * np.cos(2 * np.pi * 40 * T), [4, 2, -1, 2, 0])
NOISY = VALUES + np.random.default_rng(0).normal(0, 0.01, VALUES.shape)


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pd.DataFrame(NOISY, pd.Index(T, name="Time (s)"), NAMES).to_csv("hit.csv")


def run(*arguments):
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def test_a_table_gives_its_modes_and_its_names_stay_text(tmp_path):
    (earlier := tmp_path / "modegraft-hit").mkdir()
    result, out = run("fit", "hit.csv"), tmp_path / "modegraft-hit-2"
    assert result.exit_code == 0, result.output
    assert not result.stderr
    assert not any(earlier.iterdir())
    assert "frequency (Hz)" in result.stdout

    table = pd.read_csv(out / "modes.csv")
    assert [*table.frequency, *table.decay_rate] == pytest.approx([40, 3], rel=0.005)
    assert np.allclose(mg.load(out / "model.safetensors").forecast(T), VALUES, atol=0.01)
    with (out / "shapes.csv").open(encoding="utf-8-sig") as file:
        _, *rows = csv.reader(file)
    assert [row[0] for row in rows] == ["'=1+1", *NAMES[1:3], "'@b;=2", "根"]
    assert [float(row[1]) for row in rows] == pytest.approx([0.8, 0.4, 0.2, 0.4, 0], abs=0.005)
    page = (out / "report.html").read_text(encoding="utf-8")
    assert "<script" not in page
    assert "&lt;script&gt;x" in page


def test_the_input_is_never_overwritten(tmp_path):
    text = (tmp_path / "hit.csv").read_text(encoding="utf-8")
    (tmp_path / "modes.csv").hardlink_to(tmp_path / "hit.csv")
    for name in "modes.csv", "hit.csv":
        assert "overwrite the input" in run("fit", name, "--out", ".").stderr
    assert (tmp_path / "hit.csv").read_text(encoding="utf-8") == text


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["none.csv"], "does not exist"),
        ([__file__], "no known kind"),
        (["hit.csv", "--out", "hit.csv"], "is a file"),
        (["hit.csv", "--out", "hit.csv/inside"], "is a file"),
        (["hit.csv", "--modes", "301"], "only 300 frames"),
        (["hit.csv", "--modes", "0"], "at least 1"),
        (["hit.csv", "--dt", "inf"], "above 0"),
        (["hit.csv", "--time", "when"], "the file has 'Time (s)'"),
        (["hit.csv", "--values", "根", "--inputs", "根"], "named twice"),
        (["hit.csv", "--encoding", "runes"], "--encoding"),
    ],
)
def test_bad_input_names_its_cause_and_writes_nothing(tmp_path, arguments, cause):
    result = run("fit", *arguments)
    assert result.exit_code != 0
    assert cause in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["hit.csv"]


WITHOUT_EXTRAS = """
import sys
extras = "torchdyn", "neuralop", "xarray", "h5py", "h5netcdf", "cftime", "lightning"
sys.modules.update(dict.fromkeys(extras))

import torch
from typer.testing import CliRunner
import modegraft as mg
from modegraft.cli import app

gru = torch.nn.GRU(2, 3)
graft = mg.attach(gru)
gru(torch.randn(9, 4, 2))
graft.penalty().backward()
for command in "fit hit.csv", "plugins", "demo", "fit a.nc", "fit a.h5":
    result = CliRunner().invoke(app, command, catch_exceptions=False)
    print(result.exit_code, "skipped" in result.stdout, result.stderr.strip())
"""


def test_the_core_works_without_the_extras_and_names_their_command(tmp_path):
    for name in "a.nc", "a.h5":
        (tmp_path / name).touch()
    lines = subprocess.check_output([sys.executable, "-c", WITHOUT_EXTRAS], text=True).splitlines()
    assert lines[:2] == ["0 False "] * 2
    for line, extra in zip(lines[2:], ["all", "io", "io"], strict=True):
        assert line.startswith("1 ")
        assert line.endswith(f'pip install "modegraft[{extra}]"')
