"""Report the latent field of each call of an operator."""

from collections import deque
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from modegraft import Adapter, AdapterOptions, InputError, Latents, Lineage, Tap
from modegraft_plugins.neuralop.sphere import latitudes, sphere_grids
from modegraft_plugins.neuralop.timing import Timing


@dataclass
class Call:
    """A call that can be made again on other frames.

    Attributes:
        place: The position and the name of the argument that holds the frames.
        inner: How often it calls the operator.
    """

    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    place: tuple[int, str]
    inner: int = 1

    @property
    def frame(self) -> Any:
        return self.argument(*self.place)

    def argument(self, position: int, name: str) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name)

    def __call__(self, frame: Tensor) -> Any:
        position, name = self.place
        if position >= len(self.args):
            return self.module(*self.args, **self.kwargs | {name: frame})
        return self.module(*self.args[:position], frame, *self.args[position + 1 :], **self.kwargs)


class OperatorAdapter(Adapter):
    """The latent is the field that enters ``projection``."""

    host: Any
    times: tuple[str, ...] = ("calls", "channels", "axis")
    takes_processor = True

    place = (0, "x")
    """The position and the name of the argument that holds the frames."""

    projections = 1
    """How often one call may use ``projection``."""

    projects_frames = True
    """Whether the output of ``projection`` is the operator's."""

    def __init__(self, host: nn.Module, options: AdapterOptions) -> None:
        super().__init__(host, options)
        self.timing, self._sphere = Timing(options), sphere_grids(host)
        if self._sphere and options.time == "axis":
            raise InputError(
                "time='axis' does not fit a spherical operator, whose two axes are latitude and "
                "longitude. Pass 'calls' or 'channels'."
            )

    @property
    def projection(self) -> nn.Module:
        return self.host.projection

    def latent(self, call: Call, fields: list[Tensor]) -> Tensor:
        """``(batch, channels, *space)``, from what entered ``projection`` during the call."""
        return fields[-1]

    def projected(self, latent: Tensor) -> Tensor:
        """The inverse of ``latent``."""
        return latent

    def frames(self, call: Call, output: Any) -> Tensor | None:
        """The operator's output laid out like its input, if it is on the same points."""
        return output

    def watch(self, tap: Tap) -> None:
        lineage, timing = Lineage(), self.timing
        fields: deque[Tensor] = deque(maxlen=self.projections)
        # The outermost call around the operator's latest that maps a frame to the next.
        step: list[Call] = []
        calls: dict[nn.Module, int] = {}

        def called(args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
            nonlocal step
            call = Call(self.host, args, kwargs, self.place)
            if not fields:
                raise InputError(
                    f"{type(self.host).__name__}.forward did not call its projection, where the "
                    "latent is read. Name the submodule that outputs the latent with site=."
                )
            state, step = self.latent(call, [*fields]), []
            fields.clear()
            if self.options.time == "axis":
                tap.emit(Latents(state.transpose(1, 2), field=state.ndim > 3))
                return
            for module in calls:
                calls[module] += 1
            frames, following, transition = self.frames(call, output), None, None
            if frames is not None and timing.continues(call.frame, frames):
                step = [call]
                transition = partial(self.transition, tap, step)
                if not timing.direct:
                    following = timing.following(call.frame.detach(), frames.detach())
            made = output[0] if isinstance(output, tuple) else output
            before = None
            if isinstance(made, Tensor):
                before = lineage.record([call.frame], made, state, following)
            density = latitudes(self._sphere[-1], state.shape[2])[1] if self._sphere else None
            tap.emit(Latents(state[:, None], None, before, transition, field=True, density=density))

        def enclosed(
            module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
        ) -> None:
            # In u + FNO(u), the next frame is the enclosing module's output, not the operator's.
            for place in (self.place, OperatorAdapter.place) if step and calls[module] else ():
                call = Call(module, args, kwargs, place, calls[module])
                if timing.continues(call.frame, output) and (
                    call.frame.numel() == step[0].frame.numel()
                ):
                    step[0] = call
                    return

        tap.after(self.projection, lambda args, *_: fields.append(args[0]))
        tap.after_method(self.host, "forward", called)
        for module in self.options.root.modules():
            if module is not self.host and self.host in module.modules():
                calls[module] = 0
                tap.before(module, partial(calls.__setitem__, module, 0))
                tap.after(module, partial(enclosed, module))

    def transition(self, tap: Tap, step: list[Call], state: Tensor) -> Tensor:
        """Decode ``state`` as the recorded call did, and take the latent of the next call."""
        call, projection, seen = step[0], self.projection, []
        # Under autocast the state is of lower precision than the weights that it meets here.
        field = self.projected(state).to(torch.promote_types(state.dtype, call.frame.dtype))
        with tap.paused():
            if call.module is self.host and self.projects_frames:
                output = projection(field)
            else:
                index = count(1)
                with projection.register_forward_pre_hook(
                    lambda *_: field if next(index) == call.inner else None
                ):
                    output = call(call.frame)
            frames = self.frames(call, output) if call.module is self.host else output
            assert frames is not None
            with projection.register_forward_pre_hook(lambda _, args: seen.append(args[0])):
                call(self.timing.following(call.frame, frames))
        return self.latent(call, seen[:1]).reshape(state.shape)
