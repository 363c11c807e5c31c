"""Put a host to work inside the bottleneck: frames in, a correction out."""

import torch
from torch import Tensor, nn

from modegraft.adapter import Adapter
from modegraft.errors import InputError
from modegraft.modal.basis import Basis
from modegraft.taps import evaluating


class HostLink(nn.Module):
    """Calls the host on frames, and reads its output as ``size`` numbers, which ``gain`` maps on.

    An untrained host sees standardized frames, so the data's units do not matter. A host that is
    ``fluent`` already forecasts the data, and keeps its own units.
    """

    gain: Tensor
    fluent: Tensor

    def __init__(self, adapter: Adapter, basis: Basis, sample: Tensor, size: int) -> None:
        super().__init__()
        self.adapter = adapter
        self.register_buffer("gain", torch.eye(size, dtype=torch.float64))
        self.register_buffer("fluent", torch.tensor(False))
        frames = basis.expand(sample[:, None])
        try:
            with evaluating(adapter.options.root):
                output = adapter.respond(self._for_host(frames))
        except InputError:
            raise
        except (RuntimeError, TypeError, IndexError, ValueError) as error:
            raise InputError(
                f"{type(adapter.options.root).__name__} cannot be called on frames of shape "
                f"{basis.frame}: {error}. Lay each frame out as the host's input, without the "
                "batch axis."
            ) from error
        if not isinstance(output, Tensor) or output.is_complex() or len(output) != len(sample):
            raise InputError(
                f"{type(adapter.options.root).__name__} must return one real tensor for a batch "
                "of frames. Wrap the module that does."
            )
        self.gives_frames = output.shape[1:] == basis.frame
        width = sample.shape[1] if self.gives_frames else output[0].numel()
        self.head = nn.Identity() if self.gives_frames and width == size else _head(width, size)

    def forward(self, basis: Basis, coefficients: Tensor) -> Tensor:
        """``(batch, time, rank)`` to ``(batch, size)``."""
        output = self.adapter.respond(self._for_host(basis.expand(coefficients)))
        output = output.reshape(len(output), -1).to(coefficients.device)
        return (
            self.head(basis.project(output) if self.gives_frames else output.double()) @ self.gain
        )

    def predict(self, basis: Basis, coefficients: Tensor, step: float) -> Tensor:
        """The host's own forecast of the next state: ``(batch, rank)`` to the same."""
        frame = self.adapter.predict(self._for_host(basis.frames(coefficients)), step)
        return basis.project(basis.standardize(frame.to(coefficients.device)))

    def _for_host(self, frames: Tensor) -> Tensor:
        like = next(self.adapter.options.root.parameters(), frames)
        return frames.to(like.device, like.real.dtype)


def _head(width: int, size: int) -> nn.Linear:
    head = nn.Linear(width, size, bias=False, dtype=torch.float64)
    nn.init.normal_(head.weight, std=0.1 / width**0.5)
    return head
