"""Choose the values, their times and their inputs among a file's named arrays."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from modegraft.data.template import is_xarray, time_dimension
from modegraft.errors import InputError
from modegraft.files.places import PLACE_NAMES, add_places
from modegraft.files.recording import Choices, Recording, check_known, leaf, listed

type Arrays = dict[str, Any]


def from_variables(arrays: Arrays, choices: Choices) -> Recording:
    """Whatever the names and the lengths leave open is asked for by its option."""
    arrays = {
        name: array
        for name, array in arrays.items()
        if len(_pieces(array)) and all(one.dtype.kind in _kinds(one) for one in _pieces(array))
    }
    if not arrays:
        raise InputError("The file holds no array of numbers.")
    for option in "values", "inputs", "coords", "time", "weights":
        names = getattr(choices, option) or ()
        if (option, names) != ("coords", ("none",)):
            check_known(f"--{option}", [names] if isinstance(names, str) else names, list(arrays))
    time = choices.time or (None if choices.dt else _time_name(arrays, choices.values))
    clocks = [] if time is None else [_as_clock(time, one) for one in _pieces(arrays[time])]
    names = list(choices.values) or [_values_name(arrays, time, clocks, choices)]
    series = _as_channels(names, arrays)
    step, source = (0.0, repr(time)) if time else _step(arrays, choices.dt)

    axes = _leading_axes(names[0], series[0], clocks, choices)
    series = [one for piece in series for one in _trajectories(piece, axes)]
    clocks = clocks or [_counted(one, step) for one in series]
    recording, several = Recording(), len(series) > 1
    count = f"{len(series)} trajectories, the first of " if several else ""
    frames = f"{count}{series[0].shape[0]} frames of shape {tuple(series[0].shape[1:])}"
    recording.add("values", series if several else series[0], f"{listed(names)}, {frames}")
    recording.add("t", clocks if len(clocks) > 1 else clocks[0], source)
    if choices.inputs:
        recording.add("inputs", _inputs(arrays, choices.inputs, series), listed(choices.inputs))
    spare = {name: arrays[name] for name in arrays if name not in (time, *names, *choices.inputs)}
    add_places(recording, spare, series[0], choices)
    return recording


def _time_name(arrays: Arrays, chosen: Sequence[str]) -> str | None:
    labelled = [arrays[name] for name in chosen or arrays if is_xarray(arrays[name])]
    found = sorted({dim for one in labelled if (dim := time_dimension(one)) in arrays})
    found = found or [name for name in arrays if leaf(name) in ("t", "time", "times")]
    if len(found) > 1:
        raise InputError(f"{listed(found)} may each be the time. Name one with --time.")
    return found[0] if found else None


def _as_clock(name: str, array: Any) -> Any:
    if max(array.shape, default=1) != math.prod(array.shape) or math.prod(array.shape) < 2:
        raise InputError(
            f"The time {name!r} has shape {array.shape}. Name a vector of times with --time, or "
            "pass the time between frames as --dt."
        )
    return array.squeeze() if is_xarray(array) else np.ravel(array)


def _values_name(arrays: Arrays, time: str | None, clocks: list[Any], choices: Choices) -> str:
    taken = time, choices.weights, *choices.coords, *choices.inputs
    firsts = {name: _pieces(array)[0] for name, array in arrays.items() if name not in taken}
    found = [
        name
        for name, one in firsts.items()
        if math.prod(one.shape) > 1
        and one.dtype.kind in "biufc"
        and name not in getattr(one, "coords", ())
        and (not clocks or _time_axes(one, clocks[0]))
    ]
    if not clocks:
        others = (*PLACE_NAMES, "weights", "t", "time", "times")
        found = [name for name in found if leaf(name) not in others] or found
    if len(found) != 1:
        shapes = [
            f"{name!r} {firsts[name].shape}" + " in cells" * isinstance(arrays[name], list)
            for name in found or firsts
        ]
        problem = (
            "Several arrays" if found else "No array" + (" with these times" if clocks else "")
        )
        raise InputError(
            f"{problem} could be the measurements. Name them with --values, among: "
            + ", ".join(shapes[:40])
        )
    return found[0]


def _step(arrays: Arrays, given: float | None) -> tuple[float, str]:
    """The time between frames, and where it came from."""
    if given:
        return given, f"steps of {given:g}"
    found = [
        (name, float(np.ravel(one)[0]))
        for name, array in arrays.items()
        if leaf(name) in ("dt", "fs") and math.prod((one := _pieces(array)[0]).shape) == 1
    ]
    if len(found) != 1 or not 0 < found[0][1] < math.inf:
        raise InputError(
            "The file does not settle its times by a name such as t, time, dt or fs. Pass the "
            f"time between frames as --dt, or name the times with --time: {listed(list(arrays))}."
        )
    name, value = found[0]
    step = value if leaf(name) == "dt" else 1 / value
    return step, f"steps of {step:g}, from {name!r}"


def _as_channels(names: list[str], arrays: Arrays) -> list[Any]:
    """Each trajectory, with several variables along a new last axis."""
    variables = [_pieces(arrays[name]) for name in names]
    if len(names) == 1:
        return variables[0]
    layouts = [[(one.shape, is_xarray(one) and one.dims) for one in each] for each in variables]
    if any(layout != layouts[0] for layout in layouts):
        raise InputError(
            f"--values names {listed(names)}, whose axes differ. Pass ones that agree."
        )
    if not is_xarray(variables[0][0]):
        return [np.stack(pieces, axis=-1) for pieces in zip(*variables, strict=True)]
    import xarray as xr

    joined = xr.Dataset({name: arrays[name] for name in names}).to_dataarray()
    return [joined.transpose(..., "variable")]


def _leading_axes(name: str, array: Any, clocks: list[Any], choices: Choices) -> list[int]:
    """The axis of trajectories, if there is one, and that of time."""
    rank = len(array.shape) - (len(choices.values) > 1)
    for option, axis in ("--time-axis", choices.time_axis), ("--batch-axis", choices.batch_axis):
        if axis is not None and not -rank <= axis < rank:
            raise InputError(f"{option} is {axis}, but {name!r} has shape {array.shape[:rank]}.")
    batch = [] if choices.batch_axis is None else [choices.batch_axis % rank]
    if choices.time_axis is not None:
        found = [choices.time_axis % rank]
    elif clocks:
        found = _time_axes(array, clocks[0])
    elif is_xarray(array) and (dim := time_dimension(array)):
        found = [array.dims.index(dim)]
    else:
        found = [axis for axis in range(rank) if array.shape[axis] > 1]
    found = [axis for axis in found if axis not in batch and axis < rank]
    if len(found) != 1:
        times = f", and there are {len(clocks[0])} times" if clocks else ""
        raise InputError(
            f"{name!r} has shape {array.shape[:rank]}{times}. Say which axis is time with "
            "--time-axis, counting from 0. If another runs over trajectories, add --batch-axis."
        )
    return batch + found


def _time_axes(array: Any, clock: Any) -> list[int]:
    if is_xarray(array):
        return [axis for axis, dim in enumerate(array.dims) if dim in clock.dims]
    return [axis for axis, size in enumerate(array.shape) if size == len(clock)]


def _trajectories(array: Any, axes: list[int]) -> list[Any]:
    """With time first, and still on disk where the library can leave them there."""
    if max(axes) >= len(array.shape):
        raise InputError(f"One of the trajectories has shape {array.shape}, unlike the first.")
    if is_xarray(array):
        array = array.transpose(*(array.dims[axis] for axis in axes), ...)
    elif axes != list(range(len(axes))):
        array = np.moveaxis(np.asanyarray(array), axes, range(len(axes)))
    return list(array) if len(axes) > 1 else [array]


def _counted(frames: Any, step: float) -> Any:
    t = step * np.arange(len(frames))
    return type(frames)(t, dims=frames.dims[0]) if is_xarray(frames) else t


def _inputs(arrays: Arrays, names: Sequence[str], series: list[Any]) -> Any:
    """``(time, channels)``, or one such for each trajectory of a cell array."""
    variables = [_pieces(arrays[name]) for name in names]
    if {len(pieces) for pieces in variables} not in ({1}, {len(series)}):
        raise InputError(f"--inputs names {listed(names)}. Each needs one cell per trajectory.")
    result = []
    for frames, pieces in zip(series, zip(*variables, strict=True), strict=False):
        columns = [np.atleast_2d(one) for one in pieces]
        columns = [one if len(one) == len(frames) else one.T for one in columns]
        if any(one.ndim > 2 or len(one) != len(frames) for one in columns):
            raise InputError(
                f"--inputs names arrays of shapes {[one.shape for one in pieces]}. Each needs "
                f"{len(frames)} entries, one for each frame, in every channel."
            )
        result.append(np.hstack(columns))
    return result if len(result) > 1 else result[0]


def _pieces(array: Any) -> list[Any]:
    return array if isinstance(array, list) else [array]


def _kinds(array: Any) -> str:
    """Numbers and dates. Those of other calendars are objects."""
    return "biufcmMO" if "calendar" in getattr(array, "encoding", ()) else "biufcmM"
