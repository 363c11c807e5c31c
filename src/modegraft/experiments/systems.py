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
    return sense(two_tone_states(count, length, generator), generator)


def two_tone_states(count: int, length: int, generator: torch.Generator) -> Tensor:
    """The state ``(count, length, 4)`` behind ``two_tone``, from Gaussian starts."""
    poles = torch.tensor([complex(math.log(modulus), angle) for modulus, angle in TWO_TONE])
    starts = torch.view_as_complex(torch.randn(count, 1, 2, 2, generator=generator))
    return torch.view_as_real(starts * (torch.arange(length)[:, None] * poles).exp()).flatten(2)


def sense(states: Tensor, generator: torch.Generator) -> Tensor:
    """12 saturating sensors of ``(..., 4)`` states, which see the last two entries faintly."""
    sensors = torch.randn(4, 12, generator=generator) * torch.tensor([1, 1, 0.15, 0.15])[:, None]
    return torch.tanh(0.5 * states @ sensors)


def pendulum(count: int, length: int, generator: torch.Generator) -> Tensor:
    """θ'' = -sin θ - θ' / 10, sampled every 0.25, from swings of up to 2.3 rad.

    Returns:
        ``(count, length, 2)``: the angle and its rate.
    """
    angle, rate = (2 * torch.rand(2, count, generator=generator) - 1) * torch.tensor([[2.0], [0.7]])
    frames = []
    for _ in range(length):
        frames.append(torch.stack([angle, rate], dim=1))
        for _ in range(25):
            rate = rate - 0.01 * (angle.sin() + 0.1 * rate)
            angle = angle + 0.01 * rate
    return torch.stack(frames, dim=1)


def circle_map(count: int, length: int, bend: float, generator: torch.Generator) -> Tensor:
    """Orbits ``(count, length)`` of T(x) = 2x + bend sin(2πx) mod 1, for ``|bend| < 1 / 2π``.

    Iterating T shifts one bit out of a float at each step, and ends at 0. So each orbit is built
    backwards from its end, through a random branch of the inverse, which contracts instead.
    """
    x = torch.rand(count, dtype=torch.float64, generator=generator)
    frames = []
    for _ in range(length):
        image = x + torch.randint(2, (count,), generator=generator)
        x = image / 2
        for _ in range(8):
            miss = 2 * x + bend * torch.sin(math.tau * x) - image
            x = x - miss / (2 + math.tau * bend * torch.cos(math.tau * x))
        frames.append(x)
    return torch.stack(frames[::-1], dim=1)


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
