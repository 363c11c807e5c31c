"""Quadrature weights: how much of the domain each point stands for."""

import math
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from modegraft.data.arrays import as_coords, as_tensor
from modegraft.errors import InputError

HOLE = 2.5
MAX_SCATTERED = 20_000_000


def quadrature_weights(coords: Any, *, cells: Any = None, period: Any = None) -> Tensor:
    """Weights ``(points,)`` in float64, whose sum is the length, area or volume of the domain.

    A full grid, in any order, gets the trapezoidal rule. Points on a sphere get the areas of
    their Voronoi cells. Other points get their share of a Delaunay triangulation, without the
    simplices that span a hole. Duplicate points share one weight.

    Args:
        coords: ``(points, dim)`` or ``(points,)``.
        cells: A mesh as point indices, ``(cells, corners)``: segments, triangles or tetrahedra,
            or, with four corners that lie in a plane, quadrilaterals in order.
        period: For a grid, the period of every axis, or one for each with ``None`` if closed.
    """
    points = as_coords(coords).numpy()
    periods = _periods(period, points.shape[1])
    if cells is not None and period is not None:
        raise InputError("period is for a grid, and cells for a mesh. Pass one of them.")
    if cells is not None:
        return torch.from_numpy(_cell_weights(points, cells))
    unique, inverse, copies = np.unique(points, axis=0, return_inverse=True, return_counts=True)
    lines = [np.unique(column, return_inverse=True) for column in unique.T]
    if math.prod(len(line) for line, _ in lines) == len(unique):
        shares = [_line_weights(x, p)[i] for (x, i), p in zip(lines, periods, strict=True)]
        weights = np.prod(shares, axis=0)
    elif period is not None:
        raise InputError("period needs coords that form a full grid. Leave it out, or pass cells.")
    elif len(unique) > MAX_SCATTERED:
        raise InputError(
            f"coords has {len(unique):,} scattered points, and the limit is {MAX_SCATTERED:,}. "
            "Pass their weights, or their mesh as cells."
        )
    else:
        weights = _scattered_weights(unique)
    return torch.from_numpy((weights / copies)[inverse.ravel()])


