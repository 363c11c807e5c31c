"""Models whose modes force one another: through a polynomial, or through a local law."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from modegraft.building.linear import assembled, fixed_shapes
from modegraft.building.state import State
from modegraft.coupling.discovery import Discovery
from modegraft.coupling.field import FieldLaw, Periodic
from modegraft.coupling.hidden import CONTEXT, MAX_FEATURES, fit_hidden
from modegraft.coupling.whole import fit_whole
from modegraft.data.lattice import Lattice
from modegraft.data.trajectories import Trajectories
from modegraft.data.windows import Windows, regular, split
from modegraft.modal.series import Series
from modegraft.modal.state import state_modes
from modegraft.model import ModalModel
from modegraft.motion.amplitudes import AmplitudeLoop, HiddenLoop, Polynomial
from modegraft.motion.field import FieldLoop

MAX_CHANNELS = 4
MAX_LAW_VALUES = 300_000


def coupled_models(state: State, hidden: bool) -> Iterator[ModalModel]:
    """Each coupling that the data supports. A ``hidden`` state needs several first frames."""
    lattice = state.lattice
    builders: list[Callable[[State], ModalModel | None]]
    builders = [partial(_with_law, lattice=lattice), _with_polynomial]
    if hidden:
        builders.append(_with_hidden_state)
    if lattice is not None and not all(lattice.periodic):
        # A front that always lies at the ends looks like a wall.
        builders.insert(
            1, partial(_with_law, lattice=replace(lattice, periodic=(True,) * len(lattice.space)))
        )
    for build in builders:
        if (model := build(state)) is not None:
            model.lattice = model.lattice or lattice
            # Inside the ball, the coupling's own linear terms settle the step.
            yield model.requires_grad_(False)


def _with_law(state: State, lattice: Lattice | None) -> ModalModel | None:
    basis = state.found.basis
    if lattice is None or len(basis.mean) > MAX_LAW_VALUES or basis.mean.isnan().any():
        return None
    fields = lattice.fields(basis.restore(state.sample)).double()
    if fields.shape[1] > MAX_CHANNELS:
        return None
    mirrors, axes = lattice.mirrors(fields), (0, *lattice.axes)
    # A channel that changes sign at a wall must keep its zero.
    odd = [any(m and m.signs[c] < 0 for m in mirrors) for c in range(fields.shape[1])]
    level = fields.mean(axes, keepdim=True)
    level[:, odd] = 0
    size = (fields - level).square().mean(axes, keepdim=True).sqrt()
    level, size = (
        lattice.flat(x.expand_as(fields[:1]))[0] for x in (level, size.where(size > 0, 1))
    )
    periodic = Periodic(lattice, mirrors, (basis.mean - level) / size, basis.scale / size)
    train, held_out = (
        Windows(replace(part, values=[periodic(x.double()) for x in part.values]))
        for part in split(regular(state.thinned))
    )
    search = Discovery(train, held_out)
    if (law := search.search()) is None:
        return None
    coupling = FieldLaw(periodic, law, search.quiet, search.noise, search.clarity)
    bottleneck = fixed_shapes(state.found)
    model = assembled(
        state.found, bottleneck, FieldLoop(basis, bottleneck, state.radius, state.fade, coupling)
    )
    model.lattice = lattice
    return model


def _with_polynomial(state: State) -> ModalModel | None:
    data, units = _within_one(state)
    step = fit_whole(*map(Windows, (*split(data), data)))
    if step is None:
        return None
    step, bottleneck = step.rescaled(units), fixed_shapes(state.found)
    loop = AmplitudeLoop(bottleneck, 2 * float(units[1]), Polynomial(step.factors, step.weights))
    return assembled(state.found, bottleneck, loop)


def _with_hidden_state(state: State) -> ModalModel | None:
    (data, units), rank = _within_one(state), len(state.found.basis.strength)
    if rank > MAX_FEATURES or (found := fit_hidden(*map(Windows, split(data)))) is None:
        return None
    batch = Windows(data).spread(256, CONTEXT, least=CONTEXT)
    states, size = found.states(batch), len(found.precision)
    inputs = batch.inputs * units[1 + rank :]
    series = Series(states, batch.ticks, torch.ones_like(batch.ticks, dtype=torch.bool), inputs)
    modes, assessment = state_modes(series, None)
    if len(modes.mixing) < size:
        return None
    inner = replace(state.found, series=series, modes=modes, assessment=assessment)
    step = found.step.rescaled(torch.cat([torch.ones(1 + size), units[1 + rank :]]))
    assert step.readout is not None
    bottleneck, radius = fixed_shapes(inner), 2 * float(states.norm(dim=2).max())
    coupling = Polynomial(step.factors, step.weights)
    loop = HiddenLoop(
        bottleneck, radius, coupling, step.readout * units[1], found.precision * units[1] ** 2
    )
    return assembled(state.found, bottleneck, loop, inner)


def _within_one(state: State) -> tuple[Trajectories, Tensor]:
    """Coefficients in the unit ball and inputs within 1, and the units of [1, both]."""
    series, data = state.found.series, state.found.data
    size, known = series.rows.norm(dim=1).max(), series.inputs[series.valid]
    reach, lengths = known.abs().amax(0), [len(t) for t in data.times]
    values, inputs = (list(x.split(lengths)) for x in (series.rows / size, known / reach))
    units = torch.cat([size.new_ones(1), size.expand(series.rows.shape[1]), reach])
    return regular(Trajectories(values, data.times, inputs)), units
