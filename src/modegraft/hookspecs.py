"""The two hooks of the ``modegraft`` entry-point group."""

from collections.abc import Callable, Mapping
from typing import Any

import pluggy
from torch import nn

from modegraft.adapter import Adapter, AdapterOptions

hookspec = pluggy.HookspecMarker("modegraft")
hookimpl = pluggy.HookimplMarker("modegraft")

type Factory = Callable[..., Any]


@hookspec(firstresult=True)
def modegraft_adapter(model: nn.Module, options: AdapterOptions) -> Adapter | None:
    """Return an adapter if ``model`` is a host that this plugin knows, and otherwise ``None``.

    The user's model is offered first and then its submodules, so a plugin need not search.
    """


@hookspec
def modegraft_methods() -> Mapping[str, Factory]:  # type: ignore[empty-body]
    """Return method names with their factories, each called as ``factory(adapter, **options)``."""
