"""Put a host to work inside the bottleneck: frames in, a correction out."""

import torch
from torch import Tensor, nn

from modegraft.adapter import Adapter
from modegraft.errors import InputError
from modegraft.modal.basis import Basis
from modegraft.modal.precision import Precise
from modegraft.taps import evaluating


class HostLink(Precise):
    """Calls the host on frames, and reads its output as ``size`` numbers, which ``gain`` maps on.

    An untrained host sees standardized frames, so the data's units do not matter. A host that is
    ``fluent`` already forecasts the data, and keeps its own units. Frames here are flat and
    standardized.
    """

    gain: Tensor
    fluent: Tensor

    def __init__(self, adapter: Adapter, basis: Basis, size: int) -> None:
        super().__init__()
        self.adapter = adapter
        self.register_buffer("gain", torch.eye(size, dtype=torch.float64))
        self.register_buffer("fluent", torch.tensor(False))
        name, sample = type(adapter.options.root).__name__, basis.flat(basis.strength.expand(2, -1))
        try:
            with evaluating(adapter.options.root):
                output = self._output(basis, sample[:, None])
        except InputError:
            raise
        except (RuntimeError, TypeError, IndexError, ValueError) as error:
            raise InputError(
                f"{name} cannot be called on frames of shape {basis.frame}: {error}. Lay each "
                "frame out as the host's input, without the batch axis."
            ) from error
        if not isinstance(output, Tensor) or output.is_complex() or len(output) != len(sample):
            raise InputError(
                f"{name} must return one real tensor for a batch of frames. Wrap the module that "
                "does."
            )
        self.gives_frames = output.shape[1:] == basis.frame
        width = len(basis.strength) if self.gives_frames else output[0].numel()
        self.head = nn.Identity() if self.gives_frames and width == size else _head(width, size)

    def forward(self, basis: Basis, frames: Tensor) -> Tensor:
        """``(batch, time, entries)`` to ``(batch, size)``."""
        output = self._output(basis, frames).reshape(len(frames), -1).to(frames.device)
        read = basis.project(output) if self.gives_frames else output.double()
        return self.head(read) @ self.gain

    def push(self, basis: Basis, frame: Tensor) -> Tensor:
        """The host's output as a forcing of ``(batch, entries)``. The gain is one number here."""
        if self.gives_frames:
            return self.respond(basis, frame) * self.gain[0, :1]
        return basis.flat(self(basis, frame[:, None]))

    def respond(self, basis: Basis, frame: Tensor) -> Tensor:
        """The host's output for ``(batch, entries)``, flattened."""
        return self._output(basis, frame[:, None]).reshape(len(frame), -1).to(frame.device)

    def predict(self, basis: Basis, frame: Tensor, step: float) -> Tensor:
        """The host's own forecast of the next frame, made in the data's units."""
        following = self.adapter.predict(self.for_host(basis.restore(frame)), step)
        return basis.standardize(following.to(frame.device)).double()

    def run(self, basis: Basis, frame: Tensor, step: float) -> Tensor:
        """``predict`` if the host is fluent, and else ``respond``."""
        return self.predict(basis, frame, step) if self.fluent else self.respond(basis, frame)

    def for_host(self, frames: Tensor) -> Tensor:
        """``frames`` on the host's device, in its precision."""
        like = next(self.adapter.options.root.parameters(), frames)
        return frames.to(like.device, like.dtype.to_real())

    def _output(self, basis: Basis, frames: Tensor) -> Tensor:
        return self.adapter.respond(self.for_host(frames).reshape(*frames.shape[:2], *basis.frame))


def _head(width: int, size: int) -> nn.Linear:
    head = nn.Linear(width, size, bias=False, dtype=torch.float64)
    nn.init.normal_(head.weight, std=0.1 / width**0.5)
    return head
