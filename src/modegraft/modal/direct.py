"""The direct fit: trajectories to a basis and its modes, with no gradient descent."""

import warnings
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from modegraft.data.grid import Grid
from modegraft.data.rows import Rows
from modegraft.data.screening import screened
from modegraft.data.trajectories import Trajectories
from modegraft.errors import InputError, ModegraftWarning, check_count
from modegraft.modal.assessment import Assessment, assess
from modegraft.modal.basis import Basis
from modegraft.modal.drift import MIN_MEMORY, Drift, noise_memory
from modegraft.modal.gaps import interpolated, refilled, supported
from modegraft.modal.identification import EXACT, identify
from modegraft.modal.modes import Modes
from modegraft.modal.poles import STABLE
from modegraft.modal.reduction import channel_scale, principal_basis, sensor_scale
from modegraft.modal.series import Series
from modegraft.modal.state import state_modes
from modegraft.modal.varpro import refine, reweighed, solve_shapes

FREE_RANK = 64
STATE_RANK = 256
MAX_MODES = 128
FEW_STATES = 40
FILL_SEARCHES = 4
FILL_ROUNDS = 25


@dataclass(frozen=True)
class DirectFit:
    """``modes`` of ``series``, which is ``data`` in the coefficients of ``basis``."""

    data: Trajectories
    basis: Basis
    series: Series
    modes: Modes
    assessment: Assessment
    drift: Drift = field(default_factory=Drift)

    @property
    def leaves_noise(self) -> bool:
        """Whether a few modes leave only rounding error, or a misfit that has no memory.

        Many modes can imitate anything.
        """
        series, states = self.series, self.modes.states
        sequences, _, features = series.values.shape
        if states > FEW_STATES or states * (features + sequences) > series.rows.numel() / 4:
            return False
        exact = self.modes.noise <= EXACT * series.variance
        return exact or noise_memory(series, series.rows - self.modes.rows(series)) < MIN_MEMORY

    def coefficients(self) -> Trajectories:
        """The data as coefficients of the basis."""
        lengths = [len(t) for t in self.data.times]
        return replace(self.data, values=list(self.series.rows.split(lengths)))


def mode_count(modes: int | str, data: Trajectories) -> int | None:
    """The checked limit on the number of modes, or ``None`` for ``"auto"``."""
    if isinstance(modes, str) and modes == "auto":
        return None
    count = check_count("modes (if not 'auto')", modes)
    if count > data.frames:
        raise InputError(
            f"modes is {count}, but values has only {data.frames} frames. Ask for fewer, or 'auto'."
        )
    return min(count, MAX_MODES)


