"""A bounded memory of recent pairs of latent states."""

import torch
from torch import Tensor

LAG_TOLERANCE = 0.02


class ReplayBuffer:
    """The latest ``capacity`` pairs, each a state, its successor and the lag between them."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.chunks: list[Tensor] = []

    def __len__(self) -> int:
        return min(sum(map(len, self.chunks)), self.capacity)

    def add(self, now: Tensor, later: Tensor, lags: Tensor) -> None:
        """Store pairs ``(pairs, dim)`` with lags ``(pairs,)``. Non-finite ones are left out."""
        rows = torch.cat([lags[:, None].double(), now.double(), later.double()], dim=1).detach()
        rows = rows[rows.isfinite().all(1)]
        if len(rows):
            self.chunks.append(rows)
        while sum(map(len, self.chunks[1:])) >= self.capacity:
            del self.chunks[0]

    def pairs(self) -> tuple[Tensor, Tensor, float]:
        """The pairs whose lag is the median one, and that lag: EDMD needs a single lag."""
        rows = torch.cat(self.chunks)[-self.capacity :]
        typical = rows[:, 0].median()
        rows = rows[(rows[:, 0] - typical).abs() <= LAG_TOLERANCE * typical]
        now, later = rows[:, 1:].chunk(2, dim=1)
        return now, later, float(rows[:, 0].mean())
