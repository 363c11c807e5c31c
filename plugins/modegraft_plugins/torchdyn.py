"""The adapter for torchdyn's ``NeuralODE``."""

import math
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from modegraft import Adapter, AdapterOptions, InputError, Latents, Tap, hookimpl
from modegraft.adapter import Rollout, comes_from
from modegraft.encoders import EncoderWatch

ADAPTIVE_SUBSTEPS = 2


class NeuralODEAdapter(Adapter):
    """The latent is the ODE's state, and the transition is a step of its solver."""

    host: Any

    def watch(self, tap: Tap) -> None:
        encoders = EncoderWatch(tap)

        def solved(args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
            x, t_span = _start_and_span(*args, **kwargs)
            backwards = bool(t_span[1] < t_span[0])
            mode = self.host.sensalg
            if mode == "interpolated_adjoint" or (mode == "adjoint" and backwards):
                # These give a wrong gradient for a loss on intermediate states, without a word.
                output = self._solve_with_autograd(x, t_span)
            t_eval, states = output
            self._emit(tap, x, states, -t_eval if backwards else t_eval)
            encoders.started(x)

        def traced(args: tuple[Any, ...], kwargs: dict[str, Any], states: Tensor) -> None:
            x, t_span = _start_and_span(*args, **kwargs)
            self._emit(tap, x, states, t_span)
            encoders.started(x)

        # A call reaches odeint, where the times are known whatever return_t_eval says.
        tap.after_method(self.host, "odeint", solved)
        tap.after_method(self.host, "trajectory", traced)

    def respond(self, frames: Tensor) -> Tensor:
        self._check_alone()
        return self.host.vf(frames.new_zeros(()), frames[:, -1])

    def predict(self, frame: Tensor, step: float) -> Tensor:
        """Solver steps that bypass the adjoint and every hook, so they can be differentiated."""
        solver = self.host.solver
        # A lone step of an adaptive solver has no error control.
        count = ADAPTIVE_SUBSTEPS if solver.stepping_class == "adaptive" else 1
        frame, times = solver.sync_device_dtype(frame, frame.new_tensor([0, step / count]))
        for index in range(count):
            frame = solver.step(self.host.vf, frame, index * times[1], times[1])[1]
        return frame

    def call(
        self,
        rollout: Rollout,
        x: Tensor,
        t_span: Tensor | None = None,
        save_at: Iterable[float] = (),
        args: object = None,
    ) -> Any:
        if t_span is None:
            t_span = torch.linspace(0, 1, 2) if self.host.t_span is None else self.host.t_span
        t_eval = torch.as_tensor(list(save_at)) if len(list(save_at)) else t_span
        # The state is given at the start of t_span, which save_at may leave out.
        skip = int(not math.isclose(t_eval[0], t_span[0], abs_tol=1e-12))
        times = torch.cat([t_span[:1], t_eval.to(t_span)]) if skip else t_eval
        states = rollout(x, times)[:, skip:].transpose(0, 1)
        return (t_eval, states) if self.host.return_t_eval else states

    def observe(self, frames: Tensor, t: Tensor) -> None:
        # A wrapped ODE is never solved: its trajectory is the wrapper's.
        for tap in Tap.on(self.host):
            self._emit(tap, frames[:, 0].detach(), frames.transpose(0, 1), t)

    def _emit(self, tap: Tap, x: Tensor, states: Tensor, times: Tensor) -> None:
        # torchdyn may drop a requested time, and leave it unclear which.
        if len(states) != len(times):
            times, states = times[:1], states.flatten(0, 1)[None]
        step = float(times.detach().diff().abs().median()) if len(times) > 1 else None
        skip = self._accumulators()
        # torchdyn also solves for a lone state, without a batch axis.
        states = states[None] if states.ndim == 2 else states.transpose(0, 1)
        latents = Latents(
            states[:, :, skip:].clone(),
            times.detach(),
            transition=partial(self.predict, step=step) if step and not skip else None,
            physical=not x.requires_grad,
            solved=True,
        )
        tap.emit(latents)

    def _accumulators(self) -> int:
        """Leading columns that integrate a loss or a density, and are no part of the state."""
        integral = self.host.integral_loss is not None and self.host.sensitivity == "autograd"
        return integral + sum(hasattr(part, "trace_estimator") for part in self.host.vf.modules())

    def _solve_with_autograd(self, x: Tensor, t_span: Tensor) -> tuple[Tensor, Tensor]:
        from torchdyn.numerics import odeint

        node = self.host
        return odeint(node.vf, x, t_span, node.solver, atol=node.atol, rtol=node.rtol)

    def _check_alone(self) -> None:
        root = self.options.root
        if root is not self.host and set(root.parameters()) != set(self.host.parameters()):
            raise InputError(
                f"{type(root).__name__} has layers around its NeuralODE, which wrap would leave "
                "out. Wrap the NeuralODE itself, with trajectories of its state."
            )


def _start_and_span(x: Tensor, t_span: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
    return x, t_span


@hookimpl
def modegraft_adapter(model: nn.Module, options: AdapterOptions) -> Adapter | None:
    if not comes_from(model, "torchdyn"):
        return None
    from torchdyn.core import NeuralODE

    return NeuralODEAdapter(model, options) if isinstance(model, NeuralODE) else None
