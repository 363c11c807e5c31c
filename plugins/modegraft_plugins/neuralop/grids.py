"""Wrap the operators that work on a grid."""

from typing import Any

import torch
from torch import Tensor, nn

from modegraft import Adapter, AdapterOptions, Grid, InputError
from modegraft.adapter import Rollout
from modegraft_plugins.neuralop.caches import GridCaches
from modegraft_plugins.neuralop.sphere import sphere, sphere_grids
from modegraft_plugins.neuralop.timing import Timing, shifted


class WrappedOperator(Adapter):
    """Frames are ``(channels, *space)``, and the operator may take or give several at once.

    Attributes:
        tiled: Whether the operator has a time axis that the frames lack.
        sliding: Whether a frame is a window of stacked frames, of which it gives the newest.
        reads: How many frames it takes as channels.
        gives: How many it returns as channels.
    """

    host: Any
    times = ("calls", "channels", "axis")
    takes_processor = True

    def __init__(self, host: nn.Module, options: AdapterOptions) -> None:
        super().__init__(host, options)
        assert options.frame is not None
        operator, self.timing = self.operator, Timing(options)
        self.complex = bool(getattr(operator, "complex_data", False))
        self.frame = frame = options.frame[:-1] if self.complex else options.frame
        self._sphere, self._caches = sphere_grids(operator), GridCaches(host)
        self.tiled = options.time == "axis" and len(frame) == operator.n_dim and not self._sphere
        if len(frame) + self.tiled != operator.n_dim + 1 or (
            self.complex and options.frame[-1] != 2
        ):
            kind = "complex " if self.complex else ""
            raise InputError(
                f"A frame has shape {options.frame}, but this operator takes {kind}(channels, "
                f"*space) with {operator.n_dim} axes after the channels. For one channel, add an "
                "axis: values[:, None]. If the first of its axes is time, pass time='axis'."
            )
        self.sliding, self.reads, self.gives = False, 1, 1
        if self.tiled or options.time == "channels":
            self._count_frames()

    @property
    def operator(self) -> Any:
        """The model that maps frames to frames."""
        return self.host

    def apply(self, given: Tensor) -> Tensor:
        """The user's model on one input."""
        return self.options.root(given)

    def grid(self, frame: tuple[int, ...]) -> Grid:
        """The operator's own convention: evenly spaced points, the right end left out."""
        own = frame[: len(self.frame)]
        if self._sphere:
            return sphere(self._sphere[0], *own[1:])
        if len(own) == 1:
            return Grid.plain(frame, ())
        # The embedding's own grid() is never called: its cache breaks on another dtype or device.
        embedding = getattr(self.operator, "positional_embedding", None)
        bounds = getattr(embedding, "grid_boundaries", None) or [(0.0, 1.0)] * self.operator.n_dim
        return Grid.periodic(own, bounds[self.tiled :])

    def respond(self, frames: Tensor) -> Tensor:
        given = self._input(self._native(frames))
        with self._caches.suiting(given):
            output = self._first(self.apply(given))
        # The modes already shift a window, so only its newest part is left to the operator.
        return self._plain(shifted(torch.zeros_like(given), output) if self.sliding else output)

    def predict(self, frame: Tensor, step: float) -> Tensor:
        given, timing = self._input(self._native(frame[:, None])), self.timing
        with self._caches.suiting(given):
            output = self._first(timing.raw_output(self.apply(timing.model_input(given))))
        return self._plain(shifted(given, output) if self.sliding else output)

    def call(self, rollout: Rollout, x: Tensor, output_shape: object = None, **_: Any) -> Any:
        if output_shape is not None:
            raise InputError(
                f"output_shape is {output_shape}, but a wrapped operator answers on the grid of "
                "its input. Leave it out, or use forecast(..., coords=)."
            )
        channels = self.frame[0]
        expected = len(self.frame) + self.tiled + 1, (self.reads * channels,), self.complex
        if not isinstance(x, Tensor) or (x.ndim, x.shape[1:2], x.is_complex()) != expected:
            got = f"{x.dtype} of shape {tuple(x.shape)}" if isinstance(x, Tensor) else repr(x)
            raise InputError(
                f"The input is {got}. Pass a {'complex' if self.complex else 'real'} batch with "
                f"{self.reads * channels} channels and {expected[0] - 2} more axes, for frames of "
                f"shape {self.frame} as in the data."
            )
        raw = self.timing.raw_input(x)
        if not self.tiled:
            known = raw.unflatten(1, (self.reads, channels))
            output = self._ahead(rollout, known, self.gives)[:, 1:].flatten(1, 2)
            newest = output[:, -self.operator.out_channels :] if self.sliding else output
            return self.timing.model_output(newest)
        length, opening = raw.shape[2], raw[:, :, :1]
        if self.reads > 1:
            known, first = opening[:, :, 0].unflatten(1, (self.reads, channels)), 1
        elif (raw - opening).abs().max() <= 1e-5 * raw.abs().max():
            # One frame repeated along the axis asks for the trajectory that begins with it.
            known, first = opening.transpose(1, 2), 0
        else:
            known, first = raw.transpose(1, 2), 1
        output = self._ahead(rollout, known, length - 1 + first)[:, first:]
        return self.timing.model_output(output.transpose(1, 2))

    def _ahead(self, rollout: Rollout, known: Tensor, steps: int) -> Tensor:
        """The last of the frames ``(batch, time, *frame)``, and the ``steps`` after it."""
        frames = self._plain(known)
        earlier = frames[:, :-1] if frames.shape[1] > 1 else None
        return self._native(rollout(frames[:, -1], max(steps, 1), earlier)[:, : steps + 1])

    def _count_frames(self) -> None:
        channels = self.frame[0]
        taken = getattr(self.operator, "in_channels", channels)
        given = getattr(self.operator, "out_channels", channels)
        self.sliding = not self.tiled and given < taken == channels
        if self.sliding:
            return
        if taken % channels or given % channels or (self.tiled and given != channels):
            raise InputError(
                f"A frame has {channels} channels, but the operator takes {taken} and returns "
                f"{given}, which are not whole frames. If it has other inputs, wrap a module of "
                "yours that adds them and maps a frame to the next."
            )
        self.reads, self.gives = taken // channels, given // channels

    def _input(self, frames: Tensor) -> Tensor:
        """The operator's input from ``(batch, time, *frame)``. The first frame fills any lack."""
        if self.reads == 1:
            given = frames[:, -1]
        else:
            index = torch.arange(-self.reads, 0, device=frames.device) + frames.shape[1]
            given = frames[:, index.clamp(min=0)].flatten(1, 2)
        if not self.tiled:
            return given
        modes = next(part.n_modes for part in self.operator.modules() if hasattr(part, "n_modes"))
        return torch.stack([given] * max(int(torch.tensor(modes).flatten()[0]), 2), 2)

    def _first(self, output: Tensor) -> Tensor:
        """The first new frame of an output."""
        if self.tiled:
            return output[:, :, int(self.reads == 1)]
        return output[:, : self.frame[0]] if self.gives > 1 else output

    def _native(self, frames: Tensor) -> Tensor:
        return torch.view_as_complex(frames.contiguous()) if self.complex else frames

    def _plain(self, frames: Tensor) -> Tensor:
        return torch.view_as_real(frames.resolve_conj()) if self.complex else frames


