"""Report the states of a torchdyn model's solves."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from modegraft import Adapter, AdapterOptions, InputError, Latents, Tap
from modegraft.encoders import EncoderWatch
from modegraft_plugins.torchdyn.flow import Flow, Held
from modegraft_plugins.torchdyn.retracing import Streams, random_streams, retraced

# In an nn.Sequential, one node's whole solution is the next one's start. This maps each live
# solution to the number of its leading axes, which are then all batch axes.
_LEADING_AXES = WeakIdKeyDictionary()


class ODEAdapter(Adapter):
    """The latent is the ODE's state, and the transition is a step of its solver."""

    host: Any
    stacks = True

    def __init__(self, host: nn.Module, options: AdapterOptions) -> None:
        super().__init__(host, options)
        self.flow = Flow(host)

    def watch(self, tap: Tap) -> None:
        if self.flow.implicit:
            raise InputError(
                f"This {type(self.host).__name__} has the implicit Euler solver, whose states "
                "have no gradient, so a penalty on them would train nothing. Change solver= to "
                "another, such as 'rk4' or 'dopri5'."
            )
        encoders = EncoderWatch(tap)
        streams: Streams = []

        def solving() -> None:
            nonlocal streams
            if self.host.sensalg != "autograd":
                streams = random_streams(self.host.vf)

        def solved(args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
            x, t_span = _start_and_span(*args, **kwargs)
            # Only trajectory() returns no times, and it always runs under autograd.
            t_eval, solution = output if isinstance(output, tuple) else (None, output)
            times, states = self._as_requested(t_span, t_eval, solution)
            held = self.flow.held()
            if t_eval is not None and self.host.sensalg != "autograd":
                states = retraced(self.flow, held, streams, x, t_span, states)
            else:
                # The next layer may work in place.
                states = states.clone()
            # torchdyn also solves for a lone state, without a batch axis.
            leading = _LEADING_AXES.get(x, min(x.ndim - 1, 1))
            _LEADING_AXES[solution] = leading + 1
            states = states.reshape(len(states), -1, *x.shape[leading:]).transpose(0, 1)
            # Hamiltonian fields switch on the gradient of the very tensor that they are given.
            physical = x.is_leaf and not isinstance(x, nn.Parameter)
            skip = self.flow.accumulators
            tap.emit(self.latents(states[:, :, skip:] if skip else states, times, held, physical))
            encoders.started(x)

        # A call reaches odeint, where the times are known whatever return_t_eval says.
        tap.after_method(self.host, "odeint", solved, before=solving)
        if hasattr(self.host, "trajectory"):
            tap.after_method(self.host, "trajectory", solved)

    def latents(self, states: Tensor, times: Tensor, held: Held | None, physical: bool) -> Latents:
        """States ``(batch, time, *latent)`` without accumulators, with their transition."""
        times = times.detach()
        transition = partial(self._transition, times, held) if len(times) > 1 else None
        return Latents(states, times, transition=transition, physical=physical, solved=True)

    def _transition(self, times: Tensor, held: Held | None, states: Tensor) -> Tensor:
        """A typical step forwards. A field that depends on time takes it from the earliest."""
        lag = float(times.diff().abs().median())
        return self.flow.advance(states, float(times.min()), lag, held)

    def _as_requested(
        self, t_span: Tensor, t_eval: Tensor | None, states: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The true times of those states that were asked for, and the states."""
        if self.flow.shoots:
            # Multiple shooting takes the first interval's length for every interval.
            steps = torch.arange(len(states), device=t_span.device)
            return t_span[0] + (t_span[1] - t_span[0]) * steps, states
        if t_eval is not None and (len(t_eval) != len(t_span) or len(states) != len(t_span)):
            # Backwards, torchdyn negates the times that it returns.
            t_eval = t_eval.to(t_span.device) * (t_span[1] - t_span[0]).sign()
            gaps, rows = (t_span[:, None] - t_eval).abs().min(1)
            met = gaps <= 1e-3 * t_span.diff().abs().min()
            if len(states) == len(t_eval) and self.host.solver.stepping_class == "adaptive":
                # The interpolated adjoint adds a row for every step that it took.
                return t_span[met], states[rows[met]]
            # save_at keeps a time that is off the grid, although it has no state.
            t_span = t_span[met]
        # Rounding can make a solver miss the last time.
        return t_span[: len(states)], states[: len(t_span)]


def _start_and_span(x: Any, t_span: Any, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
    if not isinstance(x, Tensor):
        raise InputError(
            f"The ODE's state is a {type(x).__name__}, and the regularizer needs a tensor. "
            "Join its parts into one, or attach to another module with site=."
        )
    return x, torch.cat(t_span) if isinstance(t_span, list) else t_span
