"""The two built-in methods."""

from collections.abc import Mapping
from functools import wraps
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
from modegraft.stack import Stack, StackRegularizer
from modegraft.training.options import modal_model


# attach reads a method's options from its factory's signature, which here is the class's.
@wraps(ObservabilityRegularizer.__init__, assigned=())
def observability(adapter: Adapter, **options: Any) -> Graft:
    if isinstance(adapter, Stack):
        parts = {name: ObservabilityRegularizer(**options) for name in adapter.parts}
        return Graft("observability", adapter, StackRegularizer(parts))
    return Graft("observability", adapter, ObservabilityRegularizer(**options))


def modal(
    adapter: Adapter | None, *, data: Trajectories | None = None, **options: Any
) -> ModalModel:
    if data is None:
        raise InputError(
            "The modal bottleneck starts from data, so it cannot be attached. "
            "Call modegraft.wrap(model, values, t) instead."
        )
    return modal_model(data, adapter, **options)


@hookimpl
def modegraft_methods() -> Mapping[str, Factory]:
    return {"observability": observability, "modal": modal}
