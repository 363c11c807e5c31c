"""Give states from an adjoint solve the gradient that autograd would have given them.

torchdyn's adjoints are wrong without a word for a loss on intermediate states: the interpolated
one whenever it adds points, and both in reversed time, on stiff fields and with coarse steps.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from modegraft_plugins.torchdyn.flow import Flow, Held

type Streams = list[tuple[torch.Generator, Tensor]]


def random_streams(field: nn.Module) -> Streams:
    """The generators that ``field`` may draw from, as for dropout, each with its present state."""
    generators = [torch.default_generator]
    if (device := next(field.parameters()).device).type == "cuda":
        generators.append(torch.cuda.default_generators[device.index])
    return [(generator, generator.get_state()) for generator in generators]


def retraced(
    flow: Flow, held: Held, streams: Streams, start: Tensor, t_span: Tensor, states: Tensor
) -> Tensor:
    """``states`` at the first times of ``t_span``, with a backward pass that solves again.

    Args:
        held: What the solve left on the field's layers.
        streams: The random streams as the solve found them.
    """
    weights = [weight for weight in flow.node.vf.parameters() if weight.requires_grad]
    solve = flow, held, streams, t_span.detach(), weights
    return _Retraced.apply(solve, states.detach(), start, *weights)


class _Retraced(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, solve: tuple[Any, ...], states: Tensor, *sources: Tensor) -> Tensor:
        ctx.solve = solve
        ctx.save_for_backward(*sources)
        return states.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        from torchdyn.numerics import odeint

        flow, held, streams, t_span, weights = ctx.solve
        # On most steps the penalty rests, and then this costs nothing.
        if not gradient.any():
            return (None,) * (3 + len(weights))
        node, start = flow.node, ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad(), flow.aside(held), _replaying(node.vf, streams):
            solver = copy.copy(node.solver)
            _, states = odeint(
                node.vf, start, t_span, solver, node.atol, node.rtol, interpolator=node.interpolator
            )
            rows = min(len(states), len(gradient))
            found = torch.autograd.grad(
                states[:rows], [start, *weights], gradient[:rows], allow_unused=True
            )
        return None, None, *found


@contextmanager
def _replaying(field: nn.Module, streams: Streams) -> Iterator[None]:
    """Draw from ``streams`` again, and leave them and the running statistics as they were."""
    present = random_streams(field)
    buffers = [(part, *pair) for part in field.modules() for pair in part.named_buffers("", False)]
    try:
        for generator, state in streams:
            generator.set_state(state)
        for part, name, buffer in buffers:
            setattr(part, name, buffer.clone())
        yield
    finally:
        for generator, state in present:
            generator.set_state(state)
        for part, name, buffer in buffers:
            setattr(part, name, buffer)
