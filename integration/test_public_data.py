"""Default settings on measured and simulated data, against the published values."""

import os
import runpy
from pathlib import Path

import numpy as np
import pytest

import modegraft as mg

pytestmark = pytest.mark.skipif(
    "MODEGRAFT_DATA" not in os.environ,
    reason="MODEGRAFT_DATA does not name the folder of public data sets",
)
BENCHMARK = runpy.run_path(str(Path(__file__).parent / "benchmarks" / "identification.py"))


def near(table, frequency, width):
    return table[(table.frequency - frequency).abs() < width]


def test_beam_camera():
    table = BENCHMARK["beam_camera"]()
    for frequency in 695.0, 1897.6, 2777.3:
        assert near(table, frequency, 2).trusted.tolist() == [True]
    assert not near(table, 2467, 20).trusted.any()


def test_beam_frf():
    table = BENCHMARK["beam_frf"]()
    for frequency in 177.0, 477.4, 933.1, 1535.5, 2286.9, 3162.4, 4181.2:
        assert near(table, frequency, 10).frequency.tolist() == pytest.approx([frequency], abs=1)
        assert near(table, frequency, 1).trusted.all()


def test_cylinder_wake():
    result = BENCHMARK["cylinder_wake"](seeds=1).iloc[0]
    assert (result["strouhal"], result["rows near it"]) == pytest.approx((0.1791, 1), abs=2e-4)
    assert result["fitted nodes"] < 0.025
    assert result["others"] < 0.05


def test_the_wake_mesh_has_the_area_of_its_fluid():
    data = BENCHMARK["load"]("cylinder_wake")
    assert float(mg.quadrature_weights(data["xy"]).sum()) == pytest.approx(199.215, abs=0.01)


def test_wind_buildings():
    assert np.all(BENCHMARK["wind_buildings"]().loc["fit"] < 0.03)
