"""The modal bottleneck as a plain module on feature sequences."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from modegraft.modal.amplitudes import normal_equations, to_complex, to_real
from modegraft.modal.modes import Modes
from modegraft.modal.poles import Poles, growth

POLE_PACE = 0.1


class ModalBottleneck(nn.Module):
    """Features a(t) = offset + Re(C q(t)), where the amplitudes q decay freely.

    Time is in steps, and everything is float64.
    """

    offset: Tensor
    mixing_parts: Tensor
    precision: Tensor

    def __init__(self, modes: Modes) -> None:
        super().__init__()
        # Nearly parallel shapes magnify any change of their poles, so those poles move slowly.
        inverse = torch.linalg.pinv(to_real(modes.mixing.conj()))
        sensitivity = to_complex(inverse.T).norm(dim=0) * modes.mixing.norm(dim=0)
        self.poles = Poles(modes.poles, POLE_PACE / sensitivity.clamp(min=1))
        self.register_buffer("offset", modes.offset.clone())
        self.register_buffer("mixing_parts", to_real(modes.mixing))
        self.register_buffer("precision", modes.precision())

    @property
    def mixing(self) -> Tensor:
        """C, complex ``(features, modes)``."""
        return to_complex(self.mixing_parts.double())

    def forward(self, start: Tensor, ticks: Tensor) -> Tensor:
        """Continue ``(batch, k, features)``, seen at ``ticks[:k]``, to every tick."""
        ticks = (ticks - ticks[0]).expand(len(start), -1)
        amplitudes = self.encode(start, ticks[:, : start.shape[1]])
        return self.decode(self.advance(amplitudes, ticks)).to(start.dtype)

    def encode(self, start: Tensor, ticks: Tensor, overlap: Tensor | None = None) -> Tensor:
        """The most probable amplitudes at tick 0, complex ``(batch, modes)``.

        What the frames leave open, such as the velocity behind one displacement, is settled by
        how the amplitudes were distributed in the data.

        Args:
            start: ``(batch, k, features)``.
            ticks: ``(batch, k)``.
            overlap: See ``normal_equations``.
        """
        offset = self.offset.double() if overlap is None else overlap @ self.offset.double()
        decays = growth(self.poles(), ticks)
        matrix, right = normal_equations(self.mixing, decays, start - offset, overlap)
        return to_complex(torch.linalg.solve(matrix + self.precision, right))

    def advance(self, amplitudes: Tensor, ticks: Tensor) -> Tensor:
        """q(t) = q(0) exp(pole t): ``(batch, modes)`` to ``(batch, time, modes)``."""
        return amplitudes[:, None] * growth(self.poles(), ticks)

    def decode(self, amplitudes: Tensor) -> Tensor:
        """Complex ``(..., modes)`` to ``(..., features)``."""
        return self.offset + to_real(amplitudes) @ to_real(self.mixing.conj()).T
