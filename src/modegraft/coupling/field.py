"""A local law as a step of standardized frames, with walls and units taken care of."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, fft

from modegraft.coupling.local import Law, LawStep
from modegraft.data.lattice import Lattice, Mirror
from modegraft.modal.precision import Precise

type Transform = Callable[[Tensor], Tensor]


class Periodic(Precise):
    """Standardized frames x as the fields ``offset + gain x`` over one period.

    Args:
        lattice: The frames' points.
        mirrors: How each axis continues, if it is not periodic.
        offset: ``(entries,)``.
        gain: ``(entries,)``.
    """

    offset: Tensor
    gain: Tensor

    def __init__(
        self, lattice: Lattice, mirrors: Sequence[Mirror | None], offset: Tensor, gain: Tensor
    ) -> None:
        super().__init__()
        self.lattice, self.mirrors, self.axes = lattice, list(mirrors), tuple(lattice.axes)
        self.register_buffer("offset", offset.double())
        self.register_buffer("gain", gain.double())
        self.shape = tuple(self(self.offset[None]).shape[1:])

    def forward(self, standard: Tensor) -> Tensor:
        """``(batch, entries)`` to ``(batch, channels, *period)``."""
        fields = self.lattice.fields(torch.addcmul(self.offset, self.gain, standard))
        for axis, mirror in zip(self.axes, self.mirrors, strict=True):
            fields = mirror.extend(fields, axis, len(self.axes)) if mirror else fields
        return fields

    def transforms(self) -> tuple[Transform, Transform]:
        """From standardized frames to the spectra of their fields, and back."""
        lattice, offset, gain, axes = self.lattice, self.offset, self.gain, self.axes
        period, shape = self.shape[1:], (-1, *self.shape)
        shrink, shift = 1 / gain, -offset / gain
        crop = (..., *map(slice, lattice.space))
        # Most frames are laid out as their fields are, and need only another shape.
        same = not any(self.mirrors) and lattice.before == self.shape[0]

        def spectrum(standard: Tensor) -> Tensor:
            fields = offset.addcmul(gain, standard).reshape(shape) if same else self(standard)
            return fft.rfftn(fields, None, axes)

        def standard(spectrum: Tensor) -> Tensor:
            fields = fft.irfftn(spectrum, period, axes)
            return shift.addcmul(shrink, fields.flatten(1) if same else lattice.flat(fields[crop]))

        return spectrum, standard


class FieldLaw(Precise):
    """A law of standardized frames.

    Args:
        periodic: The fields that it acts on.
        law: The law.
        quiet: See ``LawStep``.
        noise: ``(channels, 1, ...)``, the power of the data's noise in each wave.
        clarity: ``(channels, *spectrum)``, the share of each wave in the data that is signal.
    """

    quiet: Tensor
    noise: Tensor
    clarity: Tensor

    def __init__(
        self, periodic: Periodic, law: Law, quiet: Tensor, noise: Tensor, clarity: Tensor
    ) -> None:
        super().__init__()
        self.periodic, self.law, self.step = periodic, law, LawStep(law, periodic.shape, quiet)
        for name, value in ("quiet", quiet), ("noise", noise), ("clarity", clarity):
            self.register_buffer(name, value)

    def function(self, inputs: int) -> Callable[[Tensor, Tensor], Tensor]:
        """The step of ``(batch, entries)``, with ``(batch, inputs)`` held."""
        (forth, back), step = self.periodic.transforms(), self.step.function(inputs)
        return lambda standard, held: back(step(forth(standard), held))

    def denoised(self, standard: Tensor) -> Tensor:
        """Frames that are as noisy as the data was, filtered. Others pass as they are."""
        forth, back = self.periodic.transforms()
        spectrum = forth(standard)
        power = (spectrum.detach().abs().square() * self.quiet).sum(
            self.periodic.axes, keepdim=True
        )
        ratio = power / (self.noise * self.quiet.sum()).clamp(min=1e-300)
        alike = (2 * ratio).minimum(4 / ratio).clamp(max=1)
        return back(spectrum * (1 - alike * (1 - self.clarity)))
