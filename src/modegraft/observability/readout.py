"""The variances of a batch of states, and what a linear readout of them misses.

Both come from one matrix of moments and its Cholesky factor. Unlike an eigendecomposition, that
never makes the host wait for the device.
"""

from functools import lru_cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from modegraft.observability.ranks import Ranks

RIDGE = 1e-6
ROUNDING = 1e-12


def read_out(table: Tensor, width: int, blur: float, ranks: Ranks) -> tuple[Tensor, Tensor]:
    """Measure the finite rows of ``table``, over all ranks.

    Args:
        table: ``(rows, width + targets)`` in float64: coordinates of the states, then targets.
        width: How many coordinates.
        blur: The variance of the noise through which the readout sees them.
        ranks: Whose rows are pooled.

    Returns:
        The variance ``(width,)`` that each coordinate adds to those before it, which along
        principal axes is an eigenvalue of the covariance, and the variance ``(targets,)`` of each
        target that the readout misses.
    """
    # With a constant as the first coordinate, the factor centres the others.
    table = pad(table, (1, 0), value=1.0).where(table.detach().sum(1, True).isfinite(), 0.0)
    sums = ranks.summed(table.T @ table)
    ridge, scale = _ridges(width, len(sums), blur, table.device)
    moments = torch.addcmul(ridge, sums, scale / sums.detach()[0, 0].clamp(min=1))
    squares = torch.linalg.cholesky_ex(moments).L.square()
    return squares[0].diagonal()[1 : 1 + width], squares[-1, 1 + width :, 1 + width :].sum(1)


@lru_cache(maxsize=32)
def _ridges(width: int, size: int, blur: float, device: torch.device) -> tuple[Tensor, Tensor]:
    """What is added to the moments without and with the blur, and what they are multiplied by."""
    added = torch.full((1 + (size > 1 + width), size), RIDGE, dtype=torch.float64, device=device)
    added[:, :1], added[1:, 1 : 1 + width] = ROUNDING, blur
    return added.diag_embed(), 1 + ROUNDING * torch.eye(size, dtype=torch.float64, device=device)
