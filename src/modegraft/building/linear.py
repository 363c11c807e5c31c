"""Models whose modes decay freely: the direct fit, and the reference form before training."""

import torch
from torch import Tensor

from modegraft.data.grid import Grid
from modegraft.data.trajectories import Trajectories
from modegraft.errors import InputError
from modegraft.modal.assessment import Assessment
from modegraft.modal.basis import NetworkBasis
from modegraft.modal.bottleneck import ModalBottleneck
from modegraft.modal.direct import DirectFit
from modegraft.modal.encoder import LearnedEncoder
from modegraft.modal.modes import mode_energy
from modegraft.model import ModalModel
from modegraft.motion.free import ENCODER_FRAMES
from modegraft.motion.loop import ClosedLoop
from modegraft.record import Record


def fixed_shapes(found: DirectFit) -> ModalBottleneck:
    """The modes of a direct fit, of which only the poles and the gains can be trained."""
    bottleneck = ModalBottleneck.from_fit(found)
    # These are already the best for the poles, and nearly parallel shapes train badly.
    for fixed in bottleneck.mixing_parts, bottleneck.offset, bottleneck.feedthrough:
        fixed.requires_grad_(False)
    bottleneck.gain_parts.requires_grad_(bool(bottleneck.gain_parts.numel()))
    return bottleneck


def assembled(
    found: DirectFit,
    bottleneck: ModalBottleneck | None = None,
    loop: ClosedLoop | None = None,
    inner: DirectFit | None = None,
) -> ModalModel:
    """The model of a direct fit or, if its modes lie in another state, of the ``inner`` one."""
    modal = inner or found
    model = ModalModel(found.basis, bottleneck or fixed_shapes(modal), modal.assessment)
    model.loop = loop
    _remember(model, found.data, [*found.series.values], modal.modes.histories(modal.series))
    return model


def reference(data: Trajectories, grid: Grid, count: int | None) -> ModalModel:
    """û = Φ Re q, with a random trunk and encoder and evenly spread poles."""
    if count is None:
        raise InputError("form='reference' cannot choose its order. Pass modes= as a number.")
    basis = NetworkBasis(torch.cat(data.values), grid, count)
    shortest = min(map(len, data.times))
    encoder = LearnedEncoder(count, count, frames=min(ENCODER_FRAMES, shortest // 2))
    bottleneck = ModalBottleneck(count, count, step=data.step, encoder=encoder)
    bottleneck.mixing_parts.requires_grad_(False).copy_(torch.eye(count, 2 * count))
    for fixed in bottleneck.offset, bottleneck.feedthrough:
        fixed.requires_grad_(False)
    model = ModalModel(basis, bottleneck, Assessment.unknown(count))
    remeasure(model, data)
    return model


@torch.no_grad()
def remeasure(model: ModalModel, data: Trajectories) -> None:
    """Take the energies and the record anew, after the reference form's basis has changed."""
    basis = model.basis
    sequences = [basis.project(basis.standardize(x).nan_to_num()) for x in data.values]
    ticks = (((t - t[0]) / model.step)[None] for t in data.times)
    pairs = zip(sequences, ticks, strict=True)
    _remember(
        model,
        data,
        sequences,
        torch.cat([model.bottleneck.amplitudes(x[None], t)[0] for x, t in pairs]),
    )


@torch.no_grad()
def _remember(
    model: ModalModel, data: Trajectories, sequences: list[Tensor], histories: Tensor
) -> None:
    """Note each mode's energy in the data and, if there is only one, the trajectory."""
    basis = model.basis
    shapes = basis.shapes(model.mixing) * basis.weights.sqrt()
    # Channels count equally whatever their units, but plain sensors count by their size.
    if basis.grid.coords is not None or not basis.grid.axes:
        shapes = shapes / basis.scale
    model.energy = mode_energy(histories, shapes.T)
    if len(sequences) == 1:
        remainder = (
            basis.standardize(data.values[0][-1]) - basis.flat(sequences[0][-1])
        ).nan_to_num()
        model.record = Record(data.times[0], sequences[0], data.inputs[0], remainder, model.step)
