"""The adapter for neuraloperator's FNO and TFNO."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from modegraft import Adapter, AdapterOptions, Grid, InputError, Latents, Lineage, Tap, hookimpl
from modegraft.adapter import Rollout, comes_from


@dataclass
class _Step:
    """The outermost call around one of the operator's that maps a frame to a frame."""

    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __call__(self, frame: Tensor | None = None) -> Tensor:
        if frame is None:
            return self.module(*self.args, **self.kwargs)
        if self.args:
            return self.module(frame, *self.args[1:], **self.kwargs)
        return self.module(**self.kwargs | {"x": frame})


class OperatorAdapter(Adapter):
    """The latent is the field that enters ``projection``, and a time step is a call."""

    host: Any

    def watch(self, tap: Tap) -> None:
        lineage = Lineage()
        field: list[Tensor] = []
        steps: list[_Step] = []

        def projected(args: tuple[Any, ...], kwargs: dict[str, Any], output: Tensor) -> None:
            field[:] = args[:1]

        def called(args: tuple[Any, ...], kwargs: dict[str, Any], output: Tensor) -> None:
            frame, state = _frame(args, kwargs), field.pop()
            transition = None
            steps.clear()
            if frame.shape == output.shape:
                steps.append(_Step(self.host, args, kwargs))
                transition = partial(self._transition, tap, steps[0])
            before = lineage.record([frame], output, state)
            tap.emit(Latents(state[:, None], before=before, transition=transition, field=True))

        def enclosed(
            module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
        ) -> None:
            # In u + FNO(u), the next frame is the enclosing module's output, not the operator's.
            ends = _frame(args, kwargs), output
            for step in steps:
                shape = _frame(step.args, step.kwargs).shape
                if all(isinstance(end, Tensor) and end.shape == shape for end in ends):
                    step.module, step.args, step.kwargs = module, args, kwargs

        tap.after(self.host.projection, projected)
        tap.after_method(self.host, "forward", called)
        for module in self.options.root.modules():
            if module is not self.host and self.host in module.modules():
                tap.after(module, partial(enclosed, module))

    def _transition(self, tap: Tap, step: _Step, state: Tensor) -> Tensor:
        """Decode ``state`` as the recorded call did, and take the latent of the next call."""
        projection, seen = self.host.projection, []
        with tap.paused():
            if step.module is self.host:
                frame = projection(state)
            else:
                with projection.register_forward_pre_hook(lambda *_: state):
                    frame = step()
            with projection.register_forward_pre_hook(lambda _, args: seen.append(args[0])):
                step(frame)
        return seen[-1]

    def grid(self, frame: tuple[int, ...]) -> Grid:
        """The operator's own convention: evenly spaced points, the right end left out."""
        if len(frame) != self.host.n_dim + 1:
            raise InputError(
                f"A frame has shape {frame}, but this operator takes (channels, *space) with "
                f"{self.host.n_dim} space axes. For one channel, add an axis: values[:, None]."
            )
        # The embedding's own grid() is never called: its cache breaks on another dtype or device.
        bounds = getattr(self.host.positional_embedding, "grid_boundaries", None)
        return Grid.periodic(frame, bounds or [(0.0, 1.0)] * self.host.n_dim)

    def respond(self, frames: Tensor) -> Tensor:
        return self.options.root(frames[:, -1])

    def call(self, rollout: Rollout, x: Tensor, output_shape: object = None, **_: Any) -> Tensor:
        if output_shape is not None:
            raise InputError(
                f"output_shape is {output_shape}, but a wrapped operator stays on the grid of "
                "its data. Leave it out."
            )
        return super().call(rollout, x)


def _frame(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args[0] if args else kwargs.get("x")


@hookimpl
def modegraft_adapter(model: nn.Module, options: AdapterOptions) -> Adapter | None:
    if not comes_from(model, "neuralop"):
        return None
    from neuralop.models import FNO

    # SFNO and OTNO derive from FNO too, but live on other grids.
    others = {"SFNO", "OTNO"} & {cls.__name__ for cls in type(model).__mro__}
    return OperatorAdapter(model, options) if isinstance(model, FNO) and not others else None
