"""Which states of a step's forward passes follow one another."""

from collections.abc import Sequence

import torch
from torch import Tensor

from modegraft.latents import Latents
from modegraft.observability.expansion import advance
from modegraft.observability.reduction import trajectories
from modegraft.observability.replay import pair_rows


def paired(passes: Sequence[Latents], generator: torch.Generator, step: bool) -> Tensor | None:
    """The ``pair_rows`` of all passes, or ``None`` if they hold no two successive states.

    Args:
        passes: Where some were solved for, only those count: the others have no clock.
        generator: Chooses among the trajectories of a large batch.
        step: Whether to apply a transition when no pass spans two times.
    """
    passes = [one for one in passes if one.solved] or passes
    runs: list[tuple[Tensor, Tensor | None]] = []
    for one in passes:
        if one.before is not None:
            runs.append((trajectories(one, torch.stack([one.before, one.states[:, 0]], 1)), None))
        if one.states.shape[1] > 1:
            runs.append((trajectories(one), one.times))
    last = passes[-1]
    if step and not runs and last.transition is not None:
        now = last.states[:, -1]
        with torch.random.fork_rng(devices=[]):
            later = advance(last.transition, now.clone())
        runs.append((trajectories(last, torch.stack([now, later], 1)), None))
    tables = [pair_rows(states, times, generator) for states, times in runs]
    return torch.cat(tables) if len(tables) > 1 else next(iter(tables), None)
