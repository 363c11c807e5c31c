"""Modes of a state that every frame shows in full, as a closed loop needs them."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from modegraft.modal.assessment import Assessment
from modegraft.modal.modes import Modes
from modegraft.modal.poles import STABLE, held_response
from modegraft.modal.series import Series
from modegraft.modal.subspace import rest_amplitudes, successive
from modegraft.modal.varpro import NOISE_FLOOR
from modegraft.spectrum import edmd

MAX_UNEXPLAINED = 0.25


def state_modes(series: Series, count: int | None) -> tuple[Modes, Assessment]:
    """The stable modes of the best linear step.

    Args:
        series: Features in falling order of importance.
        count: A limit on the number of modes. The last features are dropped to meet it.
    """
    now, later = successive(series.regular.values, series.regular.valid)
    held = successive(series.regular.inputs, series.regular.valid)[0]
    known = torch.cat([now - now.mean(0), held - held.mean(0)], dim=1)
    pushes = known.new_zeros(0, now.shape[1])
    if held.numel():
        pushes = torch.linalg.lstsq(known, later, driver="gelsd").solution[now.shape[1] :]
        later = later - held @ pushes
    size = min(now.shape[1], 2 * count) if count else now.shape[1]
    while True:
        spectrum = edmd(now[:, :size], _tempered(now[:, :size], later[:, :size]), stable=True)
        if count is None or len(spectrum.eigenvalues) <= count:
            break
        size -= 1
    rest = rest_amplitudes(spectrum, series.span)
    starts = (series.values[:, 0, :size] - spectrum.mean).to(torch.cdouble) @ spectrum.functions
    poles = torch.complex(spectrum.poles.real.clamp(max=-STABLE), spectrum.poles.imag)
    gains = pushes[:, :size].to(torch.cdouble) @ spectrum.functions
    modes = Modes(
        poles=poles,
        mixing=spectrum.shapes,
        amplitudes=starts - rest,
        gains=gains / held_response(poles, torch.ones(())),
        static=pad((spectrum.mean + (spectrum.shapes @ rest).real)[None], (0, 0, 0, len(gains))),
        noise=NOISE_FLOOR * series.variance,
    )
    linear = spectrum.residuals < MAX_UNEXPLAINED * (1 - spectrum.eigenvalues).abs()
    notes = ["" if ok else "the pole explains little of this mode's motion" for ok in linear]
    return modes, Assessment(spectrum.pole_errors, notes)


def _tempered(now: Tensor, later: Tensor) -> Tensor:
    """``later``, less the influence of features that are smaller than the step's own error.

    Least squares gives such a feature huge coefficients, which would magnify any forcing.
    """
    centred, change = now - now.mean(0), later - now
    slopes = torch.linalg.lstsq(centred, change, driver="gelsd").solution
    error = (change - centred @ slopes).var(0).sum()
    return later - (centred * (1 - centred.var(0) / (error + 1e-300)).clamp(min=0)) @ slopes
