"""Cut trajectories into short windows to train and validate on."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from modegraft.data.trajectories import Trajectories

HELD_OUT = 0.1

Batch = tuple[Tensor, Tensor]


class Windows:
    """Runs of frames, each within one trajectory.

    A tenth of the trajectories is held out or, if there are fewer than five, of each one's frames.
    A window that reaches the end of its trajectory is padded with unobserved frames.
    """

    def __init__(self, data: Trajectories, held_out: bool, least: int) -> None:
        self.frames = torch.cat(data.values)
        self.ticks = torch.cat([(t - t[0]) / data.step for t in data.times])
        lengths = torch.tensor([len(t) for t in data.times])
        self.ends = (lengths.cumsum(0) - 1).repeat_interleave(lengths)
        self.longest = int(lengths.max())
        position = torch.arange(len(self.frames))
        if len(lengths) >= 5:
            every = min(round(1 / HELD_OUT), len(lengths))
            reserved = (torch.arange(len(lengths)) % every == every - 1).repeat_interleave(lengths)
        else:
            tail = (lengths * HELD_OUT).ceil().long().repeat_interleave(lengths)
            reserved = (position >= self.ends - tail) & (lengths.repeat_interleave(lengths) > 3)
            if not held_out:
                self.ends = self.ends - tail * (lengths.repeat_interleave(lengths) > 3)
        # A window must reach past the frames that are given.
        usable = position + least <= self.ends
        if not usable.any():
            usable = position < self.ends
        self.starts = position[usable & (reserved == held_out)]
        if not len(self.starts):
            self.starts = position[usable]

    def batch(self, starts: Tensor, length: int) -> Batch:
        """Frames ``(batch, time, *frame)`` and their ticks from 0, ``(batch, time)``."""
        length = min(length, self.longest)
        wanted = starts[:, None] + torch.arange(length)
        index = wanted.minimum(self.ends[starts, None])
        frames = self.frames[index]
        frames[wanted > index] = torch.nan
        return frames, self.ticks[index] - self.ticks[starts, None]

    def spread(self, count: int, length: int) -> Batch:
        """Up to ``count`` windows, evenly spread."""
        index = torch.linspace(0, len(self.starts) - 1, min(count, len(self.starts))).long()
        return self.batch(self.starts[index], length)

    def draws(self, size: int, lengths: list[int], seed: int) -> Iterator[Batch]:
        """One batch of ``size`` random windows for each of ``lengths``."""
        generator = torch.Generator().manual_seed(seed)
        for length in lengths:
            index = torch.randint(len(self.starts), (size,), generator=generator)
            yield self.batch(self.starts[index], length)
