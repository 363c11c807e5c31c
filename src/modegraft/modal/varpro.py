"""Variable projection: Levenberg-Marquardt on the poles, with the shapes solved for exactly."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from modegraft.modal.amplitudes import normal_equations, to_complex, to_real
from modegraft.modal.modes import Modes
from modegraft.modal.poles import forced_response, growth
from modegraft.modal.series import Series, padded

# Relative to the data's variance: the rounding error of float32 values.
NOISE_FLOOR = 1e-13
MAX_DECAY = 8.0
JOINT_WORK = 1e8


@dataclass(frozen=True)
class Fit:
    """The best shapes for given poles, gains and amplitudes.

    Attributes:
        series: The data.
        modes: With those shapes.
        histories: Complex, ``(frames, modes)``.
        design: ``(frames, 2 modes)``, the whitened histories less what is static in them.
        inverse: ``(2 modes, 2 modes)``, the inverse Gram matrix of ``design``.
        residual: ``(frames, features)``, whitened.
        cost: The residual's sum of squares, plus the penalty on large shapes.
    """

    series: Series
    modes: Modes
    histories: Tensor
    design: Tensor
    inverse: Tensor
    residual: Tensor
    cost: float

    def freedom(self, states: int) -> int:
        """How many numbers a state of this size takes from the data."""
        sequences, _, features = self.series.values.shape
        return states * (features + sequences + self.series.inputs.shape[2])

    @property
    def spare(self) -> float:
        """The residual's degrees of freedom."""
        taken = self.modes.static.numel() + self.freedom(self.modes.states)
        return max(self.series.coverage * self.residual.numel() - taken, 1)

    def removal_costs(self) -> Tensor:
        """What the cost would rise by without each mode, the other poles staying put."""
        return _removal_costs(self.inverse, to_real(self.modes.mixing.conj()).T)

    def sifted(self, limits: Tensor, most: int) -> Tensor:
        """Indices of at most ``most`` modes that are worth their ``limits`` at the present poles.

        The least worthy goes first, since two copies of one mode each look useless.
        """
        kept = torch.arange(len(self.modes))
        inverse, shapes = self.inverse, to_real(self.modes.mixing.conj()).T
        while len(kept):
            worth = _removal_costs(inverse, shapes) / limits[kept]
            if worth.min() >= 1 and len(kept) <= most:
                break
            stays = torch.arange(len(kept)) != worth.argmin()
            rows, gone = stays.repeat(2), ~stays.repeat(2)
            passed = torch.linalg.solve(inverse[gone][:, gone], inverse[gone][:, rows]).T
            inverse = inverse[rows][:, rows] - passed @ inverse[gone][:, rows]
            kept, shapes = kept[stays], shapes[rows] - passed @ shapes[gone]
        return kept

    def curvature(self) -> tuple[Tensor, Tensor]:
        """JᵀJ and Jᵀr, with Kaufman's J, for the real and then imaginary parts of the unknowns."""
        derivatives = self._derivatives()
        count = derivatives.shape[1]
        slopes = self.series.split_static(to_real(derivatives))[1]
        shared = self.design.T @ slopes
        unexplained = slopes.T @ slopes - shared.T @ self.inverse @ shared
        # The model moves by Re(shape derivative) for a real change, and j times it otherwise.
        mixing = self.modes.mixing.repeat(1, count // len(self.modes))
        turned = torch.cat([to_real(mixing.conj()), to_real((1j * mixing).conj())], dim=1)
        products = (turned.T @ turned) * unexplained.repeat(2, 2)
        matrix = products.reshape(2, 2, count, 2, 2, count).sum((1, 4)).reshape(2 * count, -1)
        pull = (turned * (self.residual.T @ slopes).repeat(1, 2)).sum(0)
        return matrix, pull.reshape(2, 2, count).sum(1).flatten()

    @cached_property
    def blends(self) -> Tensor:
        """Patterns across sequences ``(batch, any)``, along which the amplitudes are unknowns.

        Solving for amplitudes and shapes in turn is slow to trade one mode against another, so
        those trades join the poles' step, as long as there are few enough of them.
        """
        amplitudes = to_real(self.modes.amplitudes)
        size = min(len(amplitudes), amplitudes.shape[1] + 1)
        # The shapes of one free decay already hold its amplitudes.
        absorbed = len(amplitudes) == 1 and not len(self.modes.gains)
        if absorbed or len(self.design) * (size * amplitudes.shape[1]) ** 2 > JOINT_WORK:
            return amplitudes[:, :0]
        return torch.linalg.qr(pad(amplitudes, (1, 0), value=1.0)).Q

    def _derivatives(self) -> Tensor:
        """Of each history by its pole, its gains and its amplitudes: ``(frames, any * modes)``."""
        series, modes = self.series, self.modes
        if len(modes.gains):
            nudge = 1e-7 / series.span
            nudged = replace(modes, poles=modes.poles + nudge).histories(series)
            drives = series.inputs.permute(2, 0, 1)[..., None]
            responses = forced_response(modes.poles, series.ticks, drives)[:, series.valid]
            blocks = [(nudged - self.histories) / nudge, *responses]
        else:
            blocks = [self.histories * series.row_ticks[:, None]]
        if self.blends.numel():
            decays = growth(modes.poles, series.row_ticks)
            blocks += [decays * blend[series.owners, None] for blend in self.blends.T]
        return torch.cat(blocks, dim=1)


def ridge(series: Series, modes: Modes) -> float:
    """The weight of a prior that no mode is far larger than the data.

    It keeps nearly equal poles from cancelling with huge shapes, which would ruin a forecast.
    """
    return max(modes.noise / (10 * series.variance), 1e-13 * len(series.rows))


def solve_shapes(series: Series, modes: Modes) -> Fit:
    """Fit the shapes and the static terms together, by ridge regression."""
    histories = modes.histories(series)
    peak = (histories.real.square() + histories.imag.square()).amax(0).sqrt().clamp(min=1e-100)
    histories = histories * (1 / peak)
    (absorbed, design), (static, rows) = series.split_static(to_real(histories)), series.split_rows
    weight = ridge(series, modes)
    gram = design.T @ design + weight * torch.eye(design.shape[1], dtype=design.dtype)
    shapes = torch.linalg.solve(gram, design.T @ rows)
    residual = rows - design @ shapes
    cost = float(residual.square().sum() + weight * shapes.square().sum())
    solved = replace(
        modes,
        mixing=to_complex(shapes.T).conj().resolve_conj(),
        static=static - absorbed @ shapes,
        amplitudes=modes.amplitudes / peak,
        gains=modes.gains / peak,
    )
    return Fit(series, solved, histories, design, torch.linalg.inv(gram), residual, cost)


def solve_amplitudes(series: Series, modes: Modes) -> Modes:
    """Fit each sequence's amplitudes, with everything else held."""
    at_rest = replace(modes, amplitudes=torch.zeros_like(modes.amplitudes))
    known = at_rest.rows(series) if len(modes.gains) else modes.static
    free, decays = (
        padded(series.whiten(rows), series.valid)
        for rows in (series.rows - known, growth(modes.poles, series.row_ticks))
    )
    matrix, right = normal_equations(modes.mixing, decays, free)
    diagonal = matrix.diagonal(dim1=1, dim2=2)
    power = diagonal.reshape(len(matrix), 2, len(modes)).sum(1).repeat(1, 2)
    share = max(modes.noise / (10 * series.variance * series.valid.shape[1]), 1e-13)
    diagonal += share * power + 1e-100
    real, imaginary = torch.linalg.solve(matrix, right).chunk(2, dim=1)
    # Rounding error would otherwise grow, turn by turn, into a second state for a real pole.
    return replace(modes, amplitudes=torch.complex(real, imaginary * (modes.poles.imag > 0)))


def refine(
    series: Series, modes: Modes, min_decay: float, iterations: int = 30, only: Tensor | None = None
) -> Fit:
    """Minimise the misfit, keeping every decay rate at least ``min_decay``.

    If a mask ``only`` is given, the other modes' poles stay put.
    """
    oscillates = modes.poles.imag > 0

    def moved(modes: Modes, step: Tensor, blends: Tensor) -> Fit:
        poles, gains, amplitudes = step.tensor_split([1, 1 + len(modes.gains)])
        poles = modes.poles + poles[0]
        frequency = poles.imag.clamp(1e-6 / series.span, math.pi) * oscillates
        modes = replace(
            modes,
            poles=torch.complex(poles.real.clamp(-MAX_DECAY, -min_decay), frequency),
            gains=modes.gains + gains,
            amplitudes=modes.amplitudes + blends.to(step.dtype) @ amplitudes,
        )
        return solve_shapes(series, modes)

    still = modes.poles.new_zeros(1 + len(modes.gains), len(modes))
    fit, damping = moved(modes, still, modes.amplitudes[:, :0]), 1e-3
    for _ in range(iterations if len(modes) else 0):
        earlier = fit.cost
        if len(series.values) > 1 or len(modes.gains):
            fit = solve_shapes(series, solve_amplitudes(series, fit.modes))
        matrix, pull = fit.curvature()
        free = free_unknowns(fit.modes, matrix)
        free[: len(modes)] &= (fit.modes.poles.real < -min_decay) | (pull[: len(modes)] < 0)
        if only is not None:
            free &= only.repeat(len(free) // len(only))
        scale = torch.where(free, matrix.diagonal().rsqrt(), 0)
        matrix, identity = matrix * scale * scale[:, None], torch.eye(len(scale)).double()
        for _ in range(8):
            step = scale * torch.linalg.solve(matrix + damping * identity, scale * pull)
            trial = moved(fit.modes, to_complex(step).reshape(-1, len(modes)), fit.blends)
            if trial.cost < fit.cost:
                fit, damping = trial, max(damping / 10, 1e-9)
                break
            damping *= 10
        # A gain below a tenth of one noise variance is of no statistical consequence.
        if (
            earlier - fit.cost
            < max(0.1 / fit.residual.numel(), 1e-5 * len(series.values) ** 0.5) * fit.cost
        ):
            break
    return fit


def reweighed(fit: Fit) -> Fit:
    """The fit with its noise level measured anew. Costs compare only under one noise level."""
    noise = max(float(fit.residual.square().sum()) / fit.spare, NOISE_FLOOR * fit.series.variance)
    return solve_shapes(fit.series, replace(fit.modes, noise=noise))


def free_unknowns(modes: Modes, matrix: Tensor) -> Tensor:
    """The rows of a curvature matrix that matter, which a real mode's imaginary parts do not."""
    oscillates = (modes.poles.imag > 0).repeat(len(matrix) // (2 * len(modes)))
    moves = matrix.diagonal() > 0
    return torch.cat([torch.ones_like(oscillates), oscillates]) & moves


def _removal_costs(inverse: Tensor, shapes: Tensor) -> Tensor:
    count = len(inverse) // 2
    own = inverse.reshape(2, count, 2, count).diagonal(dim1=1, dim2=3).permute(2, 0, 1)
    shapes = shapes.reshape(2, count, shapes.shape[1]).transpose(0, 1)
    return (shapes * torch.linalg.solve(own, shapes)).sum((1, 2))
