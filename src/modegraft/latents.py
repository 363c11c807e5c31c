"""Latent trajectories, as adapters hand them to methods."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from einops import rearrange
from torch import Tensor

Transition = Callable[[Tensor], Tensor]

FIELD_POINTS = 64


@dataclass(frozen=True)
class Latents:
    """The latent states of one forward pass.

    Attributes:
        states: ``(batch, time, *latent)``, still attached to the autograd graph.
        times: ``(time,)``. Without them, states are one unit apart.
        before: ``(batch, *latent)``, the state one unit before the first, if an earlier pass
            led to this one.
        transition: Maps ``(batch, *latent)`` to the states one step later.
        field: Whether ``latent`` is ``(channels, *space)``. Points are then samples of the
            channels, so that nothing depends on the resolution.
        physical: Whether the trajectories start from data, which fixes their units.
        solved: Whether each trajectory follows from its first state alone, as an ODE's does.
        recurrent: Whether the states are the memory of a recurrent layer.
        inputs: ``(batch, time, *frame)``, the data that each state was computed from.
    """

    states: Tensor
    times: Tensor | None = None
    before: Tensor | None = None
    transition: Transition | None = None
    field: bool = False
    physical: bool = False
    solved: bool = False
    recurrent: bool = False
    inputs: Tensor | None = None

    def vectors(self, states: Tensor) -> Tensor:
        """Lay out ``(batch, time, *latent)`` as real vectors ``(samples, time, dim)``."""
        if self.field:
            per_axis = round(FIELD_POINTS ** (1 / (states.ndim - 3)))
            for axis, size in enumerate(states.shape[3:], start=3):
                if size > per_axis:
                    index = torch.arange(per_axis, device=states.device) * size // per_axis
                    states = states.index_select(axis, index)
            states = rearrange(states, "b t c ... -> (b ...) t c")
        states = torch.view_as_real(states) if states.is_complex() else states
        return states.flatten(2)


def frames_behind(states: Tensor, given: object) -> Tensor | None:
    """``given``, if it is data with one frame for each of ``states`` ``(batch, time, *latent)``."""
    if not isinstance(given, Tensor) or given.requires_grad or not given.is_floating_point():
        return None
    return (
        given if given.ndim > 2 and given.shape[:2] == states.shape[:2] and given.numel() else None
    )
