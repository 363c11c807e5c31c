"""Compare and normalise mode shapes."""

from typing import Any

import torch
from torch import Tensor

from modegraft.errors import InputError


def mac(first: Any, second: Any, weights: Any = None) -> Tensor:
    """The modal assurance criterion |aᴴWb|² / (aᴴWa bᴴWb): 1 for one shape, 0 for orthogonal ones.

    Args:
        first: Shapes ``(modes, *frame)``, real or complex, or one shape ``(points,)``.
        second: Likewise, on the same points.
        weights: Quadrature weights that broadcast against a frame.

    Returns:
        ``(modes of first, modes of second)``.
    """
    a, b = (torch.atleast_2d(torch.as_tensor(x)).to(torch.cdouble) for x in (first, second))
    if a.shape[1:] != b.shape[1:]:
        raise InputError(
            f"The shapes have frames {tuple(a.shape[1:])} and {tuple(b.shape[1:])}. "
            "Pass both as (modes, *frame) on the same points."
        )
    root = 1.0 if weights is None else torch.as_tensor(weights).double().sqrt()
    a, b = ((x * root).flatten(1) for x in (a, b))
    a, b = (x / x.norm(dim=1, keepdim=True).clamp(min=1e-300) for x in (a, b))
    return (a.conj() @ b.T).abs().square()


def normalisers(shapes: Tensor, weights: Tensor) -> Tensor:
    """What gives each of ``(modes, entries)`` unit norm and makes it as nearly real as can be."""
    norm = (shapes.abs().square() * weights).sum(1).sqrt().clamp(min=1e-300)
    factor = torch.polar(1 / norm, -(shapes.square() * weights).sum(1).angle() / 2)
    turned = (shapes * factor[:, None]).real
    largest = turned.gather(1, turned.abs().argmax(1, keepdim=True))[:, 0]
    return torch.where(largest < 0, -factor, factor)
