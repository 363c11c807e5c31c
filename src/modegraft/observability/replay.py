"""A bounded memory of recent pairs of states."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from modegraft.observability.dictionaries import FIXED, Dictionary, lift

CAPACITY = 4096
MAX_CHUNKS = 64
FRESH_CHUNKS = 8
ENOUGH_PAIRS = 512
LAG_TOLERANCE = 0.02
DRIFT_ROWS = 32


class Pairs(NamedTuple):
    """States ``(pairs, dim)``, their successors, and the one lag between them."""

    now: Tensor
    later: Tensor
    lag: float


class Moments(NamedTuple):
    """All that EDMD needs of some pairs, with x the features of a state and y of its successor.

    Attributes:
        pairs: How many.
        mean: Of x and then y, ``(2 * features,)``.
        scatter: The sum of their centred products with x: G beside H, times ``pairs``.
    """

    pairs: int
    mean: Tensor
    scatter: Tensor

    @classmethod
    def of(cls, dictionary: Dictionary, pairs: Pairs, anchors: Tensor) -> Moments:
        """The moments of the pairs whose features are finite."""
        now, later = lifted(dictionary, pairs, anchors)
        means = [features.sum(0) / max(len(now), 1) for features in (now, later)]
        now, later = now - means[0], later - means[1]
        return cls(len(now), torch.cat(means), torch.cat([now.T @ now, now.T @ later], dim=1))

    @classmethod
    def pooled(cls, parts: Sequence[Moments]) -> Moments:
        """The moments of all the parts' pairs together."""
        means = torch.stack([part.mean for part in parts])
        counts = means.new_tensor([part.pairs for part in parts])
        total = sum(part.pairs for part in parts)
        mean = counts @ means / max(total, 1)
        offsets = means - mean
        scatter = offsets[:, : len(mean) // 2].T * counts @ offsets
        for part in parts:
            scatter += part.scatter
        return cls(total, mean, scatter)


def lifted(dictionary: Dictionary, pairs: Pairs, anchors: Tensor) -> tuple[Tensor, Tensor]:
    """The features of each state and of its successor, for the pairs where all are finite."""
    now, later = (lift(dictionary, states, anchors) for states in pairs[:2])
    usable = (now.detach().sum(1) + later.detach().sum(1)).isfinite()
    return (now, later) if usable.all() else (now[usable], later[usable])


class Chunk:
    """One addition to the buffer, which keeps what has been measured of it."""

    def __init__(self, table: Tensor) -> None:
        self.table = table
        self._moments: dict[str, Moments] = {}

    @cached_property
    def lags(self) -> list[float]:
        """The least and the greatest."""
        return torch.stack(self.table[:, 0].aminmax()).tolist()

    @cached_property
    def position(self) -> Tensor:
        """The spread and the mean of the states, ``(2, dim)``."""
        states = self.table[:, 1 : 1 + self.table.shape[1] // 2]
        mean = states.mean(0)
        return torch.stack([(states - mean).square().mean(0).sqrt(), mean])

    def moments(self, dictionary: str) -> Moments:
        """Its moments in one of the ``FIXED`` dictionaries."""
        if dictionary not in self._moments:
            now, later = self.table[:, 1:].chunk(2, dim=1)
            self._moments[dictionary] = Moments.of(dictionary, Pairs(now, later, 0), now)
        return self._moments[dictionary]


class ReplayBuffer:
    """The latest ``capacity`` pairs. Beyond the latest ``fresh`` additions, just enough to fit.

    It stores pairs and never single states, so none can span two trajectories or two encoders.
    """

    def __init__(self, capacity: int = CAPACITY, fresh: int = FRESH_CHUNKS) -> None:
        self.capacity, self.fresh = capacity, fresh
        self.chunks: list[Chunk] = []

    def __len__(self) -> int:
        return sum(chunk.table.shape[0] for chunk in self.chunks)

    @property
    def spread(self) -> float:
        """The RMS distance of the newest states from their mean."""
        return float(self.chunks[-1].position[0].norm()) if self.chunks else 0.0

    def add(self, table: Tensor) -> None:
        """Store finite rows of lag, state and successor."""
        if len(table) > self.capacity:
            table = table[:: math.ceil(len(table) / self.capacity)].clone()
        if len(table):
            # A buffer from a checkpoint may be on another device.
            if self.chunks and self.chunks[0].table.device != table.device:
                self.restore([earlier.to(table.device) for earlier in self.tables()])
            self.chunks.append(Chunk(table))
        while self.chunks[1:] and (
            len(self) > self.capacity
            or len(self.chunks) > MAX_CHUNKS
            or (self.chunks[self.fresh :] and len(self) - len(self.chunks[0].table) >= ENOUGH_PAIRS)
        ):
            del self.chunks[0]

    def tables(self) -> list[Tensor]:
        """What was added and is still held."""
        return [chunk.table for chunk in self.chunks]

    def restore(self, tables: Sequence[Tensor]) -> None:
        """The inverse of ``tables``."""
        self.chunks = [Chunk(table) for table in tables]

    def pairs(self) -> Pairs | None:
        """The pairs that the present encoder could have made, at one lag. ``None`` if under two."""
        if len(self) < 2:
            return None
        pairs = at_one_lag(torch.cat([chunk.table for chunk in self._current()]))
        return pairs if len(pairs.now) > 1 else None

    def moments(self, dictionary: Dictionary) -> list[Moments]:
        """Those of ``pairs``, oldest first, at the cost of the newest chunk alone.

        The list is empty where that cannot be: if lags differ, or the dictionary may change.
        """
        if not (self.chunks and isinstance(dictionary, str) and dictionary in FIXED):
            return []
        chunks = self._current()
        lags = [lag for chunk in chunks for lag in chunk.lags]
        if max(lags) > (1 + LAG_TOLERANCE) * min(lags):
            return []
        return [chunk.moments(dictionary) for chunk in chunks]

    def _current(self) -> list[Chunk]:
        """The chunks since the states last moved or changed scale by more than chance explains.

        Pooled with newer ones, older chunks would show the encoder's drift as a slow mode.
        """
        positions = torch.stack([chunk.position for chunk in self.chunks])
        moved = (positions - positions[-1]).norm(dim=2).sum(1) > 0.75 * positions[-1, 0].norm()
        newest = self.chunks[-1].table.shape[0]
        for index, far in reversed(list(enumerate(moved.tolist()))):
            if far and min(self.chunks[index].table.shape[0], newest) >= DRIFT_ROWS:
                return self.chunks[index + 1 :]
        return self.chunks


def at_one_lag(table: Tensor) -> Pairs:
    """The pairs in rows of lag, state and successor, at their median lag.

    EDMD needs a single lag. If few have that lag, those within a factor of two are stretched to it
    about their midpoints, which is accurate to second order in the lag.
    """
    lags, (now, later) = table[:, 0], table[:, 1:].chunk(2, dim=1)
    typical = lags.detach().median()
    same = (lags - typical).abs() <= LAG_TOLERANCE * typical
    if same.all():
        return Pairs(now, later, float(lags.detach().mean()))
    if 4 * same.sum() >= len(lags):
        return Pairs(now[same], later[same], float(lags[same].detach().mean()))
    near = (lags / typical).log2().abs() <= 1
    middle, half = (now + later) / 2, (later - now) * (typical / lags / 2)[:, None]
    return Pairs((middle - half)[near], (middle + half)[near], float(typical))
