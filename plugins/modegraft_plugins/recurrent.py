"""The adapters for torch's recurrent layers and their cells."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from modegraft import Adapter, AdapterOptions, InputError, Latents, Lineage, Tap, hookimpl
from modegraft.adapter import Rollout
from modegraft.latents import frames_behind
from modegraft.plain import PlainAdapter, frame_fault, probe

CONTEXTS = 1, 2, 4, 8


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
                tap.emit(_latents(states, self._batch_first(given)))

        tap.after(self.host, read)

    def respond(self, frames: Tensor) -> Tensor:
        output = self.options.root(self._batch_first(frames))
        return self._batch_first(output[0] if isinstance(output, tuple) else output)[:, -1]

    def call(self, rollout: Rollout, input: Any, hx: object = None) -> Any:
        """The frame after each, from the few that lead up to it. They stand in for hx."""
        following: Any
        if isinstance(input, PackedSequence):
            frames, lengths = pad_packed_sequence(input, batch_first=True)
            frames = _continued(rollout, frames)
            last = frames[range(len(frames)), lengths - 1][None]
            order = slice(None) if input.sorted_indices is None else input.sorted_indices.cpu()
            packed = pack_padded_sequence(frames[order], lengths[order], batch_first=True)
            following = input._replace(data=packed.data)
        elif isinstance(input, Tensor) and input.ndim >= 2:
            frames = _continued(rollout, self._batch_first(input))
            following = frames[0] if input.ndim == 2 else self._batch_first(frames)
            last = frames[:, -1] if input.ndim == 2 else frames[None, :, -1]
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
    # Several cells are how several layers are written.
    stacks = True

    def watch(self, tap: Tap) -> None:
        lineage = Lineage()

        def read(args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
            hidden, frame = _hidden(output), args[0] if args else kwargs["input"]
            # A copy, since the next layer may work in place.
            states = torch.stack([hidden if hidden.ndim > 1 else hidden[None]], 1)
            before = lineage.record([*args, *kwargs.values()], hidden, states.detach().squeeze(1))
            tap.emit(_latents(states, frame.reshape(len(states), 1, -1), before))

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


def _latents(states: Tensor, given: Tensor, before: Tensor | None = None) -> Latents:
    """States with the ``(batch, time, any)`` that they read, which is data or else learned."""
    inputs, feed = frames_behind(states, given), given if given.requires_grad else None
    return Latents(states, before=before, recurrent=True, inputs=inputs, feed=feed)


def _continued(rollout: Rollout, frames: Tensor) -> Tensor:
    """The frame after each of ``(batch, time, *frame)``, from the longest context that it has."""
    parts = []
    for size, longer in pairwise([*CONTEXTS, frames.shape[1] + 1]):
        if size <= frames.shape[1]:
            windows = frames[:, : longer - 1].unfold(1, size, 1).movedim(-1, 2).flatten(0, 1)
            later = rollout(windows[:, -1], None, windows[:, :-1] if size > 1 else None)[:, -1]
            parts.append(later.unflatten(0, (len(frames), -1)))
    return torch.cat(parts, 1)


def _unpacked(output: PackedSequence, given: PackedSequence, width: int) -> list[Latents]:
    """Three stretches of time, each with the sequences that span it, and so without padding.

    They end with the shortest, the middle and the longest sequence. A stretch for every length
    would cost half as much again as the layer itself.
    """
    sizes, stretches = output.batch_sizes, []
    offsets = sizes.cumsum(0) - sizes
    ends = {int((sizes >= count).sum()) for count in (sizes[0], (sizes[0] + 1) // 2, 1)}
    for start, end in pairwise([0, *sorted(ends)]):
        rows = torch.arange(int(sizes[end - 1]))
        index = (rows[:, None] + offsets[start:end]).to(output.data.device)
        states, frames = (
            data.index_select(0, index.flatten()).unflatten(0, index.shape)
            for data in (output.data[:, :width], given.data)
        )
        before = output.data.detach()[int(offsets[start - 1]) :][: len(rows), :width]
        stretches.append(_latents(states, frames, before if start else None))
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