def fit_state(
    data: Trajectories, grid: Grid, count: int | None, sensors: bool = False
) -> DirectFit:
    """Modes for a closed loop, in which one frame is the whole state.

    With ``sensors``, entries at unknown places may be in different units.
    """
    rows, missing = interpolated(data, grid)
    weights = _entry_weights(data, grid, missing)
    if sensors and grid.coords is None:
        scale = sensor_scale(rows, 0)
    else:
        scale = channel_scale(rows, weights, grid.layout(data.frame))
    # With fewer pairs of frames than this per direction, the step would be fitted to noise.
    most = min(STATE_RANK, max((data.frames - len(data.times)) // 2, 2))
    basis, coefficients = principal_basis(rows, data.frame, grid, weights, scale, most, 1e-4)
    modes, assessment = state_modes(series_of(data, coefficients), count)
    basis.truncate(len(modes.mixing))
    _mark_unknown(basis, missing)
    return DirectFit(
        data, basis, series_of(data, coefficients[:, : len(modes.mixing)]), modes, assessment
    )


def fit_linear(data: Trajectories, grid: Grid, count: int | None) -> DirectFit:
    """Modes of free or forced linear motion, whose state may be only partly observed."""
    data, messages = screened(data)
    rows, missing = interpolated(data, grid)
    weights = _entry_weights(data, grid, missing)
    if grid.coords is None:
        scale = sensor_scale(rows, _unbroken(data, missing[:, weights > 0]))
    else:
        scale = channel_scale(rows, weights, grid.layout(data.frame))
    coverage = 1 - float(missing[:, weights > 0].float().mean()) if missing.any() else 1.0

    def reduced(data: Trajectories) -> tuple[Basis, Series]:
        most = max(FREE_RANK, 2 * (count or 0))
        basis, coefficients = principal_basis(rows, data.frame, grid, weights, scale, most, 1e-6)
        return basis, series_of(data, coefficients, coverage)

    even = data.evened()
    basis, series = reduced(even or data)
    fit = identify(series, count)
    # Only the values can tell whether uneven stamps are rounding or the true times.
    if even is not None:
        stamped = fit.series.at(data.clock()[0][series.valid] * data.step / even.step)
        if refine(stamped, fit.modes, STABLE, iterations=5).cost < fit.cost - 4 * fit.modes.noise:
            series = series_of(data, series.rows, coverage)
            fit = identify(series, count)
        else:
            data = even

    for _ in range(FILL_SEARCHES if coverage < 1 else 0):
        change = 0.0
        for round_ in range(FILL_ROUNDS):
            if round_ % 2 == 0:
                kept = supported(rows.parts[0] / scale, missing, fit, change)
                fit = solve_shapes(fit.series, fit.modes[kept])
            earlier = rows.parts[0]
            rows = Rows([refilled(earlier, missing, fit)])
            basis, series = reduced(data)
            coloured = replace(fit.series.with_rows(series.rows), memory=fit.series.memory)
            fit = reweighed(refine(coloured, fit.modes, STABLE, iterations=3))
            change = float(((rows.parts[0] - earlier) / scale).square().mean())
            if round_ >= 2 and change < 1e-4 * fit.modes.noise / len(rows) ** 0.5:
                break
        states, fit = fit.modes.states, identify(series, count)
        if fit.modes.states <= states:
            break
    if not len(fit.modes):
        messages += ["No mode stands out from the noise, so the model is the static field alone."]
    for message in messages:
        warnings.warn(message, ModegraftWarning, stacklevel=2)
    _mark_unknown(basis, missing)
    found = DirectFit(data, basis, fit.series, fit.modes, assess(fit))
    if fit.modes.noise > EXACT * fit.series.variance:
        found.drift.fit(fit.series, fit.series.rows - fit.modes.rows(fit.series))
    return found


def fit_features(values: Any, t: Any, modes: int | str, inputs: Any) -> DirectFit:
    """The fit to ``(time, features)``, with its modes in the features' own terms."""
    data = Trajectories.read(values, t, inputs)
    if len(data.frame) != 1:
        raise InputError(
            f"A frame of values has shape {data.frame}. Pass (time, features), or a list of such."
        )
    found = fit_linear(data, Grid.plain(data.frame, [0]), mode_count(modes, data))
    basis, table = found.basis, (found.basis.table * found.basis.scale[:, None]).double()
    static = found.modes.static @ table.T
    static[0] += basis.mean.nan_to_num()
    noise = found.modes.noise * float(table.square().sum(0).mean())
    mixing = basis.shapes(found.modes.mixing).T
    return replace(found, modes=replace(found.modes, mixing=mixing, static=static, noise=noise))


def series_of(data: Trajectories, coefficients: Tensor, coverage: float = 1.0) -> Series:
    """All frames' ``coefficients`` on the data's clock, with standardized inputs."""
    mean, spread = data.input_units
    inputs = (torch.cat(data.inputs) - mean) / spread
    return Series.from_rows(coefficients, *data.clock(), inputs, coverage)


def _unbroken(data: Trajectories, missing: Tensor) -> int:
    even = (data.times[0].diff() / data.step - 1).abs() < 0.01
    return int((even & ~missing[: len(even)].any(1)).cumprod(0).sum())


def _mark_unknown(basis: Basis, missing: Tensor) -> None:
    """Without coordinates, nothing can be said of a sensor that was never observed."""
    if basis.grid.coords is None:
        basis.mean[missing.all(0)] = torch.nan


def _entry_weights(data: Trajectories, grid: Grid, missing: Tensor) -> Tensor:
    weights = grid.entry_weights(data.frame) * ~missing.all(0)
    if not weights.any():
        raise InputError("Every point with an observed value has weight 0. Check weights.")
    return weights
