"""Poles that are stable for any parameter values, and their exact step."""

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

MIN_DECAY = 1e-12


class Poles(nn.Module):
    """-σ + jω with σ = softplus(a) + ε and ω = softplus(b), in radians per step.

    Args:
        start: Complex, ``(modes,)``. A pole that starts real stays real.
        pace: ``(modes,)``, how far a and b move per unit change of the parameter.
    """

    origin: Tensor
    pace: Tensor
    oscillates: Tensor

    def __init__(self, start: Tensor, pace: Tensor | float = 1.0) -> None:
        super().__init__()
        rates = torch.stack([-start.real - MIN_DECAY, start.imag]).double().clamp(min=MIN_DECAY)
        self.register_buffer("origin", rates + (-rates).expm1().neg().log())
        self.register_buffer("pace", torch.ones_like(rates) * pace)
        self.register_buffer("oscillates", start.imag > 0)
        # Learning a departure means that weight decay pulls towards the start.
        self.departure = nn.Parameter(torch.zeros_like(rates))

    def forward(self) -> Tensor:
        """Complex128, ``(modes,)``."""
        decay, frequency = softplus((self.origin + self.pace * self.departure).double())
        return torch.complex(-decay - MIN_DECAY, frequency * self.oscillates)


def growth(poles: Tensor, ticks: Tensor) -> Tensor:
    """exp(pole t), complex128 ``(..., modes)``, for ``ticks`` of any shape."""
    # Single precision loses the phase after about a million steps.
    return (ticks.double()[..., None] * poles.to(torch.cdouble)).exp()


def held_response(poles: Tensor, ticks: Tensor) -> Tensor:
    """∫ exp(pole s) ds from 0 to t: the amplitude that a constant unit forcing builds up."""
    return (ticks.double()[..., None] * poles).expm1() / poles
