"""Vibrating structures whose modes are known in closed form."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Structure:
    """Standing waves on the unit interval, with orthonormal shapes.

    Attributes:
        name: What it is.
        frequencies: ``(modes,)``, in cycles per unit of time.
        decay_rates: ``(modes,)``.
        phase: The shapes are √2 sin(nπx + phase).
    """

    name: str
    frequencies: Tensor
    decay_rates: Tensor
    phase: float

    def shapes(self, x: Tensor) -> Tensor:
        """``(modes, points)``."""
        orders = torch.arange(1, len(self.frequencies) + 1)[:, None]
        return math.sqrt(2) * torch.sin(math.pi * orders * x + self.phase)

    def motion(self, count: int, t: Tensor, x: Tensor, generator: torch.Generator) -> Tensor:
        """``(count, time, points)``, each from a random displacement and velocity."""
        size = count, 1, len(self.frequencies)
        starts = torch.randn(size, dtype=torch.cdouble, generator=generator)
        poles = torch.complex(-self.decay_rates, math.tau * self.frequencies)
        return (starts * (t[:, None] * poles).exp()).real @ self.shapes(x)


def pinned_beam() -> Structure:
    """u_tt + c u_t + κ u_xxxx = 0, pinned at both ends, with damping that rises with frequency."""
    natural = math.tau * 0.6 * torch.arange(1, 6, dtype=torch.float64) ** 2
    decay = 0.04 + 0.004 * natural
    return Structure("beam", (natural**2 - decay**2).sqrt() / math.tau, decay, phase=0.0)


def damped_sinusoids() -> Structure:
    """Five unrelated frequencies, two of them close."""
    frequencies = torch.tensor([1.1, 3.7, 4.3, 8.9, 13.1], dtype=torch.float64)
    decay = torch.tensor([0.15, 0.05, 0.3, 0.1, 0.4], dtype=torch.float64)
    return Structure("sinusoids", frequencies, decay, phase=math.pi / 2)
