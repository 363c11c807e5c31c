"""The grid of a spherical operator."""

import math
from functools import lru_cache

import torch
from torch import Tensor, nn

from modegraft import Grid

RULES = {
    "equiangular": "clenshaw_curtiss_weights",
    "legendre-gauss": "legendre_gauss_weights",
    "lobatto": "lobatto_weights",
}


def sphere_grids(operator: nn.Module) -> list[str]:
    """The kinds of grid that it passes through, from input to output. Empty if it is flat."""
    return [kind for layer in operator.modules() for kind in getattr(layer, "sht_grids", ())]


@lru_cache(maxsize=8)
def latitudes(kind: str, count: int) -> tuple[Tensor, Tensor]:
    """Rising colatitudes, and their quadrature weights, which sum to 2."""
    from torch_harmonics import quadrature  # type: ignore[import-untyped]

    cosines, weights = map(torch.as_tensor, getattr(quadrature, RULES[kind])(count, -1, 1))
    return cosines.double().arccos().flip(0), weights.double().flip(0)


def sphere(kind: str, rows: int, columns: int) -> Grid:
    """Colatitude and longitude in radians for frames ``(channels, rows, columns)``."""
    colatitude, weights = latitudes(kind, rows)
    longitude = math.tau * torch.arange(columns).double() / columns
    areas = weights.repeat_interleave(columns) * math.tau / columns
    return Grid((1, 2), areas, torch.cartesian_prod(colatitude, longitude))
