"""Spectra of a fit's residual: the noise near each mode, and peaks that may be further modes."""

import math
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import max_pool1d

from modegraft.modal.modes import Modes
from modegraft.modal.poles import growth
from modegraft.modal.series import Series, padded
from modegraft.modal.varpro import NOISE_FLOOR, Fit

WIDE_BAND = 48
NEAR_BAND = 4
PEAKS = 6
PEAK_DEVIATIONS = 6


def local_noise(fit: Fit, *bands: int) -> list[Tensor]:
    """The residual's power along each mode's shape, within so many frequency bins of the mode.

    For white noise this is its variance. It is larger where noise is coloured or the fit is poor.
    """
    series, modes = fit.series, fit.modes
    if not len(modes):
        return [modes.poles.real] * len(bands)
    unit = modes.mixing / modes.mixing.norm(dim=0).clamp(min=1e-150)
    along = _binned(series, fit.residual).to(torch.cdouble) @ unit.conj()
    power = _power(torch.fft.fft(along, dim=1)).sum(0) * fit.residual.shape[1] / fit.spare
    length = len(power)
    centre = (modes.poles.imag / math.tau * length).round().long()
    levels = []
    for band in bands:
        reach = min(band, (length - 1) // 2)
        level = power.gather(0, (centre + torch.arange(-reach, reach + 1)[:, None]) % length)
        levels.append(level.mean(0).clamp(min=NOISE_FLOOR * series.variance))
    return levels


def is_inexact(fit: Fit) -> bool:
    """Whether the residual is more than white noise or rounding error, as on most real data."""
    wide, near = local_noise(fit, WIDE_BAND, NEAR_BAND)
    levels = torch.cat([wide, wide.new_tensor([fit.modes.noise])])
    uneven = levels.max() > 4 * levels.min() or (near > 4 * wide).any()
    return bool(uneven) and fit.modes.noise > 1e-10 * fit.series.variance


def peak_modes(fit: Fit) -> Modes:
    """Modes at the residual's clearest peaks, under windows that decay at several rates.

    A delay embedding finds strong modes first. This finds a faint one in a quiet band.
    """
    series, binned = fit.series, _binned(fit.series, fit.residual)
    sequences, length, features = binned.shape
    found: list[tuple[float, complex]] = []
    for size in (length // 4**power for power in range(4)):
        if size < 2 * WIDE_BAND:
            break
        window = (-3 * torch.arange(size) / size).exp()[:, None]
        power = _power(torch.fft.rfft(binned[:, :size] * window, 2 * size, dim=1)).sum(0)[:size]
        floor = torch.cat([p.median(0).values.expand_as(p) for p in power.tensor_split(size // 64)])
        ratio = (power / floor.clamp(min=1e-300)).mean(1)
        excess = (ratio / ratio.median() - 1) * (sequences * features) ** 0.5
        highest = excess == max_pool1d(excess[None], 9, 1, 4)[0]
        for index in (highest & (excess > PEAK_DEVIATIONS))[1:].nonzero()[:, 0].add(1).tolist():
            found.append((float(excess[index]), complex(-2, math.pi * index) / size))

    chosen: list[complex] = []
    for _, pole in sorted(found, key=lambda peak: -peak[0]):
        apart = (abs((pole - other).imag) > -2 * (pole + other).real for other in chosen)
        if len(chosen) < PEAKS and all(apart):
            chosen.append(pole)
    poles = torch.tensor(chosen, dtype=torch.cdouble)
    decays = padded(growth(poles, series.row_ticks), series.valid)
    matched = decays.mH @ padded(fit.residual, series.valid).to(torch.cdouble)
    amplitudes, _, shapes = torch.linalg.svd(matched.transpose(0, 1), full_matrices=False)
    gains = poles.new_zeros(series.inputs.shape[2], len(poles))
    return replace(
        fit.modes, poles=poles, mixing=shapes[:, 0].T, amplitudes=amplitudes[..., 0].T, gains=gains
    )


def _binned(series: Series, rows: Tensor) -> Tensor:
    """``(batch, steps, features)``. Adding each frame to its nearest step keeps noise white."""
    length = min(round(series.span) + 1, 8 * series.valid.shape[1])
    slot = series.owners * length + series.row_ticks.round().long() % length
    binned = rows.new_zeros(len(series.values) * length, rows.shape[1]).index_add(0, slot, rows)
    return binned.reshape(len(series.values), length, -1)


def _power(spectrum: Tensor) -> Tensor:
    return spectrum.real.square() + spectrum.imag.square()
