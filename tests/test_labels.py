"""Dates, pandas tables and xarray arrays as input, and what comes back."""

import json
from dataclasses import asdict
from datetime import timedelta

import numpy as np
import pandas as pd
import pytest
import torch

import modegraft as mg
from modegraft.data.labels import Labels

xr = pytest.importorskip("xarray")

HOURS = np.arange(120)
DATES = np.datetime64("2024-03-30T00", "ns") + HOURS * np.timedelta64(1, "h")
LAT, LON = np.linspace(-30, 30, 5), np.linspace(0, 70, 8)
DAY = 86400


def field(hours, lat=LAT[:, None], lon=LON):
    """A wave that goes round once a day."""
    hours = np.reshape(hours, (-1,) + (1,) * np.ndim(lat + lon))
    return np.exp(-hours / 200) * np.cos(2 * np.pi * hours / 24 - lon / 40) * np.cos(lat / 50)


def array():
    coords = {"time": DATES, "lat": ("lat", LAT, {"units": "degrees_north"}), "lon": LON}
    coords |= {"land": (("lat", "lon"), np.where(field(0)[0] > 0, np.nan, 1)), "run": "first"}
    attrs = {"units": "K", "range": np.ones(2)}
    return xr.DataArray(field(HOURS), coords, ("time", "lat", "lon"), "heat", attrs)


@pytest.mark.parametrize(
    "t",
    [
        DATES,
        DATES.astype("datetime64[h]") - np.timedelta64(365_000, "D"),
        DATES - DATES[0],
        pd.DatetimeIndex(DATES, tz="UTC").tz_convert("Europe/Berlin"),  # The clocks change.
        pd.Series(DATES),
        pd.period_range("2024", periods=120, freq="h"),
        pd.DatetimeIndex(DATES).to_pydatetime().tolist(),
        [timedelta(hours=int(hour)) for hour in HOURS],
    ],
)
def test_dates_and_durations_give_hertz(t):
    model = mg.fit(field(HOURS[:100]), t[:100])
    assert model.labels.time_unit == "s"
    assert model.modes().frequency.tolist() == pytest.approx([1 / DAY])
    assert np.allclose(model.forecast(t[100:]), field(HOURS[100:]), atol=1e-6)


def test_nanoseconds_survive():
    t = np.datetime64("2024-01-01T00:00:00.5", "ns") + HOURS * np.timedelta64(10, "ns")
    assert mg.fit(field(HOURS), t).modes().frequency[0] == pytest.approx(1e9 / 240)


def test_a_climate_models_calendar():
    pytest.importorskip("cftime")
    t = xr.date_range("0001-02-27", periods=120, freq="h", calendar="360_day", use_cftime=True)
    given = array().assign_coords(time=t)
    model = mg.fit(given[:100], None)
    xr.testing.assert_allclose(model.forecast(given.time[100:]), given[100:], atol=1e-6)
    with pytest.raises(mg.InputError, match="360_day"):
        model.forecast(DATES)


@pytest.mark.parametrize("t", [None, "time", DATES[:100], array().time[:100]])
def test_xarray_in_gives_xarray_out_wherever_time_lies(t):
    given = array()
    model = mg.fit(given[:100].transpose("lat", "time", "lon"), t)
    forecast = model.forecast(given.time[100:])
    xr.testing.assert_allclose(forecast, given[100:], atol=1e-6)
    assert (forecast.name, forecast.attrs) == ("heat", {"units": "K"})
    assert forecast.lat.attrs == {"units": "degrees_north"}
    assert model.shapes().sizes == {"mode": 1, "lat": 5, "lon": 8}


def test_labels_are_plain_json():
    model = mg.fit(array(), None)
    before, text = model.forecast(DATES), json.dumps(asdict(model.labels), allow_nan=False)
    assert Labels(**json.loads(text)) == model.labels
    model.labels = Labels(**json.loads(text))
    xr.testing.assert_identical(model.forecast(DATES), before)


def test_starts_and_trajectories_are_matched_by_their_labels():
    given = array()
    turned = given.isel(lon=[3, 0, 1, 2, 7, 6, 5, 4]).transpose("lon", "lat", "time")
    model = mg.fit([given, 2 * turned], None)
    assert len(model.modes()) == 1
    xr.testing.assert_allclose(model.forecast(DATES, turned.isel(time=0)), given, atol=1e-5)
    both = model.forecast(DATES, [given[:3], -turned[..., :2]])
    xr.testing.assert_allclose(both.isel(batch=1), -given, atol=1e-5)
    with pytest.raises(mg.InputError, match="'lon' runs from 5"):
        model.forecast(DATES, given[:3].assign_coords(lon=LON + 5))


