"""First estimates of the modes, from the step between successive states."""

import torch
from torch import Tensor

from modegraft.errors import InputError
from modegraft.modal.modes import Modes, Series
from modegraft.modal.poles import MIN_DECAY
from modegraft.modal.varpro import NOISE_FLOOR
from modegraft.spectrum import edmd

EMBEDDING_WIDTH = 320


def delayed_modes(series: Series, most: int, least: int = 2) -> Modes:
    """Modes of a state that may be only partly observed, from its delay embedding.

    Args:
        series: The data.
        most: A limit on the size of the state, in which a conjugate pair counts twice.
        least: The size to use even if fewer directions stand out from the noise.
    """
    even = series.regular()
    features = even.values.shape[2]
    reach = max(int(even.valid.sum(1).median()) // 3, 1)
    count = min(reach + 1, max(EMBEDDING_WIDTH // features, 3))
    # Close delays see modes that die quickly, and far ones resolve slow modes.
    spread = torch.linspace(0, 1, count).square() * (reach + 1 - count)
    delays = torch.arange(count) + spread.long()
    if even.valid.sum(1).median() < 4:
        delays = delays[:1]
    index = torch.arange(even.valid.shape[1] - int(delays[-1]))[:, None] + delays
    valid = even.valid[:, index[:, 0]] & (even.valid[:, index].double().mean(2) > 0.5)
    ends = even.ticks.where(even.valid, 0).amax(1, keepdim=True)
    valid &= index[:, -1] <= ends + 0.5
    centred = (even.values - even.rows.mean(0)) * even.valid[..., None]
    embedded = centred[:, index].flatten(2)
    embedded = embedded - embedded[valid].mean(0)

    power, axes = torch.linalg.eigh(embedded[valid].T @ embedded[valid])
    power, axes = power.flip(0)[: int(valid.sum()) - 1], axes.flip(1)
    clear = int((power > 4 * power.median()).sum())
    size = min(max(clear, least), most, int((power > NOISE_FLOOR * power[0]).sum()))
    axes = axes[:, : max(size, 1)]
    spectrum = edmd(*successive(Series(embedded @ axes, even.ticks, valid)))
    return Modes(
        poles=spectrum.poles,
        mixing=axes[:features].to(torch.cdouble) @ spectrum.shapes,
        offset=series.rows.mean(0),
        amplitudes=spectrum.poles.new_ones(len(series.values), len(spectrum.poles)),
        noise=0.0,
        span=float(series.ticks.max()),
    )


def state_modes(series: Series, count: int | None) -> Modes:
    """Stable modes of a state that every frame shows in full.

    Args:
        series: Features in falling order of importance.
        count: A limit on the number of modes. The last features are dropped to meet it.
    """
    now, later = successive(series.regular())
    size = min(now.shape[1], 2 * count) if count else now.shape[1]
    while True:
        spectrum = edmd(now[:, :size], _tempered(now[:, :size], later[:, :size]), stable=True)
        if count is None or len(spectrum.eigenvalues) <= count:
            break
        size -= 1
    span = float(series.ticks.max())
    # A conserved quantity has no fixed point to find, so it is left at its mean.
    gap = 1 - spectrum.eigenvalues
    rest = spectrum.drift * gap.conj() / (gap.abs().square() + (0.01 / span) ** 2)
    starts = (series.values[:, 0, :size] - spectrum.mean).to(torch.cdouble) @ spectrum.functions
    return Modes(
        poles=torch.complex(spectrum.poles.real.clamp(max=-2 * MIN_DECAY), spectrum.poles.imag),
        mixing=spectrum.shapes,
        offset=spectrum.mean + (spectrum.shapes @ rest).real,
        amplitudes=starts - rest,
        noise=NOISE_FLOOR * float(series.rows.var(0).mean()),
        span=span,
    )


def successive(series: Series) -> tuple[Tensor, Tensor]:
    """Every valid frame that has a valid successor, and that successor."""
    both = series.valid[:, :-1] & series.valid[:, 1:]
    if both.sum() < 2:
        raise InputError(
            f"Only {int(both.sum())} pairs of frames lie one typical time step apart. "
            "Pass more frames, or frames that are more evenly spaced."
        )
    return series.values[:, :-1][both], series.values[:, 1:][both]


def _tempered(now: Tensor, later: Tensor) -> Tensor:
    """``later``, less the influence of features that are smaller than the step's own error.

    Least squares gives such a feature huge coefficients, which would magnify any forcing.
    """
    centred, change = now - now.mean(0), later - now
    slopes = torch.linalg.lstsq(centred, change, driver="gelsd").solution
    error = (change - centred @ slopes).var(0).sum()
    return later - (centred * (1 - centred.var(0) / (error + 1e-300)).clamp(min=0)) @ slopes