def solid_simplices(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The Delaunay simplices of ``(points, dim)`` that span no hole, and each point's spacing."""
    from scipy.spatial import Delaunay, KDTree

    count, dim = points.shape
    # Stretched cells are common in meshes, so the spacing is taken from many neighbours.
    spacing = KDTree(points).query(points, min(8 * dim + 1, count))[0][:, -1]
    # Qhull jiggles the points by an amount that does not shrink with them.
    unit = (points - points.mean(0)) / np.ptp(points, axis=0).max()
    index = Delaunay(unit, qhull_options="QJ Qbb" if count > dim + 1 else None).simplices
    corners = points[index]
    longest = np.linalg.norm(corners[:, :, None] - corners[:, None], axis=-1).max((1, 2))
    return index[longest <= HOLE * spacing[index].max(1)], spacing


def _periods(period: Any, axes: int) -> list[float | None]:
    given = period.tolist() if isinstance(period, np.ndarray | Tensor) else period
    periods = list(given) if isinstance(given, list | tuple) else [given] * axes
    sound = (
        one is None or (isinstance(one, Real) and 0 < float(one) < math.inf) for one in periods
    )
    if len(periods) != axes or not all(sound):
        raise InputError(
            f"period is {period!r}. Pass a length above 0, or for each of the {axes} axes a length "
            "or None."
        )
    return periods


def _line_weights(line: np.ndarray, period: float | None) -> np.ndarray:
    """The trapezoidal rule on rising points."""
    if len(line) == 1:
        return np.ones(1)
    wrap = 0.0 if period is None else period - (line[-1] - line[0])
    if not wrap >= -1e-6 * (period or 0):
        raise InputError(f"period is {period}, but the points span {line[-1] - line[0]:.6g}.")
    gaps = np.concatenate([[max(wrap, 0)], np.diff(line), [max(wrap, 0)]])
    return (gaps[:-1] + gaps[1:]) / 2


def _cell_weights(points: np.ndarray, cells: Any) -> np.ndarray:
    given = as_tensor("cells", cells, integers=torch.float64)
    index = given.long().numpy()
    shaped = index.ndim == 2 and len(index) > 0 and 2 <= index.shape[1] <= 4
    if not shaped or given.frac().any() or index.min() < 0 or index.max() >= len(points):
        raise InputError(
            f"cells has shape {index.shape}. Pass (cells, corners), with 2 to 4 corners and "
            f"whole indices from 0 to {len(points) - 1}."
        )
    sizes = _sizes(points[index])
    if index.shape[1] == 4:
        areas = _sizes(points[index[:, :3]]) + _sizes(points[index[:, [0, 2, 3]]])
        sizes = areas if sizes.sum() < 1e-3 * (areas**1.5).sum() else sizes
    if not sizes.any():
        raise InputError("Every one of cells is flat. Pass the indices of each cell's corners.")
    return _shared_out(sizes, index, len(points))


def _scattered_weights(points: np.ndarray) -> np.ndarray:
    centred = points - points.mean(0)
    _, extents, axes = np.linalg.svd(centred, full_matrices=False)
    flat = centred @ axes[extents > 1e-6 * extents[0]].T
    dim = flat.shape[1]
    if dim > 3:
        raise InputError(f"coords spans {dim} dimensions, and the limit is 3. Pass weights too.")
    if dim == 1:
        line, index, copies = np.unique(flat[:, 0], return_inverse=True, return_counts=True)
        return (_line_weights(line, None) / copies)[index]
    if dim == 3 and (areas := _sphere_weights(flat)) is not None:
        return areas

    index, spacing = solid_simplices(flat)
    weights = _shared_out(_sizes(flat[index]), index, len(flat))
    # Points on a curve or a surface enclose nothing, and then their density has to serve.
    density = spacing ** (dim - 1)
    thin = weights.sum() < 0.01 * (spacing**dim).sum() / 8
    return density if thin else np.maximum(weights, 1e-3 * spacing**dim / 8)


def _sphere_weights(points: np.ndarray) -> np.ndarray | None:
    """Voronoi areas, if the points lie on a sphere and surround its centre."""
    from scipy.spatial import ConvexHull, KDTree, SphericalVoronoi

    terms = np.column_stack([2 * points, np.ones(len(points))])
    outward = points - np.linalg.lstsq(terms, (points**2).sum(1), rcond=None)[0][:3]
    radius = np.linalg.norm(outward, axis=1)
    if len(points) < 6 or np.ptp(radius) > 1e-4 * radius.mean():
        return None
    unit = outward / radius[:, None]
    if ConvexHull(unit).equations[:, -1].max() > -0.3:
        return None
    # A latitude-longitude grid repeats its poles and its seam, up to rounding.
    first = np.array([min(near) for near in KDTree(unit).query_ball_point(unit, 1e-5)])
    kept, index, copies = np.unique(first, return_inverse=True, return_counts=True)
    return (SphericalVoronoi(unit[kept]).calculate_areas() / copies)[index] * radius.mean() ** 2


def _sizes(corners: np.ndarray) -> np.ndarray:
    """Lengths, areas or volumes of simplices ``(cells, corners, dim)``."""
    edges = corners[:, 1:] - corners[:, :1]
    gram = edges @ edges.transpose(0, 2, 1)
    return np.sqrt(np.linalg.det(gram).clip(min=0)) / math.factorial(edges.shape[1])


def _shared_out(sizes: np.ndarray, index: np.ndarray, points: int) -> np.ndarray:
    return np.bincount(index.ravel(), np.repeat(sizes / index.shape[1], index.shape[1]), points)
