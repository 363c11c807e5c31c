"""First estimates of the modes of a partly observed state, from a delay embedding."""

from dataclasses import replace

import torch
from torch import Tensor

from modegraft.errors import InputError
from modegraft.modal.modes import Modes
from modegraft.modal.series import Series
from modegraft.modal.varpro import NOISE_FLOOR, solve_amplitudes
from modegraft.spectrum import Spectrum, edmd

EMBEDDING_WIDTH = 320


def delayed_modes(series: Series, most: int, least: int, width: int = EMBEDDING_WIDTH) -> Modes:
    """Modes to start a refinement from.

    Args:
        series: The data.
        most: A limit on the size of the state, in which a conjugate pair counts twice.
        least: The size to use even if fewer directions stand out from the noise.
        width: About how many numbers the embedding has.
    """
    forced = series.inputs.shape[2] > 0
    static = Modes.none(series).static.clone()
    if forced:
        poles, mixing = _forced_poles(series.regular, most, least, width)
    else:
        poles, mixing, static[0] = _free_poles(series.regular, most, least, width)
    modes = Modes(
        poles,
        mixing,
        amplitudes=poles.new_ones(len(series.values), len(poles)),
        gains=poles.new_ones(series.inputs.shape[2], len(poles)),
        static=static,
    )
    return modes if forced or len(series.values) == 1 else solve_amplitudes(series, modes)


def successive(values: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
    """The valid frames of ``(batch, time, features)`` with valid successors, and those."""
    both = valid[:, :-1] & valid[:, 1:]
    if both.sum() < 2:
        raise InputError(
            f"Only {int(both.sum())} pairs of frames lie one typical time step apart. "
            "Pass more frames, or frames that are more evenly spaced."
        )
    return values[:, :-1][both], values[:, 1:][both]


def rest_amplitudes(spectrum: Spectrum, span: float) -> Tensor:
    """The eigenfunctions at the fixed point. A conserved one has none, and stays at its mean."""
    gap = 1 - spectrum.eigenvalues
    return spectrum.drift * gap.conj() / (gap.abs().square() + (1e-3 / span) ** 2)


def _free_poles(even: Series, most: int, least: int, width: int) -> tuple[Tensor, Tensor, Tensor]:
    """Poles, shapes and the point of rest, from the step between successive embedded states."""
    features = even.values.shape[2]
    reach = _reach(even, 3)
    count = min(reach + 1, max(width // features, 3))
    # Close delays see modes that die quickly, and far ones resolve slow modes.
    delays = torch.arange(count) + (torch.linspace(0, 1, count) ** 2 * (reach + 1 - count)).long()
    embedded, valid, _ = _embedded(even, delays)
    mean = embedded[valid].mean(0)
    axes = _leading_axes(embedded[valid] - mean, most, least)
    spectrum = edmd(*successive((embedded - mean) @ axes, valid))
    rest = spectrum.mean + (spectrum.shapes @ rest_amplitudes(spectrum, even.span)).real
    offset = even.rows.mean(0) + (mean + axes @ rest)[:features]
    return spectrum.poles, axes[:features].to(torch.cdouble) @ spectrum.shapes, offset


def _forced_poles(even: Series, most: int, least: int, width: int) -> tuple[Tensor, Tensor]:
    """From the shift invariance of what the inputs in a window leave unexplained (MOESP)."""
    features, channels = even.values.shape[2], even.inputs.shape[2]
    count = min(_reach(even, 3 + channels) + 1, max(width // features, 8), 100)
    count = max(count, 2)
    embedded, valid, index = _embedded(even, torch.arange(count))
    known = even.inputs[:, index].flatten(2)[valid]
    known, embedded = known - known.mean(0), embedded[valid] - embedded[valid].mean(0)
    embedded = embedded - known @ torch.linalg.lstsq(known, embedded, 1e-6, driver="gelsd")[0]
    axes = _leading_axes(embedded, min(most, features * (count - 1)), least)
    step = torch.linalg.lstsq(axes[:-features], axes[features:], driver="gelsd").solution
    eigenvalues, vectors = torch.linalg.eig(step)
    upper = eigenvalues.imag >= 0
    poles = torch.complex(eigenvalues.abs().clamp(min=1e-8).log(), eigenvalues.angle().abs())
    return poles[upper], (axes[:features].to(torch.cdouble) @ vectors)[:, upper]


def _reach(even: Series, parts: int) -> int:
    """The longest delay: one of ``parts`` of a typical sequence."""
    length = int(even.valid.sum(1).median())
    return length // parts if length > 4 else 0


def _embedded(even: Series, delays: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Windows ``(batch, start, delays * features)``, which are valid, and their frame indices."""
    index = torch.arange(even.valid.shape[1] - int(delays[-1]))[:, None] + delays
    ends = even.ticks.where(even.valid, 0).amax(1, keepdim=True)
    valid = even.valid[:, index[:, 0]] & (index[:, -1] <= ends + 0.5)
    centred = replace(even, values=(even.values - even.rows.mean(0)) * even.valid[..., None])
    return centred.values[:, index].flatten(2), valid, index


def _leading_axes(rows: Tensor, most: int, least: int) -> Tensor:
    power, axes = torch.linalg.eigh(rows.T @ rows)
    power, axes = power.flip(0)[: max(len(rows) - 2, 1)], axes.flip(1)
    clear = int((power > 4 * power.median()).sum())
    size = min(max(clear, least), most, int((power > NOISE_FLOOR * power[0]).sum()))
    return axes[:, : max(size, 1)]
