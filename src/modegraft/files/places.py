"""Choose the points' coordinates and weights among a file's named arrays."""

import math
from collections.abc import Mapping
from itertools import combinations_with_replacement
from typing import Any

import numpy as np

from modegraft.data.quadrature import quadrature_weights
from modegraft.data.template import is_xarray
from modegraft.errors import InputError
from modegraft.files.recording import Choices, Recording, leaf, listed

LONGITUDES, LATITUDES = ("lon", "longitude"), ("lat", "latitude")
CONVENTIONS = ("coords",), ("xyz",), ("xy",), ("x", "y", "z"), (*LONGITUDES, *LATITUDES)
PLACE_NAMES = tuple(name for names in CONVENTIONS for name in names)


def add_places(
    recording: Recording, arrays: Mapping[str, Any], frames: Any, choices: Choices
) -> None:
    """Add ``coords`` and ``weights`` for a trajectory ``(time, *frame)``, if the file has them."""
    arrays = {name: one for name, one in arrays.items() if not isinstance(one, list)}
    names = [] if choices.coords == ("none",) else choices.coords or _conventional(arrays, frames)
    if not (names or choices.weights):
        return
    columns, axes = _columns({name: arrays.get(name) for name in names}, frames)
    if names:
        for i, name in enumerate(names):
            if leaf(name) in LONGITUDES:
                columns[i] = _in_one_piece(columns[i])
        coords = np.column_stack(columns)
        recording.add("coords", coords, f"{listed(names)}, {len(coords)} points")
    own = [name for name in arrays if leaf(name) == "weights" and _runs(arrays[name], frames)]
    latitudes = [i for i, name in enumerate(names) if leaf(name) in LATITUDES]
    if source := choices.weights or next(iter(own), None):
        weights = _columns({source: arrays.get(source)}, frames, axes)[0][0]
        recording.add("weights", weights, repr(source))
    elif latitudes:
        shrink = np.cos(np.radians(columns[latitudes[0]])).clip(min=0)
        recording.add("weights", quadrature_weights(coords).numpy() * shrink, "areas on a sphere")


def _conventional(arrays: Mapping[str, Any], frames: Any) -> list[str]:
    """The arrays that have the usual names of coordinates, and that fit a frame."""
    for convention in CONVENTIONS:
        found = [name for own in convention for name in arrays if leaf(name) == own]
        found = [name for name in found if _runs(_split(arrays[name])[0], frames)]
        if len({leaf(name) for name in found}) < len(found):
            raise InputError(f"{listed(found)} may be coordinates. Choose with --coords.")
        if found:
            lines = [arrays[name] for name in found if len(_runs(arrays[name], frames)) > 1]
            if len(lines) > 1 and not all(np.array_equal(lines[0], one) for one in lines):
                raise InputError(
                    f"{listed(found)} have the same length. Name each with --coords, in the order "
                    "of the frame's axes."
                )
            return found
    return []


def _columns(
    arrays: Mapping[str, Any], frames: Any, over: tuple[int, ...] = ()
) -> tuple[list[np.ndarray], tuple[int, ...]]:
    """Each array's value at every point, and the frame's axes that run over those points."""
    frame, spread, used = frames.shape[1:], [], set(over)
    for name, array in arrays.items():
        for one in _split(array) if len(arrays) == 1 and not over else [array]:
            if not (runs := _runs(one, frames)):
                raise InputError(
                    f"{name!r} has shape {getattr(array, 'shape', 'of cells')}, which matches no "
                    f"axes of a frame of shape {frame}. Pass one value for each point."
                )
            # The lines of a square grid take its axes in turn.
            run = next((run for run in runs if not used & {*run}), runs[0])
            used |= {*run}
            if is_xarray(one):
                one = one.transpose(*(frames.dims[axis + 1] for axis in run))
            shape = [size if axis in run else 1 for axis, size in enumerate(frame)]
            spread.append(np.asarray(one, dtype=float).reshape(shape))
    axes = tuple(range(min(used), max(used) + 1)) if used else ()
    if any(axis not in used and frame[axis] > 1 for axis in axes):
        raise InputError(
            f"{listed(list(arrays))} lie along the axes {sorted(used)} of a frame of shape "
            f"{frame}. Name the axes between them too with --coords, or pass --coords none."
        )
    shape = [size if axis in axes else 1 for axis, size in enumerate(frame)]
    return [np.broadcast_to(values, shape).ravel() for values in spread], axes


def _split(array: Any) -> list[Any]:
    """The columns of a table of points, ``(points, dim)`` or its transpose, or else the array."""
    shape: tuple[int, ...] = getattr(array, "shape", ())
    if len(shape) != 2 or not 1 < min(shape) <= 3:
        return [array]
    table = array if is_xarray(array) else np.asarray(array)
    return list(table if shape[0] < shape[1] else table.T)


def _runs(array: Any, frames: Any) -> list[tuple[int, ...]]:
    """Each set of a frame's axes that the array could lie along."""
    if array is None or array.dtype.kind not in "iuf" or math.prod(array.shape) < 2:
        return []
    if is_xarray(frames):
        inside = {*array.dims} <= {*frames.dims[1:]}
        return [tuple(sorted(frames.dims.index(dim) - 1 for dim in array.dims))] if inside else []
    frame, shape = frames.shape[1:], [size for size in array.shape if size > 1]
    runs = {
        tuple(range(first, last + 1)): list(frame[first : last + 1])
        for first, last in combinations_with_replacement(range(len(frame)), 2)
        if 1 not in (frame[first], frame[last])
    }
    exact = [run for run, sizes in runs.items() if sizes == shape]
    return exact or [run for run, sizes in runs.items() if [math.prod(sizes)] == shape]


def _in_one_piece(longitudes: np.ndarray) -> np.ndarray:
    """Degrees that do not jump by 360 inside a region across the date line or Greenwich."""
    ways = longitudes, longitudes % 360, (longitudes + 180) % 360 - 180
    return min(ways, key=lambda way: np.ptp(way) // 90)
