import math
import re

import pytest
import torch

from modegraft import InputError
from modegraft.experiments.systems import circle_map
from modegraft.experiments.torus import reproduce, verdict


@pytest.mark.parametrize("bend", [0.0, 0.08])
def test_long_orbits_follow_the_map_and_do_not_collapse(bend):
    x = circle_map(200, 300, bend, torch.Generator().manual_seed(0))
    miss = 2 * x[:, :-1] + bend * torch.sin(math.tau * x[:, :-1]) - x[:, 1:]
    assert (miss - miss.round()).abs().max() < 1e-12
    assert x[:, 0].std() > 0.25
    assert x[:, -1].std() > 0.25


def test_the_report_shows_the_rank_transition_and_the_failure_cases(tmp_path):
    text = reproduce(tmp_path, seeds=1, effort=0.03)
    lines = text.splitlines()
    for label in "σ_min, a duplicated mode", "σ_min, an unexcited orbit":
        row = next(line for line in lines if line.startswith(label)).removeprefix(label)
        assert max(map(float, re.findall(r"\d[\d.e+-]*", row))) < 1e-12
    row = next(line for line in lines if line.startswith("reference"))
    ranks = [float(x) for x in row.split()[1:]]
    assert max(ranks[:3]) < 1e-12 < 1e-8 < ranks[3]
    assert text.count("twice the baseline's") == 8
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert all(f'alt="{name}' in page for name in ("Rank", "Singular-value gap", "Leading eigen"))


def test_the_verdict_follows_the_figures():
    ones = torch.ones(5, 11)
    baseline = {"raw": ones, "scale-free": ones, "error": ones}
    said = verdict("new", {"raw": 3 * ones, "scale-free": 1.9 * ones, "error": ones / 2}, baseline)
    assert "raw σ_min is at least twice" in said
    assert "scale-free σ_min is not twice" in said
    assert "falls (1.00 to 0.50, lower in 5 of 5" in said
    assert "does not reliably fall" in verdict("same", baseline, baseline)


def test_no_seeds_is_refused(tmp_path):
    with pytest.raises(InputError, match="seeds is 0"):
        reproduce(tmp_path, 0, 1.0)
