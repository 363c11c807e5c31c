"""The two built-in methods."""

from collections.abc import Mapping
from typing import Any

from modegraft import (
    Adapter,
    Graft,
    InputError,
    ModalModel,
    ObservabilityRegularizer,
    hookimpl,
)
from modegraft.data.trajectories import Trajectories
from modegraft.hookspecs import Factory
from modegraft.wrapping import start_from_data


def observability(
    adapter: Adapter, *, modes: int | None = None, total_steps: int = 1000, weight: float = 1.0
) -> Graft:
    regularizer = ObservabilityRegularizer(modes=modes, total_steps=total_steps, weight=weight)
    return Graft("observability", adapter, regularizer)


def modal(
    adapter: Adapter | None, *, data: Trajectories | None = None, **options: Any
) -> ModalModel:
    if data is None:
        raise InputError(
            "The modal bottleneck starts from data, so it cannot be attached. "
            "Call modegraft.wrap(model, values, t) instead."
        )
    return start_from_data(data, adapter, **options)


@hookimpl
def modegraft_methods() -> Mapping[str, Factory]:
    return {"observability": observability, "modal": modal}
