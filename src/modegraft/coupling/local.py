"""A local law on a periodic grid: a sum of derivatives and products, stepped in Fourier space."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from operator import mul
from typing import NamedTuple

import torch
from torch import Tensor, fft

from modegraft.modal.precision import Precise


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


class Products(Precise):
    """The spectra ``(batch, products, *spectrum)`` of the distinct products in ``terms``."""

    sources: Tensor
    lifts: Tensor
    patterns: Tensor
    places: Tensor

    def __init__(self, terms: Sequence[Term], space: Sequence[int]) -> None:
        super().__init__()
        self.space, self.axes = tuple(space), tuple(range(-len(space), 0))
        self.rows = sorted({term.factors for term in terms})
        used = sorted({factor for row in self.rows for factor in row})
        live = [f for f in used if f.kind == "channel"] or [Factor("channel", 0, identity(space))]
        fixed = [f for f in used if f.kind in ("cos", "sin")]
        degree, waves = max([1, *map(len, self.rows)]), wavenumbers(space)
        if any(len(row) < degree for row in self.rows):
            fixed.append(Factor("cos", 0, identity(space)))
        place = {factor: index for index, factor in enumerate(live + fixed)}
        place |= {f: len(live) + len(fixed) + f.number for f in used if f.kind == "input"}
        one = len(live) + len(fixed) - 1
        places = [[place[f] for f in row] + [one] * (degree - len(row)) for row in self.rows]
        buffers = {
            "sources": torch.tensor([f.number for f in live]),
            "lifts": torch.stack([multiplier(f.operator, waves) for f in live]),
            "patterns": torch.stack([_wave(f, space) for f in fixed]) if fixed else waves[:0],
            "places": torch.tensor(places, dtype=torch.long).reshape(-1, degree).T,
        }
        for name, value in buffers.items():
            self.register_buffer(name, value, persistent=False)

    def forward(self, spectrum: Tensor, inputs: Tensor) -> Tensor:
        """From the state ``(batch, channels, *spectrum)`` and inputs ``(batch, inputs)``."""
        lifted = spectrum.index_select(1, self.sources) * self.lifts
        parts = [fft.irfftn(lifted, self.space, self.axes)]
        if len(self.patterns):
            parts.append(self.patterns.expand(spectrum.shape[0], -1, *self.space))
        if inputs.shape[1]:
            parts.append(inputs[..., *[None] * len(self.space)].expand(-1, -1, *self.space))
        fields = torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]
        return fft.rfftn(
            reduce(mul, (fields.index_select(1, p) for p in self.places)), dim=self.axes
        )


class Law(NamedTuple):
    """du/dt = Σ coefficient term(u), with time in steps and lengths in cells.

    Attributes:
        terms: The terms.
        coefficients: One for each.
        substeps: Of the integrator, in one time step.
        band: Products are cut off above this share of the highest wave number.
    """

    terms: tuple[Term, ...]
    coefficients: Tensor
    substeps: int = 1
    band: float = 1.0


class LawStep(Precise):
    """One step of a law: the exact exponential of its linear terms, and ETDRK4 for the others.

    Args:
        law: The law.
        shape: ``(channels, *space)``.
        quiet: ``(*spectrum)``, true where the data has nothing but noise. Nothing may grow there.
    """

    flows: Tensor
    pulls: Tensor

    def __init__(self, law: Law, shape: Sequence[int], quiet: Tensor) -> None:
        super().__init__()
        (channels, *space), self.substeps = shape, law.substeps
        self.products = Products([term for term in law.terms if not term.linear], space)
        waves = wavenumbers(space)
        height = waves.abs().amax(0) / math.pi
        rates, outer = (
            torch.zeros(*height.shape, channels, count, dtype=torch.cdouble)
            for count in (channels, len(self.products.rows))
        )
        for term, coefficient in zip(law.terms, law.coefficients.tolist(), strict=True):
            factor = multiplier(term.operator, waves) * coefficient / law.substeps
            if term.linear:
                rates[..., term.channel, term.factors[0].number] += factor
            else:
                row = self.products.rows.index(term.factors)
                outer[..., term.channel, row] += factor * (height <= law.band)
        # Aliasing piles up in the shortest waves, so they are damped if the data has none.
        own = rates.diagonal(dim1=-2, dim2=-1)
        own -= (own.real.relu() + height[..., None] ** 24 / law.substeps) * quiet[..., None]
        (half, ramp, _, _), (whole, first, second, third) = _phi(rates / 2), _phi(rates)
        ends = first - 3 * second + 4 * third, 2 * second - 4 * third, 4 * third - second
        tables = {
            "flows": torch.stack([half, whole]),
            "pulls": torch.stack([ramp / 2, *ends]) @ outer,
        }
        for name, table in tables.items():
            self.register_buffer(name, table.movedim((-2, -1), (1, 2)).contiguous(), False)

    def forward(self, spectrum: Tensor, inputs: Tensor) -> Tensor:
        """From ``(batch, channels, *spectrum)``, with ``(batch, inputs)`` held."""
        (half, whole), (ramp, early, middle, late) = self.flows, self.pulls
        for _ in range(self.substeps):
            halfway, following = _mixed(half, spectrum), _mixed(whole, spectrum)
            if self.products.rows:
                first = self.products(spectrum, inputs)
                guess = _mixed(ramp, first, halfway)
                second = self.products(guess, inputs)
                third = self.products(_mixed(ramp, second, halfway), inputs)
                fourth = self.products(_mixed(ramp, 2 * third - first, _mixed(half, guess)), inputs)
                following = _mixed(middle, second + third, _mixed(early, first, following))
                following = _mixed(late, fourth, following)
            spectrum = following
        return spectrum


def identity(space: Sequence[int]) -> Operator:
    """The operator that does nothing."""
    return Operator((0,) * len(space))


def _phi(rates: Tensor) -> tuple[Tensor, ...]:
    """The exponential of each matrix and its φ₁, φ₂ and φ₃, from one larger exponential."""
    size = rates.shape[-1]
    if size == 1:
        # The recurrence cancels near 0, where a few terms of the series are exact.
        series = torch.zeros_like(rates)
        for order in range(12, 2, -1):
            series = series * rates + 1 / math.factorial(order)
        third = series.where(rates.abs() < 0.3, (rates.expm1() - rates - rates**2 / 2) / rates**3)
        second = 1 / 2 + rates * third
        return rates.exp(), 1 + rates * second, second, third
    block = torch.ones(3 * size).diag(size).to(rates).repeat(*rates.shape[:-2], 1, 1)
    block[..., :size, :size] = rates
    return block.matrix_exp()[..., :size, :].split(size, dim=-1)


def _mixed(table: Tensor, spectra: Tensor, base: Tensor | None = None) -> Tensor:
    """``base`` plus ``(rows, columns, *spectrum)`` times ``(batch, columns, *spectrum)``."""
    columns = [spectra] if table.shape[1] == 1 else spectra.split(1, dim=1)
    for weights, column in zip(table.unbind(1), columns, strict=True):
        base = weights * column if base is None else base.addcmul(weights, column)
    assert base is not None
    return base


def _wave(factor: Factor, space: Sequence[int]) -> Tensor:
    lines = (
        torch.arange(size).double() * math.tau * number / size
        for size, number in zip(space, factor.operator.orders, strict=True)
    )
    phase = torch.stack(torch.meshgrid(*lines, indexing="ij")).sum(0)
    return phase.cos() if factor.kind == "cos" else phase.sin()
