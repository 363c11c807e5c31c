"""Turn the user's values, times and inputs into checked trajectories."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from modegraft.data.arrays import as_inputs, as_times, as_trajectories, is_list
from modegraft.data.rows import Rows
from modegraft.errors import InputError

MIN_FRAMES = 4
SECOND_AXIS = "values.T if its rows are sensors, or list(values) if they are trajectories."


def observed_frames(frames: Tensor) -> Tensor:
    """Which of ``(time, *frame)`` hold anything but NaN."""
    rows = frames.reshape(len(frames), -1)
    seen = ~rows[:, 0].isnan()
    seen[~seen] = ~rows[~seen].isnan().all(1)
    return seen


@dataclass(frozen=True)
class Trajectories:
    """Trajectories of one frame shape.

    Attributes:
        values: Each ``(time, *frame)``, on the CPU. NaN means not observed.
        times: Each ``(time,)``, float64 and rising.
        inputs: Each ``(time, channels)``, float64. There may be no channels.
    """

    values: list[Tensor]
    times: list[Tensor]
    inputs: list[Tensor]

    @staticmethod
    def read(values: Any, t: Any, inputs: Any = None) -> Trajectories:
        """Check one trajectory or a list of them."""
        series = as_trajectories("values", values)
        times = [as_times(one) for one in t] if is_list(t) else [as_times(t)] * len(series)
        if len(times) != len(series):
            raise InputError(
                f"t has {len(times)} arrays but values has {len(series)} trajectories. "
                "Pass one array of times for all, or one for each."
            )
        observed = []
        for index, (frames, clock) in enumerate(zip(series, times, strict=True)):
            name = f"values[{index}]" if is_list(values) else "values"
            if len(clock) != len(frames):
                batched = frames.ndim > 1 and frames.shape[1] == len(clock)
                raise InputError(
                    f"t has {len(clock)} entries but {name} has {len(frames)} frames. "
                    "Pass one time per frame, with time on the first axis"
                    + (f": {SECOND_AXIS}" if batched else ".")
                    + (" A list is read as several trajectories." if is_list(values) else "")
                )
            observed.append(observed_frames(frames))
            if (count := int(observed[-1].sum())) < 2:
                raise InputError(f"{name} has {count} observed frames. Pass at least 2.")
        if (count := sum(int(seen.sum()) for seen in observed)) < MIN_FRAMES:
            raise InputError(f"values has {count} frames. A mode needs {MIN_FRAMES} or more.")
        if inputs is not None:
            return Trajectories(series, times, as_inputs(inputs, [len(one) for one in times]))
        # Without inputs, a frame in which nothing was observed says nothing at all.
        series = [x if seen.all() else x[seen] for x, seen in zip(series, observed, strict=True)]
        times = [clock[seen] for clock, seen in zip(times, observed, strict=True)]
        return Trajectories(series, times, [clock.new_zeros(len(clock), 0) for clock in times])

    @property
    def frame(self) -> tuple[int, ...]:
        """The shape of a frame."""
        return tuple(self.values[0].shape[1:])

    @property
    def frames(self) -> int:
        """The number of frames in all."""
        return sum(map(len, self.times))

    @cached_property
    def rows(self) -> Rows:
        """All frames, flattened."""
        return Rows(self.values)

    @cached_property
    def complete(self) -> bool:
        """Whether every value was observed."""
        return not self.rows.moments.mean.isnan().any()

    @cached_property
    def step(self) -> float:
        """The typical time between frames."""
        gaps = torch.cat([times.diff() for times in self.times])
        # Averaging near the median undoes the rounding of time stamps.
        return float(gaps[(gaps / gaps.median() - 1).abs() < 0.51].mean())

    @cached_property
    def input_units(self) -> tuple[Tensor, Tensor]:
        """The mean and the standard deviation of each input."""
        inputs = torch.cat(self.inputs)
        mean = inputs.mean(0)
        spread = (inputs - mean).square().mean(0).sqrt()
        if (constant := spread <= 1e-12 * mean.abs()).any():
            raise InputError(
                f"Channel {int(constant.int().argmax())} of inputs never changes, so its effect "
                "cannot be told from the static field. Leave it out, or record a change in it."
            )
        return mean, spread

    def part(self, pieces: list[tuple[int, slice]]) -> Trajectories:
        """Some frames of some trajectories, on the same typical step."""
        fields = self.values, self.times, self.inputs
        part = Trajectories(*([series[i][frames] for i, frames in pieces] for series in fields))
        vars(part)["step"] = self.step
        return part

    def clock(self) -> tuple[Tensor, Tensor]:
        """Steps since each trajectory began, padded to ``(batch, time)``, and which are real."""
        ticks = pad_sequence([(t - t[0]) / self.step for t in self.times], batch_first=True)
        lengths = torch.tensor([len(t) for t in self.times])
        return ticks.cummax(1).values, torch.arange(ticks.shape[1]) < lengths[:, None]

    def evened(self) -> Trajectories | None:
        """The same on an even clock, if the times could be that clock's, rounded or jittered."""
        times, worst = [], 0.0
        for t in self.times:
            count = (t.diff(prepend=t[:1]) / self.step).round().cumsum(0)
            count, elapsed = count - count.mean(), t - t[0]
            line = elapsed.mean() + count * (count @ elapsed) / (count @ count)
            if not (line.diff() > 0).all():
                return None
            worst = max(worst, float((line - elapsed).abs().max()) / self.step)
            times.append(t[0] + line)
        return replace(self, times=times) if 1e-9 < worst < 0.45 else None
