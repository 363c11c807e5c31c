"""Systems whose data can be generated anywhere, in a second."""

import math

import torch
from torch import Tensor

TWO_TONE = (0.995, 0.9), (0.98, 0.37)
"""The modulus and angle of each eigenvalue."""


def two_tone(count: int, length: int, generator: torch.Generator) -> Tensor:
    """Two damped rotations, the second faint, seen through 12 saturating sensors.

    Returns:
        ``(count, length, 12)``.
    """
    poles = torch.tensor([complex(math.log(modulus), angle) for modulus, angle in TWO_TONE])
    starts = torch.view_as_complex(torch.randn(count, 1, 2, 2, generator=generator))
    states = torch.view_as_real(starts * (torch.arange(length)[:, None] * poles).exp()).flatten(2)
    sensors = torch.randn(4, 12, generator=generator) * torch.tensor([1, 1, 0.15, 0.15])[:, None]
    return torch.tanh(0.5 * states @ sensors)


def advection_diffusion(count: int, length: int, step: float, generator: torch.Generator) -> Tensor:
    """u_t + (1 + sin(2πx) / 2) u_x = 0.001 u_xx on a periodic unit interval.

    Returns:
        ``(count, length, 1, 64)``, each started from four random Fourier modes.
    """
    x = torch.arange(64, dtype=torch.float64) / 64
    wavenumbers = 2j * math.pi * torch.arange(33, dtype=torch.float64)
    transform = torch.fft.rfft(torch.eye(64, dtype=torch.float64))
    slope, bend = (torch.fft.irfft(transform * wavenumbers**order) for order in (1, 2))
    flow = torch.matrix_exp(step * (1e-3 * bend - slope * (1 + torch.sin(math.tau * x) / 2)))
    spectrum = torch.zeros(count, 33, dtype=torch.cdouble)
    spectrum[:, 1:5] = 32 * torch.randn(count, 4, dtype=torch.cdouble, generator=generator)
    frames = [torch.fft.irfft(spectrum)]
    for _ in range(length - 1):
        frames.append(frames[-1] @ flow)
    return torch.stack(frames, dim=1)[:, :, None].float()


def with_noise(values: Tensor, level: float, generator: torch.Generator) -> Tensor:
    """Add white noise of ``level`` times the values' standard deviation."""
    noise = torch.randn(values.shape, generator=generator, dtype=values.dtype)
    return values + level * values.std() * noise
