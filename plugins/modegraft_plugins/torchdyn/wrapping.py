"""Answer torchdyn's calls with a modal rollout that the vector field forces."""

import math
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from modegraft import Adapter, AdapterOptions, InputError, Tap
from modegraft.adapter import Rollout
from modegraft.plain import PlainAdapter, frame_fault, probe
from modegraft.taps import evaluating
from modegraft_plugins.torchdyn.accumulating import WithCost, integral, log_volumes, refined
from modegraft_plugins.torchdyn.watching import ODEAdapter


def wrapping_adapter(node: nn.Module, options: AdapterOptions) -> Adapter:
    """The adapter for a node on its own or behind an ``Augmenter``, or for the model around it."""
    from torchdyn.nn import Augmenter

    root = options.root
    assert options.frame is not None
    layers = list(root) if isinstance(root, nn.Sequential) else []
    if layers[1:] == [node] and isinstance(layers[0], Augmenter):
        return WrappedODE(node, options, layers[0])
    if root is not node:
        if (fault := frame_fault(root, options.frame)) is None:
            return PlainAdapter(root, options)
        if set(root.parameters()) != set(node.parameters()):
            raise InputError(
                f"{type(root).__name__} has layers around its {type(node).__name__}, and is no map "
                f"from a frame to the next: {fault}. Wrap the {type(node).__name__} itself with "
                "trajectories of its state, and put the result in its place."
            )
    return WrappedODE(node, options, None)


class WrappedODE(ODEAdapter):
    """Frames are the ODE's state, without accumulators and without an ``Augmenter``'s part."""

    def __init__(self, host: nn.Module, options: AdapterOptions, augmenter: Any) -> None:
        super().__init__(host, options)
        assert options.frame is not None
        self.augmenter, self.frame = augmenter, options.frame
        skip = self.flow.accumulators
        if skip and isinstance(error := probe(host, (1, *self.frame), self.respond), Exception):
            raise InputError(
                f"The vector field fails on frames of shape {self.frame}: {error}. The first "
                f"{skip} columns of this ODE accumulate a loss or a density and are no part of a "
                f"frame: pass values[..., {skip}:]."
            )

        if options.coords is None and self._takes_rows_for_a_batch():
            raise InputError(
                f"A frame has shape {self.frame}, but the vector field takes its {self.frame[0]} "
                "rows for a batch. For a solution (time, batch, *state), pass "
                "list(values.unbind(1)). If the rows are points of one state, pass coords=."
            )

    def respond(self, frames: Tensor) -> Tensor:
        return self.flow.velocity(self._state(frames[:, -1]))

    def predict(self, frame: Tensor, step: float) -> Tensor:
        state = self.flow.advance(self._state(frame), 0.0, step)
        if self.augmenter is None:
            return state
        axis = self.augmenter.augment_idx
        size = frame.shape[axis]
        return state.narrow(axis, -size if self.augmenter.order == "first" else 0, size)

    def call(
        self,
        rollout: Rollout,
        x: Tensor,
        t_span: Tensor | None = None,
        save_at: Iterable[float] | None = None,
        args: object = None,
        B0: object = None,
    ) -> Any:
        if t_span is None:
            own = getattr(self.host, "t_span", None)
            t_span = torch.linspace(0, 1, 2) if own is None else own
        # Multiple shooting has a first guess in the place of save_at.
        saved = [] if save_at is None or self.flow.shoots else list(save_at)
        t_eval = torch.as_tensor(saved) if saved else t_span
        # The state is given at the start of t_span, which save_at may leave out.
        skip = int(not math.isclose(t_eval[0], t_span[0], abs_tol=1e-12))
        times = torch.cat([t_span[:1], t_eval.to(t_span)]) if skip else t_eval
        states = self._solution(rollout, x, times, self.host.sensalg != "autograd")[skip:]
        return (t_eval, states) if getattr(self.host, "return_t_eval", True) else states

    def trajectory(self, rollout: Rollout, x: Tensor, t_span: Tensor) -> Tensor:
        return self._solution(rollout, x, t_span, adjoint=False)

    def observe(self, frames: Tensor, t: Tensor) -> None:
        # A wrapped ODE is never solved: its trajectory is the wrapper's.
        for tap in Tap.on(self.host):
            tap.emit(self.latents(self._states(frames), t, None, physical=True))

    def _solution(self, rollout: Rollout, x: Tensor, t_span: Tensor, adjoint: bool) -> Tensor:
        """``(time, *x.shape)``, with the columns that the host would have added."""
        if not isinstance(x, Tensor) or not x.ndim:
            raise InputError(f"The start is {x!r:.60}. Pass a tensor of states, as for the host.")
        times = torch.as_tensor(t_span)
        if times.ndim == 1 and len(times) > 1 and times[1] < times[0]:
            raise InputError(
                f"t_span runs backwards, from {float(times[0]):g} to {float(times[-1]):g}. Damped "
                "modes grow without limit in that direction, so a wrapped ODE runs forwards only. "
                "Pass rising times, or wrap the reversed trajectories."
            )
        flow, skip = self.flow, self.flow.accumulators
        costs = flow.integrates or (adjoint and self.host.integral_loss is not None)
        if not (skip or costs):
            # A lone state has no batch axis, and the solution of an earlier node has two.
            leading = x.shape[: max(x.ndim - len(self.frame), 0)]
            frames = rollout(x.reshape(-1, *x.shape[len(leading) :]), times)
            states = self._states(frames).transpose(0, 1)
            return states.reshape(len(states), *leading, *states.shape[2:])

        first = (x if self.augmenter is None else self.augmenter(x))[:, :skip]
        start, columns = x[:, skip:] if self.augmenter is None else x, []
        fine, pieces = refined(times) if costs else (times, 1)
        dense, learning = skip > flow.integrates, torch.is_grad_enabled()
        with torch.set_grad_enabled(learning or dense):
            if dense and not start.requires_grad:
                start = start.detach().requires_grad_()
            frames = rollout(start, fine)
            if dense:
                columns.append(-log_volumes(start, frames.transpose(0, 1)[::pieces], learning))
        states = self._states(frames).transpose(0, 1)
        if costs:
            total = integral(self.host.integral_loss, fine, states)[::pieces]
            if flow.integrates:
                columns.insert(0, total)
            else:
                states = WithCost.apply(states, total[-1].sum())
        states = states[::pieces]
        return torch.cat([first + torch.stack(columns, 2), states], 2) if skip else states

    def _takes_rows_for_a_batch(self) -> bool:
        """Whether some rows of a frame, passed as a batch, move as they do within the frame."""
        if len(self.frame) < 2 or self.frame[0] < 2:
            return False
        like = next(self.host.parameters(), torch.empty(0))
        rows = torch.randn(self.frame, generator=torch.Generator().manual_seed(0)).to(like)
        with suppress(RuntimeError, ValueError, IndexError), evaluating(self.host):
            whole, some = self.respond(rows[None, None])[0, 1:], self.respond(rows[1:, None])
            return bool((whole - some).norm() < 1e-4 * whole.norm())
        return False

    def _state(self, frame: Tensor) -> Tensor:
        # Before a CNF, the Augmenter's first column is the accumulator.
        return self.augmenter(frame)[:, self.flow.accumulators :] if self.augmenter else frame

    def _states(self, frames: Tensor) -> Tensor:
        return self._state(frames.flatten(0, 1)).unflatten(0, frames.shape[:2])
