"""The terms of a local law: derivatives of products of fields, on a periodic grid."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, fft

from modegraft.modal.precision import Precise

type Spectral = Callable[[Tensor, Tensor], Tensor]
"""From a state ``(batch, channels, *spectrum)`` and inputs ``(batch, inputs)``, to spectra."""


class Operator(NamedTuple):
    """A derivative of these ``orders`` along the axes, times the Laplacian to a ``power``."""

    orders: tuple[int, ...]
    power: int = 0


class Factor(NamedTuple):
    """A field that a term multiplies.

    It is a ``"channel"`` of the state under an operator, an ``"input"``, or the ``"cos"`` or
    ``"sin"`` whose wave numbers are the operator's orders.
    """

    kind: str
    number: int
    operator: Operator


class Term(NamedTuple):
    """An operator on a product of factors, which adds to the rate of change of one channel."""

    channel: int
    operator: Operator
    factors: tuple[Factor, ...]

    @property
    def linear(self) -> bool:
        """Whether it is an operator on a channel alone."""
        return len(self.factors) == 1 and self.factors[0].kind == "channel"


def wavenumbers(space: Sequence[int]) -> Tensor:
    """Radians per cell, ``(axes, *spectrum)``, in the layout of ``rfftn``."""
    lines = [fft.fftfreq(size, dtype=torch.float64) for size in space[:-1]]
    lines.append(fft.rfftfreq(space[-1], dtype=torch.float64))
    return math.tau * torch.stack(torch.meshgrid(*lines, indexing="ij"))


def multiplier(operator: Operator, waves: Tensor) -> Tensor:
    """What ``operator`` multiplies a spectrum by."""
    square = waves.square().sum(0)
    result = (-square).pow(operator.power).nan_to_num(0, 0, 0).to(torch.cdouble)
    for wave, order in zip(waves, operator.orders, strict=True):
        # An odd derivative of the shortest wave is 0 at every point.
        result = result * 1j**order * (wave * (wave.abs() < 3.14159 if order % 2 else 1)) ** order
    return result


def identity(space: Sequence[int]) -> Operator:
    """The operator that does nothing."""
    return Operator((0,) * len(space))


class Products(Precise):
    """The distinct products in ``terms``, which are its ``rows``."""

    lifts: Tensor
    patterns: Tensor

    def __init__(self, terms: Sequence[Term], space: Sequence[int]) -> None:
        super().__init__()
        self.space, self.rows = tuple(space), sorted({term.factors for term in terms})
        degree, waves = max([1, *map(len, self.rows)]), wavenumbers(space)
        one, plain = Factor("cos", 0, identity(space)), Factor("channel", 0, identity(space))
        columns = list(
            zip(*((*row, *[one] * (degree - len(row))) for row in self.rows), strict=True)
        )
        used = dict.fromkeys(factor for column in columns for factor in column)
        live = [f for f in used if f.kind == "channel"] or [plain]
        fixed = [f for f in used if f.kind in ("cos", "sin")]
        place = {factor: index for index, factor in enumerate(live + fixed)}
        place |= {f: len(live) + len(fixed) + f.number for f in used if f.kind == "input"}
        self.sources = [f.number for f in live]
        self.places = [[place[f] for f in column] for column in columns]
        self.lifted = any(f.operator != plain.operator for f in live)
        buffers = {
            "lifts": torch.stack([multiplier(f.operator, waves) for f in live]),
            "patterns": torch.stack([_wave(f, space) for f in fixed]) if fixed else waves[:0],
        }
        for name, value in buffers.items():
            self.register_buffer(name, value, persistent=False)

    def function(self, channels: int, inputs: int, sums: Tensor | None = None) -> Spectral:
        """What gives the spectra of the rows or, with ``(count, rows)``, of such ``sums`` of them.

        On small grids a call costs more than its arithmetic, so it makes none that it can spare.
        """
        space, axes = self.space, tuple(range(-len(self.space), 0))
        lifts, patterns, lifted = self.lifts, self.patterns, self.lifted
        count, fixed = len(lifts) + len(patterns) + inputs, len(patterns) > 0
        source = _picker(self.sources if channels > 1 else [0], channels, lifts.device)
        first, *others = (_picker(place, count, lifts.device) for place in self.places or [[0]])

        def products(spectrum: Tensor, held: Tensor) -> Tensor:
            spectra = source(spectrum)
            fields = fft.irfftn(spectra * lifts if lifted else spectra, space, axes)
            if fixed or inputs:
                known = held[..., *[None] * len(space)].expand(-1, -1, *space)
                fields = torch.cat([fields, patterns.expand(held.shape[0], -1, *space), known], 1)
            values = first(fields)
            for pick in others:
                values = values * pick(fields)
            if sums is not None:
                values = (sums @ values.flatten(2)).view(-1, len(sums), *space)
            return fft.rfftn(values, None, axes)

        return products


def _picker(index: list[int], count: int, device: torch.device) -> Callable[[Tensor], Tensor]:
    """The cheapest way to take ``index`` along a second axis of length ``count``."""
    if index == list(range(count)):
        return lambda fields: fields
    if index == list(range(index[0], index[-1] + 1)):
        return partial(torch.narrow, dim=1, start=index[0], length=len(index))
    return partial(torch.index_select, dim=1, index=torch.tensor(index, device=device))


def _wave(factor: Factor, space: Sequence[int]) -> Tensor:
    lines = (
        torch.arange(size).double() * math.tau * number / size
        for size, number in zip(space, factor.operator.orders, strict=True)
    )
    phase = torch.stack(torch.meshgrid(*lines, indexing="ij")).sum(0)
    return phase.cos() if factor.kind == "cos" else phase.sin()
