"""Feature sequences of unequal length, padded into one array."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

LONG_GAP = 20


@dataclass(frozen=True)
class Series:
    """Padded sequences in float64.

    Attributes:
        values: ``(batch, time, features)``, and 0 in the padding.
        ticks: ``(batch, time)``, steps since each sequence began. The padding repeats the last.
        valid: ``(batch, time)``, false in the padding.
        inputs: Known forcing, ``(batch, time, channels)``. There may be no channels.
        coverage: The share of the values that was observed. The rest was filled in.
        memory: The share of the noise that is still there one step later. 0 is white noise.
    """

    values: Tensor
    ticks: Tensor
    valid: Tensor
    inputs: Tensor
    coverage: float = 1.0
    memory: float = 0.0

    @staticmethod
    def from_rows(
        rows: Tensor, ticks: Tensor, valid: Tensor, inputs: Tensor, coverage: float = 1.0
    ) -> Series:
        """From all sequences' frames in order, ``(frames, features)``, and their inputs."""
        return Series(padded(rows, valid), ticks, valid, padded(inputs, valid), coverage)

    def with_rows(self, rows: Tensor) -> Series:
        """Other values at the same times, with white noise."""
        return replace(self, values=padded(rows, self.valid), memory=0.0)

    def opening(self, length: int) -> Series:
        """The first ``length`` frames of each sequence."""
        whole = self.values, self.ticks, self.valid, self.inputs
        values, ticks, valid, inputs = (part[:, :length] for part in whole)
        return replace(self, values=values, ticks=ticks, valid=valid, inputs=inputs)

    def at(self, ticks: Tensor) -> Series:
        """The same values at other ticks ``(frames,)``, counted from each sequence's first."""
        ticks = padded(ticks[:, None], self.valid)[..., 0]
        return replace(self, ticks=((ticks - ticks[:, :1]) * self.valid).cummax(1).values)

    def bursts(self) -> Series | None:
        """The runs between long gaps as sequences of their own, if there are such gaps."""
        first = self.row_ticks == 0
        gaps = self.row_ticks.diff(prepend=self.row_ticks[:1])
        begins = first | (gaps > max(LONG_GAP, self.valid.shape[1] / 10))
        lengths = begins.cumsum(0).bincount()[1:]
        if torch.equal(begins, first) or lengths.median() < 8 or self.inputs.shape[2]:
            return None
        valid = torch.arange(int(lengths.max())) < lengths[:, None]
        apart = Series.from_rows(self.rows, valid.double(), valid, self.rows[:, :0], self.coverage)
        return apart.at(self.row_ticks)

    @cached_property
    def rows(self) -> Tensor:
        """All frames, ``(frames, features)``."""
        return self.values[self.valid]

    @cached_property
    def row_ticks(self) -> Tensor:
        """The tick of each frame, ``(frames,)``."""
        return self.ticks[self.valid]

    @cached_property
    def owners(self) -> Tensor:
        """The sequence of each frame, ``(frames,)``."""
        return self.valid.nonzero()[:, 0]

    @cached_property
    def span(self) -> float:
        """The length of the longest sequence, in steps."""
        return float(self.ticks.max())

    @cached_property
    def variance(self) -> float:
        """The mean variance of a feature."""
        return max(float(self.rows.var(0).mean()), 1e-200)

    @cached_property
    def static(self) -> Tensor:
        """What acts without dynamics, a constant and the inputs: ``(frames, 1 + channels)``."""
        return torch.cat([torch.ones_like(self.rows[:, :1]), self.inputs[self.valid]], dim=1)

    def whiten(self, rows: Tensor) -> Tensor:
        """``(frames, any)`` less what noise with this ``memory`` carries from frame to frame."""
        if not self.memory:
            return rows
        carried = self._carried
        scale = ((1 - self.memory**2) / (1 - carried**2)).sqrt()
        white = rows * scale
        white[1:].addcmul_(rows[:-1], (carried * scale)[1:], value=-1)
        return white

    def split_static(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Regress whitened ``(frames, any)`` on ``static``: the coefficients, and what is left."""
        rows = self.whiten(rows)
        columns, inverse = self._static_regression
        coefficients = inverse @ rows
        return coefficients, torch.addmm(rows, columns, coefficients, alpha=-1)

    @cached_property
    def split_rows(self) -> tuple[Tensor, Tensor]:
        """``split_static`` of the frames."""
        return self.split_static(self.rows)

    @cached_property
    def _static_regression(self) -> tuple[Tensor, Tensor]:
        columns = self.whiten(self.static)
        return columns, torch.linalg.pinv(columns, rtol=1e-7)

    @cached_property
    def _carried(self) -> Tensor:
        gaps = self.ticks.diff(prepend=self.ticks[:, :1] - torch.inf)[self.valid]
        return (self.memory ** gaps.clamp(min=0.01))[:, None]

    @cached_property
    def regular(self) -> Series:
        """The same sequences, interpolated to whole steps. Steps inside a gap are not valid."""
        if ((self.ticks - torch.arange(self.ticks.shape[1]))[self.valid].abs() < 1e-3).all():
            return self
        # A long gap must not set the size of the array.
        length = min(round(self.span) + 1, 8 * self.ticks.shape[1])
        wanted = torch.arange(length, dtype=torch.float64).repeat(len(self.ticks), 1)
        after = torch.searchsorted(self.ticks, wanted).clamp(min=1)
        after = after.minimum(self.valid.sum(1, keepdim=True) - 1)
        early, late = self.ticks.gather(1, after - 1), self.ticks.gather(1, after)
        batch, share = torch.arange(len(after))[:, None], (wanted - early) / (late - early)
        values = self.values[batch, after - 1].lerp(self.values[batch, after], share[..., None])
        valid = torch.minimum((wanted - early).abs(), (late - wanted).abs()) < 0.75
        inputs = self.inputs[batch, after - (share < 0.5).long()]
        return Series(values * valid[..., None], wanted, valid, inputs, self.coverage)


def padded(rows: Tensor, valid: Tensor) -> Tensor:
    """``(frames, width)`` as ``(batch, time, width)`` in double precision, 0 where not valid."""
    rows = rows.to(torch.promote_types(rows.dtype, torch.float64))
    values = rows.new_zeros(*valid.shape, rows.shape[1])
    values[valid] = rows
    return values
