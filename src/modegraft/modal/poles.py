"""Poles that are stable for any parameter values, and their exact step."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, softplus

MIN_DECAY = 1e-12
# The least decay rate that a fit may return: softplus must have something left to reach.
STABLE = 2 * MIN_DECAY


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


def growth(poles: Tensor, ticks: Tensor, reach: Tensor | None = None) -> Tensor:
    """exp(pole t), complex128 ``(..., modes)``, for ``ticks`` of any shape, up to ``reach``."""
    # Single precision loses the phase after about a million steps.
    ticks, poles = ticks.double()[..., None], poles.to(torch.cdouble)
    ticks = ticks if reach is None else ticks.minimum(reach)
    # Real functions are vectorised, and several times faster than the complex exponential.
    size, phase = (ticks * poles.real).clamp(min=-230).exp(), ticks * poles.imag
    return torch.complex(size * phase.cos(), size * phase.sin())


def held_response(poles: Tensor, ticks: Tensor) -> Tensor:
    """∫ exp(pole s) ds from 0 to t: the amplitude that a constant unit forcing builds up."""
    return (ticks.double()[..., None] * poles).expm1() / poles


def forced_response(poles: Tensor, ticks: Tensor, drive: Tensor) -> Tensor:
    """Solve dq/dt = pole q + drive from q = 0, exactly, with the drive held between ticks.

    Args:
        poles: Complex, ``(modes,)``.
        ticks: ``(batch, time)``, evenly spaced or not.
        drive: Complex, ``(..., batch, time, modes)``.

    Returns:
        The same shape as ``drive``.
    """
    gap = even_gap(ticks)
    gaps = ticks.diff(prepend=ticks[:, :1]) if gap is None else gap.reshape(1, 1)
    held = pad(drive[..., :-1, :], (0, 0, 1, 0))
    return scan(growth(poles, gaps), held_response(poles, gaps) * held)


def even_gap(ticks: Tensor) -> Tensor | None:
    """The 0-d gap between all of ``(batch, time)``, if there is just one."""
    if ticks.shape[1] < 2 or torch.compiler.is_compiling():
        return None
    gaps = ticks.diff()
    return gaps.mean() if gaps.max() - gaps.min() < 1e-9 else None


def scan(factor: Tensor, term: Tensor) -> Tensor:
    """q[k] = factor[k] q[k-1] + term[k] along axis -2, by halving: linear work, few calls.

    ``factor`` may have length 1 there.
    """
    if (length := term.shape[-2]) == 1:
        return term
    first = second = factor
    if factor.shape[-2] > 1:
        first, second = _paired(factor)
    early, late = _paired(term)
    odd = scan(first * second, late.addcmul(second, early))
    even = early.addcmul(first, pad(odd[..., :-1, :], (0, 0, 1, 0)))
    both = torch.stack([even, odd], dim=-2).flatten(-3, -2)
    return both[..., :length, :] if length % 2 else both


def _paired(values: Tensor) -> tuple[Tensor, ...]:
    whole = pad(values, (0, 0, 0, 1)) if values.shape[-2] % 2 else values
    return whole.unflatten(-2, (-1, 2)).unbind(-2)
