"""Trunks, which give shapes at any point: a local spline, and the reference form's MLP."""

from itertools import combinations_with_replacement, product
from math import prod

import torch
from torch import Tensor, nn

from modegraft.errors import InputError

NEIGHBOURS = {1: 10, 2: 28, 3: 48}
DEGREES = 1, 2, 3
SMOOTHING = 1e-9, 1e-4, 1e-3, 1e-2, 1e-1, 1.0
CHECK_POINTS = 400
MAX_OUTSIDE = 0.25


class SplineTrunk:
    """Values between known points, from a polyharmonic spline through the nearest of them.

    It needs no training and follows the density of the points. Its degree and smoothing are those
    that best predict points that are left out in turn.

    Args:
        coords: ``(points, dim)``.
        values: ``(points, columns)``, each column scaled by its importance.
    """

    def __init__(self, coords: Tensor, values: Tensor) -> None:
        from scipy.spatial import KDTree

        self.values = values.double()
        self.centre, self.unit = coords.mean(0), _axis_units(coords)
        self.points = (coords - self.centre) / self.unit
        self.tree = KDTree(self.points.numpy())
        dim = int((coords.amax(0) > coords.amin(0)).sum())
        self.count = min(NEIGHBOURS.get(dim, 64), len(coords))
        self.degree, self.smoothing = 1, SMOOTHING[0]
        if len(coords) > 3:
            check = torch.linspace(0, len(coords) - 1, min(len(coords), CHECK_POINTS)).long()
            near = self._nearest(self.points[check], min(self.count + 1, len(coords)))[1][:, 1:]

            def miss(choice: tuple[int, float]) -> float:
                guess = self._spline(self.points[check], near, *choice)
                # The plain mean of the errors, so that one point at an edge does not decide.
                return float((guess - self.values[check]).norm(dim=1).mean())

            self.degree, self.smoothing = min(product(DEGREES, SMOOTHING), key=miss)

    def __call__(self, coords: Tensor) -> Tensor:
        """The values at ``(queries, dim)``, exact at the known points."""
        parts = []
        for targets in ((coords - self.centre) / self.unit).split(2048):
            distance, near = self._nearest(targets, self.count)
            known = distance[:, :1] <= 1e-6 * distance[:, -1:]
            guess = self._spline(targets, near, self.degree, self.smoothing)
            parts.append(self.values[near[:, 0]].where(known, guess))
        return torch.cat(parts)

    def _nearest(self, targets: Tensor, count: int) -> tuple[Tensor, Tensor]:
        distance, index = self.tree.query(targets.numpy(), list(range(1, count + 1)))
        return torch.from_numpy(distance), torch.from_numpy(index)

    def _spline(self, targets: Tensor, near: Tensor, degree: int, smoothing: float) -> Tensor:
        """Kernel ±r^(2 degree + 1) plus a polynomial, centred on each target."""
        local = self.points[near] - targets[:, None]
        local = local / local.norm(dim=2).amax(1).clamp(min=1e-300)[:, None, None]
        powers = [
            list(axes)
            for order in range(degree + 1)
            for axes in combinations_with_replacement(range(local.shape[2]), order)
        ]
        terms = torch.stack([local[..., axes].prod(2) for axes in powers], dim=2)
        exponent, sign, count = 2 * degree + 1, (-1) ** (degree + 1), near.shape[1]
        apart = torch.cdist(local, local, compute_mode="donot_use_mm_for_euclid_dist")
        system = local.new_zeros(len(local), count + len(powers), count + len(powers))
        system[:, :count, :count] = sign * apart**exponent
        system[:, :count, count:], system[:, count:, :count] = terms, terms.mT
        # The second ridge settles terms that points on a line or a surface leave open.
        ridge = [smoothing] * count + [0.0] + [-1e-7] * (len(powers) - 1)
        right = local.new_zeros(system.shape[:2])
        right[:, :count], right[:, count] = sign * local.norm(dim=2) ** exponent, 1
        shares = torch.linalg.solve(system + local.new_tensor(ridge).diag(), right)
        return (shares[:, None, :count] @ self.values[near])[:, 0]


class NetworkTrunk(nn.Module):
    """A coordinate MLP: ``(points, dim)`` to ``(points, outputs)``, for points like ``coords``."""

    centre: Tensor
    extent: Tensor

    def __init__(self, coords: Tensor, outputs: int, width: int = 48) -> None:
        super().__init__()
        extent = (coords.amax(0) - coords.amin(0)) / 2
        self.register_buffer("centre", coords.amin(0) + extent)
        self.register_buffer("extent", extent.where(extent > 0, 1.0))
        self.first = nn.Linear(coords.shape[1], width)
        self.rest = nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, outputs))

    def forward(self, coords: Tensor) -> Tensor:
        unit = ((coords.to(self.centre) - self.centre) / self.extent).to(self.first.weight.dtype)
        # Sines of a few cycles across the domain spare it an MLP's slowness with wavy shapes.
        return self.rest(torch.sin(8 * self.first(unit)))


def check_inside(queries: Tensor, coords: Tensor) -> None:
    """Raise unless ``queries`` lie in or near the box around ``coords``."""
    if queries.shape[1] != coords.shape[1]:
        raise InputError(
            f"coords has {queries.shape[1]} columns, but the fitted points have {coords.shape[1]}."
        )
    low, high = coords.amin(0), coords.amax(0)
    margin = MAX_OUTSIDE * (high - low) + 1e-6 * (high - low).max()
    outside = ((queries < low - margin) | (queries > high + margin)).any(1)
    if outside.any():
        raise InputError(
            f"coords has the point {queries[outside][0].tolist()}, far outside the fitted points, "
            f"which span {low.tolist()} to {high.tolist()}. Use the same units and origin."
        )


def _axis_units(coords: Tensor) -> Tensor:
    """Lengths that make neighbours about equally close along every axis."""
    extent = coords.amax(0) - coords.amin(0)
    sizes = [len(column.unique()) for column in coords.T]
    if prod(sizes) <= len(coords):
        units = extent / (torch.tensor(sizes) - 1).clamp(min=1)
    else:
        # Axes of very different extent are in different units; otherwise distance is physical.
        units = extent.where(extent < extent.max() / 30, extent.max())
    return units.where(extent > 1e-9 * coords.abs().amax(0), extent.max().clamp(min=1e-300))
