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


def retraced(flow: Flow, held: Held, start: Tensor, t_span: Tensor, states: Tensor) -> Tensor:
    """``states`` at the first times of ``t_span``, with a backward pass that solves again."""
    weights = [weight for weight in flow.node.vf.parameters() if weight.requires_grad]
    return _Retraced.apply((flow, held, t_span.detach(), weights), states.detach(), start, *weights)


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

        flow, held, t_span, weights = ctx.solve
        # On most steps the penalty rests, and then this costs nothing.
        if not gradient.any():
            return (None,) * (3 + len(weights))
        node, start = flow.node, ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad(), flow.aside(held), _unnoticed(node.vf, start.device):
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
def _unnoticed(field: nn.Module, device: torch.device) -> Iterator[None]:
    """Leave the random stream and the field's running statistics as they were."""
    buffers = [
        (layer, *pair) for layer in field.modules() for pair in layer.named_buffers("", False)
    ]
    try:
        for layer, name, buffer in buffers:
            setattr(layer, name, buffer.clone())
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            yield
    finally:
        for layer, name, buffer in buffers:
            setattr(layer, name, buffer)
