import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from modegraft.cli import app

EXAMPLES = Path(__file__).parents[1] / "docs" / "examples"


def run(example, file, *options):
    """The numbers on each line that an example prints."""
    if "MODEGRAFT_DATA" not in os.environ:
        pytest.skip("MODEGRAFT_DATA does not name the folder of public data sets")
    path = Path(os.environ["MODEGRAFT_DATA"], example, file)
    command = [sys.executable, EXAMPLES / f"{example}.py", path, *options]
    lines = subprocess.check_output(command, text=True).splitlines()
    return {line.strip(): [float(x) for x in re.findall(r"-?\d+\.\d+", line)] for line in lines}


def after(label, lines):
    return next(numbers for line, numbers in lines.items() if line.startswith(label))


def test_beam_camera():
    first, second = list(run("beam_camera", "beam_camera.npz").values())[1:3]
    assert (first[0], second[0]) == pytest.approx((695, 1898), rel=0.005)
    assert (first[1], second[1]) == pytest.approx((0.47, 0.31), rel=0.15)


def test_burgers():
    assert after("wrapped FNO", run("burgers", "burgers.npz", "--steps", "800"))[0] <= 0.011


def test_double_pendulum():
    lines = run("double_pendulum", "DoublePendulumDataForParameterEstimation.mat", "--steps", "500")
    assert after("Koopman", lines) == pytest.approx([0.909, 2.013], rel=0.04)


def test_demo_writes_its_report_and_nothing_else(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(app, ["demo", "--out", "out", "--effort", "0.05"])
    assert result.exit_code == 0, result.output
    assert all(row in result.stdout for row in ("with regularizer", "with bottleneck"))
    assert [path.name for path in tmp_path.rglob("*")] == ["out", "report.html"]
    page = (tmp_path / "out" / "report.html").read_text(encoding="utf-8")
    assert all(f'alt="{name}' in page for name in ("Error against horizon", "Poles", "Mode shapes"))
