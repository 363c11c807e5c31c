"""Bring latent states of any size down to a small table of float64 vectors."""

import math
from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from modegraft.latents import Latents

MAX_WIDTH = 128
MAX_ROWS = 1024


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


def trajectories(latents: Latents, states: Tensor | None = None) -> Tensor:
    """A pass's states, or others laid out like them, as ``(samples, time, dim)``."""
    return narrow(latents.vectors(latents.states if states is None else states))


def rows(blocks: Sequence[Tensor]) -> Tensor:
    """At most ``MAX_ROWS`` finite rows, spread over blocks ``(samples, time, dim)``."""
    flat = [block.flatten(0, 1) for block in blocks]
    table = flat[0] if len(flat) == 1 else torch.cat(flat)
    if len(table) > MAX_ROWS:
        # A stride that divided the length of a trajectory would always pick the same times.
        stride = math.ceil(len(table) / MAX_ROWS)
        while math.gcd(stride, blocks[0].shape[1]) > 1:
            stride += 1
        table = table[::stride]
    return finite(table)


def finite(table: Tensor) -> Tensor:
    """The rows of ``(rows, dim)`` that hold neither NaN nor infinity."""
    return table if math.isfinite(table.detach().sum()) else table[table.isfinite().all(1)]


def covariance(table: Tensor) -> Tensor:
    """AᵀA / M for the M centred rows A of ``(rows, dim)``."""
    centred = table - table.mean(0)
    return centred.T @ centred / len(table)


def rough_variance(states: Tensor) -> float:
    """The mean variance of ``(batch, time, *latent)`` across a few of its states."""
    few = states.detach()[:8, -4:]
    return float((few - few.mean((0, 1))).abs().square().mean())


def leading_variances(matrix: Tensor, count: int) -> Tensor:
    """The ``count`` largest eigenvalues of a covariance, rising."""
    # Unlike eigenvectors, eigenvalues have a finite gradient where they coincide.
    return torch.linalg.eigvalsh(matrix)[-count:].clamp(min=0)


def resolved(table: Tensor, cap: int) -> int:
    """How many directions, up to ``cap``, the rows of ``(rows, dim)`` are enough to measure."""
    return max(min(cap, table.shape[1], len(table) // 2), 1)


@lru_cache(maxsize=8)
def _signs(width: int, device: torch.device) -> Tensor:
    bits = torch.randint(2, (width,), generator=torch.Generator().manual_seed(0))
    return (2.0 * bits - 1).to(device)
