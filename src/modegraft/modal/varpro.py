"""Variable projection: Levenberg-Marquardt on the poles, with the shapes solved for exactly."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from modegraft.modal.amplitudes import normal_equations, to_complex, to_real
from modegraft.modal.modes import Modes, Series

# Relative to the data's variance: the rounding error of float32 values.
NOISE_FLOOR = 1e-13
MAX_DECAY = 8.0


@dataclass(frozen=True)
class Fit:
    """The best shapes for given poles and amplitudes.

    Attributes:
        modes: With those shapes.
        design: ``(frames, 2 modes)``, each mode's history less its mean.
        inverse: ``(2 modes, 2 modes)``, the inverse Gram matrix of ``design``.
        residual: ``(frames, features)``.
        cost: The residual's sum of squares, plus the penalty on large shapes.
    """

    modes: Modes
    design: Tensor
    inverse: Tensor
    residual: Tensor
    cost: float

    def removal_costs(self) -> Tensor:
        """What the cost would rise by without each mode, the other poles staying put."""
        count = len(self.modes)
        own = self.inverse.reshape(2, count, 2, count).diagonal(dim1=1, dim2=3).permute(2, 0, 1)
        shapes = torch.view_as_real(self.modes.mixing.conj().resolve_conj()).permute(1, 2, 0)
        return (shapes * torch.linalg.solve(own, shapes)).sum((1, 2))

    def curvature(self, series: Series) -> tuple[Tensor, Tensor]:
        """JᵀJ and Jᵀr for the poles' real parts and then their imaginary parts (Kaufman's J)."""
        count = len(self.modes)
        slopes = to_real(self.modes.histories(series)) * series.ticks[series.valid][:, None]
        slopes = slopes - slopes.mean(0)
        shared = self.design.T @ slopes
        unexplained = slopes.T @ slopes - shared.T @ self.inverse @ shared
        # A pole's derivative is its history times t, with its shape times 1 or j.
        mixing = self.modes.mixing
        turned = torch.cat([to_real(mixing.conj()), to_real((1j * mixing).conj())], dim=1)
        products = (turned.T @ turned) * unexplained.repeat(2, 2)
        matrix = products.reshape(2, 2, count, 2, 2, count).sum((1, 4)).reshape(2 * count, -1)
        pull = (turned * (self.residual.T @ slopes).repeat(1, 2)).sum(0)
        return matrix, pull.reshape(2, 2, count).sum(1).flatten()


def degrees_of_freedom(series: Series, poles: Tensor) -> float:
    """How many numbers the modes with these poles take from the data."""
    states = len(poles) + int((poles.imag > 0).sum())
    return states * (series.values.shape[2] + len(series.values))


def solve_shapes(series: Series, modes: Modes) -> Fit:
    """Fit the shapes and the static offset together, by ridge regression.

    The ridge is a prior that no mode is far larger than the data. It keeps nearly equal poles
    from cancelling each other with huge shapes, which would ruin a forecast.
    """
    rows, histories = series.rows, modes.histories(series)
    peak = histories.abs().amax(0).clamp(min=1e-150)
    design = to_real(histories / peak)
    centre, mean = design.mean(0), rows.mean(0)
    design, rows = design - centre, rows - mean
    variance = max(float(rows.square().mean()), 1e-300)
    ridge = max(modes.noise / (10 * variance), 1e-13 * len(rows))
    gram = design.T @ design + ridge * torch.eye(design.shape[1], dtype=design.dtype)
    inverse = torch.linalg.inv(gram)
    shapes = torch.linalg.solve(gram, design.T @ rows)
    residual = rows - design @ shapes
    cost = float(residual.square().sum() + ridge * shapes.square().sum())
    solved = replace(
        modes,
        mixing=to_complex(shapes.T).conj().resolve_conj(),
        offset=mean - centre @ shapes,
        amplitudes=modes.amplitudes / peak,
    )
    return Fit(solved, design, inverse, residual, cost)


def solve_amplitudes(series: Series, modes: Modes) -> Modes:
    """Fit each sequence's amplitudes. For a lone sequence the shapes already hold them."""
    if len(series.values) == 1:
        return modes
    unit = replace(modes, amplitudes=torch.ones_like(modes.amplitudes))
    decays = series.values.new_zeros(*series.valid.shape, len(modes), dtype=torch.cdouble)
    decays[series.valid] = unit.histories(series)
    matrix, right = normal_equations(modes.mixing, decays, series.values - modes.offset)
    diagonal = matrix.diagonal(dim1=1, dim2=2)
    power = diagonal.reshape(len(matrix), 2, -1).sum(1).repeat(1, 2)
    variance = max(float(series.rows.var(0).mean()), 1e-300)
    share = max(modes.noise / (10 * variance * series.valid.shape[1]), 1e-13)
    diagonal += share * power + 1e-100
    return replace(modes, amplitudes=to_complex(torch.linalg.solve(matrix, right)))


def refine(series: Series, modes: Modes, min_decay: float, iterations: int = 30) -> Fit:
    """Minimise the misfit over the poles, keeping every decay rate at least ``min_decay``."""
    fit = solve_shapes(series, replace(modes, poles=_allowed(modes.poles, modes, min_decay)))
    damping = 1e-3
    for _ in range(iterations if len(modes) else 0):
        earlier = fit.cost
        if len(series.values) > 1:
            fit = solve_shapes(series, solve_amplitudes(series, fit.modes))
        poles = fit.modes.poles
        matrix, pull = fit.curvature(series)
        held = (poles.real >= -min_decay) & (pull[: len(poles)] > 0)
        free = torch.cat([~held, poles.imag > 0]) & (matrix.diagonal() > 0)
        scale = torch.where(free, matrix.diagonal().rsqrt(), 0)
        matrix, identity = matrix * scale * scale[:, None], torch.eye(len(scale))
        for _ in range(8):
            step = to_complex(scale * torch.linalg.solve(matrix + damping * identity, scale * pull))
            moved = _allowed(poles + step, modes, min_decay)
            trial = solve_shapes(series, replace(fit.modes, poles=moved))
            if trial.cost < fit.cost:
                fit, damping = trial, max(damping / 10, 1e-9)
                break
            damping *= 10
        # A gain below a tenth of one noise variance is of no statistical consequence.
        if earlier - fit.cost < max(0.1 / fit.residual.numel(), 1e-5) * fit.cost:
            break
    return replace(fit, modes=replace(fit.modes, noise=_noise(series, fit)))


def _noise(series: Series, fit: Fit) -> float:
    rows = series.rows
    spare = rows.numel() - rows.shape[1] - degrees_of_freedom(series, fit.modes.poles)
    floor = NOISE_FLOOR * float(rows.var(0).mean()) + 1e-200
    return max(float(fit.residual.square().sum()) / max(spare, 1), floor)


def _allowed(poles: Tensor, start: Modes, min_decay: float) -> Tensor:
    """Within the limits of decay and the Nyquist frequency, and real only if it began so."""
    frequency = poles.imag.clamp(1e-6 / start.span, math.pi) * (start.poles.imag > 0)
    return torch.complex(poles.real.clamp(-MAX_DECAY, -min_decay), frequency)
