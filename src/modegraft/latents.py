"""Latent trajectories, as adapters hand them to methods."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from einops import rearrange
from torch import Tensor

from modegraft.errors import InputError

type Transition = Callable[[Tensor], Tensor]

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
        feed: ``(batch, time, *any)``, what each state was computed from, if that is learned.
        density: For a field, the share of the domain at each index of its first space axis, where
            that is not even. Points are sampled in proportion.
        source: Which host of a stack they are from.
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
    density: Tensor | None = None
    source: str = ""
    feed: Tensor | None = None

    def __post_init__(self) -> None:
        shape = self.states.shape
        if len(shape) < 3 or (self.times is not None and len(self.times) != shape[1]):
            raise InputError(
                f"states has shape {tuple(shape)}. "
                "Pass (batch, time, *latent), with one of the times for each."
            )
        for name, given in ("inputs", self.inputs), ("feed", self.feed):
            if given is not None and (given.ndim < 3 or given.shape[:2] != shape[:2]):
                raise InputError(
                    f"{name} has shape {tuple(given.shape)} and states has {tuple(shape)}. "
                    "Pass (batch, time, *frame), with one frame for each state."
                )

    def vectors(self, states: Tensor) -> Tensor:
        """Lay out ``(batch, time, *latent)`` as real vectors ``(samples, time, dim)``."""
        if self.field:
            per_axis = round(FIELD_POINTS ** (1 / (states.ndim - 3)))
            for axis, size in enumerate(states.shape[3:], start=3):
                if axis == 3 and self.density is not None:
                    shares = (torch.arange(per_axis) + 0.5) / per_axis
                    index = torch.searchsorted(self.density.cumsum(0) / self.density.sum(), shares)
                    states = states.index_select(axis, index.to(states.device))
                elif size > per_axis:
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


def joined(passes: Sequence[Latents]) -> list[Latents]:
    """``passes``, with the successive steps of a recurrent cell joined into trajectories."""
    chains: list[list[Latents]] = []
    ends: dict[int, list[Latents]] = {}
    for one in passes:
        # A step's ``before`` shares its memory with the states of the step that it continues.
        chain = [] if one.before is None else ends.pop(one.before.data_ptr(), [])
        if not chain:
            chains.append(chain)
        chain.append(one)
        if one.recurrent:
            ends[one.states.data_ptr()] = chain
    return [chain[0] if len(chain) == 1 else _join(chain) for chain in chains]


def _join(steps: list[Latents]) -> Latents:
    def whole(name: str) -> Any:
        parts = [getattr(one, name) for one in steps]
        return None if any(part is None for part in parts) else torch.cat(parts, 1)

    return replace(steps[0], **{name: whole(name) for name in ("states", "inputs", "feed")})
