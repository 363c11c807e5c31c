"""Finding values, times and coordinates in NumPy, MATLAB, HDF5 and NetCDF files."""

import numpy as np
import pytest
from scipy.io import savemat

import modegraft as mg
from modegraft.files.formats import opened
from modegraft.files.recording import Choices

T, X, Y = 0.01 * np.arange(80), np.linspace(0, 1, 6) ** 2, np.linspace(0, 2, 4)
FIELD = (np.exp(-T) * np.cos(20 * np.pi * T))[:, None, None] * np.outer(1 + X, 2 - Y / 2)
POINTS = np.stack(np.meshgrid(X, Y, indexing="ij"), axis=-1).reshape(-1, 2)


def write_hdf5(path, arrays, **options):
    with pytest.importorskip("h5py").File(path, "w", **options) as file:
        for name, array in arrays.items():
            file[f"run/{name}"] = array


WRITERS = {
    "a.npz": lambda path, arrays: np.savez(path, **arrays),
    "a.mat": savemat,
    "struct.MAT": lambda path, arrays: savemat(path, {"run": arrays}, appendmat=False),
    "a.h5": write_hdf5,
}


def fitted(path, **choices):
    with opened(path, Choices(**choices)) as recording:
        model = mg.fit(**recording.arguments)
    assert model.modes().frequency.tolist() == pytest.approx([10])
    assert model.modes().decay_rate.tolist() == pytest.approx([1], rel=1e-3)
    return model


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize(
    "arrays",
    [
        {"u": FIELD, "t": T, "x": X, "y": Y},
        {"u": FIELD.transpose(1, 2, 0), "Time": T[:, None], "xy": POINTS.T},
        {"u": FIELD, "t": T, "X": POINTS[:, 0].reshape(6, 4), "Y": POINTS[:, 1].reshape(6, 4)},
        {"u": FIELD.reshape(80, 24).T, "t": T, "x": POINTS[:, 0], "y": POINTS[:, 1], "by": "me"},
    ],
    ids=["lines", "points", "mesh", "columns"],
)
def test_times_and_coordinates_are_found_by_name(tmp_path, name, arrays):
    if name == "a.h5":
        arrays = {key: array for key, array in arrays.items() if key != "by"}
    WRITERS[name](tmp_path / name, arrays)
    np.testing.assert_array_equal(fitted(tmp_path / name).basis.grid.coords, POINTS)


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("step", [{"dt": 0.01}, {"Fs": 100}])
def test_a_step_or_a_sampling_rate(tmp_path, name, step):
    WRITERS[name](tmp_path / name, {"x": FIELD[:, 0, 0]} | step)
    fitted(tmp_path / name)


def test_large_formats_stay_on_disk(tmp_path):
    np.save(tmp_path / "a.npy", FIELD.T)
    with opened(tmp_path / "a.npy", Choices(dt=0.01, time_axis=-1)) as recording:
        assert isinstance(recording.arguments["values"], np.memmap)
    write_hdf5(tmp_path / "a.h5", {"u": FIELD, "t": T})
    with opened(tmp_path / "a.h5", Choices()) as recording:
        assert type(recording.arguments["values"]).__name__ == "Dataset"


def test_trajectories_in_cells_or_along_an_axis(tmp_path):
    cells, times = np.empty(2, object), np.empty(2, object)
    cells[:], times[:] = [FIELD[:, 0].T, -FIELD[:50, 0].T], [T, T[:50] + 3]
    savemat(tmp_path / "a.mat", {"y": cells, "t": times})
    assert fitted(tmp_path / "a.mat").basis.frame == (4,)
    np.savez(tmp_path / "a.npz", u=FIELD.T, t=T)
    assert fitted(tmp_path / "a.npz", batch_axis=0).basis.frame == (6,)


def test_matlab_7_3(tmp_path):
    write_hdf5(tmp_path / "a.mat", {"u": FIELD.T, "t": T[None]}, userblock_size=512)
    with (tmp_path / "a.mat").open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")
    fitted(tmp_path / "a.mat")


