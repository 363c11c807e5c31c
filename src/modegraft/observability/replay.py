"""A bounded memory of recent pairs of states."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from modegraft.observability.reduction import finite

CAPACITY = 4096
PAIRS_PER_STEP = 256
MAX_AGE = 64
LAG_TOLERANCE = 0.02
DRIFT_ROWS = 32


class Pairs(NamedTuple):
    """States ``(pairs, dim)``, their successors, and the one lag between them."""

    now: Tensor
    later: Tensor
    lag: float


def pair_rows(states: Tensor, times: Tensor | None, generator: torch.Generator) -> Tensor:
    """Rows of lag, state and successor, from within trajectories ``(samples, time, dim)``."""
    steps = states.shape[1] - 1
    lags = states.new_ones(steps) if times is None else times.to(states).diff()
    if times is not None and steps and lags[0] < 0:
        states, lags = states.flip(1), -lags.flip(0)
    if (wanted := math.ceil(PAIRS_PER_STEP / max(steps, 1))) < len(states):
        states = states[torch.randperm(len(states), generator=generator)[:wanted]]
    columns = lags[:, None].expand(len(states), -1, 1), states[:, :-1], states[:, 1:]
    table = torch.cat(columns, dim=2).flatten(0, 1)
    return table if times is None else table[table[:, 0] > 0]


class ReplayBuffer:
    """The latest ``capacity`` pairs, from at most the latest ``MAX_AGE`` additions.

    It stores pairs and never single states, so none can span two trajectories or two encoders.
    """

    def __init__(self, capacity: int = CAPACITY) -> None:
        self.capacity = capacity
        self.chunks: list[Tensor] = []

    def __len__(self) -> int:
        return sum(chunk.shape[0] for chunk in self.chunks)

    def add(self, table: Tensor) -> None:
        """Store rows from ``pair_rows``. Those that are not finite are left out."""
        table = finite(table.detach())
        if len(table) > self.capacity:
            table = table[:: math.ceil(len(table) / self.capacity)].clone()
        if len(table):
            # A buffer from a checkpoint may be on another device.
            if self.chunks and self.chunks[0].device != table.device:
                self.chunks = [chunk.to(table.device) for chunk in self.chunks]
            self.chunks.append(table)
        while len(self.chunks) > MAX_AGE or len(self) > self.capacity:
            del self.chunks[0]

    def pairs(self) -> Pairs | None:
        """The pairs that the present encoder could have made, at one lag. ``None`` if under two."""
        if len(self) < 2:
            return None
        pairs = at_one_lag(torch.cat(self._current()))
        return pairs if len(pairs.now) > 1 else None

    def _current(self) -> list[Tensor]:
        """The chunks since the states last moved or changed scale by more than chance explains.

        Pooled with newer ones, older chunks would show the encoder's drift as a slow mode.
        """
        spread, mean = torch.std_mean(self.chunks[-1][:, 1:], dim=0, correction=0)
        size = spread.norm()
        for age, chunk in enumerate(reversed(self.chunks)):
            if age and min(len(chunk), len(self.chunks[-1])) >= DRIFT_ROWS:
                old_spread, old_mean = torch.std_mean(chunk[:, 1:], dim=0, correction=0)
                if (old_mean - mean).norm() + (old_spread - spread).norm() > 0.75 * size:
                    return self.chunks[-age:]
        return self.chunks


def at_one_lag(table: Tensor) -> Pairs:
    """The pairs of ``pair_rows`` at their median lag, since EDMD needs a single one.

    If few have that lag, those within a factor of two are stretched to it about their midpoints,
    which is accurate to second order in the lag.
    """
    lags, (now, later) = table[:, 0], table[:, 1:].chunk(2, dim=1)
    typical = lags.detach().median()
    same = (lags - typical).abs() <= LAG_TOLERANCE * typical
    if 4 * same.sum() >= len(lags):
        return Pairs(now[same], later[same], float(lags[same].detach().mean()))
    near = (lags / typical).log2().abs() <= 1
    middle, half = (now + later) / 2, (later - now) * (typical / lags / 2)[:, None]
    return Pairs((middle - half)[near], (middle + half)[near], float(typical))
