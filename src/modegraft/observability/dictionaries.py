"""Dictionaries: the features of a state in which EDMD looks for modes."""

import math
from collections.abc import Callable
from functools import lru_cache, reduce
from itertools import combinations_with_replacement

import torch
from torch import Tensor

from modegraft.errors import InputError

type Dictionary = str | Callable[[Tensor], Tensor]
"""A name, or a torch function from float64 states ``(rows, dim)`` to ``(rows, features)``."""

FIXED = "linear", "polynomial"
"""The dictionaries that do not depend on anchors."""

MAX_MONOMIALS = 256
WAVES = 16
CENTRES = 32


def check_dictionary(dictionary: Dictionary) -> Dictionary:
    """Return ``dictionary``, or raise if it is neither a known name nor a function."""
    if not (callable(dictionary) or (isinstance(dictionary, str) and dictionary in _NAMED)):
        raise InputError(
            f"dictionary is {dictionary!r}. Pass one of {', '.join(_NAMED)}, or a function from "
            "states (rows, dim) to features (rows, features)."
        )
    return dictionary


def anchors_of(states: Tensor) -> Tensor:
    """A few of ``states`` ``(rows, dim)``, which fix a dictionary's position and length scale."""
    return states[torch.linspace(0, len(states) - 1, min(len(states), CENTRES)).long()].detach()


def lift(dictionary: Dictionary, states: Tensor, anchors: Tensor) -> Tensor:
    """Features ``(rows, features)``. A named dictionary begins with the state itself."""
    if isinstance(dictionary, str):
        return _NAMED[dictionary](states, anchors.to(states))
    features = dictionary(states)
    if not isinstance(features, Tensor) or features.ndim != 2 or len(features) != len(states):
        got = tuple(features.shape) if isinstance(features, Tensor) else type(features).__name__
        raise InputError(
            f"dictionary maps states of shape {tuple(states.shape)} to {got}. "
            "It must return a tensor (rows, features)."
        )
    return (torch.view_as_real(features).flatten(1) if features.is_complex() else features).double()


def _polynomial(states: Tensor, anchors: Tensor) -> Tensor:
    # With a feature to a row, each factor is a copy of whole rows.
    padded = torch.nn.functional.pad(states.T, (0, 0, 1, 0), value=1.0).contiguous()
    first, *others = (padded.index_select(0, i) for i in _monomials(states.shape[1], states.device))
    return reduce(torch.mul, others, first).T


@lru_cache(maxsize=8)
def _monomials(dim: int, device: torch.device) -> Tensor:
    """The factors ``(degree, monomials)``, 0 standing for none: cubics if they are few enough."""
    for degree in 3, 2:
        if math.comb(dim + degree, degree) <= MAX_MONOMIALS:
            terms = list(combinations_with_replacement(range(dim + 1), degree))[1:]
            break
    else:
        terms = [(i,) * degree for degree in (1, 2) for i in range(1, dim + 1)]
    return torch.tensor([(0, 0, *term)[-degree:] for term in terms], device=device).T.contiguous()


def _fourier(states: Tensor, anchors: Tensor) -> Tensor:
    phases = (states - anchors.mean(0)) @ _waves(states.shape[1], states.device) / _radius(anchors)
    return torch.cat([states, phases.cos(), phases.sin()], dim=1)


@lru_cache(maxsize=8)
def _waves(dim: int, device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randn(dim, WAVES, generator=generator, dtype=torch.float32).to(device).double()


def _rbf(states: Tensor, anchors: Tensor) -> Tensor:
    here, centres = ((x - anchors.mean(0)) / _radius(anchors) for x in (states, anchors))
    distances = here.square().sum(1, keepdim=True) - 2 * here @ centres.T + centres.square().sum(1)
    return torch.cat([states, (-distances / 4).exp()], dim=1)


def _radius(anchors: Tensor) -> Tensor:
    radius = anchors.var(0, correction=0).sum().sqrt()
    return radius.where(radius > 1e-12, 1.0)


_NAMED: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "linear": lambda states, anchors: states,
    "polynomial": _polynomial,
    "fourier": _fourier,
    "rbf": _rbf,
}
