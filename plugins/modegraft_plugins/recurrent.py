"""The adapter for torch's recurrent layers."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from modegraft import Adapter, AdapterOptions, InputError, Latents, Tap, hookimpl
from modegraft.adapter import Rollout
from modegraft.latents import frames_behind


class RecurrentAdapter(Adapter):
    """The latent is the top layer's hidden state, in the forward direction.

    Its step depends on the next input, so it has no transition of its own.
    """

    host: nn.RNNBase
    # Its memory is the reason to use it, and forcing reads one frame at a time.
    role = "encoder"

    def watch(self, tap: Tap) -> None:
        def read(args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
            width = self.host.proj_size or self.host.hidden_size
            if isinstance(output[0], PackedSequence):
                states, lengths = pad_packed_sequence(output[0], batch_first=True)
                for length in lengths.unique():
                    tap.emit(Latents(states[lengths == length, :length, :width], recurrent=True))
            else:
                # The next layer may work in place.
                states = self._batch_first(output[0])[..., :width].clone()
                given = self._batch_first(args[0] if args else kwargs["input"])
                tap.emit(Latents(states, recurrent=True, inputs=frames_behind(states, given)))

        tap.after(self.host, read)

    def respond(self, frames: Tensor) -> Tensor:
        output = self.options.root(self._batch_first(frames))
        return self._batch_first(output[0] if isinstance(output, tuple) else output)[:, -1]

    def call(self, rollout: Rollout, input: Tensor, hx: object = None) -> Any:
        """Each frame gives the next. A frame is the whole state, so hx is unused."""
        if not isinstance(input, Tensor) or input.ndim < 2:
            raise InputError(
                "A wrapped recurrent model takes a tensor of frames, as its host does."
            )
        axes = min(input.ndim - 1, 2)
        following = rollout(input.flatten(0, axes - 1), None)[:, -1].reshape(input.shape)
        if self.options.root is not self.host:
            return following
        last = self._batch_first(following)[:, -1]
        return following, last if input.ndim == 2 else torch.unsqueeze(last, 0)

    def _batch_first(self, sequence: Tensor) -> Tensor:
        if sequence.ndim == 2:
            return sequence[None]
        return sequence if self.host.batch_first else sequence.transpose(0, 1)


@hookimpl
def modegraft_adapter(model: nn.Module, options: AdapterOptions) -> Adapter | None:
    return RecurrentAdapter(model, options) if isinstance(model, nn.RNNBase) else None
