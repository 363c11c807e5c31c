"""The data as a closed loop sees it, in which one frame is the whole state."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from modegraft.data.lattice import Lattice
from modegraft.data.trajectories import Trajectories
from modegraft.data.windows import Batch, Windows, regular
from modegraft.modal.direct import DirectFit

# Values that calibration and the search for a law look at.
MAX_VALUES = 8_000_000
SAMPLE_VALUES = 1_000_000
MAX_FADE = 0.999


@dataclass(frozen=True)
class State:
    """A direct fit from ``fit_state``, and what follows from it."""

    found: DirectFit

    @cached_property
    def thinned(self) -> Trajectories:
        """Complete, flat and standardized frames, with standardized inputs: all, or some runs."""
        (data, basis), (mean, spread) = (
            (self.found.data, self.found.basis),
            self.found.data.input_units,
        )
        most, pieces = max(MAX_VALUES // len(basis.mean), 32), []
        length = max(most // 8, 4) if data.frames > most else data.frames
        for index, t in enumerate(data.times):
            pieces += [
                (index, slice(first, first + length)) for first in range(0, len(t) - 1, length)
            ]
        pieces = pieces[:: -(-data.frames // most)]
        part, values = data.part(pieces), []
        for frames, (index, run) in zip(part.values, pieces, strict=True):
            standard, filled = basis.standardize(frames), self.found.series.values[index, run]
            if (missing := standard.isnan()).any():
                standard = standard.where(~missing, basis.flat(filled[: len(standard)]))
            values.append(standard)
        return Trajectories(values, part.times, [(f - mean) / spread for f in part.inputs])

    @cached_property
    def pairs(self) -> Batch:
        """Some of those frames with their successors."""
        count = min(max(SAMPLE_VALUES // len(self.found.basis.mean), 8), 256)
        frames, ticks, inputs = Windows(regular(self.thinned)).spread(count, 2)
        return Batch(frames.double(), ticks, inputs)

    @property
    def sample(self) -> Tensor:
        """Some of those frames, ``(frames, entries)``."""
        return self.pairs.frames[:, 0]

    @cached_property
    def lattice(self) -> Lattice | None:
        """The frames' points, if they are evenly spaced."""
        basis = self.found.basis
        return Lattice.find(basis.grid, basis.restore(self.sample).nan_to_num().double())

    @cached_property
    def radius(self) -> float:
        """Twice the largest norm of a standardized frame."""
        whole = (torch.cat(self.thinned.values).square() @ self.found.basis.weights).sqrt().max()
        return 2 * max(float(whole), float(self.found.series.rows.norm(dim=1).max()))

    @cached_property
    def fade(self) -> float:
        """The share of what the basis leaves out that is still there a step later."""
        basis, frames = self.found.basis, self.pairs.frames
        now, later = (frames - basis.flat(basis.project(frames))).unbind(1)
        weighted = now * basis.weights
        # Where the basis leaves nothing out of the data, other detail may as well persist.
        floor = 1e-10 * len(now)
        share = ((weighted * later).sum() + floor / 2) / ((weighted * now).sum() + floor)
        return float(share.clamp(0, MAX_FADE))
