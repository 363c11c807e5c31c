"""Draw states, and pairs of successive states, from a step's forward passes on all ranks."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from modegraft.latents import Latents
from modegraft.observability.expansion import advance
from modegraft.observability.ranks import Ranks
from modegraft.observability.reduction import finite, narrow

PAIRS_PER_FEED = 512
SAMPLE = 256


class Run(NamedTuple):
    """Trajectories ``(samples, time, dim)`` of ``batch`` examples, and their times if known."""

    vectors: Tensor
    batch: int
    times: Tensor | None = None

    @classmethod
    def of(cls, latents: Latents, states: Tensor | None = None) -> Run:
        """A pass's states, or others laid out like them that are one unit of time apart."""
        if states is None:
            return cls(latents.vectors(latents.states), len(latents.states), latents.times)
        return cls(latents.vectors(states), len(states))


class Sampler:
    """Draws that follow from the seed alone: finite, in float64, and alike on all ranks."""

    def __init__(self, ranks: Ranks, seed: int) -> None:
        self.ranks = ranks
        self._generator = torch.Generator().manual_seed(seed)

    def rows(self, runs: Sequence[Run], count: int = SAMPLE) -> Tensor:
        """Up to ``count`` states, ``(rows, dim)``."""
        if len(runs) > 1:
            batch = runs[0].batch if len({run.batch for run in runs}) == 1 else 1
            parts = [run.vectors.reshape(batch, -1, run.vectors.shape[2]) for run in runs]
            runs = [Run(torch.cat(parts, dim=1), batch)]
        table = narrow(runs[0].vectors[self._chosen(runs[0], runs[0].vectors.shape[1], count)])
        return self.ranks.gathered(finite(table))

    def pairs(self, runs: Sequence[Run]) -> Tensor:
        """Rows of lag, state and successor, each from within one trajectory."""
        tables = [self._pairs(run, math.ceil(PAIRS_PER_FEED / len(runs))) for run in runs]
        return self.ranks.gathered(finite(torch.cat(tables) if tables[1:] else tables[0]))

    def _pairs(self, run: Run, count: int) -> Tensor:
        sample, time = self._chosen(run, run.vectors.shape[1] - 1, count)
        now, later = narrow(run.vectors[sample, time]), narrow(run.vectors[sample, time + 1])
        if run.times is None:
            return torch.cat([now.new_ones(len(now), 1), now, later], dim=1)
        lags = run.times.to(now).diff()
        if len(lags) and lags[0] < 0:
            now, later, lags = later, now, -lags
        table = torch.cat([lags[time, None], now, later], dim=1)
        return table if (lags > 0).all() else table[table[:, 0] > 0]

    def _chosen(self, run: Run, times: int, count: int) -> tuple[Tensor, Tensor]:
        """Indices of samples, and of times among the first ``times``."""
        each = len(run.vectors) // run.batch * times
        index = self.ranks.chosen(run.batch, each, count, self._generator).to(run.vectors.device)
        return index // max(times, 1), index % max(times, 1)


def successive(passes: Sequence[Latents], step: bool) -> list[Run]:
    """The runs of successive states. Without any, one run that is too short to hold a pair.

    Args:
        passes: Where some were solved for, only those count: the others have no clock.
        step: Whether to apply a transition when no pass spans two times.
    """
    passes = [one for one in passes if one.solved] or passes
    runs = []
    for one in passes:
        if one.before is not None:
            runs.append(Run.of(one, torch.stack([one.before, one.states[:, 0]], 1)))
        if one.states.shape[1] > 1:
            runs.append(Run.of(one))
    last = passes[-1]
    if step and not runs and last.transition is not None:
        now = last.states[:, -1]
        with torch.random.fork_rng(devices=[now.device] if now.is_cuda else []):
            later = advance(last.transition, now.clone())
        runs.append(Run.of(last, torch.stack([now, later], 1)))
    return runs or [Run.of(last, last.states[:1])]
