import contextlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from modegraft.cli import app

EXAMPLES = Path(__file__).parents[1] / "docs" / "examples"
PAGES = [EXAMPLES.parents[1] / "README.md", *sorted(EXAMPLES.parent.glob("*.md"))]


def run(example, file=None, *options):
    """The numbers on each line that an example prints."""
    if file and "MODEGRAFT_DATA" not in os.environ:
        pytest.skip("MODEGRAFT_DATA does not name the folder of public data sets")
    paths = [Path(os.environ["MODEGRAFT_DATA"], example, file)] if file else []
    command = [sys.executable, EXAMPLES / f"{example}.py", *paths, *options]
    lines = subprocess.check_output(command, text=True).splitlines()
    return {line.strip(): [float(x) for x in re.findall(r"-?\d+\.\d+", line)] for line in lines}


def after(label, lines):
    return next(numbers for line, numbers in lines.items() if line.startswith(label))


def test_beam_camera():
    first, second = list(run("beam_camera", "beam_camera.npz").values())[1:3]
    assert (first[0], second[0]) == pytest.approx((695, 1898), rel=0.005)
    assert (first[1], second[1]) == pytest.approx((0.47, 0.31), rel=0.15)


def test_burgers():
    assert after("wrapped FNO", run("burgers", "burgers.npz", "--steps", "100"))[0] <= 0.011


def test_double_pendulum():
    lines = run("double_pendulum", "DoublePendulumDataForParameterEstimation.mat", "--steps", "500")
    assert after("Koopman", lines) == pytest.approx([0.909, 2.013], rel=0.04)


def test_video():
    lines = run("video")
    assert after("Relative error", lines)[0] < 0.25
    assert after("Cycles", lines) == pytest.approx([0.05, 0.12], rel=0.01)


def test_graph():
    lines = run("graph")
    assert after("Relative error", lines)[0] < 0.05
    assert after("Frequencies found", lines) == pytest.approx(after("True", lines), rel=0.002)


def test_reproduce_beam_reports_and_resumes(tmp_path):
    command = ["reproduce", "beam", "--out", str(tmp_path), "--seeds", "1", "--effort", "0.01"]
    first, again = (CliRunner().invoke(app, command) for _ in range(2))
    assert first.exit_code == 0, first.output
    assert first.stdout.endswith(again.stdout)
    assert 'alt="Divergence"' in (tmp_path / "report.html").read_text(encoding="utf-8")
    for path in tmp_path.glob("*.json"):
        runs = json.loads(path.read_text())
        ours = runs["default form"]
        assert ours["slope"] < 0.02
        assert ours["orthonormality"] < 1e-3
        assert ours["mac"] < 1e-3
        assert max(ours["sweep"]) < 2 < runs["state space from data"]["sweep"][-1]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_manuals_code_runs(page, tmp_path):
    """Each page's Python blocks form one program."""
    pattern = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
    program = "".join(pattern.findall(page.read_text(encoding="utf-8")))
    with contextlib.chdir(tmp_path):
        exec(compile(program, page.name, "exec"), {"__name__": "__main__"})


def test_demo_writes_its_report_and_nothing_else(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(app, ["demo", "--out", "out", "--effort", "0.05"])
    assert result.exit_code == 0, result.output
    assert all(row in result.stdout for row in ("with regularizer", "with bottleneck"))
    assert [path.name for path in tmp_path.rglob("*")] == ["out", "report.html"]
    page = (tmp_path / "out" / "report.html").read_text(encoding="utf-8")
    assert all(f'alt="{name}' in page for name in ("Error against horizon", "Poles", "Mode shapes"))
