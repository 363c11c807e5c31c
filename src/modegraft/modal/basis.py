"""The spatial basis: frames to a few coefficients and back."""

from __future__ import annotations

import torch
from einops import einsum
from torch import Tensor, nn

from modegraft.data.grid import Grid

ALWAYS_KEPT = 8


class Basis(nn.Module):
    """u = mean + scale Φa, with ΦᵀWΦ = I under the quadrature weights W, which sum to 1.

    Args:
        rows: Complete, flattened frames, ``(frames, entries)``.
        frame: The shape of a frame.
        grid: Its points. Each channel gets its own ``scale``.
        most: A limit on the number of coefficients.
        tolerance: Directions weaker than this share of the strongest are dropped.
    """

    mean: Tensor
    scale: Tensor
    weights: Tensor
    table: Tensor

    def __init__(
        self, rows: Tensor, frame: tuple[int, ...], grid: Grid, most: int, tolerance: float
    ) -> None:
        super().__init__()
        self.frame, self.grid = frame, grid
        layout = grid.layout(frame)
        weights = (grid.weights / grid.weights.sum())[:, None]
        mean = rows.mean(0)
        rows = rows - mean
        size = rows.abs().amax().clamp(min=torch.finfo(rows.dtype).tiny)
        variance = (rows / size).square().mean(0).double().reshape(layout)
        spread = (variance * weights).sum(1, keepdim=True).sqrt() * size
        # A channel that varies by rounding error alone must not be blown up.
        level = mean.abs().reshape(layout).amax(1, keepdim=True).double()
        varies = spread > 8 * torch.finfo(rows.dtype).eps * level
        scale = spread.where(varies, level.where(level > 0, size))
        weights = weights.expand(layout).flatten()
        self.register_buffer("mean", mean)
        self.register_buffer("scale", scale.expand(layout).flatten().to(rows.dtype))
        self.register_buffer("weights", (weights / weights.sum()).to(rows.dtype))
        rows = rows / self.scale * varies.expand(layout).flatten()
        self.register_buffer("table", _principal_shapes(rows, self.weights, most, tolerance))

    def standardize(self, frames: Tensor) -> Tensor:
        """``(..., *frame)`` to ``(..., entries)``, centred and scaled."""
        flat = frames.reshape(*frames.shape[: frames.ndim - len(self.frame)], len(self.mean))
        return (flat.to(self.mean.dtype) - self.mean) / self.scale

    def project(self, standard: Tensor) -> Tensor:
        """ΦᵀWu: standardized ``(..., entries)`` to ``(..., rank)``, in float64."""
        return ((standard.to(self.table.dtype) * self.weights) @ self.table).double()

    def overlap(self, seen: Tensor) -> Tensor:
        """ΦᵀWΦ over the entries that are ``seen``: ``(..., entries)`` to ``(..., rank, rank)``."""
        table = self.table.double()
        return einsum((seen * self.weights).double(), table, table, "... n, n r, n s -> ... r s")

    def expand(self, coefficients: Tensor) -> Tensor:
        """Φa: ``(..., rank)`` to standardized ``(..., *frame)``."""
        flat = coefficients.to(self.table.dtype) @ self.table.T
        return flat.reshape((*flat.shape[:-1], *self.frame))

    def frames(self, coefficients: Tensor) -> Tensor:
        """``(..., rank)`` to ``(..., *frame)``, in the data's units."""
        mean, scale = self.mean.reshape(self.frame), self.scale.reshape(self.frame)
        return torch.addcmul(mean, scale, self.expand(coefficients))

    def truncate(self, rank: int) -> None:
        """Keep the first ``rank`` directions."""
        self.table = self.table[:, :rank].contiguous()


def _principal_shapes(rows: Tensor, weights: Tensor, most: int, tolerance: float) -> Tensor:
    """The leading directions under the weights, without the trailing ones that are noise."""
    weighted = rows * weights.sqrt()
    if min(rows.shape) > 2 * most:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            courses, strength, shapes = torch.svd_lowrank(weighted, q=most + 8, niter=2)
    else:
        courses, strength, shapes = torch.linalg.svd(weighted.double(), full_matrices=False)
        shapes = shapes.T
    # Signal is strong, or else resembles itself one or two frames later, which noise does not.
    memory = torch.stack([(courses[lag:] * courses[:-lag]).sum(0) for lag in (1, 2)]).abs().amax(0)
    signal = (strength > 3 * strength.median()) | (memory > max(4 / len(rows) ** 0.5, 0.1))
    signal[:ALWAYS_KEPT] = True
    signal &= strength > tolerance * strength[0]
    rank = min(int(signal.nonzero().max()) + 1 if signal.any() else 1, most)
    return (shapes[:, :rank] / weights.sqrt()[:, None]).to(rows.dtype)
