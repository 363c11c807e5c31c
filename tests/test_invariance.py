"""Forecasts and shapes follow a change of units, clock, point order or dtype, and nothing else."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import modegraft as mg

T, X = 0.02 * np.arange(120), np.linspace(0, 1, 8) ** 1.5
POLES = np.array([-0.3 + 9j, -0.6 + 31j])
CLEAN = np.real(np.exp(np.outer(T, POLES)) @ np.exp(1j * np.outer([2, -5], X)))
VALUES = CLEAN + 0.02 * np.random.default_rng(0).normal(size=CLEAN.shape)
LATER = T + 2
powers = st.floats(-12, 12).map(lambda power: 10**power)


@pytest.fixture(scope="module", params=[None, X], ids=["sensors", "coords"])
def plain(request):
    return request.param, mg.fit(VALUES, T, coords=request.param)


def assert_close(forecast, expected, tolerance=2e-3):
    np.testing.assert_allclose(np.asarray(forecast), np.asarray(expected), rtol=0, atol=tolerance)


@given(scale=powers, sign=st.sampled_from([-1, 1]), offset=st.floats(-1e3, 1e3), length=powers)
def test_units_of_values_and_places(plain, scale, sign, offset, length):
    coords, model = plain
    places = None if coords is None else length * (coords + offset)
    other = mg.fit(sign * scale * (VALUES + offset), T, coords=places)
    assert_close(other.forecast(LATER) / (sign * scale) - offset, model.forecast(LATER))
    assert_close(mg.mac(other.shapes(), model.shapes()).diagonal(), 1)


@given(unit=powers, origin=st.floats(-2e6, 2e6))
def test_unit_and_origin_of_time(plain, unit, origin):
    coords, model = plain
    other = mg.fit(VALUES, unit * (T + origin), coords=coords)
    assert_close(other.forecast(unit * (LATER + origin)), model.forecast(LATER))
    assert_close(other.forecast(unit * T, VALUES[40:45]), model.forecast(T, VALUES[40:45]))
    for name in "damping_ratio", "damping_ratio_error":
        assert other.modes()[name].tolist() == pytest.approx(model.modes()[name].tolist(), rel=1e-2)


@given(order=st.permutations(range(8)))
def test_point_order(plain, order):
    coords, model = plain
    other = mg.fit(VALUES[:, order], T, coords=None if coords is None else coords[order])
    assert_close(other.forecast(LATER), model.forecast(LATER)[:, order])
    assert_close(other.shapes().abs(), model.shapes().abs()[:, order])


@given(
    dtype=st.sampled_from(["f4", "f8", ">f4", "i2", "u2", "i4", "i8"]),
    clock=st.sampled_from(["f4", "f8", "i2", "u4", "i8"]),
    form=st.sampled_from([np.asarray, np.asfortranarray, np.ma.masked_invalid]),
)
def test_dtype_and_memory_layout(plain, dtype, clock, form):
    coords, model = plain
    counts = np.round(5000 * VALUES + 15_000).astype(dtype)
    other = mg.fit(form(counts), np.arange(120).astype(clock), coords=coords)
    assert_close((other.forecast(np.arange(100, 220)) - 15_000) / 5000, model.forecast(LATER))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_tensors_of_low_precision(plain, dtype):
    coords, model = plain
    other = mg.fit(torch.tensor(VALUES, dtype=dtype), torch.tensor(T), coords=coords)
    assert_close(other.forecast(LATER), model.forecast(LATER), 5e-3)


@given(scale=powers, shift=st.floats(-100, 100), order=st.permutations(range(40)))
def test_weights_of_scattered_points(scale, shift, order):
    points = np.random.default_rng(1).random((40, 2))
    moved = mg.quadrature_weights(scale * (points[order] + shift))
    assert_close(moved / scale**2, mg.quadrature_weights(points)[order], 1e-7)