def test_channels_weights_and_inputs(tmp_path):
    arrays = {"u": FIELD, "v": -FIELD, "t": T, "f": np.stack([T, T**2]), "area": POINTS[:, 0]}
    np.savez(tmp_path / "a.npz", **arrays | {"area": arrays["area"].reshape(6, 4)}, note={"a": 1})
    choices = Choices(values=("u", "v"), inputs=("f",), weights="area")
    with opened(tmp_path / "a.npz", choices) as recording:
        found = recording.arguments
    np.testing.assert_array_equal(found["values"], np.stack([FIELD, -FIELD], axis=3))
    np.testing.assert_array_equal(found["inputs"], arrays["f"].T)
    np.testing.assert_array_equal(found["weights"], arrays["area"])


@pytest.mark.parametrize(
    ("name", "engine", "calendar"),
    [
        ("a.nc", "scipy", "standard"),
        ("a.nc", "h5netcdf", "noleap"),
        ("a.h5", "h5netcdf", "standard"),
    ],
)
def test_netcdf_with_dates_fill_values_and_the_date_line(tmp_path, name, engine, calendar):
    xr = pytest.importorskip("xarray")
    values = FIELD.copy()
    values[:, 0, 0] = np.nan
    stamps = {"units": "seconds since 2001-01-01", "calendar": calendar, "bounds": "edges"}
    coords = {
        "step": ("step", T, stamps),
        "lat": 15.0 * np.arange(6),
        "lon": [170, 180, -170, -160],
    }
    variables = {"u": (("lat", "lon", "step"), values.transpose(1, 2, 0))}
    variables["edges"] = ("step", "side"), T[:, None] + [0, 0.01]
    encoding = {"u": {"_FillValue": -999.0}}
    xr.Dataset(variables, coords).to_netcdf(tmp_path / name, engine=engine, encoding=encoding)
    model = fitted(tmp_path / name)
    assert model.shapes().dims == ("mode", "lat", "lon")
    weights = model.basis.grid.weights.reshape(6, 4)
    assert weights[4].tolist() == pytest.approx([37.5, 75, 75, 37.5])  # 15° by 10° at 60° north.


@pytest.mark.parametrize(
    ("arrays", "choices", "cause"),
    [
        ({"u": FIELD}, {}, "--dt"),
        ({"u": FIELD, "dt": -1}, {}, "--dt"),
        ({"u": FIELD, "dt": 1}, {}, "--time-axis"),
        ({"u": FIELD[:6], "t": T[:6]}, {}, "--time-axis"),
        ({"u": FIELD, "t": T}, {"time_axis": 3}, "--time-axis is 3"),
        ({"u": FIELD, "t": T}, {"batch_axis": 0}, "--time-axis"),
        ({"u": FIELD, "v": FIELD, "t": T}, {}, r"--values, among: 'u' \(80, 6, 4\), 'v'"),
        ({"u": FIELD, "t": T[1:]}, {}, "No array with these times"),
        ({"u": FIELD, "t": T, "time": T}, {}, "Name one with --time"),
        ({"u": FIELD, "t": 0.5}, {}, "vector of times"),
        ({"u": FIELD, "t": T}, {"values": ("w",)}, "the file has 'u', 't'"),
        ({"u": FIELD, "t": T}, {"values": ("u", "t")}, "axes differ"),
        ({"u": FIELD, "t": T}, {"time": "t", "dt": 1}, "Pass one of them"),
        ({"u": FIELD, "t": T}, {"dt": np.nan}, "above 0"),
        ({"u": FIELD, "t": T}, {"decimal": ","}, "does not apply"),
        ({"u": FIELD, "t": T, "s": X[1:]}, {"coords": ("s",)}, "matches no axes"),
        ({"u": FIELD, "t": T, "f": X}, {"inputs": ("f",)}, "80 entries"),
        ({"u": FIELD[:, :4], "t": T, "x": X[:4], "y": Y}, {}, "order of the frame's axes"),
        ({"u": np.array([{}], object)}, {}, "no array of numbers"),
    ],
)
def test_what_is_open_is_asked_for(tmp_path, arrays, choices, cause):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(mg.InputError, match=cause):
        fitted(tmp_path / "a.npz", **choices)


@pytest.mark.parametrize("name", [*WRITERS, "a.npy", "a.nc"])
@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_damaged_file(tmp_path, name, kept):
    path = tmp_path / name
    if name in WRITERS:
        WRITERS[name](path, {"u": FIELD, "t": T})
    elif name == "a.npy":
        np.save(path, FIELD)
    else:
        pytest.importorskip("xarray").DataArray(FIELD).to_netcdf(path, engine="h5netcdf")
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(mg.InputError, match="cannot be read as"):
        fitted(path)
