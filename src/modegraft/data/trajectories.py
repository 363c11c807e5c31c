"""Turn the user's values and times into checked trajectories."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from modegraft.errors import InputError

MIN_FRAMES = 4


@dataclass(frozen=True)
class Trajectories:
    """Trajectories of one frame shape.

    Attributes:
        values: Each ``(time, *frame)``, on the CPU. NaN means not observed.
        times: Each ``(time,)``, float64 and rising.
    """

    values: list[Tensor]
    times: list[Tensor]

    @staticmethod
    def read(values: Any, t: Any) -> Trajectories:
        """Check one trajectory or a list of them. Frames with nothing observed are dropped."""
        series = as_trajectories("values", values)
        if not is_list(t):
            t = [t] * len(series)
        if len(t) != len(series):
            raise InputError(
                f"t has {len(t)} arrays but values has {len(series)} trajectories. "
                "Pass one array of times for all, or one for each."
            )
        kept: list[tuple[Tensor, Tensor]] = []
        for index, (frames, given) in enumerate(zip(series, t, strict=True)):
            name = f"values[{index}]" if is_list(values) else "values"
            times = as_times(given)
            if len(times) != len(frames):
                batched = frames.ndim > 1 and frames.shape[1] == len(times)
                raise InputError(
                    f"t has {len(times)} entries but {name} has {len(frames)} frames. "
                    "Pass one time per frame, with time on the first axis"
                    + (", and several trajectories as a list: list(values)." if batched else ".")
                )
            seen = ~frames.isnan().reshape(len(frames), -1).all(1)
            if seen.sum() < 2:
                raise InputError(f"{name} has {int(seen.sum())} observed frames. Pass at least 2.")
            kept.append((frames, times) if seen.all() else (frames[seen], times[seen]))
        data = Trajectories([frames for frames, _ in kept], [times for _, times in kept])
        if data.frames < MIN_FRAMES:
            raise InputError(f"values has {data.frames} frames. A mode needs {MIN_FRAMES} or more.")
        return data

    @property
    def frame(self) -> tuple[int, ...]:
        """The shape of a frame."""
        return tuple(self.values[0].shape[1:])

    @property
    def frames(self) -> int:
        """The number of frames in all."""
        return sum(map(len, self.times))

    @cached_property
    def step(self) -> float:
        """The typical time between frames."""
        gaps = torch.cat([times.diff() for times in self.times])
        # Averaging near the median undoes the rounding of time stamps.
        return float(gaps[(gaps / gaps.median() - 1).abs() < 0.25].mean())

    def clock(self) -> tuple[Tensor, Tensor]:
        """Steps since each trajectory began, padded to ``(batch, time)``, and which are real."""
        ticks = pad_sequence([(t - t[0]) / self.step for t in self.times], batch_first=True)
        lengths = torch.tensor([len(t) for t in self.times])
        return ticks, torch.arange(ticks.shape[1]) < lengths[:, None]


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
    if t.ndim != 1 or not len(t):
        raise InputError(f"t has shape {tuple(t.shape)}. Pass one time per frame, as (time,).")
    rising = t.diff(prepend=t.new_tensor([-torch.inf])) > 0
    if not rising.all():
        index = int(rising.int().argmin())
        raise InputError(
            f"t[{index}] is {float(t[index])}, which is not a later time than the one before. "
            "Pass strictly rising times; float32 cannot tell large time stamps apart."
        )
    return t.double()


def as_tensor(name: str, given: Any, integers: torch.dtype = torch.float32) -> Tensor:
    """A real float32 or float64 tensor on the CPU, without infinities."""
    if isinstance(given, Tensor):
        tensor = given.detach().cpu()
    else:
        array = np.asanyarray(given) if not isinstance(given, list) else _stacked(name, given)
        if array.dtype.kind not in "biufc":
            raise InputError(
                f"{name} has dtype {array.dtype}. Pass numbers; give dates as elapsed time."
            )
        if isinstance(array, np.ma.MaskedArray):
            array = np.where(array.mask, np.nan, array.data)
        tensor = torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))
    if tensor.is_complex():
        raise InputError(f"{name} is complex. Pass real and imaginary parts as two channels.")
    if tensor.dtype not in (torch.float32, torch.float64):
        tensor = tensor.to(torch.float64 if tensor.element_size() > 2 else integers)
    if tensor.isinf().any():
        where = tuple(tensor.isinf().nonzero()[0].tolist())
        raise InputError(
            f"{name} is infinite at index {where}. Pass finite numbers, with NaN in values for "
            "what was not observed."
        )
    return tensor


def _stacked(name: str, rows: list[Any]) -> np.ndarray:
    try:
        return np.asarray(rows)
    except ValueError as error:
        raise InputError(f"{name} is a list of rows that differ in shape.") from error
