"""Find the modes in feature sequences, and how many of them the data supports."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from modegraft.errors import InputError
from modegraft.modal.assessment import FALSE_ALARMS, assess, chance_gain
from modegraft.modal.distortion import without_distortion
from modegraft.modal.drift import MIN_MEMORY, noise_memory
from modegraft.modal.growth import grows, refuse_growth
from modegraft.modal.merging import merged
from modegraft.modal.modes import Modes
from modegraft.modal.periodogram import NEAR_BAND, WIDE_BAND, local_noise, peak_modes
from modegraft.modal.poles import STABLE
from modegraft.modal.series import Series
from modegraft.modal.subspace import delayed_modes
from modegraft.modal.varpro import Fit, refine, reweighed, solve_shapes

STATES_PER_SEARCH = 64
AUTO_STATES = 128
SEARCHES = 5
NARROW_EMBEDDING = 64
PLAIN_MARGIN = 10
MAX_GROWTH = 30.0
NEIGHBOUR_TRIALS = 2
EXACT = 1e-11
MEMORY_ROUNDS = 5
LAX_ALARMS = 0.2
LARGE_SHARE = 0.08
MANY_SEQUENCES = 5
GUESS_SHARE = 0.05
LONG_RECORD = 12_000


def identify(series: Series, count: int | None = None) -> Fit:
    """Stable modes that stand out from the noise: at most ``count``, if it is given.

    A delay embedding proposes modes, variable projection refines them, and those that explain no
    more than noise would are dropped. The residual is then searched in the same way.
    """
    if (bursts := series.bursts()) is not None:
        return _rejoined(identify(bursts, count), series)
    if (plain := _at_once(series, count)) is not None:
        return plain
    if (early := _from_opening(series, count)) is not None:
        return early
    # Poles may grow during the search, or stable ones would imitate growth by cancelling.
    min_decay = -MAX_GROWTH / series.span
    fit = _searched(reweighed(solve_shapes(series, Modes.none(series))), min_decay, count)
    # Drift can pass for many slow modes. Noise with a memory may explain it with fewer.
    if fit.modes.noise > EXACT * series.variance and (red := _with_memory(fit, min_decay)):
        red = _searched(red, min_decay, count)
        fit = min(fit, _with_memory(red, min_decay) or red, key=_score)
    series = fit.series
    # A real pole that grows would turn into the constant at the limit, so it is mirrored.
    poles = fit.modes.poles
    mirrored = torch.where((poles.imag == 0) & (poles.real > 0), -poles, poles)
    stable = refine(series, replace(fit.modes, poles=mirrored), STABLE)
    refuse_growth(fit, stable)
    fit = merged(refine(series, _pruned(stable, STABLE).modes, STABLE))
    fit = without_distortion(fit)
    if len(series.values) >= MANY_SEQUENCES:
        fit = _without_guesses(fit)
    while count is not None and len(fit.modes) > count:
        # Halving the excess lets the poles that stay take over from those that go.
        kept = fit.sifted(1e-9 * _limits(fit), (count + len(fit.modes)) // 2)
        fit = merged(refine(series, reweighed(fit).modes[kept], STABLE, iterations=15))
    return reweighed(fit)


def _at_once(series: Series, count: int | None) -> Fit | None:
    """The fit from one proposal, if the data is plainly a few separate modes in white noise."""
    _, length, features = series.values.shape
    if length < 2 * WIDE_BAND or series.coverage < 1 or grows(series):
        return None
    most = min(_most_states(series, count), 2 * count if count else STATES_PER_SEARCH)
    guess = delayed_modes(series, most, 4, width=max(5 * features, NARROW_EMBEDDING))
    fit = reweighed(refine(series, guess, STABLE, iterations=5))
    if len(kept := fit.sifted(fit.modes.noise * _chance(fit), len(fit.modes))) < len(fit.modes):
        fit = reweighed(refine(series, fit.modes[kept], STABLE, iterations=5))
    if not 0 < len(fit.modes) <= (count or most) or _crowded(fit).any():
        return None
    plain = (
        (fit.removal_costs() > PLAIN_MARGIN * fit.modes.noise * chance_gain(fit)).all()
        and noise_memory(series, fit.residual) < 3 / fit.residual.numel() ** 0.5 + 1 / length
        and (local_noise(fit, NEAR_BAND)[0] < 3 * fit.modes.noise).all()
        and (len(fit.modes) == count or _with_peaks(fit, len(fit.modes) + 1) is None)
    )
    return fit if plain else None


def _from_opening(series: Series, count: int | None) -> Fit | None:
    """The modes of a long record's first quarter, if they explain the rest as well."""
    if (length := series.values.shape[1]) < LONG_RECORD:
        return None
    try:
        early = identify(series.opening(length // 4), count)
    except InputError:
        return None
    series = replace(series, memory=early.series.memory)
    fit = reweighed(refine(series, early.modes, STABLE, iterations=10))
    if not len(fit.modes) or fit.modes.noise > 1.1 * early.modes.noise:
        return None
    # A faint mode that lasts may stand out in the whole record alone.
    for _ in range(SEARCHES):
        room = (_most_states(series, count) - fit.modes.states) // 2
        room = room if count is None else min(room, count - len(fit.modes))
        if room < 1 or (more := _with_peaks(fit, len(fit.modes) + room)) is None:
            break
        fit = reweighed(refine(series, more, STABLE, iterations=10))
    return reweighed(merged(fit))


def _with_peaks(fit: Fit, most: int) -> Modes | None:
    """Up to ``most`` modes, if peaks in the residual are worth any. Noise often has lesser ones."""
    if not len(peaks := peak_modes(fit)):
        return None
    trial = refine(fit.series, fit.modes + peaks, STABLE, iterations=3)
    kept = trial.sifted(_limits(trial), most)
    return trial.modes[kept] if len(kept) > len(fit.modes) else None


def _most_states(series: Series, count: int | None) -> int:
    sequences, length, features = series.values.shape
    numbers = series.coverage * series.rows.numel() - features
    affordable = int(0.75 * numbers / (features + sequences + series.inputs.shape[2]))
    # A state far larger than a frame, fitted to short sequences, only memorises them.
    return max(
        min(affordable, max(AUTO_STATES, 2 * (count or 0)), max(2 * features, length // 2)), 2
    )


def _without_guesses(fit: Fit) -> Fit:
    """Drop small modes that many sequences still cannot pin down.

    They are no dynamics that the sequences share, but bend each one, as nonlinearity does.
    """
    series = fit.series
    while len(fit.modes) > 1:
        errors = assess(fit := reweighed(fit)).errors.abs()
        guessed = errors > 0.1 * fit.modes.poles.abs().clamp(min=1 / series.span)
        if not guessed.any():
            break
        dropped = fit.removal_costs().where(guessed, torch.inf).argmin()
        trial = refine(series, fit.modes[torch.arange(len(errors)) != dropped], STABLE)
        if trial.cost > GUESS_SHARE * float(series.split_rows[1].square().sum()):
            break
        fit = trial
    return fit


def _rejoined(apart: Fit, series: Series) -> Fit:
    """Carry each mode's phase across the gaps, if that fits about as well as leaving it free.

    Searching across a long gap would find the frequencies that slip by whole cycles in it.
    """
    opening = apart.series.owners[series.row_ticks == 0]
    series = replace(series, memory=apart.series.memory)
    joined = refine(
        series, replace(apart.modes, amplitudes=apart.modes.amplitudes[opening]), STABLE
    )
    allowed = apart.modes.noise * (3 * apart.modes.states * len(apart.series.values) + 20)
    exact = 100 * EXACT * series.variance * series.rows.numel()
    return reweighed(joined) if joined.cost < apart.cost + max(allowed, exact) else apart


def _searched(fit: Fit, min_decay: float, count: int | None) -> Fit:
    """Add the modes that the residual holds, until it holds no more."""
    series, asked = fit.series, 2 * (count or 0)
    most = _most_states(series, count)
    for _ in range(SEARCHES):
        room = min(most - fit.modes.states, max(STATES_PER_SEARCH, asked))
        if room < 1 or fit.modes.noise < EXACT * series.variance:
            break
        extra = delayed_modes(series.with_rows(fit.residual), room, least=4)
        known = fit.modes + peak_modes(fit) if len(fit.modes) else replace(fit.modes, noise=0.0)
        trial = _pruned(refine(series, known + extra, min_decay, iterations=6), min_decay)
        gain = trial.modes.noise < 0.9 * fit.modes.noise
        if trial.modes.states <= fit.modes.states and not gain:
            break
        last = trial.modes.states < fit.modes.states + 2 and not gain
        fit = reweighed(refine(series, trial.modes, min_decay))
        if last:
            break
    return fit


def _with_memory(fit: Fit, min_decay: float) -> Fit | None:
    """The modes that stand out from noise with a memory, or ``None`` if the noise has none.

    All of the data counts as noise at first, or the modes would hide the noise that they fit.
    """
    series, kept = fit.series, torch.arange(0)
    for _ in range(MEMORY_ROUNDS):
        misfit = series.rows - solve_shapes(series, fit.modes[kept]).modes.rows(series)
        series = replace(series, memory=noise_memory(series, misfit))
        noise = reweighed(solve_shapes(series, fit.modes[kept])).modes.noise
        every = solve_shapes(series, fit.modes)
        kept, earlier = every.sifted(noise * _chance(every), len(fit.modes)), kept
        if torch.equal(kept, earlier):
            break
    if series.memory < MIN_MEMORY:
        return None
    return _pruned(refine(series, fit.modes[kept], min_decay), min_decay)


def _score(fit: Fit) -> float:
    """Twice the negative log-likelihood, plus what chance alone would gain for the modes."""
    series = fit.series
    sequences, _, features = series.values.shape
    numbers = series.coverage * fit.residual.numel()
    # The more numbers the modes take, the more each further one gains by chance.
    chance = float(_chance(fit).sum()) * max(numbers / (fit.spare + 50), 1) + 4 * (
        series.memory > 0
    )
    starts = -sequences * features * math.log(1 - series.memory**2)
    return numbers * math.log(fit.cost) + chance + starts


def _chance(fit: Fit) -> Tensor:
    """What each mode must take off the cost, in noise variances.

    A mode that carries much of the data matters to a forecast, and is kept on weaker evidence.
    """
    total = float(fit.series.split_rows[1].square().sum()) / max(fit.modes.noise, 1e-300)
    strict, lax = (chance_gain(fit, alarms) for alarms in (FALSE_ALARMS, LAX_ALARMS))
    return lax.clamp(min=LARGE_SHARE * total).minimum(strict)


def _pruned(fit: Fit, min_decay: float) -> Fit:
    """Drop modes, least useful first, while they are insignificant."""
    while len((fit := reweighed(fit)).modes):
        limits, size = _limits(fit), len(fit.modes)
        kept = fit.sifted(limits, size)
        if len(kept) < size:
            fit = refine(fit.series, fit.modes[kept], min_decay, iterations=10)
            continue
        # A mode may look useful only because its neighbour's pole has not moved yet.
        order = (fit.removal_costs() / limits).argsort()
        for dropped in order[_crowded(fit)[order]][:NEIGHBOUR_TRIALS]:
            trial = refine(fit.series, fit.modes[kept != dropped], min_decay, iterations=6)
            if trial.cost - fit.cost < limits[dropped]:
                fit = trial
                break
        else:
            break
    return fit


def _limits(fit: Fit) -> Tensor:
    """What each mode must take off the cost. It follows the noise near the mode."""
    local, usual = local_noise(fit, WIDE_BAND)[0], fit.modes.noise
    noise = local.where(local > 2 * usual, (2 * local).clamp(usual / 30, usual))
    return noise * _chance(fit)


def _crowded(fit: Fit) -> Tensor:
    """Which modes' poles the record can hardly tell from another's."""
    poles = fit.modes.poles
    # Inputs may excite only a part of the record.
    width = poles.real.abs() + (math.tau if len(fit.modes.gains) else math.pi) / fit.series.span
    return ((poles - poles[:, None]).abs() < width + width[:, None]).sum(1) > 1
