"""A local law on a periodic grid, and its step in Fourier space."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from modegraft.coupling.terms import Products, Spectral, Term, multiplier, wavenumbers
from modegraft.modal.precision import Precise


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
    sums: Tensor | None

    def __init__(self, law: Law, shape: Sequence[int], quiet: Tensor) -> None:
        super().__init__()
        (channels, *space), self.substeps = shape, law.substeps
        pairs = list(zip(law.terms, law.coefficients.tolist(), strict=True))
        nonlinear = [(term, size) for term, size in pairs if not term.linear]
        self.products = Products([term for term, _ in nonlinear], space)
        rows, waves = self.products.rows, wavenumbers(space)
        height = waves.abs().amax(0) / math.pi
        groups = sorted({term[:2] for term, _ in nonlinear})
        sums = torch.zeros(len(groups), len(rows), dtype=torch.float64)
        rates, outer = (
            torch.zeros(*height.shape, channels, count, dtype=torch.cdouble)
            for count in (channels, len(groups))
        )
        for term, coefficient in pairs:
            factor = multiplier(term.operator, waves) / law.substeps
            if term.linear:
                rates[..., term.channel, term.factors[0].number] += factor * coefficient
            else:
                group = groups.index(term[:2])
                outer[..., term.channel, group] = factor * (height <= law.band)
                sums[group, rows.index(term.factors)] += coefficient
        # Products under one operator are summed before their transform, if that saves any.
        summed = len(groups) < len(rows)
        outer = outer if summed else outer @ sums.to(outer)
        self.register_buffer("sums", sums if summed else None, persistent=False)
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

    def function(self, inputs: int) -> Spectral:
        """The step, with so many inputs held over it."""
        half, whole, ramp, early, middle, late = map(_mixer, (*self.flows, *self.pulls))
        products = self.products.function(self.flows.shape[1], inputs, self.sums)
        linear, substeps = not self.products.rows, range(self.substeps)

        def step(spectrum: Tensor, held: Tensor) -> Tensor:
            for _ in substeps:
                following = whole(spectrum)
                if not linear:
                    halfway, first = half(spectrum), products(spectrum, held)
                    guess = ramp(first, halfway)
                    second = products(guess, held)
                    third = products(ramp(second, halfway), held)
                    fourth = products(ramp(first.lerp(third, 2), half(guess)), held)
                    following = late(fourth, middle(second + third, early(first, following)))
                spectrum = following
            return spectrum

        return step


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


def _mixer(table: Tensor) -> Callable[..., Tensor]:
    """``(rows, columns, *spectrum)`` times ``(batch, columns, *spectrum)``, onto a base if any."""
    if table.shape[1] == 1:
        weights = table[:, 0]
        return lambda part, base=None: (
            weights * part if base is None else base.addcmul(weights, part)
        )
    mixers = [_mixer(column[:, None]) for column in table.unbind(1)]

    def mixed(spectra: Tensor, base: Tensor | None = None) -> Tensor:
        for mixer, part in zip(mixers, spectra.split(1, dim=1), strict=True):
            base = mixer(part, base)
        assert base is not None
        return base

    return mixed
