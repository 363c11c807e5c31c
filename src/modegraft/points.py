"""Carry a model's frames to and from points other than the fitted ones."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from einops import rearrange
from torch import Tensor

from modegraft.adapter import Adapter
from modegraft.data.arrays import as_coords
from modegraft.data.grid import Grid
from modegraft.data.lattice import Lattice
from modegraft.errors import InputError, check_size
from modegraft.modal.basis import Basis, interpolate

type Decoder = Callable[[Tensor], Tensor]
"""Features ``(batch, time, any)`` to frames ``(batch, time, *frame)`` in the data's units."""


@dataclass(frozen=True)
class Places:
    """Where a model's frames lie, and whether its features are whole ``fields``."""

    basis: Basis
    lattice: Lattice | None
    adapter: Adapter | None
    fields: bool

    def check_size(self, frames: int, coords: Any) -> None:
        """Raise if so many frames at ``coords`` could not be held."""
        entries, points = len(self.basis.mean), len(self.basis.grid.weights)
        if coords is not None:
            entries = entries // points * len(self.basis.checked(coords))
        remedy = "Ask for fewer times, points or starts at once, or use stream."
        check_size("The forecast", frames * entries, remedy)

    def decoder(self, coords: Any, frame: tuple[int, ...]) -> Decoder:
        """For frames at ``coords`` or, without them, of the shape ``frame``."""
        basis, lattice = self.basis, self.lattice
        own = basis.restore if self.fields else basis.frames
        if coords is not None:
            points = self._within_walls(basis.checked(coords))
            if not self.fields:
                return basis.at(points).frames
            return lambda features: _at_coords(basis, lattice, own(features), points)
        other = _other_lattice(basis, lattice, self.adapter, frame)
        if lattice is None or other is None:
            return own
        return lambda features: _resized(own(features), lattice, other)

    def read(self, frames: Tensor, coords: Any) -> tuple[Tensor, Basis | None]:
        """First frames ``(batch, k, ...)`` on the fitted points, or else with a basis on theirs."""
        basis, frame = self.basis, tuple(frames.shape[2:])
        if frame == basis.frame:
            return frames, None
        complete = not frames.isnan().any()
        if coords is not None and frame == basis.grid.reshaped(basis.frame, len(as_coords(coords))):
            points = basis.checked(coords)
            if self.fields and complete and len(points) >= len(basis.grid.weights):
                return _from_coords(basis, frames, points), None
            return frames, basis.at(coords)
        if self.lattice and (other := _other_lattice(basis, self.lattice, self.adapter, frame)):
            if not complete:
                raise InputError(
                    f"start has gaps, and frames of shape {frame} where the data had "
                    f"{basis.frame}. Flatten its points, and pass their places as coords=."
                )
            return _resized(frames, other, self.lattice), None
        raise InputError(
            f"start has shape {tuple(frames.shape[1:])}. Pass (k, *frame) with frames of shape "
            f"{basis.frame}. One frame needs a leading axis, and several starts go in a list. For "
            "frames on other points, give those to forecast as coords=."
        )

    def _within_walls(self, points: Tensor) -> Tensor:
        if self.lattice and (past := self.lattice.past_a_wall(points)).any():
            raise InputError(
                f"coords has the point {points[past][0].tolist()}, beyond a wall of the fitted "
                "field. If its own points were not given, they were taken to leave out the right "
                "end, as an operator's do: fit it with coords=."
            )
        return points


def _at_coords(basis: Basis, lattice: Lattice | None, frames: Tensor, coords: Tensor) -> Tensor:
    """``(batch, time, *frame)`` at ``coords``, whose length the point axis takes."""
    rows = frames.flatten(0, 1).reshape(-1, len(basis.mean))
    if lattice is None:
        moved = interpolate(rows.T, basis.frame, basis.grid, coords, basis.scale).T.to(frames)
    else:
        moved = lattice.at(rows, coords)
    return moved.reshape(*frames.shape[:2], *basis.grid.reshaped(basis.frame, len(coords)))


def _from_coords(basis: Basis, frames: Tensor, coords: Tensor) -> Tensor:
    """The inverse of ``_at_coords``, for complete frames."""
    assert basis.grid.coords is not None
    frame, columns = tuple(frames.shape[2:]), rearrange(frames, "b t ... -> (...) (b t)")
    given = Grid(basis.grid.axes[:1] or (0,), torch.ones(len(coords)), coords)
    moved = interpolate(columns, frame, given, basis.grid.coords)
    return moved.T.reshape(*frames.shape[:2], *basis.frame).to(frames)


def _other_lattice(
    basis: Basis, lattice: Lattice | None, adapter: Adapter | None, frame: tuple[int, ...]
) -> Lattice | None:
    """The lattice of frames at another resolution, if the host's own grid says where they lie."""
    if lattice is None or adapter is None or len(frame) != len(basis.frame) or frame == basis.frame:
        return None
    own, axes = adapter.grid(basis.frame), basis.grid.axes
    if own is None or own.coords is None or basis.grid.coords is None or own.axes != axes:
        return None
    channels = all(frame[i] == size for i, size in enumerate(basis.frame) if i not in axes)
    space = tuple(frame[axis] for axis in axes)
    if not channels or min(space) < 4 or not torch.equal(own.coords, basis.grid.coords):
        return None
    if (theirs := adapter.grid(frame)) is None or theirs.coords is None:
        return None
    # Both must tile one box, as an operator's grids do.
    cells = torch.tensor(lattice.spacing) * torch.tensor(lattice.space) / torch.tensor(space)
    reached = (theirs.coords[-1] - theirs.coords[0]).float()
    if not torch.allclose(reached, cells * (torch.tensor(space) - 1), rtol=1e-4):
        return None
    return replace(lattice, frame=frame, space=space)


def _resized(frames: Tensor, source: Lattice, target: Lattice) -> Tensor:
    """``(batch, time, *frame)`` from one lattice to another over the same box."""
    moved = source.resized(frames.flatten(0, 1), target.space)
    return moved.reshape(*frames.shape[:2], *target.frame)
