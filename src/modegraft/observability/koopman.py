"""Koopman modes of a latent state: a dictionary, and the spectrum that EDMD finds in it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from modegraft.observability.dictionaries import Dictionary, anchors_of, lift
from modegraft.observability.reduction import finite
from modegraft.observability.replay import Pairs
from modegraft.spectrum import Spectrum, edmd
from modegraft.table import doubt_notes, modal_table

if TYPE_CHECKING:
    from pandas import DataFrame

NOISY_RESIDUAL = 0.5
STABLE = 0.9
DUPLICATE_GAP = 0.01


@dataclass(frozen=True)
class Modes:
    """Eigenfunctions that can be evaluated at any state."""

    dictionary: Dictionary
    anchors: Tensor
    spectrum: Spectrum

    @classmethod
    def fit(
        cls,
        dictionary: Dictionary,
        pairs: Pairs | None,
        anchors: Tensor | None = None,
        differentiable: bool = False,
    ) -> Modes | None:
        """EDMD on ``pairs``. ``None`` if they hold no mode, as those of a constant latent do."""
        if pairs is None:
            return None
        anchors = anchors_of(pairs.now) if anchors is None else anchors
        lifted = finite(torch.cat([lift(dictionary, x, anchors) for x in pairs[:2]], dim=1))
        if len(lifted) < 2:
            return None
        spectrum = edmd(*lifted.chunk(2, dim=1), differentiable=differentiable)
        return cls(dictionary, anchors, spectrum) if len(spectrum.eigenvalues) else None

    @classmethod
    def restore(cls, dictionary: Dictionary, state: dict[str, Any] | None) -> Modes | None:
        """The inverse of ``state``."""
        return cls(dictionary, state["anchors"], Spectrum(**state["spectrum"])) if state else None

    def state(self) -> dict[str, Any]:
        """The tensors that define the modes."""
        return {"anchors": self.anchors, "spectrum": dict(vars(self.spectrum))}

    def features(self, states: Tensor) -> Tensor:
        """The centred dictionary ``(rows, features)`` at ``(rows, dim)``."""
        return lift(self.dictionary, states, self.anchors) - self.spectrum.mean.to(states.device)

    def channels(self, states: Tensor, count: int | None) -> Tensor:
        """The matrix A, ``(rows, channels)``: the leading modes, with eigenvectors of length 1."""
        functions = self.spectrum.functions
        unit = replace(self.spectrum, functions=functions / functions.norm(dim=0))
        return self.features(states) @ unit.channels(count)[0].to(states.device)

    def values(self, states: Tensor) -> Tensor:
        """Every mode at ``states``, complex, ``(rows, modes)``, scaled to length 1 over them."""
        values = self.features(states).to(torch.cdouble) @ self.spectrum.functions
        values = values - values.mean(0)
        return values / values.norm(dim=0).clamp(min=1e-300)

    def gaps(self) -> Tensor:
        """The distance ``(modes,)`` from each eigenvalue to the nearest other, at most 2."""
        eigenvalues = self.spectrum.eigenvalues
        return (eigenvalues - eigenvalues[:, None]).abs().fill_diagonal_(2).amin(1).clamp(max=2)

    def stability(self, pairs: Pairs) -> Tensor:
        """How well each mode is found again from either half of ``pairs``, ``(modes,)``.

        It is the mode's correlation with its best match, in the half that matches worse.
        """
        own, matches = self.values(pairs.now), []
        for now, later in zip(pairs.now.chunk(2), pairs.later.chunk(2), strict=True):
            half = Modes.fit(self.dictionary, Pairs(now, later, pairs.lag), self.anchors)
            if half is None:
                return torch.zeros_like(self.spectrum.residuals)
            matches.append((own.mH @ half.values(pairs.now)).abs().amax(1))
        return torch.minimum(*matches)


def mode_table(modes: Modes | None, pairs: Pairs, count: int | None) -> DataFrame:
    """The modal table of the leading ``count`` modes, which were fitted to ``pairs``."""
    if modes is None:
        return modal_table(torch.empty(0, dtype=torch.cdouble), torch.empty(0))
    spectrum = modes.spectrum
    doubts = {
        "mostly unpredictable": spectrum.residuals > NOISY_RESIDUAL,
        "changes when resampled": modes.stability(pairs) < STABLE,
        "repeats another mode": modes.gaps() < DUPLICATE_GAP,
    }
    return modal_table(
        spectrum.poles[:count] / pairs.lag,
        spectrum.energy[:count],
        errors=spectrum.pole_errors[:count] / pairs.lag,
        notes=doubt_notes(doubts)[:count],
    )
