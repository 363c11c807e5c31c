"""Modes as fitted to feature sequences."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from modegraft.modal.amplitudes import to_real
from modegraft.modal.poles import forced_response, growth
from modegraft.modal.series import Series


@dataclass(frozen=True)
class Modes:
    """a = offset + Re(mixing q) + feedthrough f, where dq/dt = poles q + gainsᵀf for inputs f.

    Attributes:
        poles: Complex, ``(modes,)``, per step. Real poles have an imaginary part of exactly 0.
        mixing: Complex, ``(features, modes)``.
        amplitudes: Complex, ``(batch, modes)``: q at the start of each sequence.
        gains: Complex, ``(inputs, modes)``.
        static: ``(1 + inputs, features)``: the offset, and then the feed-through of each input.
        noise: The variance of one feature's misfit.
    """

    poles: Tensor
    mixing: Tensor
    amplitudes: Tensor
    gains: Tensor
    static: Tensor
    noise: float = 0.0

    @staticmethod
    def none(series: Series) -> Modes:
        """No modes: only what is static in the series."""
        sequences, _, features = series.values.shape
        sizes = features, sequences, series.inputs.shape[2]
        empty = torch.zeros(0, dtype=torch.cdouble)
        mixing, amplitudes, gains = (empty.reshape(size, 0) for size in sizes)
        return Modes(empty, mixing, amplitudes, gains, series.split_rows[0])

    def __len__(self) -> int:
        return len(self.poles)

    def __getitem__(self, index: Tensor) -> Modes:
        return replace(self, **{name: part[..., index] for name, part in self._by_mode().items()})

    def __add__(self, other: Modes) -> Modes:
        theirs = other._by_mode()
        parts: dict[str, Any] = {
            name: torch.cat([x, theirs[name]], dim=-1) for name, x in self._by_mode().items()
        }
        return replace(self, **parts)

    @property
    def states(self) -> int:
        """The size of the real state, in which a conjugate pair counts twice."""
        return len(self) + int((self.poles.imag > 0).sum())

    def histories(self, series: Series) -> Tensor:
        """q at every frame, complex ``(frames, modes)``."""
        free = self.amplitudes[series.owners] * growth(self.poles, series.row_ticks)
        if not self.gains.numel():
            return free
        drive = series.inputs.to(self.gains.dtype) @ self.gains
        return free + forced_response(self.poles, series.ticks, drive)[series.valid]

    def rows(self, series: Series) -> Tensor:
        """The model's value at every frame, ``(frames, features)``."""
        moving = to_real(self.histories(series)) @ to_real(self.mixing.conj()).T
        return moving + series.static @ self.static

    def moment(self, series: Series) -> Tensor:
        """The second moment of the real amplitudes, ``(2 modes, 2 modes)``: the encoder's prior."""
        # Early frames count more, or modes that die quickly would look absent.
        weights = (1 + series.row_ticks).pow(-2 / 3)[:, None]
        states = to_real(self.histories(series))
        moment = states.T @ (states * weights) / weights.sum()
        power = moment.diagonal().reshape(2, len(self)).sum(0).repeat(2)
        # Room for unusual starts is in proportion to the data, not to modes that cancel.
        largest = series.variance * len(self.mixing) / self.mixing.abs().square().sum(0).repeat(2)
        return moment + (1e-2 * power.minimum(largest) + 1e-12 * power.sum() + 1e-100).diag()

    def _by_mode(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("poles", "mixing", "amplitudes", "gains")}


def mode_energy(histories: Tensor, shapes: Tensor) -> Tensor:
    """Each mode's ‖Re(shape q)‖² over all frames, from ``(frames, modes)``, ``(any, modes)``."""
    steady = histories.abs().square().sum(0) * shapes.abs().square().sum(0)
    return (steady + (histories.square().sum(0) * shapes.square().sum(0)).real).clamp(min=0) / 2
