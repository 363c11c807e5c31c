"""A polynomial step of a few amplitudes."""

from dataclasses import dataclass
from functools import cached_property
from itertools import combinations_with_replacement

import torch
from torch import Tensor
from torch.nn.functional import pad

# In units in which the data lies within 1.
OVERFLOW = 5.0


def monomials(size: int, channels: int, coupled: int, degree: int) -> Tensor:
    """Indices ``(terms, degree)`` into [1, state, inputs], whose products are the terms.

    The terms begin with those variables themselves. Only the first ``coupled`` entries of the
    state, and the inputs, are multiplied together.
    """
    variables = list(range(1 + size + channels))
    mixed = variables[: coupled + 1] + variables[size + 1 :]
    products = [
        row for row in combinations_with_replacement(mixed, degree) if sum(map(bool, row)) > 1
    ]
    return torch.tensor([(0,) * (degree - 1) + (one,) for one in variables] + products)


def is_product(factors: Tensor) -> Tensor:
    """1 for each of ``monomials`` that is nonlinear, and 0 for the others."""
    return ((factors > 0).sum(1) > 1).double()


def terms(factors: Tensor, state: Tensor, inputs: Tensor) -> Tensor:
    """The value of each of ``monomials``: ``(..., terms)``."""
    variables = (torch.cat([state, inputs], dim=-1) if inputs.shape[-1] else state).flatten(0, -2)
    # With the batch last, whole rows are copied.
    picked = pad(variables.T, (0, 0, 1, 0), value=1.0).index_select(0, factors.T.flatten())
    return picked.view(*factors.T.shape, -1).prod(0).T.unflatten(0, state.shape[:-1])


@dataclass(frozen=True)
class PolynomialMap:
    """z' = terms(z, f) weights, seen as [1, z, f] readout.

    Attributes:
        factors: From ``monomials``.
        weights: ``(terms, size)``.
        readout: ``(1 + size + channels, features)``, or ``None`` if the features are the state.
    """

    factors: Tensor
    weights: Tensor
    readout: Tensor | None = None

    def states(self, first: Tensor, inputs: Tensor) -> Tensor:
        """``(batch, time, size)`` from ``(batch, size)``, under ``(batch, time, channels)``."""
        states = [first]
        for held in inputs.unbind(1)[:-1]:
            following = terms(self.factors, states[-1], held) @ self.weights
            states.append(following.clamp(-OVERFLOW, OVERFLOW))
        return torch.stack(states, dim=1)

    def observe(self, states: Tensor, inputs: Tensor) -> Tensor:
        """The features of ``states``."""
        if self.readout is None:
            return states
        return torch.cat([states, inputs], dim=-1) @ self.readout[1:] + self.readout[0]

    def rescaled(self, units: Tensor) -> PolynomialMap:
        """The same step for variables [1, state, inputs] that are ``units`` times as large."""
        own = units[1 : 1 + self.weights.shape[1]]
        weights = self.weights * own / units[self.factors].prod(1, keepdim=True)
        readout = None if self.readout is None else self.readout / units[:, None]
        return PolynomialMap(self.factors, weights, readout)

    def slopes(self, values: Tensor) -> Tensor:
        """The step's Jacobian ``(..., size, size)``, from the values of the terms."""
        return (values @ self._derivative).unflatten(-1, (self.weights.shape[1], -1))

    @cached_property
    def _derivative(self) -> Tensor:
        """The derivative of a term is a multiple of another, so the Jacobian is linear in them."""
        count, size = self.weights.shape
        degree, base = self.factors.shape[1], count
        place = base ** torch.arange(degree, device=self.factors.device)
        keys, order = (self.factors * place).sum(1).sort()
        table = self.weights.new_zeros(count, base, size)
        for column in range(degree):
            lowered = self.factors.index_fill(1, place.new_tensor([column]), 0).sort(1).values
            rows = order[torch.searchsorted(keys, (lowered * place).sum(1))]
            table.index_put_((rows, self.factors[:, column]), self.weights, accumulate=True)
        return table[:, 1 : size + 1].mT.flatten(1)
