"""Connect a host to a model: as its forcing, as its encoder, or only for its call signature."""

import copy

import torch
from torch import Tensor, nn

from modegraft.adapter import Adapter
from modegraft.building.linear import assembled, fixed_shapes
from modegraft.building.state import State
from modegraft.coupling.field import FieldLaw
from modegraft.errors import InputError
from modegraft.hosting import HostLink
from modegraft.modal.direct import DirectFit
from modegraft.model import ModalModel
from modegraft.motion.field import FieldLoop
from modegraft.taps import evaluating


def with_signature(model: ModalModel, adapter: Adapter) -> ModalModel:
    """``model``, called as the host is and on its device."""
    host = adapter.options.root
    if (device := next(host.parameters(), model.energy).device) != model.energy.device:
        # Its basis and law are shared with models that stay where they are.
        model = copy.deepcopy(model, {id(adapter): adapter, id(host): host})
    model.host, model.adapter = host, adapter
    return model.to(device)


def with_encoder(found: DirectFit, adapter: Adapter) -> ModalModel:
    """Free decay, from amplitudes that the host guesses."""
    check_workable(found)
    model = assembled(found)
    model.link, model.lattice = (
        HostLink(adapter, found.basis, 2 * len(found.modes)),
        State(found).lattice,
    )
    # Training would trade the poles' accuracy for what a few first frames leave unknown.
    model.bottleneck.requires_grad_(False)
    power, axes = torch.linalg.eigh(found.modes.moment(found.series))
    model.link.gain = (axes * power.clamp(min=0).sqrt()).T
    return with_signature(model, adapter)


def with_forcing(state: State, adapter: Adapter, law: FieldLaw | None = None) -> ModalModel:
    """The host in the loop. It adds to the step of a ``law``, unless it forecasts on its own."""
    found, basis = state.found, state.found.basis
    check_workable(found)
    link, bottleneck = HostLink(adapter, basis, len(basis.strength)), fixed_shapes(found)
    loop = FieldLoop(basis, bottleneck, state.radius, state.fade, law)
    model = assembled(found, bottleneck, loop)
    model.lattice, (now, later), held = (
        law.periodic.lattice if law else state.lattice,
        state.pairs.frames.unbind(1),
        state.pairs.inputs,
    )

    def miss(guess: Tensor) -> Tensor:
        return loop.size(later - guess).square().mean().sqrt().nan_to_num(torch.inf)

    with evaluating(adapter.options.root):
        known = loop.steps(model.parts)[1](now, held[:, 0], 0)
        link.gain *= miss(known).clamp(max=miss(now))
        if link.gives_frames and not held.numel():
            own = miss(torch.cat([link.predict(basis, x, model.step) for x in now.split(32)]))
            forced = miss(known + torch.cat([link.push(basis, x) for x in now.split(32)]))
            # The margin keeps an untrained host that happens to do nothing from passing.
            link.fluent.copy_(own < forced.minimum(0.9 * miss(now)))
    if link.fluent and law is not None:
        return with_forcing(state, adapter)
    # With a step of its own under the host, the poles act outside the ball alone.
    if link.fluent or law is not None:
        bottleneck.requires_grad_(False)
    loop.trim = nn.Parameter(torch.zeros_like(link.gain), requires_grad=not link.fluent)
    model.link = link
    return with_signature(model, adapter)


def check_workable(found: DirectFit) -> None:
    """Raise unless a host can be given complete frames, and has modes to drive."""
    if found.basis.mean.isnan().any() or not len(found.modes):
        raise InputError(
            "values has a sensor that is never observed, or no mode that stands out from the "
            "noise, so a host has nothing to work on. Check the data with fit(values, t)."
        )
