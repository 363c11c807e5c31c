"""Build a ``ModalModel`` from data, before any training."""

from dataclasses import replace
from typing import get_args

import numpy as np
import torch
from torch import Tensor

from modegraft.adapter import Adapter
from modegraft.data.grid import Grid
from modegraft.data.trajectories import Trajectories
from modegraft.errors import InputError, check_count
from modegraft.hosting import HostLink
from modegraft.modal.basis import Basis
from modegraft.modal.bottleneck import ModalBottleneck
from modegraft.modal.forcing import ClosedLoop
from modegraft.modal.identification import identify
from modegraft.modal.modes import Modes, Series
from modegraft.modal.poles import MIN_DECAY
from modegraft.modal.subspace import state_modes, successive
from modegraft.modal.varpro import refine
from modegraft.model import ModalModel, Role
from modegraft.taps import evaluating

FREE_RANK = 64
FORCED_RANK = 256
MAX_MODES = 256
FILL_ROUNDS = 40


def start_from_data(
    data: Trajectories, adapter: Adapter | None, modes: int | str, role: Role, seed: int
) -> ModalModel:
    """Identify shapes and poles, and connect the host, if there is one, in its ``role``."""
    count = _mode_count(modes, data)
    if role not in get_args(Role):
        raise InputError(f"role is {role!r}. Pass 'forcing' or 'encoder'.")
    forced = adapter is not None and role == "forcing"
    grid = _grid(data, adapter)
    basis, series, found = (_state_fit if forced else _free_fit)(data, grid, count)
    bottleneck = ModalBottleneck(found)
    model = ModalModel(basis, bottleneck, data, series, found)
    if adapter is None:
        return model

    sample = series.rows[:2]
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        link = HostLink(adapter, basis, sample, sample.shape[1] if forced else 2 * len(found))
    loop = None
    if forced:
        loop = ClosedLoop(bottleneck, 2 * float(series.rows.norm(dim=1).max()))
        _calibrate(link, loop, model, series)
    else:
        link.gain.fill_(float(found.amplitudes.abs().square().mean().sqrt()))
    model.connect(link, loop)
    return model.to(next(adapter.options.root.parameters(), sample).device)


def _mode_count(modes: int | str, data: Trajectories) -> int | None:
    if isinstance(modes, str) and modes == "auto":
        return None
    count = check_count("modes (if not 'auto')", modes)
    if count > data.frames:
        raise InputError(
            f"modes is {count}, but values has only {data.frames} frames. Ask for fewer, or 'auto'."
        )
    return min(count, MAX_MODES)


def _grid(data: Trajectories, adapter: Adapter | None) -> Grid:
    if adapter is None:
        return Grid.plain(data.frame, range(len(data.frame)))
    return adapter.grid(data.frame) or Grid.plain(data.frame, ())


def _state_fit(data: Trajectories, grid: Grid, count: int | None) -> tuple[Basis, Series, Modes]:
    """Modes for a closed loop, in which one frame is the whole state."""
    rows, _ = _filled(data)
    # With fewer pairs of frames than this per direction, the step would be fitted to noise.
    most = min(FORCED_RANK, max((data.frames - len(data.times)) // 2, 2))
    basis = Basis(rows, data.frame, grid, most, tolerance=1e-4)
    modes = state_modes(_series(basis, rows, data), count)
    basis.truncate(len(modes.offset))
    return basis, _series(basis, rows, data), modes


def _free_fit(data: Trajectories, grid: Grid, count: int | None) -> tuple[Basis, Series, Modes]:
    """Modes of free decay. Missing entries are refilled from the fit until settled."""
    rows, missing = _filled(data)
    modes = None
    for round_ in range(FILL_ROUNDS):
        basis = Basis(rows, data.frame, grid, max(FREE_RANK, 2 * (count or 0)), tolerance=1e-6)
        series = _series(basis, rows, data)
        if modes is None or round_ % 10 == 9:
            modes = identify(series, count)
        else:
            modes = refine(series, modes, 2 * MIN_DECAY, iterations=3).modes
        if not missing.any():
            break
        rows = basis.frames(modes.rows(series)).reshape(rows.shape).where(missing, rows)
    assert modes is not None
    return basis, series, replace(modes)


def _series(basis: Basis, rows: Tensor, data: Trajectories) -> Series:
    coefficients = basis.project(basis.standardize(rows.reshape(-1, *data.frame)))
    return Series.from_rows(coefficients, *data.clock())


def _filled(data: Trajectories) -> tuple[Tensor, Tensor]:
    """All frames as rows with gaps interpolated in time, and where the gaps were."""
    rows = torch.cat([frames.reshape(len(frames), -1) for frames in data.values])
    missing = rows.isnan()
    if missing.all(0).any():
        where = np.unravel_index(int(missing.all(0).int().argmax()), data.frame)
        raise InputError(
            f"values is NaN in every frame at index {tuple(map(int, where))}. "
            "Leave that sensor out, or set it to a constant."
        )
    if missing.any():
        typical = rows.nanmean(0)
        for frames, t in zip(rows.split([len(t) for t in data.times]), data.times, strict=True):
            for entry in frames.isnan().any(0).nonzero()[:, 0].tolist():
                column = frames[:, entry]
                seen = ~column.isnan()
                filled = np.interp(t, t[seen], column[seen]) if seen.any() else typical[entry]
                column[:] = torch.as_tensor(filled)
    if (rows == rows[0]).all():
        raise InputError("values is the same in every frame, so it has no modes to find.")
    return rows, missing


def _calibrate(link: HostLink, loop: ClosedLoop, model: ModalModel, series: Series) -> None:
    """Size the forcing to what the free step misses, unless the host already does better."""
    now, later = successive(series.regular())
    chosen = torch.linspace(0, len(now) - 1, min(len(now), 256)).long()
    now, later, offset = now[chosen], later[chosen], model.bottleneck.offset
    with evaluating(link.adapter.options.root):
        free = offset + (now - offset) @ loop.step_matrix(model.bottleneck)
        miss = (later - free).square().sum(1).mean().sqrt()
        link.gain.copy_(miss)
        if link.gives_frames:
            own = torch.cat([link.predict(model.basis, x, model.step) for x in now.split(32)])
            link.fluent.copy_((later - own).square().sum(1).mean().sqrt() < miss)