class WrappedCodano(WrappedOperator):
    """The frames' channels are its ``variable_ids``, in order."""

    def apply(self, given: Tensor) -> Tensor:
        if self.options.root is not self.host:
            return super().apply(given)
        if self.host.static_channel_dim:
            raise InputError(
                "This CODANO needs a static_channel, which the data does not hold. Wrap a module "
                "of yours that supplies it and maps a frame to the next."
            )
        return self.host(given, input_variable_ids=self.host.variable_ids)

    def call(  # type: ignore[override]
        self,
        rollout: Rollout,
        x: Tensor,
        static_channel: object = None,
        input_variable_ids: list[str] | None = None,
        **kwargs: Any,
    ) -> Any:
        own = self.host.variable_ids
        others = own is not None and list(input_variable_ids or own) != list(own)
        if static_channel is not None or others:
            raise InputError(
                f"The call has a static_channel, or other variables than {own}. A wrapped CODANO "
                "takes the frames that it was wrapped with, and nothing more."
            )
        return super().call(rollout, x, **kwargs)


class WrappedUqno(WrappedOperator):
    """The base model goes inside the bottleneck, and the quantiles stay the residual model's."""

    @property
    def operator(self) -> Any:
        return self.host.base_model

    def apply(self, given: Tensor) -> Tensor:
        return self.operator(given) if self.options.root is self.host else super().apply(given)

    def call(self, rollout: Rollout, x: Tensor, output_shape: object = None, **_: Any) -> Any:
        solution = super().call(rollout, x, output_shape)
        with self._caches.suiting(x):
            return (solution, self.host(x)[1]) if self.options.root is self.host else solution
