"""Evaluate a torchdyn model's vector field without disturbing the model."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

MAX_SUBSTEPS = 64

type Held = list[tuple[nn.Module, str, Any]]
"""What a solve leaves on the field's layers: a layer, an attribute and its value."""


class Flow:
    """The field and solver of an ``ODEProblem``. States here have no accumulator columns.

    Attributes:
        shoots: Whether it is a multiple-shooting layer, which has no ``solver``.
        integrates: Whether the first column is the integral of ``integral_loss``.
        accumulators: How many leading columns integrate a loss or a density.
    """

    def __init__(self, node: Any) -> None:
        self.node, field = node, node.vf
        self.shoots = hasattr(node, "parallel_solver")
        self.integrates = (
            getattr(field, "integral_loss", None) is not None and field.sensitivity == "autograd"
        )
        # torchdyn knows its special layers by these attributes.
        self._densities, self._controls, self._counters = (
            [layer for layer in field.modules() if hasattr(layer, name)]
            for name in ("trace_estimator", "_control", "nfe")
        )
        self.accumulators = self.integrates + len(self._densities)

    @property
    def implicit(self) -> bool:
        """Whether its solver is an optimiser, whose result has left the autograd graph."""
        solver = self.node.parallel_solver if self.shoots else self.node.solver
        name = solver if isinstance(solver, str) else type(solver).__name__
        return name in ("ieuler", "parallel-implicit-euler") or "ImplicitEuler" in name

    def held(self, start: Tensor | None = None) -> Held:
        """The control and noise of the latest solve, or those for a solve from ``start``."""
        slots = [(layer, "_control") for layer in self._controls]
        slots += [(layer, "noise") for layer in self._densities]
        # Only the density's column depends on the noise, so any of the right shape will do.
        return [(*slot, getattr(*slot, None) if start is None else start) for slot in slots]

    @contextmanager
    def aside(self, held: Held) -> Iterator[None]:
        """Run the field with ``held``, then put back what the host's backward pass will read."""
        earlier = self.held() + [(layer, "nfe", layer.nfe) for layer in self._counters]
        try:
            _put(held)
            yield
        finally:
            _put(earlier)

    def velocity(self, state: Tensor) -> Tensor:
        """The field at time 0."""
        if type(self.node.solver).__name__ == "AsynchronousLeapfrog":
            # That solver keeps a velocity of its own in the second half of the state.
            state = state[..., : state.shape[-1] // 2]
        with self.aside(self.held(state)):
            return self._unpadded(self.node.vf(state.new_zeros(()), self._padded(state)))

    def advance(self, state: Tensor, start: float, lag: float, held: Held | None = None) -> Tensor:
        """The state ``lag`` after the time ``start``, by solver steps that bypass the adjoint."""
        node, count = self.node, 1
        if self.shoots or self.implicit:
            from torchdyn.numerics.solvers.ode import str_to_solver

            solver = str_to_solver("rk4", state.dtype)
            count = node.fine_steps - 1 if self.shoots else 1
        else:
            # A solver rounds its coefficients to each state's dtype for good.
            solver = copy.copy(node.solver)
        with self.aside(self.held(state) if held is None else held):
            while True:
                end, accurate = self._steps(solver, self._padded(state), start, lag, count)
                if accurate or count >= MAX_SUBSTEPS:
                    return self._unpadded(end)
                count *= 2

    def _steps(
        self, solver: Any, state: Tensor, start: float, lag: float, count: int
    ) -> tuple[Tensor, bool]:
        """``count`` equal steps, and whether an adaptive solver would have accepted them all."""
        node, accurate = self.node, True
        state, times = solver.sync_device_dtype(state, state.real.new_tensor([start, lag / count]))
        for index in range(count):
            _, state, error, *_ = solver.step(node.vf, state, times[0] + index * times[1], times[1])
            if solver.stepping_class == "adaptive":
                ratio = error.detach().abs() / (node.atol + node.rtol * state.detach().abs())
                accurate = accurate and bool(ratio.square().mean() <= 1)
        return state, accurate

    def _padded(self, state: Tensor) -> Tensor:
        skip = self.accumulators
        return torch.cat([state.new_zeros(len(state), skip), state], 1) if skip else state

    def _unpadded(self, state: Tensor) -> Tensor:
        return state[:, self.accumulators :] if self.accumulators else state


def _put(held: Held) -> None:
    for layer, name, value in held:
        vars(layer)[name] = value
