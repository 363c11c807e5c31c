"""Find a mirror image under which the dynamics stay the same, to double a host's training data."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import product

import torch
from torch import Tensor

from modegraft.building.state import MAX_VALUES, State
from modegraft.data.lattice import Lattice
from modegraft.data.trajectories import Trajectories
from modegraft.data.windows import Windows, regular, split
from modegraft.model import ModalModel
from modegraft.motion.field import FieldLoop
from modegraft.taps import evaluating

type Symmetry = Callable[[Tensor], Tensor]
"""Frames ``(time, *frame)`` to their images."""

VALUES = 20_000
# In the mean logarithm of a step's error.
ALIKE = 0.2


def find_symmetry(model: ModalModel, state: State) -> Symmetry | None:
    """A flip of one axis, and of some channels' signs, that a law with its host steps as well.

    The host has learnt from the data alone, so a false image shows in its held-out error.
    Plenty of data needs none.
    """
    loop, basis, lattice = model.loop, model.basis, model.lattice
    if not isinstance(loop, FieldLoop) or not loop.coupling or not lattice:
        return None
    if (data := state.found.data).inputs[0].numel() or data.frames * len(basis.mean) > MAX_VALUES:
        return None
    held_out = Windows(regular(split(state.thinned)[1]))
    some = held_out.spread(max(VALUES // len(basis.mean), 4), 2).frames.to(basis.mean.device)
    frames = basis.restore(some.flatten(0, 1))

    def error(symmetry: Symmetry) -> float:
        now, later = basis.standardize(symmetry(frames)).double().view_as(some).unbind(1)
        with evaluating(model):
            miss = loop.steps(model.parts)[1](now, now[:, :0], 0) - later
        return float((loop.size(miss) + 1e-12).log().mean().nan_to_num(torch.inf))

    choices = product(lattice.axes, product((1, -1), repeat=loop.coupling.periodic.shape[0]))
    best = min((partial(_flipped, lattice, *choice) for choice in choices), key=error)
    return best if error(best) < error(torch.clone) + ALIKE else None


def with_images(data: Trajectories, symmetry: Symmetry) -> Trajectories:
    """The trajectories, and then their images."""
    values = [*data.values, *map(symmetry, data.values)]
    return replace(data, values=values, times=2 * data.times, inputs=2 * data.inputs)


def _flipped(lattice: Lattice, axis: int, signs: tuple[int, ...], frames: Tensor) -> Tensor:
    factors = frames.new_tensor(signs)[:, *[None] * len(lattice.space)]
    return lattice.flat(lattice.fields(frames).flip(axis) * factors).view(frames.shape)
