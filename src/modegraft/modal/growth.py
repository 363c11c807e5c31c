"""Refuse data that grows, which no stable model can continue."""

from torch import Tensor

from modegraft.errors import InputError
from modegraft.modal.assessment import chance_gain
from modegraft.modal.modes import mode_energy
from modegraft.modal.series import Series
from modegraft.modal.varpro import Fit

MIN_GROWTH = 1.4


class GrowthError(InputError):
    """The data grows. A closed loop may still hold it."""


def refuse_growth(free: Fit, stable: Fit) -> None:
    """Raise if the motion grows, and stable modes either miss that or fake it by cancelling.

    Args:
        free: The fit in which poles may grow.
        stable: The same modes, kept stable.
    """
    series = free.series
    if not len(free.modes) or not grows(series):
        return
    missed = stable.cost - free.cost > 4 * free.modes.noise * chance_gain(free).max()
    growing = free.modes.poles.real * series.span > 0.1
    missed &= growing.any()
    if len(free.modes.gains):
        # Inputs may swell by chance, and minor modes that stand in for a nonlinearity then grow.
        energy = mode_energy(free.histories, free.modes.mixing)
        missed &= energy[growing].sum() > energy.sum() / 2
    poles = stable.modes.poles * series.span
    strongest = poles[mode_energy(stable.histories, stable.modes.mixing).argmax()]
    faked = ((poles - strongest).abs() < 2).sum() > 1 and strongest.real > -1
    if missed or (faked and not len(stable.modes.gains) and len(series.values) == 1):
        raise GrowthError(
            "values grows over the record, which damped modes cannot continue. Fit the part "
            "after the growth, remove the trend, pass the forcing as inputs=, or record until it "
            "levels off, so that a nonlinear model can be fitted."
        )


def grows(series: Series) -> bool:
    """Whether the sequences move clearly more in their last third than in their first."""
    progress = series.ticks / series.ticks.amax(1, keepdim=True)
    return bool(
        _motion(series, progress >= 2 / 3) > MIN_GROWTH * _motion(series, progress <= 1 / 3)
    )


def still_grows(series: Series) -> bool:
    """Whether the last quarter of the sequences goes clearly further than all before it."""
    late = series.ticks > 0.75 * series.ticks.amax(1, keepdim=True)
    away = (series.values - series.values[:, :1]).norm(dim=2) * series.valid
    return bool((away * late).max() > 1.1 * (away * ~late).max())


def _motion(series: Series, window: Tensor) -> Tensor:
    """The variance of the frames in ``window`` about each sequence's mean there."""
    inside = (window & series.valid)[..., None]
    mean = (series.values * inside).sum(1, keepdim=True) / inside.sum(1, keepdim=True)
    return ((series.values - mean) * inside).square().sum() / inside.sum()
