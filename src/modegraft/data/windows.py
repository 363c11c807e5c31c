"""Hold part of the data out, and cut trajectories into windows to train and judge on."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from modegraft.data.trajectories import Trajectories, observed_frames

HELD_OUT = 0.125
MANY = 5


class Batch(NamedTuple):
    """Frames ``(batch, time, *frame)``, ticks from 0 ``(batch, time)``, and inputs."""

    frames: Tensor
    ticks: Tensor
    inputs: Tensor

    def to(self, device: torch.device) -> Batch:
        """The same on ``device``."""
        return Batch(*(part.to(device) for part in self))


def split(data: Trajectories) -> tuple[Trajectories, Trajectories]:
    """Most of the data and an eighth: of the trajectories or, if they are few, of each one's end.

    Data that is too short to share is both.
    """
    count = len(data.times)
    if count >= MANY:
        every = min(round(1 / HELD_OUT), count)
        held = [index % every == every - 1 for index in range(count)]
        return data.part([(i, slice(None)) for i in range(count) if not held[i]]), data.part(
            [(i, slice(None)) for i in range(count) if held[i]]
        )
    ends = {i: -max(round(len(t) * HELD_OUT), 2) for i, t in enumerate(data.times) if len(t) > 5}
    if not ends:
        return data, data
    most = data.part([(i, slice(ends.get(i))) for i in range(count)])
    return most, data.part([(i, slice(end - 1, None)) for i, end in ends.items()])


def regular(data: Trajectories) -> Trajectories:
    """Complete trajectories at whole steps, by cubic splines. A gap begins a new trajectory."""
    from scipy.interpolate import CubicSpline

    values, times, inputs = [], [], []
    for frames, t, known in zip(data.values, data.times, data.inputs, strict=True):
        gaps = t.diff() / data.step
        for run in torch.arange(len(t)).tensor_split((gaps > 2.5).nonzero()[:, 0] + 1):
            ticks = (t[run] - t[run[0]]) / data.step
            whole = torch.arange(int(ticks[-1] + 1.001)).double()
            if len(whole) < 2:
                continue
            if len(whole) == len(ticks) and (ticks - whole).abs().max() < 1e-3:
                values.append(frames[run])
            else:
                spline = CubicSpline(ticks.numpy(), frames[run].numpy())
                values.append(torch.tensor(np.asarray(spline(whole.numpy()))).to(frames))
            times.append(whole * data.step)
            inputs.append(known[run[torch.searchsorted(ticks, whole + 1e-3) - 1]])
    return Trajectories(values, times, inputs)


class Windows:
    """Runs of frames, each within one trajectory. One that reaches its end is padded with NaN."""

    def __init__(self, data: Trajectories) -> None:
        # One trajectory may be a file that is larger than memory.
        self.frames = data.values[0] if len(data.values) == 1 else torch.cat(data.values)
        self.inputs = torch.cat(data.inputs)
        self.ticks = torch.cat([(t - t[0]) / data.step for t in data.times])
        lengths = torch.tensor([len(t) for t in data.times])
        self.ends = (lengths.cumsum(0) - 1).repeat_interleave(lengths)
        self.longest = int(lengths.max())
        self._left = self.ends - torch.arange(len(self.frames)) + 1
        self._observed = observed_frames(self.frames)

    def starts(self, least: int) -> Tensor:
        """The observed frames with ``least`` or, failing that, the most frames from them on."""
        left = self._left * self._observed
        return (left >= min(least, int(left.max()))).nonzero()[:, 0]

    def batch(self, starts: Tensor, length: int) -> Batch:
        """The windows that begin at ``starts``."""
        wanted = starts[:, None] + torch.arange(min(length, self.longest))
        index = wanted.minimum(self.ends[starts, None])
        frames = self.frames[index]
        frames[wanted > index] = torch.nan
        return Batch(frames, self.ticks[index] - self.ticks[starts, None], self.inputs[index])

    def spread(self, count: int, length: int, least: int | None = None) -> Batch:
        """Up to ``count`` windows of ``least`` frames or more, by default half of ``length``."""
        starts = self.starts(least or max(min(length, self.longest) // 2 + 1, 2))
        # An even stride could fall in step with the trajectories' length.
        order = torch.randperm(len(starts), generator=torch.Generator().manual_seed(0))
        return self.batch(starts[order[:count].sort().values], length)

    def draws(
        self, starts: Tensor, odds: Tensor, size: int, lengths: list[int], seed: int
    ) -> Iterator[tuple[Batch, Tensor]]:
        """``size`` windows drawn by ``odds`` for each length, and weights that undo the odds."""
        generator, totals = torch.Generator().manual_seed(seed), odds.double().cumsum(0)
        for length in lengths:
            places = torch.rand(size, dtype=torch.float64, generator=generator) * totals[-1]
            index = torch.searchsorted(totals, places)
            yield self.batch(starts[index], length), totals[-1] / len(odds) / odds[index]
