"""Modes driven by a forcing that depends on the state, within a limit on the energy."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from modegraft.modal.amplitudes import to_complex, to_real
from modegraft.modal.bottleneck import ModalBottleneck
from modegraft.modal.poles import growth, held_response

Forcing = Callable[[Tensor, Tensor], Tensor]
"""A state and its free step, each ``(batch, features)``, to what the forcing adds to that step."""

ON_GRID = 1e-3


class ClosedLoop(nn.Module):
    """q[k+1] = α q[k] + f[k], scaled back whenever ‖a[k+1]‖ would exceed max(radius, ‖a[k]‖).

    Here a are the features, which show the whole state. So ‖a‖ never exceeds the larger of
    ``radius`` and its first value, whatever the forcing, and inside the ball anything goes.
    """

    inverse: Tensor
    radius: Tensor

    def __init__(self, bottleneck: ModalBottleneck, radius: float) -> None:
        super().__init__()
        self.register_buffer("inverse", torch.linalg.pinv(to_real(bottleneck.mixing.conj())))
        self.register_buffer("radius", torch.tensor(radius, dtype=torch.float64))

    def forward(
        self, bottleneck: ModalBottleneck, forcing: Forcing, state: Tensor, ticks: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Roll ``(batch, features)`` out to ``ticks`` ``(batch, time)``.

        The forcing is evaluated at whole steps and held between them, so the value at one time
        does not depend on which others were asked for.

        Returns:
            ``(batch, time, features)``, and the mean square of the share that was scaled away.
        """
        poles, offset = bottleneck.poles(), bottleneck.offset
        matrix = self.step_matrix(bottleneck)
        whole = (ticks + ON_GRID).floor().long()
        part = ticks - whole
        between = part > ON_GRID
        steps = int((whole + between).max())
        wanted = set(whole.unique().tolist())

        states, pushes, excess = [], [], state.new_zeros(())
        for step in range(steps + 1):
            free = torch.addmm(offset, state - offset, matrix)
            push = forcing(state, free) if step < steps else torch.zeros_like(state)
            if step in wanted:
                states.append(state)
                pushes.append(push)
            if step < steps:
                state, share = self._limited(free + push, state)
                excess = excess + (1 / share - 1).square().mean() / steps

        where = torch.arange(len(state))[:, None], whole.unique(return_inverse=True)[1]
        result = torch.stack(states, 1)[where]
        if between.any():
            drive = self._amplitudes(torch.stack(pushes, 1)[where])
            held = held_response(poles, part) / held_response(poles, part.new_ones(()))
            moved = self._amplitudes(result - offset) * growth(poles, part) + drive * held
            inner = self._limited(bottleneck.decode(moved), result)[0]
            result = inner.where(between[..., None], result)
        return result, excess

    def step_matrix(self, bottleneck: ModalBottleneck) -> Tensor:
        """The free step, as the matrix that multiplies rows of features less the offset."""
        stepped = (bottleneck.mixing * bottleneck.poles().exp()).conj()
        return (to_real(stepped) @ self.inverse.double()).T

    def _amplitudes(self, features: Tensor) -> Tensor:
        return to_complex(features @ self.inverse.double().T)

    def _limited(self, proposed: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        allowed = state.norm(dim=-1, keepdim=True).maximum(self.radius)
        share = allowed / proposed.norm(dim=-1, keepdim=True).maximum(allowed)
        return proposed * share, share
