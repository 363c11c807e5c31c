"""The modal method's factory: check the options of ``fit``, and have its model chosen."""

import warnings
from collections.abc import Mapping
from typing import Any, get_args

import torch

from modegraft.adapter import Adapter, Role
from modegraft.data.grid import Grid
from modegraft.data.trajectories import Trajectories
from modegraft.errors import InputError, ModegraftWarning, check_count
from modegraft.modal.direct import mode_count
from modegraft.model import ModalModel
from modegraft.training.choose import Chooser, Form


def modal_model(
    data: Trajectories,
    adapter: Adapter | None,
    *,
    coords: Any = None,
    weights: Any = None,
    modes: int | str = "auto",
    role: Role | None = None,
    site: str | None = None,
    form: Form = "default",
    steps: int | None = 0,
    seed: int = 0,
    trainer: Mapping[str, Any] | None = None,
) -> ModalModel:
    """Check the options of ``fit``, and return its model."""
    count, seed = mode_count(modes, data), check_count("seed", seed, minimum=0)
    steps = None if steps is None else check_count("steps", steps, 0, 10**8)
    for name, value, allowed in (
        ("role", role, (*get_args(Role), None)),
        ("form", form, get_args(Form)),
    ):
        if value not in allowed:
            raise InputError(f"{name} is {value!r}. Pass one of {allowed}.")
    if not isinstance(trainer, Mapping | None):
        raise InputError(
            f"trainer is {trainer!r}. Pass a dict of arguments for Lightning's Trainer."
        )
    if trainer:
        from modegraft.training.fit import check_trainer

        check_trainer(trainer)
    conflicts = {
        "form='reference' takes neither a host nor inputs.": form == "reference"
        and (adapter or data.inputs[0].numel()),
        "role=, site= and form='host' need a host.": not adapter
        and (role or site or form == "host"),
        f"form={form!r} does not use the host, so it takes no role= or site=.": (role or site)
        and form in ("free", "coupling"),
        "With site=, the host's layers encode and decode. Leave role= out.": role and site,
    }
    for message in filter(conflicts.get, conflicts):
        raise InputError(message)
    grid = _grid(data, adapter, coords, weights)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        chooser = Chooser(data, adapter, grid, count, role, site, form, steps, seed, trainer or {})
        model = chooser.model()
    if chooser.interrupted:
        warnings.warn("Interrupted. The model is the best so far.", ModegraftWarning, stacklevel=2)
    return model


def _grid(data: Trajectories, adapter: Adapter | None, coords: Any, weights: Any) -> Grid:
    if adapter is None:
        default = Grid.plain(data.frame, range(len(data.frame)))
    else:
        default = adapter.grid(data.frame) or Grid.plain(data.frame, ())
    if coords is None and weights is None:
        return default
    given = Grid.read(data.frame, coords, weights)
    if given.coords is not None and len(given.coords) > 1 and not given.coords.diff(dim=0).any():
        raise InputError("coords puts every point at the same place. Pass each point's own.")
    if coords is None and given.axes == default.axes:
        return Grid(given.axes, given.weights, default.coords)
    return given
