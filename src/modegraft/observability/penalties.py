"""Loss terms on how well modes can be told apart."""

import torch
from torch import Tensor

DELTA = 1e-4
ALPHA = 0.1
FLOOR = 0.1


def singular_values(values: Tensor) -> Tensor:
    """The squared singular values of A ``(states, channels)``, rising."""
    small = values.T @ values if len(values) >= values.shape[1] else values @ values.T
    return torch.linalg.eigvalsh(small).clamp(min=0)


def separation(values: Tensor) -> Tensor:
    """-log(σ_min(A)² + δ) + α‖AᵀA - I‖²_F, for modes at states, A ``(states, channels)``."""
    identity = torch.eye(values.shape[1], dtype=values.dtype, device=values.device)
    orthogonality = (values.T @ values - identity).square().sum()
    return -(singular_values(values)[0] + DELTA).log() + ALPHA * orthogonality


def spread(variances: Tensor, size: Tensor | float) -> Tensor:
    """The mean of log(1 + size / variance). Like -log σ², but it lets go above ``size``."""
    return (size / (variances + DELTA)).log1p().mean()


def collapse(variances: Tensor) -> Tensor:
    """Both terms of ``separation`` as hinges, 0 once each of the variances is ``FLOOR``²."""
    relative = variances / FLOOR**2
    return (-(relative.min() + DELTA).log()).relu() + (1 - relative).relu().square().sum()
