"""Drop modes that only fit how a nonlinearity distorts one forced record.

The distortion is noise that peaks at the resonance. Sharp modes side by side can fit all of it,
and then the residual no longer shows that they are noise. Frames held out still do.
"""

import math

import torch

from modegraft.modal.periodogram import NEAR_BAND, WIDE_BAND
from modegraft.modal.poles import STABLE, forced_response
from modegraft.modal.varpro import Fit, refine, reweighed

LEAST_GAIN = 2
STEADY_RATIO = 30


def without_distortion(fit: Fit) -> Fit:
    """The fit with fewer modes, if those simulate the record's second half far better."""
    series = fit.series
    forced = len(fit.modes.gains) and series.values.shape[1] >= 2 * WIDE_BAND
    if not (forced and _fills_a_band(fit) and _steadily_driven(fit)):
        return fit
    best, limit = fit, _held_out(fit) / LEAST_GAIN
    while (count := len(fit.modes)) > 1:
        kept = fit.sifted(torch.full((count,), 1e-9 * fit.modes.noise), count // 2)
        fit = reweighed(refine(series, fit.modes[kept], STABLE))
        if (error := _held_out(fit)) < limit:
            best, limit = fit, error
    return best


def _fills_a_band(fit: Fit) -> bool:
    """Whether the modes near some frequency have as many unknowns as the data has numbers there."""
    sequences, _, features = fit.series.values.shape
    bins = fit.modes.poles.imag * fit.series.span / math.tau
    crowds = ((bins - bins[:, None]).abs() < NEAR_BAND + 0.5).sum(1)
    return bool((crowds * fit.freedom(2) >= 2 * (2 * NEAR_BAND + 1) * sequences * features).any())


def _steadily_driven(fit: Fit) -> bool:
    """Whether each input excites each mode's frequency in every quarter of the record.

    Under a sweep or a blow, one half of the record cannot speak for the other.
    """
    series = fit.series
    bands = 1j * fit.modes.poles.imag - NEAR_BAND * math.tau / series.span
    drives = series.inputs.permute(2, 0, 1)[..., None].to(bands.dtype)
    power = forced_response(bands, series.ticks, drives).abs().square() * series.valid[..., None]
    quarters = torch.stack([part.sum((1, 2)) for part in power.tensor_split(4, dim=2)])
    return bool((quarters.amax(0) < STEADY_RATIO * quarters.amin(0)).all())


def _held_out(fit: Fit) -> float:
    """The squared error over the second half, after fitting the modes to the first alone."""
    series = fit.series
    half = series.values.shape[1] // 2
    early = refine(series.opening(half), fit.modes, STABLE).modes
    later = series.valid.nonzero()[:, 1] >= half
    return float(series.whiten(series.rows - early.rows(series))[later].square().sum())
