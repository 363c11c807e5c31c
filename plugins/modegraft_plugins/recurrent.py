"""The adapters for torch's recurrent layers and their cells."""

from itertools import pairwise
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from modegraft import Adapter, AdapterOptions, InputError, Latents, Lineage, Tap, hookimpl
from modegraft.adapter import Rollout
from modegraft.latents import frames_behind
from modegraft.plain import PlainAdapter, frame_fault, probe


class RecurrentAdapter(Adapter):
    """The latent is the top layer's hidden state, in the forward direction.

    Its step depends on the next input, so it has no transition of its own.
    """

    host: Any
    # Its memory is the reason to use it, and forcing reads one frame at a time.
    role = "encoder"

    def watch(self, tap: Tap) -> None:
        def read(args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
            width = self.host.proj_size or self.host.hidden_size
            given = args[0] if args else kwargs["input"]
            if isinstance(given, PackedSequence):
                for latents in _unpacked(output[0], given, width):
                    tap.emit(latents)
            else:
                # The next layer may work in place.
                states = self._batch_first(output[0])[..., :width].clone()
                inputs = frames_behind(states, self._batch_first(given))
                tap.emit(Latents(states, recurrent=True, inputs=inputs))

        tap.after(self.host, read)

    def respond(self, frames: Tensor) -> Tensor:
        output = self.options.root(self._batch_first(frames))
        return self._batch_first(output[0] if isinstance(output, tuple) else output)[:, -1]

    def call(self, rollout: Rollout, input: Any, hx: object = None) -> Any:
        """Each frame gives the next. A frame is the whole state, so hx is unused."""
        following: Any
        if isinstance(input, PackedSequence):
            following = input._replace(data=rollout(input.data, None)[:, -1])
            padded, lengths = pad_packed_sequence(following, batch_first=True)
            last = padded[range(len(padded)), lengths - 1][None]
        elif isinstance(input, Tensor) and input.ndim >= 2:
            axes = min(input.ndim - 1, 2)
            following = rollout(input.flatten(0, axes - 1), None)[:, -1].reshape(input.shape)
            last = self._batch_first(following)[:, -1]
            last = last if input.ndim == 2 else last[None]
        else:
            raise InputError(
                "A wrapped recurrent model takes a tensor of frames or a packed sequence, as its "
                "host does."
            )
        return (following, self._state(last)) if self.options.root is self.host else following

    def _state(self, frame: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        return (frame, frame) if isinstance(self.host, nn.LSTM | nn.LSTMCell) else frame

    def _batch_first(self, sequence: Tensor) -> Tensor:
        if sequence.ndim == 2:
            return sequence[None]
        return sequence if getattr(self.host, "batch_first", True) else sequence.transpose(0, 1)


class CellAdapter(RecurrentAdapter):
    """The latent is the hidden state, and calls that feed one another form a trajectory."""

    # Next to a neural ODE or a whole layer, a cell is seldom what holds the dynamics.
    secondary = True

    def watch(self, tap: Tap) -> None:
        lineage = Lineage()

        def read(args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
            hidden, frame = _hidden(output), args[0] if args else kwargs["input"]
            # The next layer may work in place.
            states = hidden.reshape(-1, 1, hidden.shape[-1]).clone()
            before = lineage.record([*args, *kwargs.values()], hidden, states[:, 0])
            inputs = frames_behind(states, frame.reshape(-1, 1, frame.shape[-1]))
            tap.emit(Latents(states, before=before, recurrent=True, inputs=inputs))

        tap.after(self.host, read)

    def respond(self, frames: Tensor) -> Tensor:
        if self.options.root is not self.host:
            return super().respond(frames)
        state = None
        for frame in frames.unbind(1):
            state = self.host(frame, state)
        return _hidden(state)

    def call(self, rollout: Rollout, input: Any, hx: object = None) -> Any:
        if self.options.root is not self.host:
            return super().call(rollout, input)
        if not isinstance(input, Tensor) or not input.ndim:
            raise InputError("A wrapped cell takes a tensor of frames, as its host does.")
        frames = input[None] if input.ndim == 1 else input
        return self._state(rollout(frames, None)[:, -1].reshape(input.shape))


def _unpacked(output: PackedSequence, given: PackedSequence, width: int) -> list[Latents]:
    """The stretches of time in which no sequence ends, each with the sequences that span it."""
    states, lengths = pad_packed_sequence(output, batch_first=True)
    frames, stretches = pad_packed_sequence(given, batch_first=True)[0], []
    for start, end in pairwise([0, *lengths.unique().tolist()]):
        rows = lengths >= end
        part = states[rows, start:end, :width]
        before = states[rows, start - 1, :width].detach() if start else None
        inputs = frames_behind(part, frames[rows, start:end])
        stretches.append(Latents(part, before=before, recurrent=True, inputs=inputs))
    # The modes of the input are learned from the first pass.
    return sorted(stretches, key=lambda one: -len(one.states) * (one.states.shape[1] - 1))


def _hidden(state: Any) -> Tensor:
    return state[0] if isinstance(state, tuple) else state


@hookimpl
def modegraft_adapter(model: nn.Module, options: AdapterOptions) -> Adapter | None:
    if not isinstance(model, nn.RNNBase | nn.RNNCellBase):
        return None
    root, frame = options.root, options.frame
    if frame is not None and root is not model:
        # The user's module may take one frame at a time, and keep the recurrence inside.
        takes_sequences = not isinstance(probe(root, (2, *frame)), Exception)
        if not takes_sequences and frame_fault(root, frame) is None:
            return PlainAdapter(root, options)
    return (RecurrentAdapter if isinstance(model, nn.RNNBase) else CellAdapter)(model, options)
