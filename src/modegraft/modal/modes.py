"""Feature sequences, and the modes that describe them."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from modegraft.modal.amplitudes import to_real
from modegraft.modal.poles import growth


@dataclass(frozen=True)
class Series:
    """Padded sequences in float64.

    Attributes:
        values: ``(batch, time, features)``, and 0 in the padding.
        ticks: ``(batch, time)``, steps since each sequence began.
        valid: ``(batch, time)``, false in the padding.
    """

    values: Tensor
    ticks: Tensor
    valid: Tensor

    @staticmethod
    def from_rows(rows: Tensor, ticks: Tensor, valid: Tensor) -> Series:
        """From all sequences' frames in order, ``(frames, features)``."""
        values = rows.new_zeros(*valid.shape, rows.shape[1], dtype=torch.float64)
        values[valid] = rows.double()
        return Series(values, ticks, valid)

    @property
    def rows(self) -> Tensor:
        """All frames, ``(frames, features)``."""
        return self.values[self.valid]

    def with_rows(self, rows: Tensor) -> Series:
        """Other values at the same times."""
        return Series.from_rows(rows, self.ticks, self.valid)

    def regular(self) -> Series:
        """The same sequences, interpolated to whole steps.

        Steps that fall deep inside a gap are marked as not valid.
        """
        if ((self.ticks - torch.arange(self.ticks.shape[1]))[self.valid].abs() < 1e-3).all():
            return self
        last = self.valid.sum(1, keepdim=True) - 1
        # A long gap must not set the size of the array.
        length = min(int(self.ticks.max().round()) + 1, 8 * self.ticks.shape[1])
        wanted = torch.arange(length, dtype=torch.float64).repeat(len(last), 1)
        after = torch.searchsorted(self.ticks.where(self.valid, torch.inf), wanted)
        after = after.clamp(min=1).minimum(last)
        early, late = self.ticks.gather(1, after - 1), self.ticks.gather(1, after)
        batch = torch.arange(len(last))[:, None]
        share = ((wanted - early) / (late - early))[..., None]
        values = self.values[batch, after - 1].lerp(self.values[batch, after], share)
        valid = torch.minimum((wanted - early).abs(), (late - wanted).abs()) < 0.75
        return Series(values * valid[..., None], wanted, valid)


@dataclass(frozen=True)
class Modes:
    """a(t) = offset + Re(mixing (amplitudes exp(poles t))), fitted to a ``Series``.

    Attributes:
        poles: Complex, ``(modes,)``, per step. Real poles have an imaginary part of exactly 0.
        mixing: Complex, ``(features, modes)``.
        offset: ``(features,)``.
        amplitudes: Complex, ``(batch, modes)``, at the start of each sequence.
        noise: The variance of one feature's misfit.
        span: The length of the longest sequence, in steps.
    """

    poles: Tensor
    mixing: Tensor
    offset: Tensor
    amplitudes: Tensor
    noise: float
    span: float

    def __len__(self) -> int:
        return len(self.poles)

    def __getitem__(self, index: Tensor) -> Modes:
        return replace(
            self,
            poles=self.poles[index],
            mixing=self.mixing[:, index],
            amplitudes=self.amplitudes[:, index],
        )

    def histories(self, series: Series) -> Tensor:
        """The amplitudes at every frame, complex ``(frames, modes)``."""
        batch = series.valid.nonzero()[:, 0]
        return self.amplitudes[batch] * growth(self.poles, series.ticks[series.valid])

    def rows(self, series: Series) -> Tensor:
        """The model's value at every frame, ``(frames, features)``."""
        return self.offset + to_real(self.histories(series)) @ to_real(self.mixing.conj()).T

    def energy(self, series: Series) -> Tensor:
        """Each mode's sum of squares over all frames, ``(modes,)``."""
        q, shapes = self.histories(series), self.mixing
        steady = q.abs().square().sum(0) * shapes.abs().square().sum(0)
        return (steady + (q.square().sum(0) * shapes.square().sum(0)).real).clamp(min=0) / 2

    def precision(self) -> Tensor:
        """Noise variance over the amplitudes' second moment: the encoder's prior."""
        # Early times count as much as late ones, or modes that die quickly would look absent.
        ticks = torch.linspace(0, 1, 64, dtype=torch.float64).pow(3) * self.span
        states = to_real(self.amplitudes[:512, None] * growth(self.poles, ticks)).flatten(0, 1)
        moment = states.T @ states / len(states)
        power = moment.diagonal().reshape(2, -1).sum(0).repeat(2)
        loading = 1e-2 * power + 1e-12 * power.sum() + 1e-100
        return self.noise * torch.linalg.inv(moment + loading.diag())
