"""Find the modes of free decay, and how many of them the data supports."""

from dataclasses import replace

import torch
from torch import Tensor

from modegraft.errors import InputError
from modegraft.modal.modes import Modes, Series
from modegraft.modal.poles import MIN_DECAY
from modegraft.modal.subspace import delayed_modes
from modegraft.modal.varpro import Fit, degrees_of_freedom, refine, solve_amplitudes

AUTO_STATES = 64
SEARCHES = 4
FALSE_ALARMS = 1e-4
MAX_GROWTH = 30.0


def identify(series: Series, count: int | None = None) -> Modes:
    """Stable modes that stand out from the noise: at most ``count``, if it is given.

    A delay embedding proposes modes, variable projection refines them, and those that explain no
    more than noise would are dropped. The residual is then searched in the same way.
    """
    span = float(series.ticks.max())
    features, sequences = series.values.shape[2], len(series.values)
    affordable = int(0.6 * (series.rows.numel() - features) / (features + sequences))
    most = max(min(affordable, max(AUTO_STATES, 3 * (count or 0))), 2)
    # Poles may grow during the search, or stable ones would imitate growth by cancelling.
    min_decay = -MAX_GROWTH / span

    found = solve_amplitudes(series, delayed_modes(series, most, 2 * (count or 1)))
    fit = _pruned(series, refine(series, found, min_decay), min_decay)
    for _ in range(SEARCHES):
        room = most - len(fit.modes) - int((fit.modes.poles.imag > 0).sum())
        if room < 2 or fit.cost < 1e-11 * float(series.rows.var(0).sum()) * len(series.rows):
            break
        rest = series.with_rows(fit.residual)
        extra = solve_amplitudes(rest, delayed_modes(rest, room, 4))
        trial = _pruned(series, refine(series, _joined(fit.modes, extra), min_decay), min_decay)
        if fit.cost - trial.cost < _threshold(series, trial, trial.modes.poles.new_tensor([1j])):
            break
        fit = trial

    _refuse_growth(series, fit)
    stable = _pruned(series, refine(series, fit.modes, 2 * MIN_DECAY), 2 * MIN_DECAY, count)
    return stable.modes


def _pruned(series: Series, fit: Fit, min_decay: float, count: int | None = None) -> Fit:
    """Drop modes, least useful first, while they are insignificant or too many."""
    while len(fit.modes):
        costs = fit.removal_costs()
        limit = _threshold(series, fit, fit.modes.poles[costs.argmin(), None])
        excess = len(costs) - (count or len(costs))
        # Two copies of one mode each look useless, so only some of the useless go at once.
        batch = max(int((costs < limit).sum()) // 3, excess // 3, 1)
        trial = refine(series, fit.modes[costs.argsort()[batch:]], min_decay, iterations=6)
        if batch > 1 and excess <= 0 and trial.cost - fit.cost > batch * limit:
            batch, trial = 1, refine(series, fit.modes[costs.argsort()[1:]], min_decay, 6)
        if excess <= 0 and trial.cost - fit.cost > batch * limit:
            break
        fit = trial
    return refine(series, fit.modes, min_decay)


def _threshold(series: Series, fit: Fit, pole: Tensor) -> float:
    """The fall in cost that noise alone could give one more mode, wherever its pole is put."""
    from scipy.special import betaincinv

    own = degrees_of_freedom(series, pole)
    spare = max(fit.residual.numel() - degrees_of_freedom(series, fit.modes.poles) - own, 1)
    left = betaincinv(spare / 2, own / 2, FALSE_ALARMS / series.valid.shape[1])
    return fit.modes.noise * spare * (1 / max(float(left), 1e-6) - 1)


def _joined(first: Modes, second: Modes) -> Modes:
    return replace(
        first,
        poles=torch.cat([first.poles, second.poles]),
        mixing=torch.cat([first.mixing, second.mixing], dim=1),
        amplitudes=torch.cat([first.amplitudes, second.amplitudes], dim=1),
    )


def _refuse_growth(series: Series, fit: Fit) -> None:
    """Raise if growing modes carry the data, since no stable model could continue it."""
    modes = fit.modes
    growing = modes.poles.real * modes.span > 0.5
    if not growing.any():
        return
    progress = series.ticks / series.ticks.amax(1, keepdim=True)
    early, late = _motion(series, progress <= 1 / 3), _motion(series, progress >= 2 / 3)
    stable = refine(series, modes, 2 * MIN_DECAY, iterations=6)
    if late > 2 * early and stable.cost > 2 * fit.cost:
        factor = float((modes.poles.real[growing] * modes.span).exp().min())
        raise InputError(
            f"values grows over the record (a mode by a factor of {factor:.3g} or more), which "
            "damped modes cannot continue. Fit the part after the growth, remove the trend, or "
            "pass host= so that a nonlinear model supplies the growth."
        )


def _motion(series: Series, window: Tensor) -> Tensor:
    """The variance of the frames in ``window`` about each sequence's mean there."""
    inside = (window & series.valid)[..., None]
    mean = (series.values * inside).sum(1, keepdim=True) / inside.sum(1, keepdim=True)
    return ((series.values - mean) * inside).square().sum() / inside.sum()
