"""What every kind of motion offers a model, and what it is lent in return."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from modegraft.hosting import HostLink
from modegraft.modal.basis import Basis
from modegraft.modal.bottleneck import ModalBottleneck
from modegraft.modal.precision import Precise

LEAN = 1e-2


@dataclass(frozen=True)
class Parts:
    """A model's parts. ``keep`` takes the penalty of a forward pass."""

    basis: Basis
    bottleneck: ModalBottleneck
    link: HostLink | None
    keep: Callable[[Tensor], None]


@dataclass(frozen=True)
class Start:
    """First frames, and the times and inputs of the forecast that follows them.

    Attributes:
        frames: ``(batch, k, *frame)``, at the first k ticks. NaN means not observed.
        ticks: ``(batch, time)`` or ``(1, time)``, in steps from 0.
        inputs: ``(batch, time, channels)``, if the model has any.
        basis: On the points of ``frames``, if they are not the fitted ones.
        plain: A promise that the frames are complete, and one step apart.
    """

    frames: Tensor
    ticks: Tensor
    inputs: Tensor | None = None
    basis: Basis | None = None
    plain: bool = False

    @property
    def opening(self) -> tuple[Tensor, Tensor | None]:
        """The ticks and the inputs of the first frames."""
        known = self.frames.shape[1]
        return self.ticks[:, :known], None if self.inputs is None else self.inputs[:, :known]

    def observed(self, fitted: Basis) -> tuple[Tensor, Tensor | None]:
        """The frames' products with the basis and, unless it is the identity, its ``overlap``."""
        basis = self.basis or fitted
        standard = basis.standardize(self.frames)
        if self.plain:
            return basis.project(standard), None
        seen = ~standard.isnan()
        orthonormal = basis is fitted and (seen | (basis.weights == 0)).all()
        return basis.project(standard.nan_to_num()), None if orthonormal else basis.overlap(seen)

    def completed(self, parts: Parts) -> Tensor:
        """The frames' coefficients, leaning on the other frames where nothing was seen."""
        (observed, overlap), (ticks, inputs) = self.observed(parts.basis), self.opening
        if overlap is None:
            return observed
        guess = torch.zeros_like(observed)
        if observed.shape[1] > 1:
            amplitudes = parts.bottleneck.amplitudes(observed, ticks, inputs, overlap)
            guess = parts.bottleneck.decode(amplitudes, inputs)
        return leaning(parts.basis, observed, overlap, guess)


class Motion(Precise, ABC):
    """Turns a start into features: coefficients of the basis or, if ``fields``, whole frames."""

    fields = False

    @abstractmethod
    def courses(self, parts: Parts, start: Start, most: int | None = None) -> Iterator[Tensor]:
        """Features ``(batch, time, any)`` at all ticks, in runs of about ``most`` at most."""

    @abstractmethod
    def bound(self, parts: Parts, start: Start) -> Tensor:
        """``(batch,)``, which no frame's norm exceeds under inputs as large as the start's."""

    def standard(self, basis: Basis, features: Tensor) -> Tensor:
        """Features as standardized flat frames ``(..., entries)``."""
        return features.to(basis.mean.dtype) if self.fields else basis.flat(features)


def leaning(basis: Basis, observed: Tensor, overlap: Tensor, guess: Tensor) -> Tensor:
    """The coefficients that fit what was observed, and leave ``guess`` as the data's usually do.

    So a gap is filled with the shapes that are strong in the data, not with the faint ones.
    """
    power = basis.strength.double().square()
    lean = (LEAN * power.min() / power).diag()
    return torch.linalg.solve(overlap + lean, (observed + guess @ lean)[..., None])[..., 0]


def norms(basis: Basis, fields: Tensor) -> Tensor:
    """The norms, under the quadrature weights, of ``(..., entries)`` in the data's units."""
    weights = basis.grid.entry_weights(basis.frame).to(fields.device)
    return (fields.abs().double().nan_to_num().square() @ weights).sqrt()


def largest_inputs(parts: Parts, start: Start) -> Tensor:
    """The largest standardized size of each input, ``(batch, channels)``."""
    if start.inputs is None:
        return parts.bottleneck.input_mean.expand(len(start.frames), -1)
    return parts.bottleneck.standard_inputs(start.inputs).abs().amax(1)
