"""A user's call for a forecast, checked, and its features turned into frames."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from modegraft.adapter import Adapter
from modegraft.data.arrays import as_coords, as_inputs
from modegraft.data.lattice import Lattice
from modegraft.errors import InputError
from modegraft.modal.basis import Basis
from modegraft.points import at_coords, from_coords, other_lattice, resized

Decoder = Callable[[Tensor], Tensor]
"""Features ``(batch, time, any)`` to frames ``(batch, time, *frame)`` in the data's units."""


@dataclass(frozen=True)
class Places:
    """Where a model's frames lie, and whether its features are whole ``fields``."""

    basis: Basis
    lattice: Lattice | None
    adapter: Adapter | None
    fields: bool

    def decoder(self, coords: Any, frame: tuple[int, ...]) -> Decoder:
        """For frames at ``coords`` or, without them, of the shape ``frame``."""
        basis, lattice = self.basis, self.lattice
        own = basis.restore if self.fields else basis.frames
        if coords is not None and not self.fields:
            return basis.at(coords).frames
        if coords is not None:
            points = basis.checked(coords)
            return lambda features: at_coords(basis, lattice, own(features), points)
        other = other_lattice(basis, lattice, self.adapter, frame)
        if lattice is None or other is None:
            return own
        return lambda features: resized(own(features), lattice, other)

    def read(self, frames: Tensor, coords: Any) -> tuple[Tensor, Basis | None]:
        """First frames ``(batch, k, ...)`` on the fitted points, or else with a basis on theirs."""
        basis, frame = self.basis, tuple(frames.shape[2:])
        if frame == basis.frame:
            return frames, None
        complete = not frames.isnan().any()
        if coords is not None and frame == basis.grid.reshaped(basis.frame, len(as_coords(coords))):
            points = basis.checked(coords)
            if self.fields and complete and len(points) >= len(basis.grid.weights):
                return from_coords(basis, frames, points), None
            return frames, basis.at(coords)
        if self.lattice and (other := other_lattice(basis, self.lattice, self.adapter, frame)):
            if not complete:
                raise InputError(
                    f"start has gaps, and frames of shape {frame} where the data had "
                    f"{basis.frame}. Flatten its points, and pass their places as coords=."
                )
            return resized(frames, other, self.lattice), None
        raise InputError(
            f"start has shape {tuple(frames.shape[1:])}. Pass (k, *frame) with frames of shape "
            f"{basis.frame}. One frame needs a leading axis, and several starts go in a list."
        )


def check_starts(starts: list[Tensor], times: int) -> None:
    """Raise unless each start has something observed, at no more than ``times`` times."""
    for frames in starts:
        if len(frames) > times:
            raise InputError(
                f"start has shape {tuple(frames.shape)}. Pass (k, *frame) with k at most {times}, "
                "the length of t. One frame needs a leading axis, and several starts go in a list."
            )
        if frames.isnan().all():
            raise InputError("start is NaN throughout. Pass at least one observed value.")


def read_inputs(inputs: Any, channels: int, times: int, starts: int) -> Tensor | None:
    """``(starts, time, channels)``, or ``None`` for a model without inputs."""
    given = None if inputs is None else torch.stack(as_inputs(inputs, [times] * starts))
    check_channels(0 if given is None else given.shape[2], channels)
    return given


def check_channels(given: int, channels: int) -> None:
    """Raise unless as many inputs are given as were fitted."""
    if given != channels:
        raise InputError(
            f"This model was fitted with {channels} channels of inputs, and got {given}. "
            "Pass the same channels as inputs=, with one row for each time."
        )
