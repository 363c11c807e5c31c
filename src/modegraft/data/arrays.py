"""Turn what users pass into checked tensors."""

import math
import warnings
from collections.abc import Sequence
from contextlib import suppress
from tempfile import TemporaryFile
from typing import Any

import numpy as np
import torch
from torch import Tensor

from modegraft.errors import InputError, check_size

IN_MEMORY = 2**25
BLOCK = 2**22


def is_list(given: Any) -> bool:
    """Whether ``given`` is a list of arrays, as opposed to one array or a list of numbers."""
    return isinstance(given, list | tuple) and len(given) > 0 and np.ndim(given[0]) > 0


def as_trajectories(name: str, given: Any) -> list[Tensor]:
    """One trajectory or a list of them, as tensors ``(time, *frame)`` of one frame shape."""
    named = (
        {f"{name}[{i}]": one for i, one in enumerate(given)} if is_list(given) else {name: given}
    )
    series = [as_tensor(label, one) for label, one in named.items()]
    for label, frames in zip(named, series, strict=True):
        if frames.ndim == 0 or frames.numel() == 0:
            raise InputError(
                f"{label} has shape {tuple(frames.shape)}, which holds no frames. "
                "Pass (time, *frame)."
            )
        if frames.shape[1:] != series[0].shape[1:]:
            raise InputError(
                f"{label} has frames of shape {tuple(frames.shape[1:])}, but {name}[0] has "
                f"{tuple(series[0].shape[1:])}. Trajectories may differ in length only."
            )
    return series


def as_times(given: Any) -> Tensor:
    """Strictly rising times, ``(time,)``, in float64."""
    t = as_tensor("t", given, integers=torch.float64)
    t = t[:, 0] if t.ndim == 2 and t.shape[1] == 1 else t
    if t.ndim != 1 or not len(t):
        raise InputError(f"t has shape {tuple(t.shape)}. Pass one time per frame, as (time,).")
    rising = t.diff(prepend=t.new_tensor([-torch.inf])) > 0
    if not rising.all():
        index = int(rising.int().argmin())
        rounded = t.dtype == torch.float32 and bool(t[index] == t[index - 1])
        raise InputError(
            f"t[{index}] is {float(t[index])}, which is not a later time than the one before. "
            f"Pass strictly rising times{'; float32 cannot tell large stamps apart' * rounded}."
        )
    return t.double()


def as_tensor(name: str, given: Any, integers: torch.dtype = torch.float32) -> Tensor:
    """A real float32 or float64 tensor on the CPU, without infinities."""
    if isinstance(given, Tensor):
        if given.is_meta or given.layout != torch.strided:
            raise InputError(f"{name} is sparse or has no data. Pass a dense tensor.")
        check_size(name, given.numel(), "Pass fewer frames or points.")
        tensor = given.detach().cpu()
    elif math.prod(getattr(given, "shape", ())) > IN_MEMORY:
        tensor = _mapped(name, given)
    else:
        tensor = torch.from_numpy(_numbers(name, given))
    if tensor.is_complex():
        raise InputError(f"{name} is complex. Pass real and imaginary parts as two channels.")
    if tensor.dtype not in (torch.float32, torch.float64):
        tensor = tensor.to(torch.float64 if tensor.element_size() > 2 else integers)
    # A sum needs no memory, and is finite for almost all input.
    if not tensor.sum().isfinite() and (infinite := tensor.isinf()).any():
        where = tuple(infinite.nonzero()[0].tolist())
        raise InputError(
            f"{name} is infinite at index {where}. Pass finite numbers, with NaN in values for "
            "what was not observed."
        )
    return tensor


def _numbers(name: str, given: Any) -> np.ndarray:
    """``given`` as a plain array that torch can share."""
    array = _stacked(name, given) if isinstance(given, list | tuple) else np.asanyarray(given)
    if array.dtype.kind == "O":
        with suppress(TypeError, ValueError):
            array = array.astype(float)
    if array.dtype.kind not in "biufc":
        raise InputError(f"{name} {_fault(given, array)}. Pass numbers.")
    if array.dtype.kind == "f" and array.itemsize > 8:
        array = array.astype(float)
    if isinstance(array, np.ma.MaskedArray):
        array = np.where(array.mask, np.nan, array.data)
    return np.require(array, array.dtype.newbyteorder("="), ["C", "W"])


def _fault(given: Any, array: np.ndarray) -> str:
    if not array.ndim:
        return f"is a {type(given).__name__}"
    if hasattr(given, "select_dtypes") and len(text := given.select_dtypes(exclude="number").T):
        return f"has the column {text.index[0]!r}, which is not numeric"
    return f"has dtype {array.dtype}"


def _mapped(name: str, given: Any) -> Tensor:
    """A large array as it lies in memory or in its file, or else copied to a temporary file."""
    check_size(name, math.prod(given.shape), "Pass fewer frames or points.")
    plain = type(given) in (np.ndarray, np.memmap) and given.flags.c_contiguous
    if plain and given.dtype in (np.float32, np.float64):
        with warnings.catch_warnings(action="ignore"):  # It may be read-only, and is only read.
            return torch.from_numpy(given)
    rows, dtype = (
        max(BLOCK * len(given) // math.prod(given.shape), 1),
        _block(name, given, 0, 1).dtype,
    )
    with TemporaryFile() as file:
        copy = np.memmap(file, dtype, "w+", shape=tuple(given.shape))
    for first in range(0, len(given), rows):
        copy[first : first + rows] = _block(name, given, first, rows)
    return torch.from_numpy(copy)


def _block(name: str, given: Any, first: int, rows: int) -> np.ndarray:
    block = _numbers(name, given[first : first + rows])
    return block.astype(np.result_type(block.dtype, np.float32), copy=False)


def _stacked(name: str, rows: Sequence[Any]) -> np.ndarray:
    try:
        return np.asarray(rows)
    except ValueError as error:
        raise InputError(f"{name} is a list of rows that differ in shape.") from error


def as_coords(given: Any) -> Tensor:
    """Points ``(points, dim)`` in float64."""
    coords = as_tensor("coords", given, integers=torch.float64).double()
    if coords.ndim not in (1, 2) or not coords.numel() or coords.isnan().any():
        raise InputError(
            f"coords has shape {tuple(coords.shape)} or holds NaN. Pass (points, dim) numbers."
        )
    return coords.reshape(len(coords), -1)


def as_inputs(given: Any, lengths: list[int]) -> list[Tensor]:
    """Known forcing ``(time, channels)`` in float64, one for each of ``lengths``."""
    series = as_trajectories("inputs", given)
    series = series if is_list(given) else series * len(lengths)
    if [len(one) for one in series] != lengths or series[0].ndim > 2:
        raise InputError(
            f"inputs has shapes {[tuple(one.shape) for one in series][:4]}, for trajectories of "
            f"{lengths[:4]} frames. Pass (time, channels) with a row for each time, or a list."
        )
    if any(one.isnan().any() for one in series):
        raise InputError("inputs holds NaN. Known forcing must be given at every time.")
    return [one.double().reshape(len(one), -1) for one in series]
