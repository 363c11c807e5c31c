"""Join the poles of a resonance that is not quite linear, or not quite the same in every hit."""

from dataclasses import replace

import torch

from modegraft.modal.modes import mode_energy
from modegraft.modal.periodogram import is_inexact
from modegraft.modal.poles import STABLE
from modegraft.modal.shapes import mac
from modegraft.modal.varpro import Fit, refine

MAX_LOSS = 0.03
SATELLITE_ENERGY = 1e-3
SATELLITE_WIDTHS = 10


def merged(fit: Fit) -> Fit:
    """One pole for each resonance, where that loses little of the resonance's energy.

    Close modes with different shapes stay apart as long as they describe the data exactly.
    """
    inexact = len(fit.modes) > 1 and is_inexact(fit)
    while True:
        trials = (_joined(fit, pair) for pair in _candidates(fit, inexact))
        if (trial := next(filter(None, trials), None)) is None:
            return fit
        fit = trial


def _candidates(fit: Fit, inexact: bool) -> list[list[int]]:
    """Pairs of sharp modes that overlap, each with its stronger mode first."""
    modes, poles = fit.modes, fit.modes.poles
    if len(modes) < 2:
        return []
    width, energy = -poles.real + 1 / fit.series.span, mode_energy(fit.histories, modes.mixing)
    apart, sharp = (poles.imag - poles.imag[:, None]).abs(), poles.imag > 20 * width
    distance = apart / (width + width[:, None])
    comparable = sharp & (width < 6 * width[:, None]) & (width[:, None] < 6 * width)
    alike = (mac(modes.mixing.T, modes.mixing.T) > 0.95) & (len(modes.mixing) > 2)
    satellite = (energy < SATELLITE_ENERGY * energy[:, None]) & inexact
    satellite &= apart < SATELLITE_WIDTHS * width[:, None]
    close = ((distance < 1) & comparable & (alike | inexact)) | satellite
    close &= sharp[:, None] & (energy < energy[:, None])
    # Satellites go first, before they swell with what another merge leaves over.
    return close.nonzero()[distance.masked_fill(satellite, -1)[close].argsort()].tolist()


def _joined(fit: Fit, pair: list[int]) -> Fit | None:
    modes, index = fit.modes, torch.arange(len(fit.modes))
    energy = mode_energy(fit.histories[:, pair], modes.mixing[:, pair])
    stronger, kept = index == pair[0], index != pair[1]
    poles = torch.where(stronger, (modes.poles[pair] * energy).sum() / energy.sum(), modes.poles)
    # Left free, some weak mode would move over and split the resonance again.
    trial = refine(fit.series, replace(modes, poles=poles)[kept], STABLE, 3, only=stronger[kept])
    together = (fit.histories[:, pair] @ modes.mixing[:, pair].T).real.square().sum()
    return trial if trial.cost - fit.cost < MAX_LOSS * together else None
