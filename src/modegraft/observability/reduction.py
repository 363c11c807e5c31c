"""Bring latent states of any size down to a small table of float64 vectors."""

import math
from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

MAX_WIDTH = 128


def narrow(vectors: Tensor) -> Tensor:
    """``(..., width)`` in float64, summed with fixed random signs into at most ``MAX_WIDTH``.

    This count sketch keeps lengths on average, and so keeps the spectrum of any dynamics of lower
    rank. Unlike a dense projection, it costs no more than reading the vectors.
    """
    width = vectors.shape[-1]
    if width <= MAX_WIDTH:
        return vectors.double()
    signed = torch.nn.functional.pad(
        vectors * _signs(width, vectors.device), (0, -width % MAX_WIDTH)
    )
    return signed.unflatten(-1, (-1, MAX_WIDTH)).sum(-2).double()


def stacked(blocks: Sequence[Tensor]) -> Tensor:
    """Blocks ``(samples, time, dim)`` as one table ``(rows, dim)``."""
    flat = [block.flatten(0, 1) for block in blocks]
    return torch.cat(flat) if flat[1:] else flat[0]


def finite(table: Tensor) -> Tensor:
    """The rows of ``(rows, dim)`` that hold neither NaN nor infinity."""
    return table if math.isfinite(table.detach().sum()) else table[table.isfinite().all(1)]


def covariance(table: Tensor) -> Tensor:
    """AᵀA / M for the M centred rows A of ``(rows, dim)``."""
    centred = table - table.mean(0)
    return centred.T @ centred / max(len(table), 1)


def principal_axes(table: Tensor) -> tuple[Tensor, Tensor]:
    """The falling variances ``(dim,)`` of ``(rows, dim)``, and their axes as columns."""
    variances, axes = torch.linalg.eigh(covariance(table))
    return variances.flip(0), axes.flip(1)


@lru_cache(maxsize=8)
def _signs(width: int, device: torch.device) -> Tensor:
    bits = torch.randint(2, (width,), generator=torch.Generator().manual_seed(0))
    return (2.0 * bits - 1).to(device)
