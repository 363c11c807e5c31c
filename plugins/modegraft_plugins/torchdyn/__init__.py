"""The adapters for torchdyn's ``NeuralODE``, ``ODEProblem`` and ``MultipleShootingLayer``."""

from torch import nn

from modegraft import Adapter, AdapterOptions, hookimpl
from modegraft.adapter import comes_from
from modegraft_plugins.torchdyn.watching import ODEAdapter
from modegraft_plugins.torchdyn.wrapping import wrapping_adapter


@hookimpl
def modegraft_adapter(model: nn.Module, options: AdapterOptions) -> Adapter | None:
    if not comes_from(model, "torchdyn"):
        return None
    from torchdyn.core import ODEProblem

    if not isinstance(model, ODEProblem):
        return None
    return (ODEAdapter if options.frame is None else wrapping_adapter)(model, options)
