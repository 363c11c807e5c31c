"""The adapters for neuraloperator's models."""

from torch import nn

from modegraft import Adapter, AdapterOptions, hookimpl
from modegraft.adapter import comes_from
from modegraft_plugins.neuralop.clouds import WrappedFnogno, WrappedGino
from modegraft_plugins.neuralop.families import Codano, Fnogno, Gino, Uqno
from modegraft_plugins.neuralop.grids import WrappedCodano, WrappedOperator, WrappedUqno
from modegraft_plugins.neuralop.watching import OperatorAdapter

# By class name, the adapters for attach and for wrap. TFNO and SFNO derive from FNO.
ADAPTERS: dict[str, tuple[type[Adapter], type[Adapter]]] = {
    "FNO": (OperatorAdapter, WrappedOperator),
    "LocalNO": (OperatorAdapter, WrappedOperator),
    "UNO": (OperatorAdapter, WrappedOperator),
    "CODANO": (Codano, WrappedCodano),
    "UQNO": (Uqno, WrappedUqno),
    "GINO": (Gino, WrappedGino),
    "FNOGNO": (Fnogno, WrappedFnogno),
}


@hookimpl
def modegraft_adapter(model: nn.Module, options: AdapterOptions) -> Adapter | None:
    if not comes_from(model, "neuralop"):
        return None
    for cls in type(model).__mro__:
        # OTNO derives from FNO too, but its output is not on the grid of its input.
        if cls.__name__ == "OTNO":
            break
        if cls.__name__ in ADAPTERS and cls.__module__.startswith("neuralop."):
            return ADAPTERS[cls.__name__][options.frame is not None](model, options)
    return None
