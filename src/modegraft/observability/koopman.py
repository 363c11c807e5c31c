"""Koopman modes of a latent state: a dictionary, and the spectrum that EDMD finds in it."""

from __future__ import annotations

from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from modegraft.observability.dictionaries import Dictionary, anchors_of, lift
from modegraft.observability.replay import Moments, Pairs, ReplayBuffer, lifted
from modegraft.spectrum import Eigenfunctions, edmd, eigenfunctions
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
    spectrum: Eigenfunctions
    _unit: dict[int | None, Tensor] = field(default_factory=dict, repr=False)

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
        if not differentiable:
            return cls._of(dictionary, anchors, Moments.of(dictionary, pairs, anchors))
        now, later = lifted(dictionary, pairs, anchors)
        if len(now) < 2:
            return None
        spectrum = edmd(now, later, differentiable=True)
        return cls(dictionary, anchors, spectrum) if len(spectrum.eigenvalues) else None

    @classmethod
    def refresh(cls, dictionary: Dictionary, buffer: ReplayBuffer) -> Modes | None:
        """``fit`` to the buffer's pairs, from the moments that it keeps where it can."""
        if not (parts := buffer.moments(dictionary)):
            return cls.fit(dictionary, buffer.pairs())
        return cls._of(dictionary, parts[0].mean[:0], Moments.pooled(parts))

    @classmethod
    def _of(cls, dictionary: Dictionary, anchors: Tensor, moments: Moments) -> Modes | None:
        if moments.pairs < 2:
            return None
        gram, lagged = (moments.scatter / moments.pairs).chunk(2, dim=1)
        spectrum = eigenfunctions(moments.mean[: len(gram)], gram, lagged)
        return cls(dictionary, anchors, spectrum) if len(spectrum.eigenvalues) else None

    @classmethod
    def restore(cls, dictionary: Dictionary, state: dict[str, Any] | None) -> Modes | None:
        """The inverse of ``state``."""
        if not state:
            return None
        parts = (state["spectrum"][part.name] for part in fields(Eigenfunctions))
        return cls(dictionary, state["anchors"], Eigenfunctions(*parts))

    def state(self) -> dict[str, Any]:
        """The tensors that define the modes."""
        return {"anchors": self.anchors, "spectrum": dict(vars(self.spectrum))}

    def features(self, states: Tensor) -> Tensor:
        """The centred dictionary ``(rows, features)`` at ``(rows, dim)``."""
        return lift(self.dictionary, states, self.anchors) - self.spectrum.mean.to(states.device)

    def unit_channels(self, count: int | None) -> Tensor:
        """The leading modes' channels ``(features, channels)``, from eigenvectors of length 1."""
        if count not in self._unit:
            functions = self.spectrum.functions[:, :count]
            unit = replace(self.spectrum, functions=functions / functions.norm(dim=0))
            self._unit[count] = unit.channels(count)[0]
        return self._unit[count]

    def values(self, states: Tensor, count: int | None) -> Tensor:
        """The leading modes at ``states``, complex and centred, ``(rows, modes)``."""
        values = _product(self.features(states), self.spectrum.functions[:, :count])
        return values - values.mean(0)

    def residuals(self, pairs: Pairs, count: int | None) -> Tensor:
        """The ResDMD residual ``(modes,)`` of the leading modes on ``pairs``."""
        now, later = (self.values(states, count) for states in pairs[:2])
        miss = later - self.spectrum.eigenvalues[:count] * now
        return (miss.norm(dim=0) / len(miss) ** 0.5).nan_to_num(1.0, 1.0)

    def gaps(self) -> Tensor:
        """The distance ``(modes,)`` from each eigenvalue to the nearest other, at most 2."""
        eigenvalues = self.spectrum.eigenvalues
        return (eigenvalues - eigenvalues[:, None]).abs().fill_diagonal_(2).amin(1).clamp(max=2)

    def stability(self, pairs: Pairs, count: int | None) -> Tensor:
        """How well each leading mode is found again from either half of ``pairs``, ``(modes,)``.

        It is the mode's correlation with its best match, in the half that matches worse.
        """
        halves = [
            Moments.of(self.dictionary, Pairs(now, later, pairs.lag), self.anchors)
            for now, later in zip(pairs.now.chunk(2), pairs.later.chunk(2), strict=True)
        ]
        whole, own, matches = Moments.pooled(halves), self.spectrum.functions[:, :count], []
        gram = whole.scatter[:, : len(own)] / whole.pairs
        for moments in halves:
            if (half := Modes._of(self.dictionary, self.anchors, moments)) is None:
                return gram.new_zeros(own.shape[1])
            spread = _product(gram, half.spectrum.functions)
            sizes = (half.spectrum.functions.conj() * spread).sum(0).abs().sqrt().clamp(min=1e-150)
            matches.append(((own.mH @ spread).abs() / sizes).amax(1))
        return torch.minimum(*matches)


def _product(real: Tensor, other: Tensor) -> Tensor:
    """``real @ other`` for a complex ``other``, without making ``real`` complex."""
    parts = real @ torch.view_as_real(other).flatten(1)
    return torch.view_as_complex(parts.unflatten(1, (-1, 2)))


def mode_table(dictionary: Dictionary, pairs: Pairs, count: int | None) -> DataFrame:
    """The modal table of the leading ``count`` modes of ``pairs``."""
    anchors = anchors_of(pairs.now)
    now, later = lifted(dictionary, pairs, anchors)
    spectrum = edmd(now, later) if len(now) > 1 else None
    if spectrum is None or not len(spectrum.eigenvalues):
        return modal_table(torch.empty(0, dtype=torch.cdouble), torch.empty(0))
    modes = Modes(dictionary, anchors, spectrum)
    doubts = {
        "mostly unpredictable": spectrum.residuals > NOISY_RESIDUAL,
        "changes when resampled": modes.stability(pairs, None) < STABLE,
        "repeats another mode": modes.gaps() < DUPLICATE_GAP,
    }
    return modal_table(
        spectrum.poles[:count] / pairs.lag,
        spectrum.energy[:count],
        errors=spectrum.pole_errors[:count] / pairs.lag,
        notes=doubt_notes(doubts)[:count],
    )
