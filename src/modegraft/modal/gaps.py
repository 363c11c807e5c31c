"""Fill in what was not observed: first by interpolation, and then from the fitted modes."""

import math

import numpy as np
import torch
from torch import Tensor

from modegraft.data.grid import Grid
from modegraft.data.rows import Rows
from modegraft.data.trajectories import Trajectories
from modegraft.errors import InputError, check_size
from modegraft.modal.amplitudes import to_real
from modegraft.modal.trunk import SplineTrunk
from modegraft.modal.varpro import NOISE_FLOOR, Fit, ridge

CHECKED_SENSORS = 64
MAX_WITH_GAPS = 2**29


def interpolated(data: Trajectories, grid: Grid) -> tuple[Rows, Tensor]:
    """All frames as complete rows, and which entries were missing: ``(frames or 1, entries)``.

    Gaps are bridged in time. A sensor that is never observed follows its neighbours if the grid
    has coordinates, and is 0 otherwise.
    """
    filled, missing = data.rows, torch.zeros(1, data.rows.shape[1], dtype=torch.bool)
    if not data.complete:
        remedy = "Fill the gaps, leave out points that are never observed, or pass fewer frames."
        check_size("values, which has gaps,", math.prod(filled.shape), remedy, MAX_WITH_GAPS)
        rows = torch.cat(filled.parts)
        missing = rows.isnan()
        dead, typical = missing.all(0), rows.nanmean(0)
        for frames, t in zip(rows.split([len(t) for t in data.times]), data.times, strict=True):
            for entry in (frames.isnan().any(0) & ~dead).nonzero()[:, 0].tolist():
                column = frames[:, entry]
                seen = ~column.isnan()
                bridged = np.interp(t, t[seen], column[seen]) if seen.any() else typical[entry]
                column[:] = torch.as_tensor(bridged)
        if grid.coords is not None:
            _from_neighbours(rows.view(len(rows), *grid.layout(data.frame)), grid.coords)
        filled = Rows([rows.nan_to_num_()])
    if not filled.moments.reach.any():
        raise InputError("values is the same in every frame, so it has no modes to find.")
    return filled, missing


def refilled(rows: Tensor, missing: Tensor, fit: Fit) -> Tensor:
    """``rows`` with each sensor's gaps set by regressing its observed values on the modes."""
    gappy = missing.any(0) & ~missing.all(0)
    result, every = rows.clone(), torch.arange(len(fit.modes))
    result[:, gappy] = _regressed(fit, every, rows[:, gappy], ~missing[:, gappy]).to(rows.dtype)
    return result.where(missing, rows)


def supported(rows: Tensor, missing: Tensor, fit: Fit, unsettled: float) -> Tensor:
    """Indices of the modes that the observed values of standardized ``rows`` call for.

    A mode that only fits the filling would otherwise confirm itself from round to round. It
    must also explain more than ``unsettled``, the mean square of the filling's last change.
    """
    alive = (~missing.all(0)).nonzero()[:, 0]
    chosen = alive[torch.linspace(0, len(alive) - 1, min(len(alive), CHECKED_SENSORS)).long()]
    rows, seen = rows[:, chosen].double(), ~missing[:, chosen]

    def cost(kept: Tensor) -> float:
        return float(((rows - _regressed(fit, kept, rows, seen)) * seen).square().sum())

    kept = fit.removal_costs().argsort()
    lowest = cost(kept)
    spare = max(float(seen.sum()) - (2 * len(kept) + 1) * len(chosen), 1)
    limit = max(lowest / spare, 100 * NOISE_FLOOR) * (4 * len(chosen) + 20)
    limit = max(limit, unsettled * rows.numel())
    for mode in kept.tolist():
        if (without := cost(kept[kept != mode])) < lowest + limit:
            kept, lowest = kept[kept != mode], without
    return kept


def _regressed(fit: Fit, kept: Tensor, rows: Tensor, seen: Tensor) -> Tensor:
    """Each column of ``rows`` as the ``kept`` modes fit it where it was ``seen``."""
    design = torch.cat([fit.series.static, to_real(fit.histories[:, kept])], dim=1)
    products = (design[:, :, None] * design[:, None]).flatten(1)
    gram = (seen.T.double() @ products).reshape(-1, design.shape[1], design.shape[1])
    # A mode that moved only while a sensor was out is given no part in it.
    gram.diagonal(dim1=1, dim2=2)[:, 1:] += 10 * ridge(fit.series, fit.modes)
    right = (seen * rows).T.double() @ design
    return design @ torch.linalg.solve(gram, right[..., None])[..., 0].T


def _from_neighbours(rows: Tensor, coords: Tensor) -> None:
    """Fill ``(frames, before, points, after)`` in place, one channel at a time."""
    for channel in (one for part in rows.unbind(1) for one in part.unbind(2)):
        dead = channel[0].isnan()
        if dead.all():
            raise InputError("A channel of values is NaN at every point. Leave that channel out.")
        if dead.any():
            trunk = SplineTrunk(coords[~dead], channel[:, ~dead].T)
            channel[:, dead] = trunk(coords[dead]).T.to(rows.dtype)
