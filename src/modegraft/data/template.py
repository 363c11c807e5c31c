"""The names and coordinates of an xarray ``DataArray``, kept as JSON and put back on results.

A template has the keys ``name``, ``attrs``, ``dims`` (time first), ``shape`` (of a frame) and
``coords``. Each coordinate has ``dims``, ``attrs`` and ``npy``: its values as a .npy file in
base64, which keeps dates and NaN exactly. Coordinates that vary in time are not kept.
"""

import base64
import io
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from modegraft.data.arrays import as_coords
from modegraft.errors import InputError, check_installed

type Template = dict[str, Any]


def is_instance(given: Any, module: str, name: str) -> bool:
    """``isinstance``, without importing a module that the user has not."""
    return isinstance(given, getattr(sys.modules.get(module), name, ()))


def is_xarray(given: Any) -> bool:
    """Whether ``given`` is a ``DataArray``. A ``Dataset`` is refused."""
    if is_instance(given, "xarray", "Dataset"):
        raise InputError(
            f"A Dataset of {[*given.data_vars]} was given. Pass one of its variables, or all as "
            "channels: dataset.to_dataarray()."
        )
    return is_instance(given, "xarray", "DataArray")


def time_dimension(array: Any) -> str | None:
    """The dimension that is named as time, or else the only one that is indexed by dates."""
    named = [dim for dim in array.dims if str(dim).lower() in ("t", "time")]
    dated = [
        dim
        for dim in array.dims
        if array[dim].dtype.kind in "mM"
        or "calendar" in array[dim].encoding
        or array[dim].attrs.get("axis") == "T"
    ]
    return next((found[0] for found in (named, dated) if len(found) == 1), None)


def template_of(array: Any, time: str) -> Template:
    """The template of an array whose dimension ``time`` is time. Its values are not loaded."""
    frame = [dim for dim in array.dims if dim != time]
    coords = {
        str(name): {"dims": [*map(str, one.dims)], "attrs": _text(one.attrs), "npy": _packed(one)}
        for name, one in array.coords.items()
        if time not in one.dims
    }
    return {
        "name": None if array.name is None else str(array.name),
        "attrs": _text(array.attrs),
        "dims": [str(dim) for dim in (time, *frame)],
        "shape": [array.sizes[dim] for dim in frame],
        "coords": coords,
    }


def coordinate(template: Template, name: str) -> np.ndarray | None:
    """The values of a coordinate, if there is one of that name."""
    if name not in template["coords"]:
        return None
    file = io.BytesIO(base64.b64decode(template["coords"][name]["npy"]))
    return np.load(file, allow_pickle=False)


def aligned(array: Any, template: Template) -> Any:
    """``array`` with its axes and its points in the template's order."""
    time, *frame = template["dims"]
    if time not in array.dims and set(array.dims) == set(frame):
        array = array.expand_dims(time)
    order = [dim for dim in template["dims"] if dim in array.dims]
    array = array.transpose(*order if len(order) == array.ndim else [*{time} & {*order}, ...])
    if list(array.dims[1:]) != frame or list(array.shape[1:]) != template["shape"]:
        return array
    for dim in frame:
        fitted = coordinate(template, dim)
        if fitted is None or dim not in array.coords or _same(fitted, given := _plain(array[dim])):
            continue
        places = given.argsort()[fitted.argsort().argsort()]
        if not _same(fitted, given[places]):
            raise InputError(
                f"The coordinate {dim!r} runs from {given[0]} to {given[-1]}, and differs from the "
                f"fitted one, from {fitted[0]} to {fitted[-1]}. Pass the same points, in any order."
            )
        array = array.isel({dim: places})
    return array


def dressed(
    values: Tensor, template: Template, leading: Mapping[str, Any], coords: Any, axes: Sequence[int]
) -> Any:
    """``values`` as a ``DataArray``.

    Args:
        values: ``(*leading, *frame)``.
        template: Names the frame's axes.
        leading: The names of the axes before them, each with its coordinate or ``None``.
        coords: Other points, which then lie along one axis in place of the frame's ``axes``.
        axes: The frame's axes that run over points.
    """
    check_installed("A model that was fitted to an xarray", "io", "xarray")
    import xarray as xr

    frame, placed = template["dims"][1:], {}
    if coords is not None:
        first, points = axes[0] if axes else 0, as_coords(coords).numpy()
        moved, count = frame[first : first + len(axes)], points.shape[1]
        dim = moved[0] if len(moved) == count == 1 else "point"
        frame = [*frame[:first], dim, *frame[first + len(axes) :]]
        # Nothing says which of the array's coordinates the user's columns stand for.
        names = [dim] if count == 1 else [f"point_{column}" for column in range(count)]
        placed = {name: (dim, column) for name, column in zip(names, points.T, strict=True)}
    # A start on a finer grid gives a forecast on that grid, which has none of the fitted points.
    sizes = dict(zip(frame, values.shape[len(leading) :], strict=True))
    fitted = zip(template["dims"][1:], template["shape"], strict=False)
    unmoved = {dim for dim, size in fitted if sizes.get(dim) == size}
    unmoved -= {dim for dim, _ in placed.values()}
    kept = {
        name: (one["dims"], coordinate(template, name), one["attrs"])
        for name, one in template["coords"].items()
        if set(one["dims"]) <= unmoved
    }
    # An axis of the user's keeps its name, and ours gives way.
    ours = {name + "_" * (name in [*frame, *kept]): index for name, index in leading.items()}
    return xr.DataArray(
        values.cpu().numpy(),
        kept | placed | {name: (name, index) for name, index in ours.items() if index is not None},
        [*ours, *frame],
        template["name"],
        template["attrs"],
    )


def _text(attrs: Mapping[Any, Any]) -> dict[str, str]:
    """Attributes that are text. Numbers, such as a valid range, describe the file."""
    return {str(name): str(value) for name, value in attrs.items() if isinstance(value, str)}


def _plain(one: Any) -> np.ndarray:
    values = np.asarray(one)
    return np.vectorize(str, [str])(values) if values.dtype.kind in "OT" else values


def _packed(one: Any) -> str:
    file = io.BytesIO()
    np.save(file, _plain(one), allow_pickle=False)
    return base64.b64encode(file.getvalue()).decode()


def _same(fitted: np.ndarray, given: np.ndarray) -> bool:
    if fitted.dtype.kind in "iuf" and given.dtype.kind in "iuf":
        return np.allclose(fitted, given, rtol=0, atol=1e-3 * np.ptp(fitted) / len(fitted))
    return np.array_equal(fitted, given)
