"""Open each kind of file with its usual library. None of them is let unpickle anything."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from modegraft.errors import InputError, check_installed
from modegraft.files.columns import from_columns
from modegraft.files.recording import Choices, Recording
from modegraft.files.sheet import Sheet
from modegraft.files.variables import Arrays, from_variables

KINDS = {
    "NumPy": (".npy", ".npz"),
    "MATLAB": (".mat",),
    "NetCDF": (".nc", ".nc4", ".cdf"),
    "HDF5": (".h5", ".hdf5"),
    "text": (".csv", ".tsv", ".txt", ".dat"),
}


@contextmanager
def opened(path: Path, choices: Choices) -> Iterator[Recording]:
    """The file's recording. Large arrays stay on disk, so use it before leaving the block."""
    kind = next((kind for kind, ends in KINDS.items() if path.suffix.lower() in ends), None)
    if kind is None:
        known = " ".join(end for ends in KINDS.values() for end in ends)
        raise InputError(f"{path.name!r} is of no known kind. Its name must end in one of {known}")
    if kind == "text":
        choices.refuse("a table", "time_axis", "batch_axis", "coords", "weights")
        yield from_columns(Sheet(path, choices.encoding, choices.decimal), choices)
        return
    choices.refuse(f"a {kind} file", "encoding", "decimal", "date_format")
    with ExitStack() as files:
        try:
            arrays = _arrays(path, kind, choices, files)
        except InputError:
            raise
        except Exception as error:  # For a damaged file, each library has errors of its own.
            raise InputError(f"{path.name!r} cannot be read as a {kind} file: {error}") from error
        yield from_variables(arrays, choices)


def _arrays(path: Path, kind: str, choices: Choices, files: ExitStack) -> Arrays:
    if kind == "NumPy":
        return _numpy(path)
    if kind == "MATLAB":
        from scipy.io import matlab

        # From version 7.3 on, a MATLAB file is an HDF5 file.
        if matlab.matfile_version(path)[0] < 2:
            return dict(_flattened(matlab.loadmat(path, simplify_cells=True)))
    if kind != "NetCDF":
        check_installed(f"This {kind} file", "io", "h5py")
        import h5py  # type: ignore[import-untyped]

        file = files.enter_context(h5py.File(path, "r"))
        # Read as plain HDF5, a NetCDF file's fill values would pass for data.
        if "_NCProperties" not in file.attrs:
            return _hdf5(file)
    check_installed("A NetCDF file", "io", "xarray", "h5netcdf")
    import xarray as xr

    dataset = xr.open_dataset(
        path, decode_coords="all", decode_times=choices.dt is None, cache=False
    )
    files.enter_context(dataset)
    return {str(name): dataset[name] for name in dataset.variables}


def _numpy(path: Path) -> Arrays:
    loaded = np.load(path, mmap_mode="r", allow_pickle=False)
    if isinstance(loaded, np.ndarray):
        return {path.stem: loaded}
    arrays = {}
    with loaded:
        for name in loaded:
            with suppress(ValueError):  # A pickled object beside the arrays.
                arrays[name] = loaded[name]
    return arrays


def _flattened(struct: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """A struct's fields by dotted name. A cell array becomes a list of trajectories."""
    for name, value in struct.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{name}.")
        elif not name.startswith("__") and not isinstance(value, list):
            array = np.asarray(value)
            cells = array.dtype.kind == "O" and array.ndim == 1
            yield prefix + name, [np.asarray(cell) for cell in array] if cells else array


def _hdf5(file: Any) -> Arrays:
    """Datasets by their path, and attributes such as a time step."""
    arrays = {}

    def collect(name: str, node: Any) -> None:
        if getattr(node, "shape", None) is not None:
            arrays[name] = node
        for key in node.attrs.keys() & {"dt", "fs"}:
            arrays[f"{name}/{key}".lstrip("/")] = np.asarray(node.attrs[key])

    collect("", file)
    file.visititems(collect)
    return arrays
