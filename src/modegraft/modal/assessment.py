"""How well the data pins each mode down, and which modes not to trust."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from modegraft.modal.amplitudes import to_complex
from modegraft.modal.modes import mode_energy
from modegraft.modal.periodogram import NEAR_BAND, WIDE_BAND, is_inexact, local_noise
from modegraft.modal.varpro import Fit, free_unknowns
from modegraft.table import doubt_notes

FALSE_ALARMS = 1e-3
FAINT = 0.01
INEXACT_MARGIN = 4


@dataclass(frozen=True)
class Assessment:
    """What can be said of each mode.

    Attributes:
        errors: Complex, ``(modes,)``: the standard errors of σ and ω.
        notes: Why each is not trusted, or ``""``.
        reach: ``(modes,)``, for how many steps each may be followed. After that it is held.
    """

    errors: Tensor
    notes: list[str]
    reach: Tensor | float = math.inf

    @staticmethod
    def unknown(count: int) -> Assessment:
        """For modes that nothing can be said of."""
        errors = torch.full((count,), complex(math.nan, math.nan), dtype=torch.cdouble)
        return Assessment(errors, ["not assessed"] * count)


def chance_gain(fit: Fit, alarms: float = FALSE_ALARMS) -> Tensor:
    """The fall in cost that noise of unit variance gives each mode in this share of records."""
    from scipy.special import betaincinv

    sequences, length, features = fit.series.values.shape
    # A mode picks its shape and its amplitudes together, as a leading singular pair does.
    own = fit.freedom(1) + 2 * math.sqrt((sequences - 1) * (features - 1))
    # It also picks its pole, among about as many frequencies as there are frames.
    real, pair = (
        fit.spare / max(betaincinv(fit.spare / 2, states * own / 2, alarms / places), 1e-9)
        for states, places in ((1, 4), (2, length))
    )
    return torch.where(fit.modes.poles.imag > 0, pair, real).double() - fit.spare


def assess(fit: Fit) -> Assessment:
    """Standard errors from the fit's curvature and the noise near each mode, and the doubts."""
    modes, span = fit.modes, fit.series.span
    if not len(modes):
        return Assessment(modes.poles, [])
    wide, near = local_noise(fit, WIDE_BAND, NEAR_BAND)
    # Within the near band, three times the wide band's level is still chance.
    errors, pulled = _pole_errors(fit, torch.maximum(wide, near / 3))
    vague = errors.abs() / modes.poles.abs()
    decay, frequency = -modes.poles.real, modes.poles.imag
    oscillates, inexact = frequency > 0, is_inexact(fit)

    noise = torch.maximum(wide, near)
    noise = INEXACT_MARGIN * noise if inexact else noise.clamp(min=modes.noise)
    covers = (frequency - frequency[:, None]).abs() < 3 * decay[:, None]
    weak = fit.removal_costs() < chance_gain(fit) * noise
    covers &= oscillates & ~weak & (10 * (decay + 1 / span) < decay[:, None])
    energy = mode_energy(fit.histories, modes.mixing)
    steady = oscillates & (decay < (2 * errors.real).clamp(0.02 / span, 1 / span))
    stray = steady & (energy < FAINT * energy.sum()) & (energy[steady].sum() < energy.sum() / 2)
    slow = (frequency * span < math.tau) & (decay * span < 4)
    guessed = slow & (vague > torch.where(oscillates, 0.01, 0.1))
    # Slow modes lean on one another, so if one of them is a guess none can be continued.
    held = slow & guessed.any() & (not len(modes.gains)) & (len(modes.amplitudes) == 1)

    frames = len(fit.series.rows)
    unchecked = frames < 2 * modes.states + 6 and modes.noise > 1e-10 * fit.series.variance

    doubts = {
        "barely above the noise near its frequency": weak,
        "a broad background under sharper modes": covers.any(1) & inexact,
        "too slow for the record": guessed | held,
        "held at its last value after the record": held,
        "grows in the data, but is kept from growing": (decay * span < 1e-3)
        & (pulled > (4 * errors.real).clamp(min=0.02 / span)),
        "dies within two frames": decay > 1.5,
        "at the Nyquist frequency": frequency > math.pi - 1 / span,
        "its pole is poorly determined": (vague > 0.1) | (errors.imag > 0.1 * frequency),
        "too few frames to check it": torch.full_like(oscillates, unchecked),
        "faint and undamped while the rest decays, like interference": stray,
    }
    return Assessment(errors, doubt_notes(doubts), torch.where(held, span, math.inf))


def _pole_errors(fit: Fit, noise: Tensor) -> tuple[Tensor, Tensor]:
    """The complex standard errors, and how far each real part would move if it were let."""
    matrix, pull = fit.curvature()
    count = len(fit.modes)
    scale = torch.where(free_unknowns(fit.modes, matrix), matrix.diagonal().rsqrt(), 0)
    scaled = matrix * scale * scale[:, None] + 1e-11 * torch.eye(len(matrix)).double()
    unit = to_complex(torch.linalg.inv(scaled).diagonal().abs() * scale.square())[:count]
    # A few spare frames give the noise level poorly, which widens a 95% interval as Student's t.
    variances = unit * noise * (1 + 2.6 / fit.spare) / fit.series.coverage
    return torch.complex(variances.real.sqrt(), variances.imag.sqrt()), unit.real * pull[:count]
