"""Build a ``ModalModel`` from data, before any training."""

from typing import Any, Literal, get_args

import torch

from modegraft.adapter import Adapter, Role
from modegraft.data.grid import Grid
from modegraft.data.trajectories import Trajectories
from modegraft.errors import InputError, check_count
from modegraft.hosting import HostLink
from modegraft.modal.assessment import Assessment
from modegraft.modal.basis import NetworkBasis
from modegraft.modal.bottleneck import ModalBottleneck
from modegraft.modal.direct import DirectFit, fit_linear, fit_state, mode_count
from modegraft.modal.encoder import LearnedEncoder
from modegraft.modal.forcing import ClosedLoop
from modegraft.modal.subspace import successive
from modegraft.model import ENCODER_FRAMES, ModalModel
from modegraft.taps import evaluating

Form = Literal["default", "reference"]


def start_from_data(
    data: Trajectories,
    adapter: Adapter | None,
    *,
    coords: Any = None,
    weights: Any = None,
    modes: int | str = "auto",
    role: Role | None = None,
    form: Form = "default",
    seed: int = 0,
) -> ModalModel:
    """Identify shapes and poles, and connect the host, if there is one, in its ``role``."""
    count, seed = mode_count(modes, data), check_count("seed", seed, minimum=0)
    role = role or (adapter.role if adapter else "forcing")
    for name, value, allowed in ("role", role, get_args(Role)), ("form", form, get_args(Form)):
        if value not in allowed:
            raise InputError(f"{name} is {value!r}. Pass one of {allowed}.")
    if data.inputs[0].numel() and (adapter or form == "reference"):
        raise InputError("inputs work in the default form without a host. Leave one of them out.")
    if adapter and form == "reference":
        raise InputError("form='reference' has its own encoder and takes no host.")
    grid = _grid(data, adapter, coords, weights)

    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        if form == "reference":
            return _reference(data, grid, count)
        forced = adapter is not None and role == "forcing"
        found = (fit_state if forced else fit_linear)(data, grid, count)
        bottleneck = ModalBottleneck.from_fit(found)
        # These are already the best for the poles, and nearly parallel shapes train badly.
        for fixed in bottleneck.mixing_parts, bottleneck.offset:
            fixed.requires_grad_(False)
        model = ModalModel(found.basis, bottleneck, found.assessment)
        model.remember(found.data, found)
        if adapter is not None:
            _connect(model, adapter, found, forced)
    return model


def _grid(data: Trajectories, adapter: Adapter | None, coords: Any, weights: Any) -> Grid:
    if adapter is None:
        default = Grid.plain(data.frame, range(len(data.frame)))
    else:
        default = adapter.grid(data.frame) or Grid.plain(data.frame, ())
    if coords is None and weights is None:
        return default
    given = Grid.read(data.frame, coords, weights)
    if coords is None and given.axes == default.axes:
        return Grid(given.axes, given.weights, default.coords)
    return given


def _connect(model: ModalModel, adapter: Adapter, found: DirectFit, forced: bool) -> None:
    if model.basis.mean.isnan().any() or not len(found.modes):
        raise InputError(
            "values has a sensor that is never observed, or no mode that stands out from the "
            "noise, so a host has nothing to work on. Check the data with fit(values, t)."
        )
    rows = found.series.rows
    link = HostLink(
        adapter, model.basis, rows[:2], rows.shape[1] if forced else 2 * len(found.modes)
    )
    loop = None
    if forced:
        loop = ClosedLoop(model.bottleneck, 2 * float(rows.norm(dim=1).max()))
        _calibrate(link, loop, model, found)
    else:
        # Training would trade the poles' accuracy for what a few first frames leave unknown.
        model.bottleneck.poles.requires_grad_(False)
        power, axes = torch.linalg.eigh(found.modes.moment(found.series))
        link.gain = (axes * power.clamp(min=0).sqrt()).T
    model.host, model.link, model.loop = adapter.options.root, link, loop
    model.to(next(adapter.options.root.parameters(), rows).device)


def _calibrate(link: HostLink, loop: ClosedLoop, model: ModalModel, found: DirectFit) -> None:
    """Size the forcing to what the free step misses, unless the host already does better."""
    now, later = successive(found.series.regular.values, found.series.regular.valid)
    chosen = torch.linspace(0, len(now) - 1, min(len(now), 256)).long()
    now, later, offset = now[chosen], later[chosen], model.bottleneck.offset
    with evaluating(link.adapter.options.root):
        free = offset + (now - offset) @ loop.step_matrix(model.bottleneck)
        miss = (later - free).square().sum(1).mean().sqrt()
        link.gain *= miss
        if link.gives_frames:
            own = torch.cat([link.predict(model.basis, x, model.step) for x in now.split(32)])
            # The margin keeps an untrained host that happens to do nothing from passing.
            link.fluent.copy_((later - own).square().sum(1).mean().sqrt() < 0.9 * miss)


def _reference(data: Trajectories, grid: Grid, count: int | None) -> ModalModel:
    """û = Φ Re q, with a random trunk and encoder and evenly spread poles."""
    if count is None:
        raise InputError("form='reference' cannot choose its order. Pass modes= as a number.")
    basis = NetworkBasis(torch.cat(data.values), grid, count)
    shortest = min(map(len, data.times))
    encoder = LearnedEncoder(count, count, frames=min(ENCODER_FRAMES, shortest // 2))
    bottleneck = ModalBottleneck(count, count, step=data.step, encoder=encoder)
    bottleneck.mixing_parts.requires_grad_(False).copy_(torch.eye(count, 2 * count))
    bottleneck.offset.requires_grad_(False)
    unknown = torch.full((count,), complex(torch.nan, torch.nan), dtype=torch.cdouble)
    model = ModalModel(basis, bottleneck, Assessment(unknown, ["not assessed"] * count))
    model.remember(data)
    return model
