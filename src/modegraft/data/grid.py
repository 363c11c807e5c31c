"""Where the entries of a frame lie, and how much of the domain each stands for."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Grid:
    """The points of a frame.

    Attributes:
        axes: The frame's axes that run over points, which are adjacent. Any other is channels.
        weights: Quadrature weights, ``(points,)``.
        coords: ``(points, dim)``, if known.
    """

    axes: tuple[int, ...]
    weights: Tensor
    coords: Tensor | None = None

    @staticmethod
    def periodic(frame: Sequence[int], bounds: Sequence[Sequence[float]]) -> Grid:
        """Even spacing over the frame's last axes, each without its right end."""
        sizes = frame[-len(bounds) :]
        lines = [
            low + (high - low) * torch.arange(size, dtype=torch.float64) / size
            for size, (low, high) in zip(sizes, bounds, strict=True)
        ]
        coords = torch.cartesian_prod(*lines).reshape(-1, len(lines))
        cell = math.prod(high - low for low, high in bounds) / len(coords)
        axes = tuple(range(len(frame) - len(bounds), len(frame)))
        return Grid(axes, coords.new_full((len(coords),), cell), coords)

    @staticmethod
    def plain(frame: Sequence[int], axes: Sequence[int]) -> Grid:
        """Sensors along ``axes`` at unknown places, each of weight 1."""
        count = math.prod(frame[axis] for axis in axes)
        return Grid(tuple(axes), torch.ones(count, dtype=torch.float64))

    def layout(self, frame: Sequence[int]) -> tuple[int, int, int]:
        """A frame's shape as (channels before the points, points, channels after them)."""
        first = self.axes[0] if self.axes else 0
        before = math.prod(frame[:first])
        return before, len(self.weights), math.prod(frame) // before // len(self.weights)