def test_complex_xarray():
    given = array().copy(data=field(HOURS) + 1j * field(HOURS + 3))
    labels, plain, _ = Labels.read(given, None)
    xr.testing.assert_equal(labels.dress(plain, DATES, None, (0, 1)), given)


def test_a_table_keeps_its_columns_apart():
    table = pd.DataFrame(field(HOURS)[:, 0, :3], DATES, ["a", "b", "c"])
    dated = table.reset_index(names="when")
    for model in mg.fit(table, None), mg.fit(dated, "when"), mg.fit(dated, dated.when):
        assert model.labels.sensors == ["a", "b", "c"]
        assert np.allclose(model.forecast(DATES, table[["c", "a", "b"]][:2]), table, atol=1e-5)
        assert np.allclose(model.forecast(DATES, dated[:2]), table, atol=1e-5)
    assert mg.fit(table.assign(hour=HOURS), HOURS).labels.sensors == ["a", "b", "c"]


def test_a_lazy_array_is_not_loaded(tmp_path):
    pytest.importorskip("h5netcdf")
    array().transpose("lon", "time", "lat").to_netcdf(tmp_path / "heat.nc", engine="h5netcdf")
    with xr.open_dataarray(tmp_path / "heat.nc", engine="h5netcdf") as lazy:
        _, values, _ = Labels.read(lazy, None)
        assert values.shape == (120, 8, 5)
        assert not values.variable._in_memory
        assert not lazy.variable._in_memory


@pytest.mark.parametrize(
    ("values", "t", "cause"),
    [
        (array().to_dataset(), None, "Dataset of"),
        (array().to_dataset(), DATES, "Dataset of"),
        (array(), "date", "among .'time'"),
        (array().drop_vars("time"), None, "one per frame"),
        (field(HOURS), None, "one per frame"),
        (field(HOURS), np.where(HOURS == 7, np.datetime64("NaT"), DATES), r"t\[7\]"),
        (field(HOURS), [*pd.DatetimeIndex(DATES[1:]), "later"], "one kind"),
        ([field(HOURS)] * 2, [DATES, HOURS], "not dates"),
    ],
)
def test_bad_labels(values, t, cause):
    with pytest.raises(mg.InputError, match=cause):
        mg.fit(values, t)


def test_a_forecast_needs_the_fitted_kind_of_time():
    with pytest.raises(mg.InputError, match="fitted to dates"):
        mg.fit(field(HOURS), DATES).forecast(HOURS)
    for t in DATES, DATES - DATES[0]:
        with pytest.raises(mg.InputError, match="without a date"):
            mg.fit(field(HOURS), HOURS).forecast(t)


def test_a_dated_start_must_open_the_forecast():
    with pytest.raises(mg.InputError, match="start is dated"):
        mg.fit(array(), None).forecast(DATES[50:], array()[45:50])


def test_xarray_at_other_points():
    given, points = array(), np.array([[0, 12.0], [7, 33], [-20, 50]])
    model = mg.fit(given, coords=np.stack(np.meshgrid(LAT, LON, indexing="ij"), 2).reshape(-1, 2))
    forecast = model.forecast(DATES, [given[:2]], points)
    assert forecast.sizes == {"batch": 1, "time": 120, "point": 3}
    assert np.allclose(
        forecast[0], field(HOURS, forecast.point_0.data, forecast.point_1.data), atol=0.01
    )
    shapes = mg.fit(given, coords=given.lon).shapes([5, 15])
    assert (shapes.dims, shapes.lon.data.tolist()) == (("mode", "lat", "lon"), [5, 15])


def test_a_forecast_at_another_resolution_drops_the_coordinates_that_no_longer_fit():
    labels = Labels.read(array(), None)[0]
    finer = labels.dress(torch.zeros(120, 5, 16), DATES, None, (0, 1))
    assert {*finer.coords} == {"time", "lat", "run"}


def test_a_saved_model_streams_xarray(tmp_path):
    given = array()
    mg.fit(given).save(tmp_path / "heat.safetensors")
    *_, last = mg.load(tmp_path / "heat.safetensors").stream(given.time, given[:2])
    xr.testing.assert_allclose(last, given[-1], atol=1e-5)
