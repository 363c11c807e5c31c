"""Compare and normalise mode shapes."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from modegraft.errors import InputError, check_size


def mac(first: Any, second: Any, weights: Any = None) -> Tensor:
    """The modal assurance criterion |aᴴWb|² / (aᴴWa bᴴWb): 1 for one shape, 0 for orthogonal ones.

    Args:
        first: Shapes ``(modes, *frame)``, real or complex, or one shape ``(points,)``.
        second: Likewise, on the same points. A point where any shape is NaN is left out.
        weights: Quadrature weights that broadcast against a frame.

    Returns:
        ``(modes of first, modes of second)``.
    """
    a, b = (
        torch.atleast_2d(_numbers(name, x)) for name, x in (("first", first), ("second", second))
    )
    if a.shape[1:] != b.shape[1:]:
        raise InputError(
            f"The shapes have frames {tuple(a.shape[1:])} and {tuple(b.shape[1:])}. "
            "Pass both as (modes, *frame) on the same points."
        )
    root = torch.ones(()) if weights is None else _numbers("weights", weights)
    sizes = zip(root.shape[::-1], a.shape[:0:-1], strict=False)
    fits = root.ndim < a.ndim and all(size in (1, own) for size, own in sizes)
    if not (fits and (root == root.real.abs()).all() and root.any()):
        raise InputError(
            f"weights has shape {tuple(root.shape)}, or is negative, NaN or all 0. Pass weights of "
            f"at least 0 that broadcast against a frame of shape {tuple(a.shape[1:])}."
        )
    b, root = b.to(a.device), root.to(a.device).sqrt()
    known = ~(a.isnan().any(0) | b.isnan().any(0))
    if not (known & (root != 0)).any():
        raise InputError(
            "No point of some weight has a value in every shape. Leave out NaN shapes."
        )
    check_size("The MAC matrix", len(a) * len(b), "Pass shapes as (modes, *frame), modes first.")
    a, b = (_unit((x.where(known, 0) * root).flatten(1)) for x in (a, b))
    return (a.conj() @ b.T).abs().square()


def normalisers(shapes: Tensor, weights: Tensor) -> Tensor:
    """What gives each of ``(modes, entries)`` unit norm and makes it as nearly real as can be."""
    norm = (shapes.abs().square() * weights).sum(1).sqrt().clamp(min=1e-300)
    factor = torch.polar(1 / norm, -(shapes.square() * weights).sum(1).angle() / 2)
    turned = (shapes * factor[:, None]).real
    largest = turned.gather(1, turned.abs().argmax(1, keepdim=True))[:, 0]
    return torch.where(largest < 0, -factor, factor)


def _unit(rows: Tensor) -> Tensor:
    # Squares of the raw values could leave the range of float64.
    rows = rows / rows.detach().abs().amax(1, keepdim=True).clamp(min=1e-300)
    return rows / rows.norm(dim=1, keepdim=True).clamp(min=1e-300)


def _numbers(name: str, given: Any) -> Tensor:
    try:
        tensor = given if isinstance(given, Tensor) else torch.from_numpy(np.array(given, complex))
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} is no array of numbers: {error}.") from error
    if not tensor.ndim or tensor.isinf().any():
        raise InputError(
            f"{name} has shape {tuple(tensor.shape)} or is infinite. Pass a finite array."
        )
    return tensor.to(torch.cdouble)
