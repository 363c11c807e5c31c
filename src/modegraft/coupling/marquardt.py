"""Levenberg-Marquardt on the error of rollouts, with every horizon counting alike."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

type Solver = Callable[[float], Tensor]
"""A damping to the step that it gives."""

FLOOR = 1e-14


def descend(
    unknowns: Tensor,
    cost: Callable[[Tensor], float],
    linearise: Callable[[Tensor], Solver],
    iterations: int,
    tolerance: float,
) -> Iterator[Tensor]:
    """Ever better unknowns, until a step lowers ``cost`` by less than ``tolerance``."""
    damping, least = 1e-4, cost(unknowns)
    for _ in range(iterations):
        solve = linearise(unknowns)
        for _ in range(7):
            trial = unknowns + solve(damping)
            if (gain := least - cost(trial)) > 0:
                break
            damping *= 20
        else:
            return
        unknowns, least, damping = trial, least - gain, max(damping / 30, 1e-13)
        yield unknowns
        if gain < tolerance and damping < 1e-5:
            return


def damped(matrix: Tensor, pull: Tensor, damping: float) -> Tensor:
    """The solution of normal equations whose diagonal is raised by the share ``damping``."""
    scale = matrix.diagonal().clamp(min=1e-200).rsqrt()
    scaled = matrix * scale * scale[:, None]
    scaled.diagonal().add_(damping)
    factor = torch.linalg.cholesky_ex(scaled).L
    return (scale * torch.cholesky_solve((scale * pull)[:, None], factor)[:, 0]).nan_to_num()


def misfit(forecast: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """What ``(batch, time, ...)`` misses, 0 where nothing was seen, and its mean square by time."""
    seen = ~target.isnan()
    miss = (target - forecast).nan_to_num(1e3, 1e3, -1e3).clamp(-1e3, 1e3) * seen
    total, count = (x.transpose(0, 1).flatten(1).sum(1) for x in (miss.square(), seen))
    return miss, total / count.clamp(min=1) + FLOOR


def octaves(length: int) -> Tensor:
    """Horizons from 1 to ``length`` steps, about two to each doubling."""
    steps = {round(2 ** (half / 2)) for half in range(2 * length.bit_length())}
    return torch.tensor(sorted({step for step in steps if step < length} | {length}))
