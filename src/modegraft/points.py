"""Carry a model's frames to and from points other than the fitted ones."""

from dataclasses import replace

import torch
from einops import rearrange
from torch import Tensor

from modegraft.adapter import Adapter
from modegraft.data.grid import Grid
from modegraft.data.lattice import Lattice
from modegraft.modal.basis import Basis, interpolate


def at_coords(basis: Basis, lattice: Lattice | None, frames: Tensor, coords: Tensor) -> Tensor:
    """``(batch, time, *frame)`` at ``coords``, whose length the point axis takes."""
    rows = frames.flatten(0, 1).reshape(-1, len(basis.mean))
    if lattice is None:
        moved = interpolate(rows.T, basis.frame, basis.grid, coords, basis.scale).T.to(frames)
    else:
        moved = lattice.at(rows, coords)
    return moved.reshape(*frames.shape[:2], *basis.grid.reshaped(basis.frame, len(coords)))


def from_coords(basis: Basis, frames: Tensor, coords: Tensor) -> Tensor:
    """The inverse of ``at_coords``, for complete frames."""
    assert basis.grid.coords is not None
    frame, columns = tuple(frames.shape[2:]), rearrange(frames, "b t ... -> (...) (b t)")
    given = Grid(basis.grid.axes[:1] or (0,), torch.ones(len(coords)), coords)
    moved = interpolate(columns, frame, given, basis.grid.coords)
    return moved.T.reshape(*frames.shape[:2], *basis.frame).to(frames)


def other_lattice(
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


def resized(frames: Tensor, source: Lattice, target: Lattice) -> Tensor:
    """``(batch, time, *frame)`` from one lattice to another over the same box."""
    moved = source.resized(frames.flatten(0, 1), target.space)
    return moved.reshape(*frames.shape[:2], *target.frame)
