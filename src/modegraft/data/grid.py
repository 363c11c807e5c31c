"""Where the entries of a frame lie, and how much of the domain each stands for."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations_with_replacement
from typing import Any

import torch
from torch import Tensor

from modegraft.data.arrays import as_coords, as_tensor
from modegraft.data.quadrature import quadrature_weights
from modegraft.errors import InputError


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

    @staticmethod
    def read(frame: Sequence[int], coords: Any, weights: Any) -> Grid:
        """The user's points, on the axes of ``frame`` whose length matches."""
        coords = None if coords is None else as_coords(coords)
        name = "weights" if coords is None else "coords"
        if weights is not None:
            weights = as_tensor("weights", weights).double()
            sound = weights.ndim == 1 and (weights >= 0).all() and weights.sum() > 0
            if not sound or (coords is not None and len(weights) != len(coords)):
                raise InputError(
                    f"weights has shape {tuple(weights.shape)}, or is negative, NaN or all 0. "
                    "Pass one weight of at least 0 for each point."
                )
        count = len(weights if coords is None else coords)
        runs = [
            tuple(range(first, last + 1))
            for first, last in combinations_with_replacement(range(len(frame)), 2)
            if math.prod(frame[first : last + 1]) == count and 1 not in (frame[first], frame[last])
        ]
        if count > 1 and len(runs) != 1:
            raise InputError(
                f"{name} has {count} points, and {'several' if runs else 'no'} axes of a frame of "
                f"shape {tuple(frame)} have that length. Pass (points, dim) for exactly one axis, "
                "or for adjacent axes flattened in order."
            )
        weights = quadrature_weights(coords) if weights is None else weights
        return Grid(runs[0] if runs else (), weights, coords)

    def reshaped(self, frame: Sequence[int], points: int) -> tuple[int, ...]:
        """The shape of a frame on another number of points."""
        first = self.axes[0] if self.axes else 0
        return (*frame[:first], points, *frame[first + len(self.axes) :])

    def entry_weights(self, frame: Sequence[int]) -> Tensor:
        """The weight of each entry of a flattened frame."""
        return self.weights[:, None].expand(self.layout(frame)).flatten()

    def layout(self, frame: Sequence[int]) -> tuple[int, int, int]:
        """A frame's shape as (channels before the points, points, channels after them)."""
        first = self.axes[0] if self.axes else 0
        before = math.prod(frame[:first])
        return before, len(self.weights), math.prod(frame) // before // len(self.weights)
