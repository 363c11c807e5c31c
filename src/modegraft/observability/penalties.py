"""Loss terms on the spectrum of S = AᵀA / M, where A holds K modes at M centred states."""

import torch
from torch import Tensor

DELTA = 1e-4
FLOOR = 0.1


def mode_variances(values: Tensor) -> Tensor:
    """The eigenvalues of S, rising, for mode values ``(states, modes)``."""
    centred = values - values.mean(0)
    # Unlike eigenvectors, eigenvalues have a finite gradient where they coincide.
    return torch.linalg.eigvalsh(centred.T @ centred / len(values))


def separation(variances: Tensor) -> Tensor:
    """-log(σ_min² + δ) + ‖S - I‖²_F: modes should be distinguishable and orthonormal."""
    return -(variances[0].clamp(min=0) + DELTA).log() + (variances - 1).square().sum()


def collapse(variances: Tensor) -> Tensor:
    """The same two terms as hinges, which vanish once every mode's spread exceeds ``FLOOR``."""
    relative = variances.clamp(min=0) / FLOOR**2
    return (-(relative[0] + DELTA).log()).relu() + (1 - relative).relu().square().sum()


def whitening(starts: Tensor) -> tuple[Tensor, Tensor]:
    """A matrix that gives ``starts`` ``(batch, modes)`` unit covariance, and their mean variance.

    Where the starts say nothing (too few of them, or augmented with zeros) their size stands in.
    """
    size = starts.square().mean()
    size = size.where(size > 0, 1.0)
    identity = torch.eye(starts.shape[1]).to(starts)
    if len(starts) <= 2 * starts.shape[1]:
        return identity / size.sqrt(), size
    spread = starts.var(0)
    spread = spread.where(spread > 1e-12 * size, size).sqrt()
    standard = (starts - starts.mean(0)) / spread
    power, axes = torch.linalg.eigh(standard.T @ standard / len(starts))
    return axes / power.where(power > 1e-3, 1.0).sqrt() / spread[:, None], spread.square().mean()
