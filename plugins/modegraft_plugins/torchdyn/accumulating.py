"""What torchdyn integrates beside the state, for a trajectory that it did not solve."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

MIN_PIECES = 64


def refined(times: Tensor) -> tuple[Tensor, int]:
    """``times`` with each interval cut into equal pieces, and the number of them in each."""
    times = times.double()
    pieces = math.ceil(MIN_PIECES / max(len(times) - 1, 1))
    shares = torch.arange(pieces, device=times.device) / pieces
    inner = times[:-1, None] + times.diff()[:, None] * shares
    return torch.cat([inner.flatten(), times[-1:]]), pieces


def integral(loss: Callable[[Tensor, Tensor], Tensor], times: Tensor, states: Tensor) -> Tensor:
    """The running integral ``(time, batch)`` of ``loss`` along ``(time, batch, ...)``."""
    times = times.to(states)
    rates = torch.stack([loss(t, x).reshape(-1) for t, x in zip(times, states, strict=True)])
    return torch.cat([0 * rates[:1], torch.cumulative_trapezoid(rates, times, dim=0)])


def log_volumes(start: Tensor, states: Tensor, differentiable: bool) -> Tensor:
    """log |det ∂states/∂start| ``(time, batch)``, for ``(time, batch, dim)`` from the start on."""

    def row(part: Tensor) -> Tensor:
        return torch.autograd.grad(part.sum(), start, None, True, differentiable)[0]

    volumes = [
        torch.stack([row(part) for part in later.unbind(1)], 1).slogdet().logabsdet
        for later in states[1:]
    ]
    return torch.stack([start.new_zeros(len(start)), *volumes])


class WithCost(torch.autograd.Function):
    """The states, whose backward pass also minimises a cost, as torchdyn's adjoints do."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, cost: Tensor) -> Tensor:
        return states.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, gradient.new_ones(())
