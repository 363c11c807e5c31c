"""Find the encoder in front of a host that is handed only the first state of a trajectory."""

from collections import deque
from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import Tensor, nn

from modegraft.latents import Latents, frames_behind
from modegraft.taps import Tap


class EncoderWatch:
    """Reports the windows of data that the host's encoder encodes.

    A rollout shows what the model believes. Only encoded data shows what the latent state leaves
    out. The encoder is the module whose output, or a slice of it, the host starts from.
    """

    def __init__(self, tap: Tap) -> None:
        self._tap = tap
        self._calls: deque[tuple[nn.Module, Tensor, Tensor]] = deque(maxlen=8)
        self._encoder: nn.Module | None = None
        self._start: tuple[int, ...] = ()
        self._batch_axis: int | None = None
        for module in _beside(tap.root, tap.host):
            tap.after(module, partial(self._called, module))

    def started(self, start: Tensor) -> None:
        """Be told that the host ran from the states ``(batch, *latent)``."""
        memory = start.untyped_storage().data_ptr()
        for module, _, output in self._calls:
            if output.untyped_storage().data_ptr() == memory:
                self._encoder, self._start = module, tuple(start.shape)
        while self._calls:
            module, frames, output = self._calls.popleft()
            if module is self._encoder:
                self._emit(frames, output)

    def _called(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
    ) -> None:
        if args and isinstance(output, Tensor) and output.requires_grad:
            if module is self._encoder:
                self._emit(args[0], output)
            elif isinstance(args[0], Tensor) and not args[0].requires_grad:
                self._calls.append((module, args[0], output))

    def _emit(self, frames: Any, states: Tensor) -> None:
        if states.shape[2:] != self._start[1:] or frames_behind(states, frames) is None:
            return
        if self._batch_axis is None:
            if states.shape[:2].count(self._start[0]) != 1:
                return
            self._batch_axis = states.shape.index(self._start[0])
        states, frames = (x.movedim(self._batch_axis, 0) for x in (states, frames))
        self._tap.emit(Latents(states.clone(), inputs=frames))


def _beside(module: nn.Module, host: nn.Module) -> Iterator[nn.Module]:
    """The largest parts of ``module`` that do not hold ``host``."""
    if host not in module.modules():
        yield module
    elif module is not host:
        for child in module.children():
            yield from _beside(child, host)
