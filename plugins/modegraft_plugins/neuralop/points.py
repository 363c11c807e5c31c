"""Carry values between sets of points."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from modegraft import InputError

MAX_LATTICE = 64**3
RIDGE = 1e-3


def same_points(first: Tensor, second: Tensor) -> bool:
    """Whether two arrays ``(..., dim)`` list the same points in the same order, up to rounding."""
    if first is second:
        return True
    if first.numel() != second.numel() or first.shape[-1] != second.shape[-1]:
        return False
    gap = first.detach().flatten() - second.detach().flatten().to(first)
    return bool(gap.abs().max() <= 1e-6 * first.detach().abs().max())


def transfer(values: Tensor, source: Tensor, target: Tensor) -> Tensor:
    """``(batch, points, channels)`` at ``source`` to the same at ``target``, both ``(..., dim)``.

    Each result is a plane fitted to the nearest values, and is exact on a point of ``source``.
    """
    if same_points(source, target):
        return values
    from scipy.spatial import KDTree

    source, target = (x.detach().cpu().double().reshape(-1, x.shape[-1]) for x in (source, target))
    dim = source.shape[1]
    nearest = range(1, min(3 * dim + 1, len(source)) + 1)
    index = torch.as_tensor(KDTree(source.numpy()).query(target.numpy(), list(nearest))[1])
    offsets = source[index] - target[:, None]
    offsets = offsets / offsets.norm(dim=2).amax(1).clamp(min=1e-300)[:, None, None]
    design = torch.cat([torch.ones_like(offsets[..., :1]), offsets], 2)
    weighted = (design / (offsets.square().sum(2, keepdim=True) + 1e-10)).mT
    # Neighbours on a surface say nothing about the slope across it.
    ridge = torch.tensor([0.0] + [RIDGE] * dim).double().diag()
    weights = torch.linalg.solve(weighted @ design + ridge, weighted)[:, 0]
    return (values[:, index.to(values.device)] * weights.to(values)[..., None]).sum(2)


def lattice(points: Tensor, radius: float, modes: Sequence[int]) -> Tensor:
    """An even grid ``(*sides, dim)`` over the box of ``points``, at most ``radius`` apart."""
    low, high = points.amin(0).tolist(), points.amax(0).tolist()
    # An odd side breaks the symmetry of neuraloperator 2.0's spectral convolution.
    sides = [
        2 * math.ceil(max((end - start) / radius + 1, least) / 2)
        for start, end, least in zip(low, high, modes, strict=True)
    ]
    if math.prod(sides) > MAX_LATTICE:
        raise InputError(
            f"Covering coords at this operator's radius of {radius:g} takes a latent grid of "
            f"{sides}, and the limit is {MAX_LATTICE:,} points. Give coords in the operator's "
            "units, or wrap a module of yours that calls it with its own grid."
        )
    lines = [
        torch.linspace(*line, dtype=torch.float64) for line in zip(low, high, sides, strict=True)
    ]
    return torch.stack(torch.meshgrid(*lines, indexing="ij"), -1)
